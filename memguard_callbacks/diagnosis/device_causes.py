"""Why a device's memory ran out, from the allocator's figures and from where it happened."""

import re

from memguard_callbacks.diagnosis.amounts import stated
from memguard_callbacks.sizes import GIB, format_size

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


def device_cause(words: bytes, frames: str, requested: int | None) -> tuple[str, str]:
    """The cause's name, and the figures behind it as a sentence where there are any."""
    total = stated(words, "total capaci?ty of {}", "{} total capacity", "of {} hbm")
    free = stated(words, "of which {} is free", ";{} free", "there are {} free")
    allocated = stated(words, "{} is allocated by pytorch", "{} already allocated")
    idle = stated(words, "{} is reserved by pytorch but unallocated", ";{} cached")
    if allocated is not None and (reserved := stated(words, "{} reserved in total")):
        idle = reserved - allocated

    if total and requested and requested > total:
        cause = "data_set" if _is_a_copy(frames) else "one_tensor"
        return cause, f"The whole device has {format_size(total)}."
    if total and free is not None and allocated is not None:
        own = stated(words, "this process has {}") or allocated + (idle or 0) + _CONTEXT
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
    arguments = stated(words, "parameter allocation: {}", "arguments {}")
    needed = total or stated(words, "total allocation: {}")
    if arguments and needed and arguments >= 0.75 * needed:
        return "model", f"Weights, optimizer state and inputs take {format_size(arguments)}."
    return "batch", ""


def _much(total: int, requested: int) -> float:
    return min(total / 10, max(total / 25, 2 * requested))


def _is_a_copy(frames: str) -> bool:
    innermost = re.split(r'File "|-> \d', frames)[-1]
    return re.search(_COPY, innermost) is not None
