"""The sizes that an error states, and what they show of why a device's memory ran out."""

import math
import re

from memguard_callbacks.sizes import GIB, format_size

# Allocators count in powers of 1024, whether they write G, GB or GiB.
_SIZE = rb"(\d{1,20}(?:\.\d{0,9})?)(b|[kmgtp]|e(?=i?b))(?:i?b|ytes)?"

_REQUEST = (
    rb"(?:allocate|allocating|allocationof|reserve|alloc|requestfor|mmap|\(size=?|ofsize:?"
    rb"|requested:|tensorwith|buffersize:)"
    rb"(?:" + _SIZE + rb"(?:\((?:roundedto)?(\d{1,20})b?(?:ytes)?\))?|(\d{1,20})(?:\)|failed|$))"
)
_NAMED_TYPES = {b"bool": 1, b"half": 2, b"float": 4, b"double": 8}
_TYPE = rb"(?:u?int|b?float|complex)(8|16|32|64|128)|(bool|half|float|double)"
_ARRAY = rb"shape[\[(]([\d,]{0,200})[\])]and(?:data)?type(?:" + _TYPE + rb")"

# What a CUDA context and its libraries may hold outside torch's own count.
_CONTEXT = GIB

# Functions that create weights or optimizer state, or move them to the device.
_MODEL_FRAME = (
    r"\bin (?:\w+\.)?(_apply|_init_group|add_weight|add_variable\w*|_create_slots|load_state_dict"
    r"|reset_parameters|from_pretrained|model_to_device|_multi_tensor_\w+|_single_tensor_\w+)\b"
)
_INITIALIZER_OP = rb"\[op:(stateless)?(randomuniform|truncatednormal|randomnormal)"
_DATA_SET_FRAME = r"\bin (?:\w+\.)?(from_tensor_slices|from_tensors)\b"
_COPY = r"\.(to|cuda)\(|\b(device_put|convert_to_tensor|as_tensor|jnp\.(as)?array)\b"


def requested_bytes(words: bytes) -> int | None:
    """Read the size of the failed request from words that begin where the error does."""
    words = words[:400]
    # A shape gives the exact figure, where the message's own is rounded.
    if array := re.search(_ARRAY, words):
        shape, bits, name = array.groups()
        item = int(bits) // 8 if bits else _NAMED_TYPES[name]
        return math.prod(map(int, re.findall(rb"\d+", shape))) * item
    if request := re.search(_REQUEST, words.replace(b",", b"")):
        number, unit, exact, bare = request.groups()
        return int(exact or bare) if exact or bare else _bytes(number, unit)
    return None


def _stated(words: bytes, *phrases: str) -> int | None:
    """Read the size that stands for "{}" in the first of the phrases to be found."""
    for phrase in phrases:
        if match := re.search(phrase.replace(" ", "").encode().replace(b"{}", _SIZE), words):
            return _bytes(*match.groups())
    return None


def _bytes(number: bytes, unit: bytes) -> int:
    return round(float(number) * 1024 ** b"bkmgtpe".index(unit))


def device_cause(words: bytes, frames: str, requested: int | None) -> tuple[str, str]:
    """Name the cause, and give the figures behind it as a sentence where there are any."""
    total = _stated(words, "total capaci?ty of {}", "{} total capacity", "of {} hbm")
    free = _stated(words, "of which {} is free", ";{} free", "there are {} free")
    allocated, idle = _allocated(words), idle_bytes(words)

    if total and requested and requested > total:
        cause = "data_set" if _is_a_copy(frames) else "one_tensor"
        return cause, f"The whole device has {format_size(total)}."
    if total and free is not None and allocated is not None:
        own = _stated(words, "this process has {}") or allocated + idle + _CONTEXT
        others = total - free - own
        if others >= total / 4 and others + free >= (requested or 0):
            return "other_process", f"They hold {format_size(others)} of {format_size(total)}."
    # Some memory is always idle; it is the cause only where there is much of it.
    if total and idle and requested and idle >= max(requested, _much(total, requested)):
        return "fragmentation", f"{format_size(idle)} is reserved but unused."
    if re.search(_MODEL_FRAME, frames) or re.search(_INITIALIZER_OP, words):
        return "model", ""
    if re.search(_DATA_SET_FRAME, frames):
        return "data_set", ""
    if total and requested and requested >= total / 4 and _is_a_copy(frames):
        return "data_set", ""
    arguments = _stated(words, "parameter allocation: {}", "arguments {}")
    needed = total or _stated(words, "total allocation: {}")
    if arguments and needed and arguments >= 0.75 * needed:
        return "model", f"Weights, optimizer state and inputs take {format_size(arguments)}."
    return "batch", ""


def idle_bytes(words: bytes) -> int:
    """Read how much torch's allocator had reserved and was not using. Return 0 if unknown."""
    allocated, reserved = _allocated(words), _stated(words, "{} reserved in total")
    if allocated is not None and reserved:
        return max(reserved - allocated, 0)
    return _stated(words, "{} is reserved by pytorch but unallocated", ";{} cached") or 0


def _allocated(words: bytes) -> int | None:
    return _stated(words, "{} is allocated by pytorch", "{} already allocated")


def _much(total: int, requested: int) -> float:
    return min(total / 10, max(total / 25, 2 * requested))


def _is_a_copy(frames: str) -> bool:
    innermost = re.split(r'File "|-> \d', frames)[-1]
    return re.search(_COPY, innermost) is not None
