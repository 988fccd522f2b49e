"""Gives back the memory that nothing needs: garbage, holes in the heap, and caches."""

from collections.abc import Callable

from memguard_callbacks.events import contained
from memguard_callbacks.frameworks import jax, loaded, torch
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.probes.heap import collect_garbage, trim_heap
from memguard_callbacks.probes.process_memory import own_memory
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB, format_size

_LEAST_WORTH_FREEING = 16 * MIB
_REST_SECONDS = 600
_EVENTS = 10
_MANY_PROGRAMS = 16


class Relief:
    """One for each run. Call it only between steps, on the training thread: finalisers run."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._recorded = 0
        self._rest_until = 0.0
        self._programs: int | None = None

    def note_warmed_up(self) -> None:
        if self._run.backend == "jax":
            self._programs = jax.compiled_programs()

    @property
    def is_resting(self) -> bool:
        """It has lately been tried near the limit, in vain."""
        return self._run.clock.monotonic() < self._rest_until

    def relieve(self, room: int | None = None, on_device: bool = False) -> int:
        """The bytes that came back. Given the `room` left, it says so even if none did."""
        parts = {"garbage": self._freed_by(_collect, on_device)}
        parts["caches"] = self._freed_by(self._drop_caches, on_device)
        freed = sum(parts.values())
        has_helped = freed >= _LEAST_WORTH_FREEING
        if has_helped or room is not None:
            self._record(parts, has_helped, room, on_device)
            self._rest_until = 0 if has_helped else self._run.clock.monotonic() + _REST_SECONDS
        return freed

    def _freed_by(self, action: Callable[[], None], on_device: bool) -> int:
        before = self._in_use(on_device)
        with contained("freeing memory"):
            action()
        return max(before - self._in_use(on_device), 0)

    def _in_use(self, on_device: bool) -> int:
        if on_device:
            return sum(device.used for device in device_memory(self._run.backend))
        return own_memory().held

    def _drop_caches(self) -> None:
        torch.empty_host_cache()
        if pyarrow := loaded("pyarrow"):
            pyarrow.default_memory_pool().release_unused()
        # Compiling the step again takes memory too, so only where it keeps being compiled anyway.
        if self._programs is not None and jax.compiled_programs() > self._programs + _MANY_PROGRAMS:
            jax.clear_caches()
            _collect()

    def _record(
        self, parts: dict[str, int], has_helped: bool, room: int | None, on_device: bool
    ) -> None:
        self._recorded += 1
        if self._recorded > _EVENTS:
            return
        freed, memory = sum(parts.values()), "device" if on_device else "host"
        why = "kept growing" if room is None else f"was down to {format_size(room)}"
        message = (
            f"{memory.capitalize()} memory {why}. Collecting garbage, trimming the heap and"
            f" dropping caches gave back {'' if has_helped else 'only '}{format_size(freed)}."
        )
        self._run.log.record(
            "relief",
            message + (" This is repeated as needed." if has_helped else ""),
            quiet=not (has_helped and self._run.is_first("relief")),
            resource=f"{memory}_memory",
            freed_bytes=freed,
            cache_bytes=parts["caches"],
            host_available=room,
            step=self._run.step,
        )


def _collect() -> None:
    collect_garbage()
    trim_heap()
