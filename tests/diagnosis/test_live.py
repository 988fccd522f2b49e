"""Exceptions as the frameworks and the kernel really raise them."""

import errno
import gc
import os
import re
import resource
import traceback
import weakref

import numpy as np
import pytest

from memguard_callbacks import MemGuard, explain
from memguard_callbacks.reasons import add_reason
from memguard_callbacks.recovery.errors import oom_resource_of
from memguard_callbacks.storage.space import is_disk_full
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.limits import host_headroom

CUDA = "CUDA out of memory. Tried to allocate 3.00 GiB."


def caught(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def same_as_text(error):
    live, pasted = explain(error), explain("".join(traceback.format_exception(error)))
    assert (pasted.resource, pasted.requested_bytes) == (live.resource, live.requested_bytes)
    return live


@on_stacks(*KERAS_STACKS)
def test_a_refused_allocation_inside_a_keras_layer(stack):
    import keras

    class Wide(keras.layers.Layer):
        def call(self, x):
            return keras.ops.sort(keras.ops.tile(x, (1, 1 << 20)))[:, :4]

    model = keras.Sequential([Wide()])
    x = np.ones((1024, 4), "float32")
    model.predict_on_batch(x[:1])
    with host_headroom(400 << 20):
        error = caught(lambda: model.predict_on_batch(x))
    found = same_as_text(error)
    assert (found.resource, found.allocation_failed) == ("host_memory", True)
    assert found.requested_bytes >= 16 << 30


@on_stacks("lightning")
def test_it_works_with_no_memory_left(stack):
    error, hoard = RuntimeError(CUDA), [None] * 100_000
    with host_headroom(8 << 20):
        filled = 0
        for size in (1 << 20, 1 << 14, 1 << 10, 400):
            try:
                while True:
                    hoard[filled] = bytes(size)
                    filled += 1
            except MemoryError:
                pass
        found = explain(error)
    assert (found.resource, found.allocation_failed) == ("device_memory", True)


@on_stacks("lightning")
def test_numpy_and_descriptors(stack):
    with host_headroom(200 << 20):
        found = same_as_text(caught(lambda: np.ones((1001, 1 << 20), "float32")))
        told = str(found)
    assert (found.resource, found.requested_bytes) == ("host_memory", 1001 * 4 << 20)
    room = re.search(r"is available, but ulimit leaves this process only ([\d.]+) MiB", told)
    assert 150 < float(room[1]) <= 201
    assert "is available." in str(explain(MemoryError()))

    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, before[1]))
    found = explain(caught(lambda: [os.dup(0) for _ in range(99)]))
    assert "64 descriptors are open; the limit is 64" in str(found)
    resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert found.resource == "open_files"


@on_stacks("lightning")
def test_loader_workers_are_not_this_process(stack):
    import torch

    def load(fault):
        loader = torch.utils.data.DataLoader([1], num_workers=1, collate_fn=fault)
        return same_as_text(caught(lambda: list(loader)))

    def too_large(rows):
        with host_headroom(100 << 20):
            return torch.ones(1 << 30)

    for found in (load(lambda rows: os.kill(os.getpid(), 9)), load(too_large)):
        assert (found.resource, found.allocation_failed) == ("host_memory", False)


@on_stacks("lightning")
def test_torch_save_on_a_full_device(stack):
    import torch

    found = same_as_text(caught(lambda: torch.save(torch.ones(1 << 16), "/dev/full")))
    assert found.resource == "disk"
    assert "batch" not in str(found)


def test_numpy_save_on_a_full_device():
    with open("/dev/full", "wb", buffering=0) as full:
        assert same_as_text(caught(lambda: np.ones(1 << 16).tofile(full))).resource == "disk"


@pytest.mark.parametrize(
    ("message", "memory"),
    [
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":9', "device"),
        ("GET was unable to find an engine to execute this computation", "device"),
        ("CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", "device"),
        ("Invalid buffer size: 20.00 GiB", "device"),
        ("Triton Error [CUDA]: out of memory", "device"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "host"),
        ("could not create a primitive: failed to allocate 8 bytes", "host"),
        ('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "PeerToPeerAccess.cpp":9', None),
        ("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED", None),
        ("my cache could not allocate 3 MiB on the GPU", None),
        ("unable to mmap 64 bytes from file </torch_1_2_3>: Cannot allocate memory (12)", None),
    ],
)
def test_what_the_retry_takes_for_a_refused_allocation(message, memory):
    assert oom_resource_of(RuntimeError(message)) == (memory and f"{memory}_memory")


def test_an_io_error_is_explained_but_skips_no_save():
    error = RuntimeError("write(): fd 4 failed with Input/output error")
    assert (explain(error).resource, explain(error).certain) == ("disk", False)
    assert not is_disk_full(error)


@pytest.mark.parametrize(
    "error",
    [
        ValueError("out of memory budget"),
        RuntimeError("my out of memory test"),
        AssertionError("expected CUDA out of memory"),
        KeyError("CUDA out of memory"),
        FileNotFoundError(errno.ENOENT, "No such file or directory", "std::bad_alloc.txt"),
        OSError(errno.ENOSPC, "inotify watch limit reached"),
        type("MyMemoryError", (Exception,), {})("the replay buffer is empty"),
        type("Unprintable", (Exception,), {"__str__": lambda self: 1 / 0})(),
    ],
    ids=repr,
)
def test_mentioning_memory_is_not_running_out(error):
    assert explain(error).resource is None


@pytest.mark.parametrize("link", ["__cause__", "__context__"])
@pytest.mark.parametrize("wrapper", [KeyError("x"), RuntimeError(f"my step failed: {CUDA}")])
def test_a_users_exception_over_an_allocators_is_explained_but_not_retried(wrapper, link):
    wrapper = type(wrapper)(*wrapper.args)
    setattr(wrapper, link, RuntimeError(CUDA))
    found = explain(wrapper)
    assert (found.resource, found.requested_bytes) == ("device_memory", 3 << 30)
    assert not found.allocation_failed


def test_a_second_failure_while_handling_the_first_is_the_allocators():
    second = RuntimeError(CUDA)
    second.__context__ = RuntimeError(CUDA)
    assert explain(second).allocation_failed


def test_errno_is_followed_through_a_circle_of_contexts(tmp_path):
    outer, inner = RuntimeError("closing failed"), OSError(errno.ENOSPC, "Plein", tmp_path / "a/b")
    outer.__context__, inner.__context__ = inner, outer
    assert explain(outer).resource == "disk"
    assert str(tmp_path) in explain(outer).figures
    assert explain(OSError(errno.ENOSPC, "Plein", "/dev/shm/x")).resource == "shared_memory"


@pytest.mark.parametrize("error", [RuntimeError(CUDA), MemoryError(), ValueError("no")], ids=repr)
def test_the_guards_own_words_change_nothing(error):
    before = explain(error)
    add_reason(error, "No space left on device, and std::bad_alloc")
    assert explain(error) == before
    same_as_text(error)


def test_the_exception_is_let_go():
    class Failure(RuntimeError):
        pass

    error = Failure(CUDA)
    reference = weakref.ref(error)
    gc.disable()
    try:
        found = explain(error)
        del error
        assert reference() is None
    finally:
        gc.enable()
    assert found.resource == "device_memory"


@on_stacks(*KERAS_STACKS)
def test_a_step_that_fits_in_no_pieces_escapes_explained_once(stack):
    import keras

    wide = keras.layers.Lambda(lambda x: keras.ops.sort(keras.ops.tile(x, (1, 1 << 28)))[:, :4])
    wide.compute_output_shape = lambda shape: shape
    model = keras.Sequential([keras.Input((4,)), wide])
    with host_headroom(1 << 30):
        error = caught(lambda: model.predict(np.ones((2, 4)), verbose=0, callbacks=[MemGuard()]))
    shown = "".join(traceback.format_exception_only(error))
    assert shown.count("Host memory (RAM) ran out") == 1, "".join(traceback.format_exception(error))
    assert same_as_text(error).resource == "host_memory"
