"""A JAX step compiled for one microbatch, with its update held back."""

import sys
from contextlib import AbstractContextManager
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from memguard_callbacks.adapters.keras.jax.arrays import GROUPS, State
from memguard_callbacks.adapters.keras.microbatching.engine import AnyMicrobatchEngine, Mode
from memguard_callbacks.adapters.keras.microbatching.loss_tracer import Facts, LossTracer, patched
from memguard_callbacks.adapters.keras.microbatching.terms import TERM_SLOTS, Readings
from memguard_callbacks.aliases import Array, Batch, Nest, Output
from memguard_callbacks.graph_engine.jax import devices
from memguard_callbacks.patching import Around, Function
from memguard_callbacks.recovery.errors import Obstacle, unsupported
from memguard_callbacks.recovery.microbatching.weights import Reading

_DIVISIONS = [(jax.core.Tracer, "__truediv__"), (jnp, "divide"), (jnp, "true_divide")]
# Within these, a value belongs to one turn of a loop, one branch or one mapped instance.
_NESTED_TRACES = {"trace_to_jaxpr", "trace_to_jaxpr_dynamic", "vmap_f"}

Total: TypeAlias = list[jax.Array] | None
"""The running sum of gradients, if they are wanted."""
Changes: TypeAlias = dict[tuple[int, int], jax.Array]
"""New values, by their group in the state and their position in it."""


class CompiledMicrobatch:
    """The step for one shape of microbatch. It donates only the running sum of gradients."""

    def __init__(
        self,
        engine: AnyMicrobatchEngine,
        reservations: devices.Reservations,
        mode: Mode,
        arguments: tuple[Nest, ...],
    ) -> None:
        self.facts = Facts()
        self._engine = engine
        self._reservations = reservations
        self._mode = mode
        self._slots: set[int] = set()
        self._exported: Array = None
        self._places = devices.places_of(arguments[1])
        self._function: Function = self._step
        self._need: devices.Need | None = None
        if engine.model.jit_compile:
            # Compiled here, outside `host_limit`: the compiler aborts when memory is refused.
            lowered = jax.jit(self._step, donate_argnums=0).lower(*arguments)
            self._function, self._need = reservations.compile(lowered, arguments)

    def __call__(self, arguments: tuple[Nest, ...]) -> tuple[Output, Total, Changes, Readings]:
        self._reservations.check(self._need)
        outputs, total, changes, exported = jax.block_until_ready(self._function(*arguments))
        pairs = np.asarray(exported)
        return outputs, total, changes, {at: Reading(*pairs[at].tolist()) for at in self._slots}

    def intercepting(self, divide: Around, average: Around) -> AbstractContextManager[None]:
        """Patch JAX's divisions. Means need no patch, since shapes never depend on the data."""
        return patched((*site, divide) for site in _DIVISIONS)

    def reachable(self) -> bool:
        frame = sys._getframe()
        while frame.f_back and frame.f_code is not self._step.__code__:
            if frame.f_code.co_name in _NESTED_TRACES:
                return False
            frame = frame.f_back
        return True

    def export(self, slot: int, value: Array, count: Array) -> None:
        # Losses are computed inside `jax.grad`, which a value can leave through a reference.
        # A callback would need the CPU platform, which JAX_PLATFORMS may leave out.
        self._slots.add(slot)
        self._exported[slot] = jnp.stack([value, count])

    def _step(
        self, total: Total, state: State, microbatch: Batch, term_weights: Array
    ) -> tuple[Output, Total, Changes, jax.Array]:
        engine, model = self._engine, self._engine.model
        self._slots, self._exported = set(), jax.new_ref(jnp.zeros((TERM_SLOTS, 2), "float32"))
        tracer = LossTracer(model, engine.terms, self, term_weights, self._mode.probe)
        with tracer.watching():
            outputs, after = getattr(model, f"{engine.kind}_step")(state, microbatch)
        tracer.note_logs(outputs)
        self.facts = tracer.facts
        if engine.kind == "train":
            gradients, weight = tracer.gradients()
            if self.facts.optimizer is not model.optimizer or len(gradients) != len(state[0]):
                raise Obstacle(unsupported("that doesn't update all weights with model.optimizer"))
            if total is not None:
                pairs = zip(total, gradients, strict=True)
                total = [t if g is None else t + (weight * g).astype(t.dtype) for t, g in pairs]
                total = list(map(devices.kept_at, total, self._places[0]))
        after = (state[0], after) if engine.kind == "predict" else after
        exported, self._exported = self._exported[...], None
        return outputs, total, self._changes(state, after), exported

    def _changes(self, before: State, after: State) -> Changes:
        """Return only the variables that the step changed, since returning the rest copies them."""
        changes = {}
        for g, name in enumerate(GROUPS[self._engine.kind]):
            if name == "optimizer":
                continue
            variables = getattr(self._engine.model, f"{name}_variables")
            for i, (variable, old, new) in enumerate(
                zip(variables, before[g], after[g], strict=True)
            ):
                if new is old:
                    continue
                if name != "metrics" and id(variable) not in self.facts.assigned:
                    self.facts.changed_state.add(variable.path)
                changes[g, i] = devices.kept_at(new, self._places[g][i])
        return changes
