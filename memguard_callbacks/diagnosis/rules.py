"""What the frameworks, their libraries and the kernel say when something runs out."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from memguard_callbacks.diagnosis.pasted import KILLED

DEVICE, HOST, SHARED = "device_memory", "host_memory", "shared_memory"
DISK, FILES, TPU = "disk", "open_files", "tpu"

_LAST_MATCHES = 100
# An escape, a set, a count, or a group with none of these inside.
_GROUP = rb"\\.|\[[^\]]*\]|\{[\d,]+\}|\([^()\\\[{]*\)"


class Rule:
    """Patterns are lower case, with `|` only inside groups. Their spaces are only for reading.

    Args:
        certain: False for words that other faults can produce too. Any certain rule beats them.
        refused: The words are those of an allocator that has refused a request.
    """

    def __init__(
        self,
        resource: str | None,
        cause: str | None,
        *patterns: str,
        certain: bool = True,
        refused: bool = False,
    ) -> None:
        self.resource, self.cause, self.certain, self.refused = resource, cause, certain, refused
        squashed = [pattern.replace(" ", "").encode() for pattern in patterns]
        self._patterns = {pattern: _fixed_words(pattern) for pattern in squashed}

    def matches(self, words: bytes) -> Iterator[re.Match[bytes]]:
        for pattern, needed in self._patterns.items():
            # Much faster than the pattern, which then needs no compiling.
            if all(word in words for word in needed):
                yield from deque(re.finditer(pattern, words), maxlen=_LAST_MATCHES)


def _fixed_words(pattern: bytes) -> list[bytes]:
    """The stretches of plain text that every match contains, longest first."""
    while re.search(_GROUP, pattern):
        pattern = re.sub(_GROUP, b"\0", pattern)
    words = re.split(rb"[\0.+*?]", re.sub(rb"[^\0]\?", b"\0", pattern))
    return sorted((word for word in words if len(word) > 2), key=len, reverse=True)


_NO_SPACE = "no space left on device"

# Where two rules match the same words, the earlier one has them.
RULES = (
    # Look-alikes.
    Rule(
        None,
        None,
        r"ran out of memory trying to allocate .{0,120}? this is not a failure",
        r"inotify .{0,80}? " + _NO_SPACE,
        r"inotify .{0,80}? too many open files",
        r"status: [2-9], message: could not create a",  # oneDNN's "out of memory" is status 1
        r"no such file or directory: '[^']{0,300}'",
        r"permission denied: '[^']{0,300}'",
        r"unable to open shared memory object <[^>]{0,80}> in read-write mode: (no such|permis)",
        r"file write failed .{0,400}? errno = (?!28,|122,|69,)\d+,",
        r"unable to extend file properly, errno = (?!28,|122,|69,)\d+,",
    ),
    Rule(
        SHARED,
        "shm_full",
        r"unable to (write to|resize) file </torch_[^>]{0,80}> (.{0,30}? no space left on device)?",
        r"unable to allocate shared memory\(shm\) (.{0,100}? no space left on device)?",
        r"error while (creating|attaching to) shared memory segment",
        r"/dev/shm .{0,160}? no space left on device",
        _NO_SPACE + r" (\(28\))? :? ['\"]? /(dev/shm|psm_)",
        r"workers are out of shared memory",
        r"caused by insufficient shared memory",
    ),
    Rule(SHARED, "shm_full", r"is killed by signal: bus error", certain=False),
    Rule(DISK, "quota", r"disk quota exceeded", r"disc quota exceeded"),
    Rule(
        DISK,
        "disk_full",
        _NO_SPACE,
        r"not enough space on the disk",
        r"not enough (free)? disk space",
        r"database or disk is full",
    ),
    Rule(
        DISK,
        "write_failed",
        r"pytorchstreamwriter failed writing file",
        r"inline_container\.cc:\d+\] \. unexpected pos \d",
        r"unable to extend file properly",
        r"\.tempstate\d+ (\[\[|\[op:)",  # TensorFlow's saver, when it gives only the path
        certain=False,
    ),
    Rule(FILES, "descriptors", r"too many open files", r"received 0 items of ancdata"),
    Rule(
        FILES,
        "descriptors",
        r"unable to open shared memory object <",
        r"could not duplicate a shared memory file descriptor",
        certain=False,
    ),
    Rule(
        HOST,
        "host_allocation",
        r"defaultcpuallocator: (can't allocate|not enough) memory",
        r"not enough memory: you tried to allocate",
        r"std::bad_alloc",
        r"oom when allocating .{0,300}? by allocator (cpu|mklcpu|\w{0,8}host)",
        r"oom when allocating [^/]{0,200} /job:.{0,60}?/device:cpu",
        r"allocator \((cpu|mklcpu|\w{0,8}host\w{0,8})\) ran out of memory",
        r"device:cpu:\d+\}\} (failed to allocate memory|out of memory while trying to allocate)",
        r"out of memory while trying to allocate .{0,30}? with allocator (cpu|mklcpu|\w{0,8}host)",
        r"out of memory allocating \d+ bytes",  # XLA's CPU client
        r"failed to allocate (.{0,50}? of)? (pinned)? host memory",
        r"could not allocate pinned host memory",
        r"arrowmemoryerror: (m|re)alloc of size",
        refused=True,
    ),
    Rule(
        HOST,
        "host_array",
        r"unable to allocate ([\d.]+ \w{1,5} for an)? array with shape",
        refused=True,
    ),
    Rule(
        HOST,
        "killed",
        r"is killed by signal: killed",
        r"out of memory: kill(ed)? process \d",
        r"oom[-_]kill (event|:constraint)",
        r"oomkilled (?!\"?:false)",
        r"tried to allocate more memory than is available",  # Kaggle
        r"crashed after using all available ram",  # Colab
        r"killed due to (the node running low on memory|memory pressure)",  # Ray
    ),
    Rule(
        DEVICE,
        "data_set",
        r"_eagerconst: dst tensor is not initialized",
        refused=True,
    ),
    Rule(
        DEVICE,
        None,  # Worked out from the figures and the frames.
        r"outofmemoryerror: (out of memory allocating|allocation on device)",  # CuPy, async CUDA
        r"out of memory\. tried to allocate",
        r"cuda (runtime|driver)? (error|failure)? (\(?2\)?)? :? '? out of memory",
        r"hip (error:)? out of memory",
        r"xpu out of memory",
        r"mps backend out of memory",
        r"cuda_error_out_of_memory",
        r"cudaerrormemoryallocation",
        r"hiperroroutofmemory",
        r"_error_out_of_device_memory",
        r"_status_(alloc_failed|internal_error_device_allocation_failed)",
        r"cufft_alloc_failed",
        r"failed to cuda (calloc|malloc)",
        r"oom when allocating (temporary)? tensor",
        r"failed to allocate memory (\[op:|\[\[)",
        r"dst tensor is not initialized",
        r"sameworkerrecvdone unable to allocate output tensor",
        r"out of memory while trying to allocate",
        r"failed to allocate request for .{0,50}? on device",
        r"ran out of memory (in memory space (hbm|vmem|smem)|on hbm|trying to allocate)",
        r"attempting to (reserve|allocate) [\d.]+ .{0,40}? that was not possible",
        r"resource_exhausted: (out of memory|allocation \(size=\d+\) would exceed memory)",
        r"exceeded hbm capacity",
        refused=True,
    ),
    Rule(
        DEVICE,
        None,
        r"unable to find a valid cudnn algorithm",  # None had room for its workspace.
        r"torch\.(cuda\.)?outofmemoryerror",
        r"resourceexhaustederror: .{0,200}? failed to allocate memory",
        certain=False,
        refused=True,
    ),
    Rule(
        HOST,
        "host_allocation",
        r"could not create a (primitive|memory) (?!descriptor|for a)",  # oneDNN
        r"cannot allocate memory (?!in static tls)",
        r"memoryerror (?<!outofmemoryerror)",
        r"the paging file is too small",
        certain=False,
        refused=True,
    ),
    Rule(
        HOST,
        "killed",
        KILLED.decode(),
        r"signal 9 \(sigkill\)",
        r"terminated with signal sigkill",
        r"died with <signals\.sigkill",
        r"sigkill\(-9\)",
        r"exit (code|status) :? 137",
        r"exited with (exit)? code 137",
        certain=False,
    ),
    Rule(TPU, "tpu_unnamed", r"please provide a tpu name"),
    Rule(TPU, "tpu_unsupported", r"registered to support op '(configuredistributedtpu|tpu)"),
    Rule(
        TPU,
        "tpu_busy",
        r"tpu is already in use",
        r"libtpu\.so (is)? already in use",
        r"/dev/(accel|vfio/)\d+ .{0,40}? (device or resource busy|operation not permitted)",
        r"libtpu multi-process lockfile",
    ),
    Rule(TPU, "tpu_library", r"failed to open .{0,200}? libtpu\.so", r"libtpu version"),
    Rule(TPU, "tpu_addresses", r"slice_builder_worker_addresses specified"),
    Rule(
        TPU,
        "tpu_absent",
        r"no tpu devices were found",
        r"could not connect to a tpu",
        r"the tpu could not be restarted",
        r"no (jellyfish|tpu) devices? found",
        r"unable to initialize backend 'tpu'",
        r"backend 'tpu' failed to initialize",
        r"tpu initialization failed",
        r"failed to (connect to|initialize) (the)? tpu",
        r"could not lookup tpu metadata",
        r"tpus not found in the cluster",
        r"xlaaccelerator`? can not run on your system",
        certain=False,
    ),
)

# Python's exceptions for mistakes. Allocators raise none of them, but for XLA's ValueError.
_MISTAKE = (
    rb"(value|key|type|index|name|attribute|assertion|notimplemented)error:"
    rb"((?!error|exhausted|traceback).){0,80}$"
)


@dataclass(frozen=True)
class Hit:
    rule: Rule
    start: int
    end: int


def hits_in(words: bytes) -> list[Hit]:
    """Every place where `words` name a resource, in order."""
    hits = []
    taken = bytearray(len(words))
    for rule in RULES:
        for match in rule.matches(words):
            start, end = match.span()
            if taken.find(1, start, end) < 0:
                taken[start:end] = b"\1" * (end - start)
                if rule.resource and not (rule.refused and _in_a_mistake(words, start)):
                    hits.append(Hit(rule, start, end))
    return sorted(hits, key=lambda hit: hit.start)


def _in_a_mistake(words: bytes, start: int) -> bool:
    if words.startswith((b"resource_exhausted", b"memoryerror"), start):
        return False
    return re.search(_MISTAKE, words[max(start - 110, 0) : start]) is not None
