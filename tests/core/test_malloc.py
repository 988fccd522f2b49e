"""Which blocks glibc maps on their own, before, under and after a limit."""

import json
import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

SCRIPT = """
import ctypes, sys
from memguard_callbacks.recovery.host_limit import HostLimit

libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.POINTER(ctypes.c_size_t)

def least_mapped_kib():
    # The word before a block has this bit if the block is a mapping. Holes are filled first.
    is_mapped = lambda kib: any(libc.malloc(kib << 10)[-1] & 2 for _ in range(64))
    return next(filter(is_mapped, [96, 256, 2048, 8192]), 0)

limit = HostLimit(int(sys.argv[1]))
with limit:
    if len(sys.argv) > 2:
        limit.note_refusal()
    under = least_mapped_kib()
limit.close()
print([under, least_mapped_kib()])
"""


@pytest.mark.parametrize(
    ("environment", "under_and_after"),
    [
        ({}, [2048, 0]),
        ({"MALLOC_MMAP_THRESHOLD_": "65536"}, [96, 96]),
        ({"GLIBC_TUNABLES": "glibc.malloc.check=0:glibc.malloc.mmap_threshold=0x10000"}, [96, 96]),
        ({"MALLOC_TRIM_THRESHOLD_": "0"}, [256, 256]),
        ({"MALLOC_MMAP_THRESHOLD_": "4194304"}, [2048, 8192]),
    ],
)
def test_the_users_thresholds_are_only_tightened_and_come_back(environment, under_and_after):
    assert least_mapped(environment, 1 << 30) == under_and_after


def test_an_ample_limit_leaves_the_heap_alone_until_it_refuses_something():
    environment = {"MALLOC_MMAP_THRESHOLD_": "4194304"}
    assert least_mapped(environment, 1 << 40) == [8192, 8192]
    assert least_mapped(environment, 1 << 40, "refused") == [2048, 8192]


def least_mapped(environment, *arguments):
    command = [sys.executable, "-c", SCRIPT, *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment, timeout=60))
