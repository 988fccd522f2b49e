"""Keeping the logits that an evaluation gathers off the device, and in a file if need be.

The trainer joins each batch to all the earlier ones, which takes their memory twice. It is left
alone for as long as that fits.
"""

import math
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from transformers.trainer_pt_utils import EvalLoopContainer, nested_numpify

from memguard_callbacks import nests
from memguard_callbacks.aliases import Nest, Phase
from memguard_callbacks.frameworks.torch import free_memory
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.probes.heap import trim_heap
from memguard_callbacks.probes.host import available
from memguard_callbacks.recovery.errors import empty_device_cache, oom_resource_of, release
from memguard_callbacks.recovery.host_limit import HostLimit
from memguard_callbacks.run import Run
from memguard_callbacks.sizes import MIB, format_size
from memguard_callbacks.torch_engine.offload import HOST_MEMORY, NoRoom, Offloader
from memguard_callbacks.torch_engine.storages import CPU, Layout

# The next step needs some copies of its logits, beside the join's copy of all that is gathered.
_COPIES_OF_ALL, _COPIES_OF_A_BATCH = 1.25, 4
# With less than this, memory is not what these are short of, and reading it would cost time.
_LEAST_BYTES = MIB
_CHUNK_BYTES = 8 * MIB


class GatheredLogits:
    """Stands behind the `EvalLoopContainer`s of one run."""

    def __init__(self, run: Run, phase: Phase) -> None:
        self._run, self._phase = run, phase
        self._limit = HostLimit(run.settings.host_limit)
        self._offloader = Offloader(run.settings.spill_dir)
        self._sizes = weakref.WeakKeyDictionary[EvalLoopContainer, int]()
        self._offloaded = weakref.WeakKeyDictionary[EvalLoopContainer, list[Nest]]()
        self._place, self._resource = HOST_MEMORY, "host_memory"
        for name in ("add", "to_cpu_and_numpy", "get_arrays"):
            around = getattr(self, f"_{name}")
            run.cleanup.enter_context(patch(EvalLoopContainer, name, around, this_thread=True))

    def held(self) -> list[Nest]:
        """List what has been gathered so far, wherever it is."""
        own = (part for each in self._sizes for part in (each.tensors, each.arrays))
        return [part for part in own if part is not None] + [*self._offloaded.values()]

    def _add(self, original: Function, container: EvalLoopContainer, tensors: Nest) -> None:
        leaves = [leaf for _, leaf in nests.leaves(tensors)]
        if not leaves or not all(type(leaf) is torch.Tensor for leaf in leaves):
            self._sizes[container] = -math.inf  # type: ignore[assignment]
            return original(container, tensors)
        batch = sum(leaf.nbytes for leaf in leaves)
        size = self._sizes[container] = self._sizes.get(container, 0) + batch
        if container not in self._offloaded:
            has_moved = container.arrays is not None  # By `eval_accumulation_steps`.
            is_joined = container.do_nested_concat
            wanted = _COPIES_OF_ALL * size * is_joined + _COPIES_OF_A_BATCH * batch
            is_short = size > batch and self._lacks(wanted, CPU if has_moved else leaves[0].device)
            if not is_short and self._has_fitted(container, original, tensors):
                return None
        return self._offload(container, [tensors])

    def _to_cpu_and_numpy(self, original: Function, container: EvalLoopContainer) -> None:
        if container in self._offloaded or container.tensors is None:
            return
        size, (_, first) = self._sizes.get(container, 0), next(nests.leaves(container.tensors))
        is_copied = container.arrays is not None or not getattr(first, "is_cpu", True)
        is_short = is_copied and self._lacks(_COPIES_OF_ALL * size, CPU)
        if is_short or not self._has_fitted(container, original):
            self._offload(container, [])

    def _get_arrays(self, original: Function, container: EvalLoopContainer) -> Nest:
        arrays = original(container)
        if (batches := self._offloaded.pop(container, None)) is None:
            return arrays
        if container.do_nested_concat:
            columns = zip(*([x for _, x in nests.leaves(batch)] for batch in batches), strict=True)
            joined = (self._joined(column, container.padding_index) for column in columns)
            batches = nests.mapped(lambda _: next(joined), batches[0])
        size, place = self._sizes[container], self._place
        where = place if place == HOST_MEMORY else f"a file in {place}"
        message = (
            f"the logits that the evaluation gathers ({format_size(size)}) don't fit in"
            f" {self._resource.replace('_', ' ')}, so they wait in {where}. The results are the"
            " same. To gather less, give the Trainer a preprocess_logits_for_metrics."
        )
        details = {"phase": self._phase, "resource": self._resource, "bytes": size, "place": place}
        self._run.record_once("logits", "offload", message, **details)
        return batches

    def _lacks(self, wanted: float, device: torch.device) -> bool:
        """Return whether a device has less room than that, and if so note which memory it is."""
        if wanted < _LEAST_BYTES or not self._run.settings.retry_oom:
            return False
        is_short = wanted > (self._host_room() if device == CPU else free_memory(device, wanted))
        if is_short:
            self._resource = "host_memory" if device == CPU else "device_memory"
        return is_short

    def _has_fitted(self, container: EvalLoopContainer, method: Function, *args: Nest) -> bool:
        """Call one of the container's own methods, which change nothing if they run out."""
        try:
            method(container, *args)
        except Exception as error:
            resource = self._run.settings.retry_oom and oom_resource_of(error)
            if not resource or self._sizes.get(container, -1) < 0:
                raise
            self._resource = resource
            release(error)
            return False
        return True

    def _offload(self, container: EvalLoopContainer, batches: list[Nest]) -> None:
        """Take over what the container has, and then these batches, as NumPy arrays."""
        earlier = [part for part in (container.arrays, container.tensors) if part is not None]
        if not container.do_nested_concat:
            earlier = [batch for part in earlier for batch in part]
        stored = [nests.mapped(self._stored, batch) for batch in (*earlier, *batches)]
        self._offloaded.setdefault(container, []).extend(stored)
        if earlier:
            container.arrays = container.tensors = earlier = None  # type: ignore[assignment]
            trim_heap()
            empty_device_cache()

    def _stored(self, source: torch.Tensor | np.ndarray) -> np.ndarray:
        """Copy a tensor off its device some rows at a time, in the type that NumPy is to get."""
        tensor = torch.as_tensor(source)
        array = self._new_array(tensor.shape, nested_numpify(tensor.new_empty(0)).dtype)
        rows, target = torch.atleast_1d(tensor), np.atleast_1d(array)
        step = max(_CHUNK_BYTES * len(rows) // max(array.nbytes, 1), 1)
        for start in range(0, len(rows), step):
            target[start : start + step] = nested_numpify(rows[start : start + step])
        return array

    def _joined(self, parts: Sequence[np.ndarray], padding: int) -> np.ndarray:
        """Join arrays as `nested_concat` does, which pads their second axis to the longest."""
        if len(parts) == 1:
            return parts[0]
        parts = [np.atleast_1d(part) for part in parts]
        longest = max(part.shape[1:2] for part in parts)
        shape = sum(map(len, parts)), *longest, *parts[0].shape[2:]
        joined, start = self._new_array(shape, np.result_type(*{p.dtype for p in parts})), 0
        for part in parts:
            rows, start = joined[start : start + len(part)], start + len(part)
            if part.shape[1:2] != longest:
                rows[:, part.shape[1] :], rows = padding, rows[:, : part.shape[1]]
            rows[...] = part.reshape(rows.shape)  # It raises where the trainer's own join would.
        return joined

    def _new_array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        """Make an array in host memory while most of that is free, and otherwise in a file."""
        nbytes = math.prod(shape) * dtype.itemsize
        # The joined copy and the user's metrics need room too.
        is_roomy = self._host_room() > 3 * sum(max(size, 0) for size in self._sizes.values())
        if nbytes >= _LEAST_BYTES / 16 and not is_roomy:
            with suppress(NoRoom):
                buffer = self._offloader.allocate(nbytes, CPU)
                self._place = buffer.place
                return buffer.on_host(Layout.of_bytes(nbytes)).numpy().view(dtype).reshape(shape)
        return np.empty(shape, dtype)

    def _host_room(self) -> float:
        return min(available(), self._limit.headroom())
