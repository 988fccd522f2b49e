"""Running one operator of a watched step: whole if it can be made to fit, and else in chunks."""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import islice
from types import FrameType

import torch

from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import log_errors
from memguard_callbacks.sizes import format_size
from memguard_callbacks.torch_engine import policy
from memguard_callbacks.torch_engine.batching_rules import RULES, elementwise
from memguard_callbacks.torch_engine.chunks import Chunker
from memguard_callbacks.torch_engine.decompositions import DECOMPOSITIONS, decomposition_for
from memguard_callbacks.torch_engine.operators import (
    Arguments,
    Operator,
    Schema,
    tensors_of,
    unwatched,
)
from memguard_callbacks.torch_engine.pager import (
    LEAST_ON_CPU,
    MACHINE_MARGIN,
    PATIENCE,
    MustBeWhole,
    OutOfRoom,
    Pager,
)
from memguard_callbacks.torch_engine.splitting import Unsplittable
from memguard_callbacks.torch_engine.storages import CPU, Layout, storage_of
from memguard_callbacks.torch_engine.tape import Call, GeneratorState, Value, View, is_plain

aten = torch.ops.aten
_MODULE_CALL = torch.nn.Module._call_impl.__code__
# An operator whose tensors take more of what the step can hold is split, if it can be.
_MOST_WHOLE_SHARE = 0.6
# Beside those with a batching rule or a decomposition, these give the same result each time.
_REPLAYABLE = (
    *("bernoulli", "bernoulli_", "normal_", "uniform_", "rand", "randn", "rand_like", "randn_like"),
    *("_scaled_dot_product_flash_attention", "_scaled_dot_product_cudnn_attention"),
    *("arange", "repeat", "im2col", "index_put", "_cdist_forward", "_euclidean_dist"),
    *("log_sigmoid_forward", "_weight_norm_interface"),
)


@dataclass
class Lessons:
    """What the steps of a run learn about its operators.

    Attributes:
        workspaces: For those that have failed, the memory that they need beside their tensors, as
            a share of those.
        result_views: What the results of the calls that were split look like.
        error: The latest refused allocation.
        may_replay_random: Setting a generator's state changes nothing else. On CUDA it makes
            cuDNN's RNNs seed their dropout anew.
    """

    workspaces: dict[Operator | None, float] = field(default_factory=dict)
    result_views: dict[Hashable, dict[int, View]] = field(default_factory=dict)
    error: BaseException | None = None
    may_replay_random: bool = True


class Executor:
    """Runs operators, and notes them on the pager's tape.

    Args:
        watched: Gives a context in which operators come to this executor again.
        on_fault: Told of an error in the bookkeeping, after an operator has run.

    Attributes:
        own_error: The `id` of the latest error that an operator raised when it ran whole.
    """

    def __init__(
        self,
        pager: Pager,
        lessons: Lessons,
        watched: Callable[[], AbstractContextManager[object]],
        on_fault: Callable[[Exception], None],
    ) -> None:
        self._on_fault, self.own_error = on_fault, 0
        self.chunker = Chunker(pager, lessons.result_views)
        self._pager, self._tape, self._lessons, self._watched = pager, pager.tape, lessons, watched
        self._lacks_cudnn_reserve = False

    def run(self, schema: Schema, args: Nest, kwargs: Arguments) -> Nest:
        """Run an operator, and return its results. Raises `OutOfRoom` if nothing makes it fit."""
        pager, operator = self._pager, schema.operator
        if schema.is_view:
            return self._view(operator, args, kwargs)
        is_short = pager.keeps_budget or self._may_outgrow_machine(schema, args, kwargs)
        if schema.is_pure and not is_short:  # The usual case, in as few calls as can be.
            try:
                results = operator(*args, **kwargs)
            except Exception as error:
                if not pager.oom_resource(error):
                    self.own_error = id(error)
                    raise
                pager.note_failure(error)
            else:
                try:
                    # Only what autograd saves is worth a recipe, while memory lasts.
                    is_saved = torch.is_grad_enabled()
                    call = self._tape.describe(schema, args, kwargs) if is_saved else None
                    self._record(call, results, args)
                except Exception as error:
                    self._on_fault(error)
                return results
        try:
            call = self._tape.describe(schema, args, kwargs)
            if schema.is_random:
                call.rng = GeneratorState(call.given().get("generator") or call.device)
        except Exception as error:
            self._on_fault(error)
            return operator(*args, **kwargs)
        if (shared := self.chunker.shared) and not (schema.is_pure and shared in call.values):
            self.chunker.run_waiting()
        return self._run_somehow(call, args, kwargs)

    def _run_somehow(self, call: Call, args: Nest, kwargs: Arguments) -> Nest:
        pager, whole = self._pager, functools.partial(self._run_whole, call, args, kwargs)
        is_likely_to_fit = True
        if pager.keeps_budget:
            pager.patience = PATIENCE
            # A random operator draws the unlimited run's numbers only when it is whole.
            is_last_resort = call.schema.is_random or call.schema.written
            is_likely_to_fit = pager.fits_whole(call, 1.0 if is_last_resort else _MOST_WHOLE_SHARE)
            if self._lacks_cudnn_reserve and call.schema.name == "cudnn_batch_norm_backward":
                is_likely_to_fit = False
        if is_likely_to_fit:
            with suppress(OutOfRoom):
                return whole()
        try:
            return self._run_in_parts(call, args, kwargs)
        except Unsplittable:
            failure = _why_unsplittable_failed(call)
        except OutOfRoom as error:
            if call.schema.written or call.schema.has_statistics:  # It may have begun to write.
                raise
            failure = error.with_traceback(None)
        if not is_likely_to_fit:  # The estimate may be wrong.
            with suppress(OutOfRoom):
                return whole()
        raise failure

    def _view(self, operator: Operator, args: Nest, kwargs: Arguments) -> Nest:
        """Take a view of a tensor that may be evicted, without loading it."""
        base, value = args[0], self._tape.value_of(args[0])
        if value is None or not value.is_evicted:
            return operator(*args, **kwargs)
        if is_plain(base) and not base.is_nested and not any(True for _ in tensors_of(args[1:])):
            result = operator(Layout.of(base).on_meta(), *args[1:], **kwargs)
            if all(map(is_plain, tensors_of(result))):
                # A view is an inference tensor only if its base is one.
                with torch._C._InferenceMode(base.is_inference()), unwatched():
                    views = [Layout.of(view).on(storage_of(base)) for view in tensors_of(result)]
                return views[0] if torch.is_tensor(result) else views
        self._pager.load(value)
        return operator(*args, **kwargs)

    # Whole

    def _run_whole(self, call: Call, args: Nest, kwargs: Arguments) -> Nest:
        pager, schema, operator = self._pager, call.schema, call.operator
        targets = call.targets() if schema.written else []
        statistics = call.statistics() if schema.has_statistics else []
        written = list({view.value: None for view in (*targets, *statistics) if view.value})
        nbytes = policy.result_bytes(call) if pager.keeps_budget else 0
        with pager.holding(call.values):
            if nbytes and call.device == CPU:
                self._require_machine_room(call, nbytes)

            tensors = [view.layout.on(view.value.storage()) for view in statistics if view.value]
            before = [pager.attempt(tensor.clone, call.device) for tensor in tensors]

            def function() -> Nest:
                try:
                    pager.before_write(written)  # Only now, since making room may rely on them.
                    return operator(*args, **kwargs)
                except Exception:  # Nothing else needs undoing: kernels allocate before they write.
                    if call.rng:
                        call.rng.restore()
                    for tensor, earlier in zip(tensors, before, strict=True):
                        tensor.copy_(earlier)
                    raise

            try:
                results = pager.attempt(function, call.device, nbytes, call)
            except Exception as error:
                self.own_error = id(error)
                raise
            try:
                self._record(call, results, args)
                self._record_writes(call, written)
            except Exception as error:
                self._on_fault(error)
        return results

    def _record(self, call: Call | None, results: Nest, args: Nest) -> None:
        """Add an operator's new results to the tape, with recipes if `call` is given."""
        tape, made = self._tape, []
        results = results if isinstance(results, (tuple, list)) else (results,)
        for index, result in enumerate(results):
            if not isinstance(result, torch.Tensor):
                continue
            if result.layout != torch.strided:  # A sparse tensor may keep its inputs' storages.
                tape.exposed.update(v.key for v in map(tape.value_of, tensors_of(args)) if v)
            elif id(storage := storage_of(result)) not in tape.values and not (
                call and call.schema.written
            ):
                value = tape.add_result(storage, nbytes := storage.nbytes(), result.device)
                self._pager.room(value.device).spend(nbytes)
                made.append((value, index, result))
        if call and made:
            module, is_replayable = _calling_module(), self._is_replayable(call)
            for value, index, result in made:
                value.module = module
                if is_replayable and is_plain(result):
                    tape.set_recipe(value, call, index, Layout.of(result))
            if len(made) > 1:
                call.outputs = [weakref.ref(value) for value, _, _ in made]

    def _record_writes(self, call: Call, written: list[Value]) -> None:
        is_in_place = call.schema.written == ("self",) and self._is_replayable(call)
        recipe = call.without_overwritten() if is_in_place else None
        for old in written:
            new = self._tape.add_version(old)
            if recipe and old is call.args[0].value:
                self._tape.set_recipe(new, recipe, 0, call.args[0].layout)

    def _is_replayable(self, call: Call) -> bool:
        may_draw = call.rng is None or self._lessons.may_replay_random
        return call.is_plain and may_draw and _gives_the_same_again(call.schema)

    # The machine's own memory, which refuses nothing: the kernel kills instead

    def _may_outgrow_machine(self, schema: Schema, args: Nest, kwargs: Arguments) -> bool:
        """Return whether a CPU operator's results exceed the free RAM, and count that as an OOM."""
        with log_errors("sizing an operator's results"):
            elements, room = 0, self._pager.room(CPU)
            for item in args:
                if isinstance(item, torch.Tensor):
                    if not item.is_cpu or item.is_nested:
                        return False
                    elements += item.numel()
            # No product or broadcast gives more. A shape that is an argument may.
            is_bounded = elements and list not in map(type, args)
            if schema.only_reserves or (is_bounded and room.on_machine(1) > 2 * elements**2):
                return False
            call = self._tape.describe(schema, args, kwargs)
            nbytes = policy.result_bytes(call) if call.device == CPU else 0
            if nbytes >= LEAST_ON_CPU and nbytes > room.on_machine(nbytes):
                self._pager.note_failure(_beyond_machine(call, nbytes))
        return self._pager.keeps_budget

    def _require_machine_room(self, call: Call, nbytes: int) -> None:
        room = self._pager.room(CPU)
        if nbytes > room.on_machine(nbytes) and not call.schema.only_reserves:
            self._pager.make_room(CPU, nbytes)
            if nbytes > room.on_machine(nbytes) + MACHINE_MARGIN:
                self._pager.note_failure(_beyond_machine(call, nbytes))
                raise OutOfRoom

    # In parts

    def _run_in_parts(self, call: Call, args: Nest, kwargs: Arguments) -> Nest:
        schema, module, remedies = call.schema, _calling_module(), self._pager.remedies
        call = call.changed(lambda view: view)
        call.rng = None
        is_empty = any(0 in view.layout.shape for view in islice(call.views(), 1))
        if call.is_plain and not is_empty and (decompose := decomposition_for(call.operator)):
            with self._watched():
                results = decompose(call.operator, schema.defaults | schema.by_name(args, kwargs))
            if results is not None:
                remedies.redrew |= schema.is_random and call.device.type != "cpu"
                self._lacks_cudnn_reserve |= schema.name == "cudnn_batch_norm"
                return results if call.operator._schema.returns else None
        if not schema.written:
            results = self.chunker.split(call, module)
            return results[0] if len(results) == 1 else tuple(results)
        rule = elementwise(call.arguments()) if schema.name == "bernoulli_" else None
        self.chunker.split_in_place(call, module, rule)
        remedies.redrew |= rule is not None
        return args[0]


def _why_unsplittable_failed(call: Call) -> OutOfRoom:
    """Blame a call that has no batching rule, or the deferred call that makes a small input."""
    for value in call.values:
        if value.is_evicted and value.recipe and value.nbytes < LEAST_ON_CPU:
            return OutOfRoom(value.recipe.call.schema.name)
    return MustBeWhole(call.schema.name)


@functools.cache
def _gives_the_same_again(schema: Schema) -> bool:
    if not schema.is_aten or schema.only_reserves or schema.written not in ((), ("self",)):
        return False
    name = schema.name
    is_known = name.removesuffix("_") in RULES or name in DECOMPOSITIONS or name in _REPLAYABLE
    return is_known or torch.Tag.pointwise in schema.operator.tags


def _calling_module() -> torch.nn.Module | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _beyond_machine(call: Call, nbytes: int) -> MemoryError:
    return MemoryError(
        f"Unable to allocate {format_size(nbytes)} for {call.schema.name}: that is more host memory"
        " than is left, so the kernel would kill this process."
    )
