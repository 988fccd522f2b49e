"""The remedy that runs a step's own operations in another order."""

import math
from collections.abc import Hashable

from memguard_callbacks.adapters.keras.engine import Engine, KerasStep
from memguard_callbacks.adapters.keras.schedule.plans import Plan
from memguard_callbacks.adapters.keras.schedule.stages import Schedule
from memguard_callbacks.adapters.keras.schedule.traced import TracedStep
from memguard_callbacks.adapters.keras.stock import is_stock
from memguard_callbacks.aliases import Output
from memguard_callbacks.events import contained, note_fault
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.failures import collector
from memguard_callbacks.recovery.refusal import SMALLER_BATCH, Obstacle, Refusal
from memguard_callbacks.recovery.remedy import Remedy, Shortage
from memguard_callbacks.recovery.split import sizing
from memguard_callbacks.sizes import format_size

# Beside the need of what failed last: what to aim for, and what is still worth a try.
_AIM, _WORTH_TRYING = 0.6, 0.9
_MOST_SHAPES_KEPT = 16
# From then on, the last resort is quicker for such a step, and checks that it is exact.
_MOST_SHAPES_IN_ONE_PASS = 8


class Reschedule(Remedy[KerasStep]):
    name = "Splitting or recomputing the network"

    def __init__(self, shortage: Shortage) -> None:
        super().__init__(shortage)
        self._attempts = shortage.attempts
        self._run = shortage.attempts.run
        self._fitted = self._estimate = math.inf
        self._known_error: BaseException | None = None
        self._most_parts = self._shapes_in_one_pass = 0

    def run(self, step: KerasStep, load: int) -> Output:
        traced = self._traced(step)
        failed = traced.planner.whole_peak
        if self.shortage.error is not self._known_error:
            self._note_failure(failed, self.shortage.excess)
        while True:
            if traced.schedule is None:
                traced.schedule = self._smaller_than(failed, traced, step.engine)
                traced.has_passed = False
            schedule = traced.schedule
            try:
                output, error = self._attempts.attempt(
                    step.engine.run_scheduled, traced, schedule, step.batch
                )
            except Exception as fault:
                if traced.has_passed or isinstance(fault, Refusal):
                    raise
                step.undo()  # If the error is the step's own, the next remedy raises it.
                raise _obstacle("its operations can't be run apart", fault) from None
            if error is None:
                if not traced.has_passed and self._is_split_step(step, schedule.plan):
                    self._shapes_in_one_pass += 1
                traced.has_passed, self._fitted = True, schedule.plan.peak
                with contained("reporting a remedy"):
                    self._announce(step, traced, schedule.plan)
                return output
            failed, traced.schedule, self._fitted = schedule.plan.peak, None, math.inf
            del schedule
            excess = Excess(self._attempts, error)
            collector.make_next_full()
            self.shortage.error = error
            self._attempts.undo(error, step.undo)
            self._note_failure(failed, excess.factor)

    def _note_failure(self, peak: float, excess: float) -> None:
        """The allocator's figures say what the planner's are worth, for any shape of batch."""
        self._known_error = self.shortage.error
        self._estimate = peak / excess / sizing.MARGIN if excess > 1 else math.inf

    def _traced(self, step: KerasStep) -> TracedStep:
        # Kept on Keras's function, so that `compile` drops them.
        kept: dict[Hashable, TracedStep] = vars(step.function).setdefault("_memguard_traced", {})
        key = step.engine.shapes(step.batch)
        if (traced := kept.pop(key, None)) is None:
            has_many = self._shapes_in_one_pass >= _MOST_SHAPES_IN_ONE_PASS
            if has_many and step.engine.traces_any_shape:
                raise Obstacle("each new shape of batch would have to be traced.")
            try:
                traced = step.engine.traced(step.function, step.batch)
            except Refusal:
                raise
            except Exception as fault:
                raise _obstacle("the step's operations can't be listed", fault) from None
        if len(kept) == _MOST_SHAPES_KEPT:
            del kept[next(iter(kept))]
        kept[key] = traced
        return traced

    def _smaller_than(self, failed: float, traced: TracedStep, engine: Engine) -> Schedule:
        planner = traced.planner
        room = traced.overstated * max(self._room(), engine.room_before)
        guide = 1.1 * self._fitted  # Another shape's plan.
        budget = min(_AIM * failed, room, self._estimate, guide)
        try:
            plan = planner.plan(budget, self._run.settings.min_batch_size)
            if plan.peak < _WORTH_TRYING * failed:
                return Schedule(planner, plan, traced)
        except Exception as fault:
            raise _obstacle("its operations can't be run apart", fault) from None
        reason = "no other order of the step's operations needs less memory."
        if failed < planner.whole_peak:
            reason = (
                f"it doesn't fit even with its tensors down to about {format_size(int(failed))}."
            )
        advice = "" if engine.can_split else SMALLER_BATCH  # Or the last resort gives it.
        raise Obstacle(f"{reason} {advice}".rstrip())

    def _is_split_step(self, step: KerasStep, plan: Plan) -> bool:
        """Whether running Keras's own step on each piece would be the same."""
        is_allowed = self._run.settings.split_step != "never"
        return plan.is_one_pass and is_allowed and is_stock(step.engine.model, step.engine.kind)

    def _room(self) -> float:
        with contained("reading the devices' room"):
            if devices := device_memory(self._run.backend):
                return sum((device.limit or math.inf) - device.used for device in devices)
        return self._attempts.limit.headroom()

    def _announce(self, step: KerasStep, traced: TracedStep, plan: Plan) -> None:
        run, phase, resource = self._run, self.shortage.phase, self.shortage.resource
        planner = traced.planner
        rows = planner.rows * traced.shards
        size = "one row" if rows == 1 else f"{rows} rows"
        lack = f"a {phase} step of {size} ran out of {resource.replace('_', ' ')}"
        draws = " Dropout and other random draws may differ from the whole batch's." * plan.redraws
        if plan.parts > self._most_parts and plan.parts > 1:
            replicas = planner.replicas * traced.shards
            piece_rows = sizing.largest_piece(rows // replicas, plan.parts) * replicas
            pieces = f"{plan.parts} pieces of {piece_rows}"
            pieces += f" over {replicas} replicas" if replicas > 1 else ""
            if is_step := self._is_split_step(step, plan):
                how = f"in {pieces}, with one {'update' if phase == 'training' else 'result'}."
            else:
                how = (
                    f"with its network run in {pieces}. The rest of the step sees the whole batch."
                )
            run.log.record(
                "split",
                f"{lack}; it fits {how}{draws}",
                quiet=self._most_parts > 0,
                scope="step" if is_step else "network",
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


def _obstacle(what: str, fault: Exception) -> Obstacle:
    note_fault("scheduling a step", fault)
    return Obstacle(f"{what} ({type(fault).__name__}; the guard logs it at the DEBUG level).")
