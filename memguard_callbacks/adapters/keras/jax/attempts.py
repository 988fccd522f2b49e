"""Runs and undoes Keras steps on JAX, whose compiled steps consume their state."""

import re
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import CellType

import jax
import jax.numpy as jnp
import keras
import numpy as np

from memguard_callbacks.adapters.keras.engine import Engine, StepKind, signature
from memguard_callbacks.adapters.keras.jax.arrays import GROUPS, BatchList, State, quick_signature
from memguard_callbacks.aliases import Batch, Nest, Output
from memguard_callbacks.events import log_errors
from memguard_callbacks.graph_engine.jax import devices
from memguard_callbacks.graph_engine.jax.program import program_of
from memguard_callbacks.graph_engine.jax.stages import TracedJaxStep
from memguard_callbacks.graph_engine.stages import SURELY_NEEDED, Schedule, TracedStep
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.arrays import Arrays
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.errors import Obstacle, Refusal
from memguard_callbacks.recovery.rollback import Rollback, ToCopy

_SLOW_TO_COMPILE = 1000
"""Operations."""


class JaxEngine(Engine):
    """Runs one kind of step on JAX.

    Args:
        go_back: Restores the state that a model has lost, and returns why to stop.

    Attributes:
        state: That of the step under way, which replaces it. Empty between steps.
        function: Keras's step function in the latest attempt.
    """

    def __init__(
        self,
        model: keras.Model,
        kind: StepKind,
        attempts: Attempts,
        arrays: Arrays,
        go_back: Callable[[], str],
    ) -> None:
        super().__init__(model, kind, attempts, arrays)
        self._go_back = go_back
        self.state: State = ()
        self.reservations = devices.Reservations(attempts.limit)
        self.rollback = Rollback("jax", attempts.limit, steps=self.step_counter())
        self._is_spread = False
        self._needs: dict[Hashable, devices.Need | None] = {}
        self.function: Function | None = None

    @property
    def is_eager(self) -> bool:
        return self.model.run_eagerly or not self.model.jit_compile

    def attempt(self, function: Function, batch: Batch) -> Output:
        is_listed = BatchList and self.model.steps_per_execution > 1
        return self.attempt_fused(function, [BatchList([batch]) if is_listed else batch])  # type: ignore[misc]

    def attempt_fused(self, function: Function, fetched: list[Batch]) -> Output:
        """Run the steps of one execution together, given what Keras's iterator has yielded."""
        if function is not self.function:  # A callback may compile the model again.
            self.function = function
            self._is_spread = any(map(devices.is_spread, jax.tree.leaves((self.state, fetched))))
        shapes = quick_signature(fetched)
        return self.run_protected(shapes, function, iter(fetched), self._step_reserving)

    def _step_reserving(self, function: Function, state: State, batches: Iterator[Batch]) -> Output:
        """Call Keras's step function, checking first that each jitted program in it fits."""
        cells = [(cell, cell.cell_contents) for cell in compiled_cells(function)]
        for cell, jitted in cells:
            cell.cell_contents = partial(self.call_reserving, jitted)
        try:
            return function(state, batches)
        finally:
            for cell, jitted in cells:
                cell.cell_contents = jitted

    def call_reserving(self, jitted: jax.stages.Wrapped, *arguments: Nest) -> Output:
        """Call a jitted function, if the compiler's plan for it fits."""
        if (key := (jitted, signature(arguments[1:] or arguments))) not in self._needs:
            self._needs[key] = self._need(jitted, arguments)
        self.reservations.check(self._needs[key])
        return jitted(*arguments)

    def _need(self, jitted: jax.stages.Wrapped, arguments: Nest) -> devices.Need | None:
        limit, is_limited = self._limit, self.reservations.host_is_limited()
        if is_limited:
            limit.require(self._surely_needed(jitted, arguments), devices.allocate)
        with limit.lifted():  # JAX caches both stages, so the call compiles nothing.
            need = self.reservations.compile(jitted.lower(*arguments), arguments)[1]
        if need and is_limited and not limit.is_set and not self._is_spread:
            # The user's own limit refuses a program unharmed, but for a convolution's patches.
            return replace(need, size=need.size + limit.unfilled) if limit.unfilled else None
        return need

    def _surely_needed(self, jitted: jax.stages.Wrapped, arguments: Nest) -> float:
        """Estimate a large step's memory, so that one that is hopeless is not even compiled."""
        with self._limit.lifted():
            jaxpr = jitted.trace(*arguments).jaxpr
            with log_errors("estimating a step's memory"):
                program = program_of(jaxpr).pruned()
                self._limit.unfilled = max(self._limit.unfilled, program.largest_patches())
                if len(program.nodes) > _SLOW_TO_COMPILE:
                    for value in program.outputs:  # They take the place of the old state.
                        value.size = 0
                    return SURELY_NEEDED * program.peak()
        return 0

    def traced(self, function: Function, batch: Batch) -> TracedJaxStep:
        if self.is_eager:
            raise Obstacle(
                "the step is not compiled. Compile with jit_compile=True and without run_eagerly."
            )
        compiled = (cell.cell_contents for cell in compiled_cells(function))
        # With `steps_per_execution`, Keras also compiles these two around the step.
        step = next(f for f in compiled if not re.search("scan|concatenate", f.__name__))
        return TracedJaxStep(step, self.state, batch, [array.shape for array in self.state[0]])

    def run_scheduled(self, traced: TracedStep, schedule: Schedule, batch: Batch) -> Output:
        assert isinstance(traced, TracedJaxStep)
        return self.run_protected(schedule, partial(traced.run, schedule), batch)

    def run_protected(
        self, shapes: Hashable, function: Function, data: Nest, reserve: Function | None = None
    ) -> Output:
        """Run `function(state, data)`, which consumes the state, with a backup if it is at risk.

        Where an OOM could abort the process, it is called through `reserve`, which checks first.
        """
        at_risk = self.rollback.protect(shapes, self._to_copy)
        with self._limit:
            if self._is_spread:
                reserving = at_risk or self.reservations.host_is_limited()
            else:  # A card refuses a program unharmed.
                reserving = at_risk and self.reservations.on_cpu and not self.is_eager
            if reserving and reserve:
                outputs, state = reserve(function, self.state, data)
            else:
                outputs, state = function(self.state, data)
            # A CPU's step allocates in the background, and must do so under the limit.
            if at_risk or reserving or (self._limit.is_set and self.reservations.on_cpu):
                jax.block_until_ready((outputs, state))
        if at_risk:
            self.rollback.note_passed()
        self.state = state
        return outputs

    def _to_copy(self) -> ToCopy | None:
        if self.is_eager:
            return None
        arrays, structure = jax.tree.flatten(self.state)
        if (error := self.attempts.attempt(jax.block_until_ready, arrays)[1]) is not None:
            self.attempts.refuse(error, self._go_back())  # An earlier step failed unseen.
        # Placing an array that JAX was free to place would make the step compile again.
        places = [array.sharding if array.committed else None for array in arrays]
        size = sum(array.nbytes for array in arrays)
        return ToCopy(map(devices.on_host, arrays), size, (structure, places))

    def undo_attempt(self) -> None:
        fresh = self.rollback.hand_over()
        arrays, structure = jax.tree.flatten(self.state)
        if fresh and any(array.is_deleted() for array in arrays):
            arrays = [
                jax.device_put(value, place) if array.is_deleted() else array
                for array, value, place in zip(arrays, fresh.copy, fresh.layout[1], strict=True)
            ]
        try:
            self.state = jax.block_until_ready(jax.tree.unflatten(structure, arrays))
        except Exception:  # They are deleted, or an earlier step failed unseen.
            raise Refusal(self._go_back()) from None

    def hand_state_to_model(self) -> None:
        """Refill the model's variables, which Keras empties in a run and an error can leave so."""
        with suppress(Refusal):
            self.undo_attempt()
            self._give_model(self.state)

    def put_back_last_copy(self) -> str | None:
        """Restore the model from the last backup. Return why to stop, or None without a backup."""
        if (kept := self.rollback.last) is None:
            return None
        structure, places = kept.layout
        self._give_model(structure.unflatten(map(jax.device_put, kept.copy, places)))
        return self.rollback.reason_for_going_back()

    def mark_as_lost(self) -> None:
        """Fill what a step consumes with NaN. Between steps, the variables tell its shapes."""
        model = self.model
        variables = [
            model.optimizer.variables if g == "optimizer" else getattr(model, f"{g}_variables")
            for g in GROUPS[self.kind]
        ]
        self._give_model(jax.tree.map(_not_a_number, self.state or tuple(map(list, variables))))

    def _give_model(self, state: State) -> None:
        if state:
            names = (f"{group}_variables" for group in GROUPS[self.kind])
            self.model._jax_state = dict(zip(names, state, strict=True))
            self.model._jax_state_synced = False
            self.model.jax_state_sync()


def compiled_cells(function: Function, depth: int = 2) -> list[CellType]:
    """Find the jitted steps, which Keras holds only in closures."""
    found = []
    for cell in getattr(function, "__closure__", None) or ():
        with log_errors("looking for the compiled step"):
            if isinstance(cell.cell_contents, jax.stages.Wrapped):
                found.append(cell)
            elif depth:
                found += compiled_cells(cell.cell_contents, depth - 1)
    return found


def _not_a_number(array: jax.Array | keras.Variable) -> jax.Array:
    """Return an array of NaN like `array`, so that lost weights can't pass for good ones."""
    return jnp.full(
        array.shape, np.nan if jnp.issubdtype(array.dtype, jnp.inexact) else 0, array.dtype
    )
