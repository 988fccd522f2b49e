"""The remedy that runs a traced step's own operations in another order."""

import math
from collections.abc import Hashable

from memguard_callbacks.adapters.keras.engine import Engine, KerasStep
from memguard_callbacks.aliases import Output
from memguard_callbacks.events import contained, note_fault
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.graph_engine.planner import Plan, Recipe
from memguard_callbacks.graph_engine.stages import SURELY_NEEDED, Schedule, TracedStep
from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.failures import collector
from memguard_callbacks.recovery.refusal import SMALLER_BATCH, Obstacle, Refusal
from memguard_callbacks.recovery.remedy import Remedy, Shortage
from memguard_callbacks.recovery.split import sizing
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
_OWN_RNG = " Its stateful random operations draw other numbers than they would have."


class Reschedule(Remedy[KerasStep]):
    name = "Splitting or recomputing the network"

    def __init__(self, shortage: Shortage) -> None:
        super().__init__(shortage)
        self._attempts = shortage.attempts
        self._run = shortage.attempts.run
        self._fitted = self._estimate = math.inf
        self._recipe: Recipe | None = None
        self._known_error: BaseException | None = None
        self._most_parts = 0

    def run(self, step: KerasStep, load: int) -> Output:
        traced = self._traced(step)
        traced.limit, traced.compiled_nodes = self._attempts.limit, 0
        failed = traced.planner.whole_peak
        if self.shortage.error is not self._known_error:
            self._note_failure(failed, self.shortage.excess)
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
                with contained("reporting a remedy"):
                    self._announce(traced, plan)
                return output
            failed, self._fitted, self._recipe = plan.peak, math.inf, None
            del schedule
            excess = Excess(self._attempts, error)
            collector.make_next_full()
            self.shortage.error = error
            self._attempts.undo(error, step.undo)
            self._note_failure(failed, getattr(error, "excess", excess.factor))

    def _attempt(
        self, step: KerasStep, traced: TracedStep, schedule: Schedule
    ) -> tuple[Output, Exception | None]:
        try:
            return self._attempts.attempt(step.engine.run_scheduled, traced, schedule, step.batch)
        except Obstacle as obstacle:
            step.undo()
            raise _advised(str(obstacle), step.engine) from None
        except Exception as fault:
            if schedule.runs or isinstance(fault, Refusal):
                raise
            step.undo()  # If the error is the step's own, the next remedy raises it.
            raise _obstacle("its operations can't be run apart", fault) from None

    def _note_failure(self, peak: float, excess: float) -> None:
        """Learn from the allocator's figures what the planner's are worth, for any batch."""
        self._known_error = self.shortage.error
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
        budget = min(aim, usable, self._estimate, 1.1 * self._fitted)
        if traced.compiled_nodes <= _MOST_COMPILATIONS * max(planner.nodes, _LEAST_NODES):
            try:
                with traced.limit.lifted():
                    plan = planner.plan(budget, self._run.settings.min_batch_size, self._recipe)
            except Exception as fault:
                raise _obstacle("its operations can't be run apart", fault) from None
            if plan.peak < _WORTH_TRYING * failed:
                if SURELY_NEEDED * plan.peak <= room:
                    return Schedule(traced, plan)
                failed = plan.peak
        reason = "no other order of the step's operations needs less memory."
        if failed < planner.whole_peak:
            size = format_size(int(failed))
            reason = f"it doesn't fit even with its tensors down to about {size}."
        raise _advised(reason, engine)

    def _room(self) -> float:
        with contained("reading the devices' room"):
            if devices := device_memory(self._run.backend):
                return sum((device.limit or math.inf) - device.used for device in devices)
        return self._attempts.limit.room()

    def _announce(self, traced: TracedStep, plan: Plan) -> None:
        run, phase, resource = self._run, self.shortage.phase, self.shortage.resource
        planner = traced.planner
        rows = planner.rows * traced.shards
        size = "one row" if rows == 1 else f"{rows} rows"
        lack = f"a {phase} step of {size} ran out of {resource.replace('_', ' ')}"
        draws = _OWN_RNG * planner.has_rng_state
        if plan.parts > self._most_parts and plan.parts > 1:
            replicas = planner.replicas * traced.shards
            piece_rows = sizing.largest_piece(rows // replicas, plan.parts) * replicas
            pieces = f"{plan.parts} pieces of {piece_rows}"
            pieces += f" over {replicas} replicas" if replicas > 1 else ""
            if axis := plan.recipe.axis:
                pieces, piece_rows = f"{plan.parts} pieces along axis {axis}", rows
            run.log.record(
                "split",
                f"{lack}; it fits with its network run in {pieces}. "
                f"The rest of the step sees the whole batch.{draws}",
                quiet=self._most_parts > 0,
                scope="network",
                phase=phase,
                resource=resource,
                rows=rows,
                piece_rows=piece_rows,
                replicas=replicas,
            )
            self._most_parts = plan.parts
        if plan.recomputes:
            message = f"{lack}; it fits with activations recomputed in backward.{draws}"
            run.record_once(phase, "recompute", message, phase=phase, resource=resource)


def _advised(reason: str, engine: Engine) -> Obstacle:
    """Add the advice, unless the next remedy will give it."""
    return Obstacle(reason if engine.can_split else f"{reason} {SMALLER_BATCH}")


def _obstacle(what: str, fault: Exception) -> Obstacle:
    note_fault("scheduling a step", fault)
    return Obstacle(f"{what} ({type(fault).__name__}; the guard logs it at the DEBUG level).")
