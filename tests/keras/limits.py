"""The real limit that `keras_jobs.Wide` is sized for."""

import gc
import time

import psutil

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.limits import MIB, limited


def real_limit(stack):
    from tests.support.keras_jobs import WIDE_HEADROOM

    tighten_heap()
    wait_for_jax(stack)
    return limited(stack, headroom=WIDE_HEADROOM)


def wait_for_jax(stack):
    """Wait until JAX has freed its last step's memory, which would count as room afterwards."""
    if stack == "jax":
        import jax

        jax.block_until_ready(jax.live_arrays())
        # A step's temporary arrays are one mapping, larger than any other.
        maps = psutil.Process().memory_maps
        assert soon(lambda: max(x.size for x in maps(False) if x.perms == "rw-p") < 300 * MIB)


def soon(condition):
    deadline = time.monotonic() + 30
    while not (holds := condition()) and time.monotonic() < deadline:
        gc.collect(0)
        time.sleep(0.01)
    return holds
