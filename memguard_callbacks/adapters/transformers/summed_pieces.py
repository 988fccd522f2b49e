"""The first remedy for the library's own step: pieces whose losses add up to the batch's.

Nothing is computed twice, and no piece holds all the logits.
"""

from contextlib import nullcontext

import torch

from memguard_callbacks import nests
from memguard_callbacks.adapters.transformers.counted_step import (
    IGNORED,
    CountedStep,
    Habits,
    Reduction,
    habits_of,
)
from memguard_callbacks.aliases import Output
from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.refusal import Obstacle
from memguard_callbacks.recovery.remedy import Remedy, Shortage
from memguard_callbacks.recovery.split import sizing
from memguard_callbacks.torch_engine.below.announcements import approximate
from memguard_callbacks.torch_engine.below.split.draws import CannotKeep, Draws
from memguard_callbacks.torch_engine.modules import batch_norms_in_training
from memguard_callbacks.torch_engine.randomness import RandomState
from memguard_callbacks.torch_engine.split.fixed_randomness import uncompiled
from memguard_callbacks.torch_engine.step import TorchStep

# With more, `DataParallel` may leave one without rows, and the trainer's scaling is then wrong.
_MOST_GPUS = 2
_NOT_A_SUM = "it is not the library's own step on text, with one sum or mean over its labels."
_TWO_DRAWS = (
    "it failed in backward after some gradients were final, so those come from another draw of "
    "any dropout than the rest"
)


class SummedPieces(Remedy[TorchStep]):
    """Attributes:
    is_ruled_out: The model has shown that its pieces don't add up.
    """

    name = "Adding up pieces of the step"

    def __init__(self, shortage: Shortage, gpus: int) -> None:
        super().__init__(shortage)
        self.is_ruled_out = gpus > _MOST_GPUS
        self._attempts = shortage.attempts
        self._gpus = gpus
        self._least_rows = max(self._attempts.run.settings.min_batch_size, gpus)
        self._habits: Habits | None = None
        self._most_parts = 0

    def may_serve(self, step: TorchStep) -> bool:
        is_summed = isinstance(step, CountedStep) and step.may_be_summed and not self.is_ruled_out
        return is_summed and _rows(step) >= 2 * self._least_rows

    def run(self, step: TorchStep, load: int) -> Output:
        if not self.may_serve(step) or batch_norms_in_training(step.trainer.module):
            raise Obstacle(_NOT_A_SUM)
        assert isinstance(step, CountedStep)
        rows, least, loads = _rows(step), self._least_rows, self.shortage.loads
        state, random = step.trainer.note_state(), RandomState(step.trainer.device)
        try:
            while True:
                parts, piece_load, _ = sizing.choose(loads, load, rows, least)
                try:
                    output, error = self._attempts.attempt(self._run_cut, step, parts, random)
                except CannotKeep:  # Another kernel has served these rows than the trial's.
                    self._habits = self._habits and self._habits._replace(draws=None)
                    continue
                if error is None:
                    loads.note_fitted(piece_load)
                    self._announce(step, parts)
                    return output
                excess = Excess(self._attempts, error)
                self._attempts.undo(error, state.restore)
                random.restore()
                self.shortage.note_failure(piece_load, error, excess)
                if not sizing.can_be_finer(rows, parts, least):
                    raise Obstacle("its smallest pieces fail too.")
        except Obstacle:
            state.restore()
            random.restore()
            raise

    def _run_cut(self, step: CountedStep, parts: int, random: RandomState) -> Output:
        if self._habits is None:
            self._habits = habits_of(step, self._gpus)
            random.restore()
        reduction, draws = self._habits
        if reduction is None:
            self.is_ruled_out = True
            raise Obstacle(_NOT_A_SUM)
        rows, gradients = _rows(step), step.trainer.gradients
        pieces = sizing.cut(rows, parts)
        outputs: list[Output] = []
        # A checkpoint draws again in backward.
        axes: list[int | None] = [0 for _ in range(2 * (draws or 0))]
        with gradients.collecting() if step.training else nullcontext():
            for piece, share in zip(pieces, _shares(step, pieces, reduction), strict=True):
                if draws:
                    random.restore()
                with Draws(piece, rows, axes, may_draw=True) if draws else nullcontext():
                    outputs.append(_run_piece(step, piece, share, is_later=bool(outputs)))
        if step.training:
            gradients.check_finished_are_whole()
            return sum(outputs)
        losses, logits, labels = zip(*outputs, strict=True)
        return sum(losses), _joined(logits, pieces), _joined(labels, pieces)

    def _announce(self, step: TorchStep, parts: int) -> None:
        run, phase, resource = self._attempts.run, step.phase, self.shortage.resource
        draws_anew = self._habits is not None and self._habits.draws is None
        if draws_anew and step.training and step.trainer.gradients.has_finished_some:
            approximate(run, phase, "two_draws", _TWO_DRAWS)
        if parts <= self._most_parts:
            return
        rows, piece_rows = _rows(step), sizing.largest_piece(_rows(step), parts)
        message = (
            f"a {phase} step of {rows} rows ran out of {resource.replace('_', ' ')}; it fits in "
            f"{parts} pieces of {piece_rows}, whose losses add up to the whole batch's."
        )
        if draws_anew:
            message += " Any dropout draws other numbers than the whole batch's, but as valid."
        run.log.record(
            "split",
            message,
            quiet=self._most_parts > 0,
            scope="step",
            phase=phase,
            resource=resource,
            rows=rows,
            piece_rows=piece_rows,
            replicas=1,
        )
        self._most_parts = parts


def _rows(step: TorchStep) -> int:
    return len(step.batch["labels"])


def _shares(step: TorchStep, pieces: list[range], reduction: Reduction) -> list[float]:
    if reduction == "sum":
        return [1.0] * len(pieces)
    labels = step.batch["labels"]
    is_counted = (labels[..., 1:] if reduction == "shifted_mean" else labels) != IGNORED
    counts = [int(is_counted[piece.start : piece.stop].sum()) for piece in pieces]
    if not any(counts):
        raise Obstacle("it has no labels.")
    return [count / sum(counts) for count in counts]


def _run_piece(step: TorchStep, rows: range, share: float, is_later: bool) -> Output:
    piece = {key: value[rows.start : rows.stop] for key, value in step.batch.items()}
    with uncompiled(), step.attempts.limit, step.trainer.replica.alone():
        output = step.call(piece)
        loss = output if step.training else output[0]
        loss = loss * share if share else torch.zeros_like(loss)  # A mean of no labels is 0/0.
        if not step.training:
            return loss, *output[1:]
        if share:
            with step.trainer.gradients.counting_instalments() if is_later else nullcontext():
                step.trainer.backward(loss)
    return loss.detach()


def _joined(outputs: tuple[Output, ...], pieces: list[range]) -> Output:
    if (items := nests.children(first := outputs[0])) is not None:
        inner = {key: _joined(tuple(output[key] for output in outputs), pieces) for key in items}
        return nests.rebuilt(first, inner)
    if first is None:
        return None
    if [getattr(output, "shape", ())[:1] for output in outputs] != [(len(p),) for p in pieces]:
        raise Obstacle("the model returns something that has no entry for each row.")
    return torch.cat(outputs)
