"""What is still evicted when a step has ended. Only an open watch can load such a tensor."""

import gc
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress

import torch

from memguard_callbacks.torch_engine.offload import NoRoom
from memguard_callbacks.torch_engine.pager import OutOfRoom
from memguard_callbacks.torch_engine.storages import Layout
from memguard_callbacks.torch_engine.tape import Claim
from memguard_callbacks.torch_engine.watch import Watch


def load_leftovers(watch: Watch) -> bool:
    """Load all evicted tensors if they fit, and return whether none is left evicted."""
    evicted = watch.tape.evicted
    if evicted:
        watch.tape.forget_the_dead()
    if evicted and not _all_would_fit(watch):
        gc.collect(1)
    if evicted and _all_would_fit(watch):
        with watch.in_engine():
            watch.pager.load_all()
    return not evicted


def move_to_host(watch: Watch, tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Make CPU tensors of the evicted ones among these, in host memory or over a file.

    Returns:
        Those that were moved.
    """
    moved = []
    with watch.in_engine():
        for tensor in tensors:
            if claim := _claim_of(watch, tensor):
                with suppress(OutOfRoom, NoRoom):
                    buffer = watch.executor.chunker.offload(claim)
                    with torch._C._InferenceMode(tensor.is_inference()):
                        tensor.data = buffer.on_host(Layout.of(tensor))
                    moved.append(tensor)
    return moved


def close(watch: Watch, has_failed: bool = False) -> None:
    """Close a watch, and leave no tensor without memory: reading one would crash the process.

    What doesn't fit on its device moves to the host. After a failed step, a tensor that would have
    to be computed for that is emptied instead.
    """
    try:
        if not watch.is_off and not load_leftovers(watch):
            gc.collect()
            _load_smallest(watch)
            tensors = _evicted_tensors(watch)
            kept = (t for t in tensors if not has_failed or _is_offloaded(watch, t))
            move_to_host(watch, kept)
            with watch.in_engine():
                for tensor in (t for t in tensors if _claim_of(watch, t)):
                    with torch._C._InferenceMode(tensor.is_inference()):
                        tensor.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    finally:
        watch.close()


def _all_would_fit(watch: Watch) -> bool:
    sizes: Counter[torch.device] = Counter()
    for claim in list(watch.tape.evicted.values()):
        sizes[claim.value.device] += claim.value.nbytes
    return all(watch.pager.has_room_to_spare(device, size) for device, size in sizes.items())


def _load_smallest(watch: Watch) -> None:
    pager = watch.pager
    with watch.in_engine(), ExitStack() as pins:
        live = [value for value in list(watch.tape.values.values()) if not value.is_temporary]
        for value in sorted(live, key=lambda value: value.nbytes):
            fits = value.is_resident or pager.has_room_to_spare(value.device, value.nbytes)
            if fits and value.storage() is not None:
                with suppress(OutOfRoom):
                    pager.pin(value, pins)


def _evicted_tensors(watch: Watch) -> list[torch.Tensor]:
    """Find the evicted tensors through the GC, which sees even those that only a graph holds."""
    if not watch.tape.evicted:
        return []
    try:
        objects = gc.get_objects()
    except MemoryError:  # This makes no long list, but older releases hide some tensors from it.
        objects = gc.get_referrers(*_with_subclasses(torch.Tensor))
    with watch.in_engine():
        return [x for x in objects if issubclass(type(x), torch.Tensor) and _claim_of(watch, x)]


def _with_subclasses(kind: type) -> list[type]:
    return sum(map(_with_subclasses, kind.__subclasses__()), [kind])


def _claim_of(watch: Watch, tensor: torch.Tensor) -> Claim | None:
    value = watch.tape.value_of(tensor)
    return watch.tape.evicted.get(value.key) if value else None


def _is_offloaded(watch: Watch, tensor: torch.Tensor) -> bool:
    return bool((claim := _claim_of(watch, tensor)) and claim.offloaded)
