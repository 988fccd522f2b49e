"""The remedy that runs a traced step's own operations in another order."""

import functools
import math
import re
from collections import Counter
from collections.abc import Hashable

from memguard_callbacks.adapters.keras.engine import Engine, KerasStep
from memguard_callbacks.aliases import Output
from memguard_callbacks.causes.accounts import Activations, Device
from memguard_callbacks.causes.breakdown import GRADIENTS
from memguard_callbacks.events import log_errors, note_fault
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.graph_engine.planner import Plan, Recipe
from memguard_callbacks.graph_engine.stages import SURELY_NEEDED, Schedule, TracedStep
from memguard_callbacks.recovery import sizing
from memguard_callbacks.recovery.announcements import Announcer, Applied, Outlook, fitting_rows
from memguard_callbacks.recovery.errors import Obstacle, Refusal, collector
from memguard_callbacks.recovery.ladder import OomHistory, Remedy
from memguard_callbacks.recovery.sizing import Excess
from memguard_callbacks.sizes import format_size

# Beside the need of what failed last: what to aim for, and what is still worth a try.
_AIM, _WORTH_TRYING = 0.6, 0.9
_SHARE_OF_ROOM = 0.8
_NEAR_MISS_AIM = 0.8
"""For a plan that has failed by a known amount."""
# No new plan is begun once those that failed have compiled the step's operations this many times.
_MOST_COMPILATIONS, _LEAST_NODES = 1.5, 1000
_MOST_NODES_KEPT = 100_000
"""Over all shapes of batch. Each takes some tens of KiB."""
_OUTSIDE = "the step outside its layers"
_OWN_RNG = "Its stateful random operations draw other numbers than they would have."


class Reschedule(Remedy[KerasStep]):
    name = "Splitting or recomputing the network"

    def __init__(self, ooms: OomHistory) -> None:
        super().__init__(ooms)
        self._attempts = ooms.attempts
        self._run = ooms.attempts.run
        self._fitted = math.inf
        self._estimate, self._excess = math.inf, 1.0
        self._recipe: Recipe | None = None
        self._known_error: BaseException | None = None
        self._most_parts, self._usable = 0, 0.0

    def run(self, step: KerasStep, numel: int) -> Output:
        traced = self._traced(step)
        traced.limit, traced.compiled_nodes = self._attempts.limit, 0
        failed = traced.planner.whole_peak
        self._run.causes.accounts.activations = functools.partial(_activations, traced, step.engine)
        if self.ooms.error is not self._known_error:
            self._note_failure(failed, self.ooms.excess)
        while True:
            schedule = traced.schedule or self._smaller_than(failed, traced, step.engine)
            plan, traced.schedule = schedule.plan, None
            output, error = self._attempt(step, traced, schedule)
            if error is None:
                traced.schedule, self._recipe = schedule, plan.recipe
                # A short batch says little of what a long one may take.
                self._fitted = (
                    plan.peak if self._fitted == math.inf else max(self._fitted, plan.peak)
                )
                with log_errors("reporting a remedy"):
                    self._announce(traced, plan)
                return output
            failed, self._fitted, self._recipe = plan.peak, math.inf, None
            del schedule
            excess = Excess(self._attempts, error)
            collector.make_next_full()
            self.ooms.error = error
            self._attempts.undo(error, step.undo)
            self._note_failure(failed, getattr(error, "excess", excess.factor))

    def _attempt(
        self, step: KerasStep, traced: TracedStep, schedule: Schedule
    ) -> tuple[Output, Exception | None]:
        try:
            return self._attempts.attempt(step.engine.run_scheduled, traced, schedule, step.batch)
        except Obstacle:
            step.undo()
            raise
        except Exception as fault:
            if schedule.runs or isinstance(fault, Refusal):
                raise
            step.undo()  # If the error is the step's own, the next remedy raises it.
            raise _obstacle("its operations can't be run apart", fault) from None

    def _note_failure(self, peak: float, excess: float) -> None:
        """Estimate the largest planned peak that fits, from one that failed by factor `excess`."""
        self._known_error, self._excess = self.ooms.error, excess
        self._estimate = peak / excess / sizing.MARGIN if excess > 1 else math.inf

    def _traced(self, step: KerasStep) -> TracedStep:
        # Kept on Keras's function, so that `compile` drops them.
        kept: dict[Hashable, TracedStep] = vars(step.function).setdefault("_memguard_traced", {})
        key = step.engine.shapes(step.batch)
        if (traced := kept.pop(key, None)) is None:
            try:
                with self._attempts.limit.lifted():
                    traced = step.engine.traced(step.function, step.batch)
            except Refusal:
                raise
            except Exception as fault:
                raise _obstacle("the step's operations can't be listed", fault) from None
            while len(kept) > 2 and len(kept) * traced.planner.nodes > _MOST_NODES_KEPT:
                del kept[next(iter(kept))]
        kept[key] = traced
        return traced

    def _smaller_than(self, failed: float, traced: TracedStep, engine: Engine) -> Schedule:
        planner, room = traced.planner, max(self._room(), engine.room_before)
        is_near_miss = failed < planner.whole_peak and self._estimate < math.inf
        aim = (_NEAR_MISS_AIM if is_near_miss else _AIM) * failed
        usable = _SHARE_OF_ROOM * traced.room_beside_compiler(room)
        self._usable = min(usable, self._estimate)
        budget = min(aim, self._usable, 1.1 * self._fitted)
        # What has failed by a little rules out only the plans that are nearly as large.
        ceiling = failed * max(_WORTH_TRYING, 1 / self._excess if self._excess > 1 else 0)
        least = self._run.settings.min_batch_size
        if traced.compiled_nodes <= _MOST_COMPILATIONS * max(planner.nodes, _LEAST_NODES):
            try:
                with traced.limit.lifted():
                    plan = planner.plan(budget, ceiling, least, self._recipe)
            except Exception as fault:
                raise _obstacle("its operations can't be run apart", fault) from None
            if plan:
                if SURELY_NEEDED * plan.peak <= room:
                    return Schedule(traced, plan)
                failed = plan.peak
        reason = "no other order of the step's operations needs less memory."
        if failed < planner.whole_peak:
            size = format_size(int(failed))
            reason = f"it doesn't fit even with its tensors down to about {size}."
        if least > 1:
            reason += f" min_batch_size={least} allows no smaller chunks: lower it."
        raise Obstacle(reason)

    def _room(self) -> float:
        with log_errors("reading the devices' room"):
            if devices := device_memory(self._run.backend):
                return sum((device.limit or math.inf) - device.used for device in devices)
        return self._attempts.limit.room()

    def _announce(self, traced: TracedStep, plan: Plan) -> None:
        run, phase, planner, applied = self._run, self.ooms.phase, traced.planner, []
        rows = planner.rows * traced.shards
        if plan.parts > max(self._most_parts, 1):
            replicas, self._most_parts = planner.replicas * traced.shards, plan.parts
            each = sizing.largest_part(rows // replicas, plan.parts) * replicas
            chunks = f"of {each}" + f" over {replicas} replicas" * (replicas > 1)
            if axis := plan.recipe.axis:
                chunks, each = f"along axis {axis}", rows
            details = {"scope": "network", "rows": rows, "piece_rows": each, "replicas": replicas}
            clause = f"its network run in {plan.parts} chunks {chunks}"
            applied.append(Applied("split", clause, {**details}))
        if plan.recomputes and run.is_first(("recompute", phase)):
            applied.append(Applied("recompute", "activations recomputed in backward", {}))
        if applied:
            announcer = Announcer(run, phase, rows, self.ooms.resource)
            remarks = ["The rest of the step sees the whole batch."] * (applied[0].kind == "split")
            outlook = self._outlook(traced, plan) if announcer.is_news else Outlook()
            announcer.announce_fit(applied, outlook, remarks + [_OWN_RNG] * planner.has_rng_state)

    def _outlook(self, traced: TracedStep, plan: Plan) -> Outlook:
        planner = traced.planner
        account = self._run.causes.account_for_recovery(self.ooms.phase, self.ooms.error)
        gradients = account.breakdown.size_of(GRADIENTS) if account else 0
        room = max(plan.peak, self._usable if self._usable < planner.whole_peak else 0)
        share = (room - gradients) / max(planner.whole_peak - gradients, 1)
        rows = fitting_rows(planner.rows // planner.replicas, share) * planner.replicas
        return Outlook(
            round(max(plan.cost / planner.whole_cost, 1), 1), rows * traced.shards, account
        )


def _activations(traced: TracedStep, engine: Engine, device: Device) -> Activations:
    """Add up what a whole step holds at its peak, by the layers whose names its scopes have."""
    layers = {layer.name: layer for layer in engine.model._flatten_layers(include_self=False)}
    sizes: Counter[str] = Counter()
    for scope, size in traced.planner.held_at_peak().items():
        # TensorFlow adds a number to a scope's name.
        words = re.findall(r"[\w.-]+", scope)[::-1]
        names = (n for word in words for n in (word.rpartition("_")[0], word) if n in layers)
        name = next(names, None)
        sizes[f"`{name}` ({type(layers[name]).__name__})" if name else _OUTSIDE] += size
    total = min(sizes.total(), int(traced.planner.whole_peak))
    scale = total / max(sizes.total(), 1)  # A compiler never makes some of them.
    return Activations(total, tuple((name, int(n * scale)) for name, n in sizes.most_common(3)))


def _obstacle(what: str, fault: Exception) -> Obstacle:
    note_fault("scheduling a step", fault)
    return Obstacle(f"{what} ({type(fault).__name__}; the guard logs it at the DEBUG level).")
