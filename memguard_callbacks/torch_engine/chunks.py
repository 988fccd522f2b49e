"""Running an operator on a part of its tensors at a time, so that none has to fit whole.

A result that is too large is born evicted. Whoever reads a part of it computes that part from its
recipe, or fetches it from where it was offloaded.
"""

import functools
import itertools
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch

from memguard_callbacks.aliases import Nest
from memguard_callbacks.torch_engine import policy
from memguard_callbacks.torch_engine.batching_rules import BatchingRule, Labels
from memguard_callbacks.torch_engine.offload import NoRoom, OffloadBuffer
from memguard_callbacks.torch_engine.pager import OutOfRoom, Pager
from memguard_callbacks.torch_engine.splitting import Box, Splitting, Unsplittable, region_of
from memguard_callbacks.torch_engine.storages import Layout, Storage, new_evicted, storage_of
from memguard_callbacks.torch_engine.tape import Call, Claim, Value, View, map_views

MOST_CHUNKS = 1024
"""With more, a step would take so long that stopping serves the user better."""
# Shares of what the step can hold: the largest result that is made whole, the room that is made
# for the chunks, and the largest tensor in a chunk.
_WHOLE_SHARE, _WORKING_SHARE, _CHUNK_SHARE = 1 / 4, 1 / 3, 1 / 16
_LEAST_CHUNK_ON_CPU = 256 << 10
_MOST_CHUNKS_AT_FIRST = 128
_RECENT_CHUNKS = 3
_MOST_VIEWS_KEPT = 1 << 12
_HALVES = (torch.float16, torch.bfloat16)

_Sink = Callable[[Box, torch.Tensor], None]
"""Takes one result of each chunk."""


class _Job(NamedTuple):
    """A call that is split, with the claims on those of its results that are made whole."""

    splitting: Splitting
    views: dict[int, View]
    claims: dict[int, weakref.ref[Claim]]
    module: torch.nn.Module | None


class Chunker:
    """Runs in chunks the operator calls that don't fit whole.

    Args:
        result_views: What each call's results look like. It outlasts the step.

    Attributes:
        most_chunks: No operator is cut finer than this.
        shared: What the waiting calls read. Call `run_waiting` before an operator that doesn't.
    """

    def __init__(self, pager: Pager, result_views: dict[Hashable, dict[int, View]]) -> None:
        self.most_chunks: float = MOST_CHUNKS
        self._pager, self._tape = pager, pager.tape
        self._result_views = result_views
        self._recent: OrderedDict[Hashable, torch.Tensor] = OrderedDict()
        self._splittings: dict[Call, Splitting] = {}
        self._chunk_bytes = 0.0
        self.shared: Value | None = None
        self._waiting: list[_Job] = []
        pager.fill_in_chunks = self.fill

    def split(self, call: Call, module: torch.nn.Module | None) -> list[torch.Tensor | None]:
        """Run a call in chunks, and return its results. The large ones are evicted.

        Raises:
            Unsplittable: It has no batching rule.
            OutOfRoom: Its smallest chunks don't fit. Nothing has been changed.
        """
        splitting, pager, tape = Splitting(call), self._pager, self._tape
        most_whole = self._prepare(call) * _WHOLE_SHARE
        views = self._views_of_results(splitting)
        layouts = {index: view.layout for index, view in views.items()}
        splitting.cut_outermost_first(layouts)
        large = [
            i for i in views if layouts[i].nbytes > most_whole and splitting.has_first_label(i)
        ]
        for index in large:
            splitting.keep_sums_whole(index)
        copies = self._copies_of_unsteady_inputs(call) if large else {}
        recipe = call.with_values({value: claim.value for value, claim in copies.items()})
        results: list[torch.Tensor | None] = [None] * len(call.operator._schema.returns)
        claims: dict[int, Claim] = {}
        for index, (_, layout, device) in views.items():
            value = tape.add_result(storage := new_evicted(device), layout.nbytes, device)
            results[index], value.module, claims[index] = layout.on(storage), module, Claim(value)
            pager.mark_evicted(claims[index])
            tape.set_recipe(value, recipe, index, layout)
        whole = {index: weakref.ref(claims[index]) for index in views if index not in large}
        job = _Job(splitting, views, whole, module)
        values = [claim.value for claim in claims.values()]
        source = None if large else _recomputed_source(call, self._chunk_bytes)
        may_wait = source and self.shared in (None, source)
        if may_wait and all(policy.replay_cost(value) < math.inf for value in values):
            # The next operator may read it too, as the two products in a Linear's backward do.
            for value in values:
                pager.rely_on_recipe(value)
            self.shared = source
            self._waiting.append(job)
            pager.remedies.split[module] = None
        else:
            backups = {i: self._back_up(splitting, i, layouts[i], claims[i]) for i in large}
            self._run_together([job], {i: sink for i, sink in backups.items() if sink})
        return results

    def run_waiting(self) -> None:
        """Run the deferred calls together, so that each chunk of their input is computed once."""
        jobs = self._waiting
        self.forget()
        with suppress(OutOfRoom):  # Then each result is computed when it is needed.
            self._prepare(jobs[0].splitting.call)
            self._run_together(jobs, {})

    def forget(self) -> None:
        self._waiting, self._splittings, self.shared = [], {}, None

    def _run_together(self, jobs: list[_Job], offloaded: dict[int, _Sink]) -> None:
        pager, sweeps, built = self._pager, [], []
        for splitting, views, claims, module in jobs:
            sinks = dict(offloaded)
            for index, reference in claims.items():
                if (claim := reference()) and claim.value.is_evicted and not claim.offloaded:
                    sinks[index] = sink = _Memory(pager, splitting, index, views[index])
                    built.append((claim, sink))
            nbytes = max(view.layout.nbytes for view in views.values())
            sweeps.append(self._chunks(splitting, sinks, nbytes, module))
        self._take_turns(*sweeps)
        for claim, sink in built:
            if claim.value.is_evicted:
                pager.settle(claim, sink.finish())

    def split_in_place(
        self, call: Call, module: torch.nn.Module | None, rule: BatchingRule | None = None
    ) -> None:
        """Run in chunks a call that changes its first argument.

        Args:
            rule: For a random operator, whose chunks then draw one after another.
        """
        pager, tape, (old, layout, _) = self._pager, self._tape, call.args[0]
        Splitting(call, rule)
        most_whole = self._prepare(call) * _WHOLE_SHARE
        if old.is_evicted and old.nbytes > most_whole and layout.fills(old.nbytes):
            splitting = Splitting(call.without_overwritten(), rule)
            splitting.cut_outermost_first({})
            claim = Claim(new := Value(old.nbytes, old.device, True))
            if rule is None:
                tape.set_recipe(new, splitting.call, 0, layout)
            sink = self._back_up(splitting, 0, layout, claim)
            self._take_turns(self._chunks(splitting, {0: sink} if sink else {}, old.nbytes, module))
            tape.add_version(old, new)
            return pager.mark_evicted(claim)
        with pager.holding([old]):
            pager.before_write([old])
        # From here on, the recipes that need the old contents read them from the backup.
        with pager.holding([new := tape.add_version(old)]):
            splitting = Splitting(call.with_values({old: new}), rule)
            splitting.cut_outermost_first({})
            return self._take_turns(
                self._chunks(splitting, {0: lambda *_: None}, 0, module, is_in_place=True)
            )

    def fill(self, value: Value) -> Storage:
        """Compute a whole value from its recipe, in chunks. Raises `OutOfRoom` if it can't."""
        splitting, index, layout = _splitting_of(value)
        sink = _Memory(self._pager, splitting, index, View(None, layout, value.device))
        self._prepare(splitting.call)
        self._take_turns(self._chunks(splitting, {index: sink}, value.nbytes, value.module))
        self._pager.remedies.note_computed(value)
        return sink.finish()

    def offload(self, claim: Claim) -> OffloadBuffer:
        """Return an evicted value's offload buffer, computing it in chunks if there is none."""
        if claim.offloaded is None:
            splitting, index, layout = _splitting_of(value := claim.value)
            splitting.keep_sums_whole(index)
            self._prepare(splitting.call)
            sink = _writing_to(buffer := self._pager.new_buffer(value), splitting, index, layout)
            self._take_turns(self._chunks(splitting, {index: sink}, value.nbytes, value.module))
            claim.offloaded, claim.inputs = buffer, None
        return claim.offloaded

    def _prepare(self, call: Call) -> float:
        """Choose the chunk size for a call, and return the bytes that eviction could free up."""
        devices = {call.device, *(value.device for value in call.values if value.is_evicted)}
        capacities = {device: self._pager.capacity(device) for device in devices}
        least = _LEAST_CHUNK_ON_CPU if call.device.type == "cpu" else 1
        self._chunk_bytes = max(min(capacities.values()) * _CHUNK_SHARE, least)
        return capacities[call.device]

    def _back_up(
        self, splitting: Splitting, index: int, layout: Layout, claim: Claim
    ) -> _Sink | None:
        """Return a sink that offloads a large result, or None if it is to be recomputed."""
        value, pager = claim.value, self._pager
        if policy.replay_cost(value, policy.offload_cost(value)) == math.inf:
            with suppress(NoRoom):
                claim.offloaded = buffer = pager.new_buffer(value)
                return _writing_to(buffer, splitting, index, layout)
            if policy.replay_cost(value) == math.inf:
                raise OutOfRoom
        pager.rely_on_recipe(value)
        pager.remedies.note_computed(value, -1)  # A whole step would have computed it now.
        return None

    def _copies_of_unsteady_inputs(self, call: Call) -> dict[Value, Claim]:
        """Copy the small inputs that other code may change unseen, such as a NumPy batch."""
        unsteady = {value for value in call.values if value.key in self._tape.exposed}
        is_small = sum(self._pager.load(value).nbytes() for value in unsteady) <= self._chunk_bytes
        return {value: self._pager.copy_of(value) for value in unsteady if is_small}

    def _take_turns(self, *sweeps: Iterator[None]) -> None:
        """Run one chunk of each sweep in turn, so that they share what they recompute."""
        try:
            for _ in itertools.zip_longest(*sweeps):
                self._recent.clear()
        finally:
            self._recent.clear()
            self._splittings.clear()

    def _chunks(
        self,
        splitting: Splitting,
        sinks: dict[int, _Sink],
        result_bytes: int,
        module: torch.nn.Module | None,
        is_in_place: bool = False,
    ) -> Iterator[None]:
        """Run a call chunk by chunk into `sinks`, yielding after each. An OOM halves the chunk."""
        call, pager = splitting.call, self._pager
        pager.remedies.split[module] = None
        if not sinks:
            return
        wanted = max(max(result_bytes, _widest_source(call)) / self._chunk_bytes, 2)
        wanted = min(wanted, _MOST_CHUNKS_AT_FIRST)
        pager.make_room(call.device, self._chunk_bytes * _WORKING_SHARE / _CHUNK_SHARE)
        pending, total = [splitting.whole], math.prod(splitting.extents.values())
        while pending:
            chunks = total / math.prod(map(len, (box := pending.pop()).values()))
            halves = _halves(box) if 2 * chunks <= self.most_chunks else []
            if chunks < wanted and halves:
                pending += reversed(halves)
                continue
            try:
                results = self._compute(splitting, box, set(sinks), is_in_place)
            except OutOfRoom:
                if not halves:
                    raise
                pager.spend_patience()
                wanted = 1.25 * chunks
                pending.append(box)
                self._recent.clear()
                continue
            for index, sink in sinks.items():
                pager.attempt(functools.partial(sink, box, results[index]), call.device)
            pager.remedies.chunks = max(pager.remedies.chunks, round(chunks))
            del results
            yield

    def _compute(
        self, splitting: Splitting, box: Box, wanted: set[int], is_in_place: bool = False
    ) -> Nest:
        """Run one chunk of a call. Unless `is_in_place`, it writes only to copies."""
        call, pager = splitting.call, self._pager
        chunk = splitting.arguments(box)
        if "output_mask" in chunk:
            chunk["output_mask"] = [index in wanted for index in range(len(chunk["output_mask"]))]
        with ExitStack() as pins:

            def read(view: View) -> torch.Tensor:
                return self._read(view, pins) if view.value else pager.blank(call, view)

            given = {name: map_views(read, item) for name, item in chunk.items()}
            if call.schema.written and not is_in_place and chunk["self"].value:
                given["self"] = pager.attempt(given["self"].clone, call.device)
            results = pager.attempt(lambda: call.run(given), call.device)
        return results if isinstance(results, tuple) else (results,)

    def _read(self, view: View, pins: ExitStack) -> torch.Tensor:
        """Return a view's elements, loading or recomputing only that part of a large value."""
        value, layout, pager = view.value, view.layout, self._pager
        assert value
        claim = value.claim()
        is_small = value.nbytes <= self._chunk_bytes or 0 in layout.shape
        if not value.is_resident and not is_small and layout.nbytes < value.nbytes:
            assert claim
            if buffer := claim.offloaded:
                distinct = _without_repeats(layout)
                buffer.read(distinct, tensor := pager.allocate(distinct.packed(), value.device))
                return tensor.expand(layout.shape)
            with suppress(Unsplittable):
                return self._computed(value, layout)
            pager.pin(value, pins)
            # Each chunk would replay it whole. Once it is offloaded, it is read in parts.
            value.recipe = claim.inputs = None
        return layout.on(pager.pin(value, pins))

    def _computed(self, value: Value, layout: Layout) -> torch.Tensor:
        assert value.recipe
        call, index, base = value.recipe
        if not base.fills(value.nbytes) or base.dtype.itemsize != layout.dtype.itemsize:
            raise Unsplittable
        if (splitting := self._splittings.get(call)) is None:
            splitting = self._splittings[call] = Splitting(call)
        boxes, view = region_of(base, layout)
        labels: Labels = splitting.rule.output(index) or {}
        dims = {label: labels[label] for label in splitting.extents if label in labels}
        if not dims:
            raise Unsplittable
        key = value, tuple(tuple(box.items()) for box in boxes)
        if (memory := self._recent.get(key)) is None:
            parts = list(self._parts(splitting, index, dims, boxes))
            memory = self._end_to_end(parts, base, value.device)
            self._recent[key] = memory
            self._pager.remedies.note_computed(value, memory.nbytes / value.nbytes)
            while len(self._recent) > _RECENT_CHUNKS:
                self._recent.popitem(last=False)
        return view.on(storage_of(memory))

    def _parts(
        self, splitting: Splitting, index: int, dims: Labels, boxes: list[Box]
    ) -> Iterator[torch.Tensor]:
        for box in boxes:
            part = self._compute(
                splitting, {label: box[dim] for label, dim in dims.items()}, {index}
            )[index]
            for dim in box.keys() - dims.values():  # The rule keeps these whole.
                part = part.narrow(dim, box[dim].start, len(box[dim]))
            yield part

    def _end_to_end(
        self, parts: list[torch.Tensor], base: Layout, device: torch.device
    ) -> torch.Tensor:
        parts = [part.permute(base.order) for part in parts]
        if len(parts) == 1 and parts[0].is_contiguous() and not parts[0].storage_offset():
            return parts[0]
        sizes = [part.numel() for part in parts]
        memory = self._pager.allocate(Layout.dense(base.dtype, (sum(sizes),), [0]), device)
        for place, part in zip(memory.split(sizes), parts, strict=True):
            place.view(part.shape).copy_(part)
        return memory

    def _views_of_results(self, splitting: Splitting) -> dict[int, View]:
        """Return the layouts of a call's whole results, by running one small chunk.

        Only the real kernel shows which dtypes and strides it gives.
        """
        call, known = splitting.call, self._result_views
        if (key := (call.signature(), torch.get_default_dtype())) in known:
            return known[key]
        mask = call.arguments().get("output_mask")
        wanted = {index for index, is_wanted in enumerate(mask or ()) if is_wanted}
        try:
            try:  # With one index of a label, that dimension's stride would show no order.
                results = self._compute(splitting, splitting.first(2), wanted)
            except OutOfRoom:
                results = self._compute(splitting, splitting.first(1), wanted)
        finally:
            self._recent.clear()
        views = {}
        for index, result in enumerate(results):
            if result is not None and (mask is None or index in wanted):
                shape = splitting.whole_shape(index, result.shape)
                layout = Layout.dense(result.dtype, shape, Layout.of(result).order)
                views[index] = View(None, layout, result.device)
        if len(known) > _MOST_VIEWS_KEPT:
            known.clear()
        return known.setdefault(key, views)


def _writing_to(buffer: OffloadBuffer, splitting: Splitting, index: int, layout: Layout) -> _Sink:
    """Return a sink that offloads each chunk of a result."""
    return lambda box, chunk: buffer.write(splitting.place(index, layout, box), chunk)


class _Memory:
    """A sink that builds a whole result on its device."""

    def __init__(self, pager: Pager, splitting: Splitting, index: int, view: View) -> None:
        self._pager, self._view, self._reduced = pager, view, splitting.reduced(index)
        self._combine = None if splitting.rule.output(index) is None else splitting.rule.combine
        layout = view.layout
        is_sum = splitting.rule.combine and not splitting.has_first_label(index)
        if is_sum and layout.dtype in _HALVES:
            layout = layout._replace(dtype=torch.float32)  # Or each chunk would round the sum.
        self._total = pager.allocate(layout, view.device)
        self._place = functools.partial(splitting.place, index, layout)

    def __call__(self, box: Box, chunk: torch.Tensor) -> None:
        part = self._place(box).on(storage_of(self._total))
        if not any(box[label].start for label in self._reduced):
            part.copy_(chunk)
        elif self._combine:
            self._combine(part, chunk)

    def finish(self) -> Storage:
        _, layout, device = self._view
        if self._total.dtype == layout.dtype:
            return storage_of(self._total)
        return storage_of(self._pager.allocate(layout, device).copy_(self._total))


def _splitting_of(value: Value) -> tuple[Splitting, int, Layout]:
    """Return how a value's recipe is cut and which result it is, or raise `OutOfRoom`."""
    assert value.recipe
    call, index, layout = value.recipe
    with suppress(Unsplittable):
        (splitting := Splitting(call)).cut_outermost_first({index: layout})
        if layout.fills(value.nbytes):
            return splitting, index, layout
    raise OutOfRoom


def _halves(box: Box) -> list[Box]:
    for label, indices in box.items():
        if (half := (len(indices) + 1) // 2) < len(indices):
            return [box | {label: indices[:half]}, box | {label: indices[half:]}]
    return []


def _recomputed_source(call: Call, least_bytes: float) -> Value | None:
    """Return a call's largest input, if each of its chunks has to be computed to be read."""
    value = max(call.values, key=lambda value: value.nbytes, default=None)
    claim = value.claim() if value and not value.is_resident else None
    return value if claim and not claim.offloaded and claim.value.nbytes > least_bytes else None


def _widest_source(call: Call) -> int:
    """Return the size of the largest value of which the call's chunks will read parts."""
    pending, seen = list(call.values), set()
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            if not value.is_resident and (claim := value.claim()) and claim.inputs:
                pending += [inner.value for inner in claim.inputs]
    return max((value.nbytes for value in seen if value.is_evictable), default=0)


def _without_repeats(layout: Layout) -> Layout:
    shape = (size if step else 1 for size, step in zip(layout.shape, layout.stride, strict=True))
    return layout._replace(shape=tuple(shape))
