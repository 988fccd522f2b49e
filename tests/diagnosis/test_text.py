"""Messages as text. They are written for these tests, after the frameworks' templates."""

import json
import random
import re
import textwrap

import pytest

from memguard_callbacks import explain
from memguard_callbacks.diagnosis import text as logs
from memguard_callbacks.diagnosis.explanation import ADVICE, Explanation

MIB, GIB = 1 << 20, 1 << 30
DEVICE, HOST, SHARED = "device_memory", "host_memory", "shared_memory"
CPU, GPU = (f"/job:localhost/replica:0/task:0/device:{kind}:0" for kind in ("CPU", "GPU"))
ENOSPC = "OSError: [Errno 28] No space left on device"
NVML = 'RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/CUDACachingAllocator.cpp":9'
TIME_LIMIT = "Your notebook was stopped because it exceeded the max allowed execution duration."


def cuda(asked="1.50 GiB", free="0.50 GiB", own="39.00 GiB", held="38.00 GiB", idle="90.00 MiB"):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked}. GPU 1 has a total"
        f" capacity of 40.00 GiB of which {free} is free. Including non-PyTorch memory, this"
        f" process has {own} memory in use. Of the allocated memory {held} is allocated by PyTorch,"
        f" and {idle} is reserved by PyTorch but unallocated. Try this to avoid fragmentation."
    )


def tensorflow(shape, kind, device, allocator):
    return (
        f"ResourceExhaustedError: OOM when allocating tensor with shape{shape} and type {kind}"
        f" on {device} by allocator {allocator} [Op:MatMul]"
    )


def traceback(message, function="step", source="loss = model(batch)"):
    return (
        "Traceback (most recent call last):\n"
        '  File "/home/CUDA out of memory/No space left on device.py", line 12, in <module>\n'
        '    retry(on="Too many open files", unless=MemoryError)\n'
        "    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n"
        f'  File "/dev/shm/train.py", line 80, in {function}\n    {source}\n{message}\n'
    )


MESSAGES = [
    (cuda(), DEVICE, 3 * GIB // 2),
    ("RuntimeError: XPU out of memory. Tried to allocate 512 bytes. GPU 0", DEVICE, 512),
    ("RuntimeError: cuda runtime error (2) : out of memory at THCStorage.cu:58", DEVICE, None),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_ALLOC_FAILED", DEVICE, None),
    ("cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,192 bytes", DEVICE, 8192),
    (tensorflow("[8,3,5]", "half", GPU, "GPU_0_bfc"), DEVICE, 240),
    (tensorflow("[7,11]", "int64", CPU, "mklcpu"), HOST, 616),
    (tensorflow("[10]", "bfloat16", GPU, "gpu_host_bfc"), HOST, 20),
    (
        "ValueError: RESOURCE_EXHAUSTED: Error allocating device buffer: Attempting to allocate"
        " 96.00M. That was not possible. There are 3.10M free.",
        DEVICE,
        96 * MIB,
    ),
    (
        "JaxRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 1.00KiB (1025B) on"
        " device ordinal 0",
        DEVICE,
        1025,
    ),
    ("JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes.", HOST, 4096),
    ("Out of memory while trying to allocate 2.00GiB with allocator cpu on", HOST, 2 * GIB),
    ("RuntimeError: could not create a primitive", HOST, None),
    (
        "RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.",
        HOST,
        9,
    ),
    (
        "Unable to allocate 1.1 KiB for an array with shape (140,) and data type int64",
        HOST,
        1120,
    ),
    ("MemoryError", HOST, None),
    ("OSError: [Errno 12] Cannot allocate memory", HOST, None),
    ("slurmstepd: error: Detected 2 oom_kill events in StepId=7.batch.", HOST, None),
    (
        "RuntimeError: unable to write to file </torch_1_2_3>: No space left on device (28)",
        SHARED,
        None,
    ),
    (f"{ENOSPC}: '/dev/shm/cache'", SHARED, None),
    (f"{ENOSPC}: '/runs/CUDA/last.ckpt'", "disk", None),
    ("ResourceExhaustedError: ckpt/part-0.data; No space left on device [Op:SaveV2]", "disk", None),
    ("OSError: [WinError 112] There is not enough space on the disk", "disk", None),
    ("OSError: [Errno 23] Too many open files in system", "open_files", None),
    ("RuntimeError: open(/dev/vfio/2): Device or resource busy", "tpu", None),
    ("RuntimeError: could not create a primitive descriptor for the matmul primitive.", None, None),
    ("OutOfResources: out of resource: shared memory, Required: 9, Hardware limit: 8", None, None),
    ("RpcError: RESOURCE_EXHAUSTED: Sent message larger than max (9 vs. 4)", None, None),
    ("ImportError: libgomp.so.1: cannot allocate memory in static TLS block", None, None),
    ("RuntimeError: CUDA error: misaligned address", None, None),
    (
        "RuntimeError: DataLoader worker (pid 7) is killed by signal: Segmentation fault.",
        None,
        None,
    ),
    ("ValueError: this would give CUDA out of memory", None, None),
    (NVML, DEVICE, None),
    ("RuntimeError: FIND was unable to find an engine to execute this computation", DEVICE, None),
    ("RuntimeError: Invalid buffer size: 20.00 GiB", DEVICE, 20 * GIB),
    ("RuntimeError: Triton Error [CUDA]: out of memory", DEVICE, None),
    ("UnknownError: Failed to get convolution algorithm. This is probably", DEVICE, None),
    ("RuntimeError: Could not allocate tensor with 96 bytes. There is not enough GPU", DEVICE, 96),
    ("failed to allocate 1.00K (1025 bytes) from device: CUDA_ERROR_OUT_OF_MEMORY", DEVICE, 1025),
    ("failed to alloc 4096 bytes on host: CUDA_ERROR_OUT_OF_MEMORY: out of memory", HOST, 4096),
    ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", HOST, None),
    (
        "cv2.error: OpenCV(4) Failed to allocate 48 bytes in function 'OutOfMemoryError'",
        HOST,
        48,
    ),
    ("unable to mmap 64 bytes from file </torch_1_2_3>: Cannot allocate memory (12)", HOST, 64),
    ("unable to mmap 99 bytes from file <a.safetensors>: Cannot allocate memory (12)", HOST, 99),
    ("slurmstepd: error: Job 3 exceeded memory limit (9 > 8), being killed", HOST, None),
    ("['python', 'train.py'] exits with return code = -9", HOST, None),
    ("['python', 'train.py'] exits with return code = -99", None, None),
    ("Your notebook tried to use more disk space than is available.", "disk", None),
    ("OSError: [Errno 5] Google Drive storage quota has been exceeded", "disk", None),
    ("RuntimeError: write(): fd 4 failed with Input/output error", "disk", None),
    ("InternalError: Error writing: Resource exhausted: run/a.tempstate123", "disk", None),
    ("NotFoundError: run/a.tempstate123; No such file or directory", None, None),
    ("ValueError: Some modules are dispatched on the CPU or the disk. Make sure", DEVICE, None),
    ("ValueError: You are trying to offload the whole model to the disk.", DEVICE, None),
    ("ValueError: No available memory for the cache blocks. Try increasing", DEVICE, None),
    # Libraries that have no rule of their own.
    ("LibError: couldn't allocate 3 MiB on GPU 1", DEVICE, 3 * MIB),
    ("LibError: insufficient video memory", DEVICE, None),
    ("LibError: failed to allocate 512 bytes for the index", HOST, 512),
    ("srun: error: Unable to allocate resources: no GPU is free", None, None),
    ("ImportError: libcuda.so: cannot allocate memory in static TLS block", None, None),
    ("ValueError: insufficient GPU memory was configured", None, None),
]


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))


def kaggle_log(text):
    lines = text.splitlines(keepends=True)
    records = (json.dumps({"stream_name": "stderr", "time": 9.1, "data": line}) for line in lines)
    return "[" + "\n,".join(records) + "\n]"


def as_raised(message):
    """Only its type shows where an error begins in a traceback without line breaks."""
    return message if re.match(r"[\w.]+[Ee]rror\b", message) else f"Error: {message}"


def in_ipython(message):
    return (
        "Error    Traceback (most recent call last)\nCell In[4], line 2\n"
        '      1 print("Too many open files")\n----> 2 fit(MemoryError)\n\n'
        f"File ~/std::bad_alloc/x.py:9, in fit()\n\n{message}"
    )


PASTINGS = {
    "alone": str,
    "traceback": traceback,
    "crlf": lambda m: traceback(m).replace("\n", "\r\n"),
    "colours": lambda m: traceback(m).replace(" ", "\x1b[0m \x1b[1;31m"),
    "rank": lambda m: prefixed("[rank3]: ", traceback(m)),
    "logger": lambda m: prefixed("2031-02-03 04:05:06,789 - fit - ERROR - ", traceback(m)),
    "unknown prefix": lambda m: prefixed("pod/train~7 ", traceback(m)),
    "unindented": lambda m: "\n".join(map(str.strip, traceback(m).splitlines())),
    "wrapped": lambda m: prefixed("[04:05:06] [rank0]: ", textwrap.fill(m, 30)),
    "json": lambda m: json.dumps({"log": traceback(m)}),
    "utf-16": lambda m: traceback(m).encode("utf-16"),
    "utf-16 without a mark": lambda m: traceback(m).encode("utf-16-le"),
    "emptied while open": lambda m: bytes(99) + traceback(m).encode(),
    "notebook": in_ipython,
    "notebook, indented": lambda m: prefixed("    ", in_ipython(m)),
    "repr": lambda m: repr(traceback(m)),
    "json records": lambda m: kaggle_log(traceback(m)),
    "syslog": lambda m: traceback(m).replace("\n", "#012"),
    "one line": lambda m: traceback(as_raised(m)).replace("\n", " "),
    "one line, squeezed": lambda m: " ".join(traceback(as_raised(m), source="raise E(x)").split()),
    "notebook on one line": lambda m: " ".join(in_ipython(as_raised(m)).split()),
}


@pytest.mark.parametrize("pasting", PASTINGS)
def test_the_answer_is_the_same_however_it_is_pasted(pasting):
    answers = [(m, explain(PASTINGS[pasting](m))) for m, *_ in MESSAGES]
    assert [(m, found.resource, found.requested_bytes) for m, found in answers] == MESSAGES


def test_a_terminal_may_break_a_line_anywhere():
    for message, *expected in MESSAGES:
        for width in range(20, 100, 7):
            lines = (message[i : i + width] for i in range(0, len(message), width))
            found = explain(prefixed("[rank1]: ", "\n".join(lines)))
            assert [found.resource, found.requested_bytes] == expected, (message, width)


@pytest.mark.parametrize(
    ("text", "cause", "first_remedy"),
    [
        (traceback(cuda()), "batch", "smaller batch"),
        (cuda(held="30.00 GiB", idle="8.00 GiB"), "fragmentation", "expandable_segments"),
        (cuda(own="9.00 GiB", held="8.00 GiB"), "other_process", "nvidia-smi"),
        (traceback(cuda(), "_init_group"), "model", "earlier model"),
        (cuda(asked="300.00 GiB"), "one_tensor", "broadcast"),
        (traceback(cuda("60.00 GiB"), source="x = x.cuda()"), "data_set", "on the host"),
        ("to run _EagerConst: Dst tensor is not initialized.", "data_set", "on the host"),
        (ENOSPC, "disk_full", "old checkpoints"),
        ("Epoch 3/9\nKilled\n", "killed", "workers"),
    ],
)
def test_causes_are_told_apart(text, cause, first_remedy):
    found = explain(text)
    assert found.cause == cause
    assert first_remedy in found.remedies[0]
    assert ("smaller batch" in str(found)) == (cause in ("batch", "one_tensor"))


@pytest.mark.parametrize(
    ("log", "resource"),
    [
        (f"{cuda()}\nretrying\n{traceback(ENOSPC)}", "disk"),
        ("INFO Unable to initialize backend 'tpu'\n" + traceback("TypeError: no"), None),
        (traceback(cuda()) + traceback("ChildFailedError: Signal 9 (SIGKILL)"), DEVICE),
        ("NCCL WARN Cuda failure 'out of memory'\n" + traceback("DistBackendError: x"), DEVICE),
        (
            "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.0GiB with"
            " freed_by_count=0. The caller indicates that this is not a failure",
            None,
        ),
        ("", None),
    ],
)
def test_the_error_that_ended_a_log_wins(log, resource):
    assert explain(log).resource == resource


@pytest.mark.parametrize(
    "log",
    [
        "    Epoch 1\n    Killed\n",
        kaggle_log("Epoch 1\nKilled\n"),
        json.dumps({"stderr": "Killed"}),
        json.dumps({"log": "Epoch 1\r\nKilled\r\n"}),
        "Epoch 1:  4%|#  | 4/90 [00:09<03:00,  2.1s/it]Killed",
        "4/90 ==== 9s 12ms/stepKilled",
        "**Killed**",
        "Killed: 9",
        "run.sh: line 4:  812 Killed                  python train.py",
        "[1]+  Killed                  python train.py",
        "zsh: killed     python train.py",
        "[1]    812 killed     python train.py",
    ],
)
def test_the_shells_notice_of_a_kill(log):
    found = explain(log)
    assert (found.cause, found.certain) == ("killed", False)


@pytest.mark.parametrize(
    "log", ["Enemies Killed\n", "Killed 3 stale workers", "reward 4 killed 2", '"OOMKilled": false']
)
def test_other_killing_is_no_kill(log):
    assert explain(log).resource is None


@pytest.mark.parametrize(
    "log",
    [
        f"{TIME_LIMIT} Exit code: 137",
        f"CUDA_ERROR_OUT_OF_MEMORY\nEpoch 1\nKilled\n{TIME_LIMIT}",
        "slurmstepd: error: JOB 7 CANCELLED AT 2031-02-03T04:05:06 DUE TO TIME LIMIT ***\n"
        "srun: error: n1: task 0: Killed",
    ],
)
def test_a_time_limit_is_named_and_is_not_memory(log):
    found = explain(log)
    assert (found.resource, found.remedies) == (None, ())
    assert "time limit" in str(found)


def test_a_crash_that_left_a_job_hanging_until_its_time_limit_is_the_cause():
    assert explain(traceback(cuda()) + TIME_LIMIT).resource == DEVICE
    assert explain(f"Detected 1 oom-kill event(s)\n{TIME_LIMIT}").resource == HOST


DRIVER = "RuntimeError: CUDA error: out of memory"
CUBLAS = "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
CONVOLUTION = "UnknownError: Failed to get convolution algorithm."
SEGMENT = "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a (size 4096)"
WRITER = "RuntimeError: PytorchStreamWriter failed writing file data/3: file write failed"


@pytest.mark.parametrize(
    ("earlier", "error", "alone", "together", "words"),
    [
        (
            "Loss.cu:9: block: [0,0,0], thread: [3,0,0] Assertion `t < n` failed.",
            CUBLAS,
            DEVICE,
            None,
            "out of range",
        ),
        (
            "CUDA error: an illegal memory access was encountered",
            CUBLAS,
            DEVICE,
            None,
            "kernel failed",
        ),
        (
            "Loaded runtime CuDNN library: 8.1.0 but source was compiled with: 8.6.0.",
            CONVOLUTION,
            DEVICE,
            None,
            "installation",
        ),
        (
            "NCCL WARN Call to shm_open failed : Permission denied",
            SEGMENT,
            SHARED,
            None,
            "not for lack of room",
        ),
        (
            "NCCL WARN Call to open failed: No such file or directory",
            SEGMENT,
            SHARED,
            None,
            "not for lack of room",
        ),
        (
            "NCCL WARN Call to shm_open failed : Too many open files",
            SEGMENT,
            SHARED,
            "open_files",
            "ulimit",
        ),
        (
            "NCCL WARN Call to posix_fallocate failed : No space left on device",
            SEGMENT,
            SHARED,
            SHARED,
            "4.0 KiB",
        ),
        ("OSError: [Errno 27] File too large", WRITER, "disk", None, "not for lack of room"),
        (
            "RuntimeError: Caught RuntimeError in pin memory thread for device 0.",
            DRIVER,
            DEVICE,
            HOST,
            "pin_memory",
        ),
        (
            "slurmstepd: JOB 7 CANCELLED AT 2031-02-03T04:05:06 DUE TO PREEMPTION",
            "exitcode: -9",
            HOST,
            None,
            "scheduler",
        ),
    ],
)
def test_an_earlier_line_gives_the_real_cause(earlier, error, alone, together, words):
    found = explain(error)
    assert (found.resource, found.certain) == (alone, False)
    assert "probably" in found.summary
    found = explain(f"{earlier}\nstep 9\n{error}")
    assert found.resource == together
    assert words in str(found)


@pytest.mark.parametrize(
    ("error", "source", "cause"),
    [
        (DRIVER, "loss = model(batch)", "batch"),
        (DRIVER, "x = torch.empty(n, pin_memory=True)", "pinned"),
        (DRIVER, "return data.pin_memory(device)", "pinned"),
        (DRIVER, "x = torch.empty(n, pin_memory=False)", "batch"),
        (cuda(), "x = x.pin_memory().cuda()", "batch"),
        (DRIVER, "torch._C._cuda_init()", "other_process"),
        (ENOSPC, "memory = shared_memory.SharedMemory(create=True)", "shm_full"),
        (ENOSPC, "watch = inotify_add_watch(path)", None),
    ],
)
@pytest.mark.parametrize("pasting", [str, lambda text: prefixed("[rank0]: ", text)])
def test_the_failing_call_gives_the_real_cause(error, source, cause, pasting):
    assert explain(pasting(traceback(error, source=source))).cause == cause


def test_a_kernels_fault_does_not_hide_an_allocators_own_words():
    found = explain("device-side assert triggered\n" + traceback(cuda()))
    assert (found.resource, found.certain) == (DEVICE, True)


def test_frames_count_without_the_tracebacks_heading():
    frames = traceback(ENOSPC, source="_multiprocessing.SemLock(").partition("\n")[2]
    assert explain(frames).resource == SHARED


def test_an_error_is_found_wherever_a_long_log_is_cut(monkeypatch):
    monkeypatch.setattr(logs, "_PART", 20_000)
    line = "step 1 loss 0.5\n"
    for lines in range(1215, 1260, 2):
        found = explain(line * lines + traceback(cuda()) + line * 2000)
        assert (found.resource, found.requested_bytes) == (DEVICE, 3 * GIB // 2)
        assert explain(line * lines + traceback("TypeError: no") + line * 2000).resource is None


def test_any_shuffle_of_words_gets_an_answer():
    generator = random.Random(0)
    words = " ".join(traceback(m) for m, *_ in MESSAGES).split(" ")
    for _ in range(300):
        starts = [generator.randrange(len(words)) for _ in range(8)]
        found = explain(" ".join(word for start in starts for word in words[start : start + 9]))
        assert bool(found.remedies) == (found.resource is not None)


def test_an_explanation_pasted_back_is_no_error():
    for cause in ADVICE:
        assert explain(str(Explanation(DEVICE, 5, cause))).resource is None, cause


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match=r"an exception or its text\. Received: None"):
        explain(None)
    with pytest.raises(ValueError, match="at most 256 MiB"):
        explain(bytes(logs.MOST_BYTES + 1))
