"""One call, run in pieces whose results are joined.

That is the whole call's result if no operation mixes rows. The pieces' traces usually prove it.
Where they can't, all rows are run again in other company, and must come out the same.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch

from memguard_callbacks.aliases import Nest, Output
from memguard_callbacks.recovery.failures import release
from memguard_callbacks.recovery.split import sizing
from memguard_callbacks.torch_engine.below.calls import Call, Reconsider
from memguard_callbacks.torch_engine.below.operations import unwatched
from memguard_callbacks.torch_engine.below.plan import Plan, Visit
from memguard_callbacks.torch_engine.below.split.draws import CannotKeep, Draws
from memguard_callbacks.torch_engine.below.split.gathering import Gathering
from memguard_callbacks.torch_engine.below.split.joining import (
    VALUES,
    Joiner,
    NeedsFormulas,
    whole_scalar,
)
from memguard_callbacks.torch_engine.below.split.pieces import (
    Inputs,
    Rows,
    TooFewRows,
    Unsplittable,
    cut,
    other_cut,
    take_rows,
)
from memguard_callbacks.torch_engine.below.split.proof import Verdict, judge, row_axis
from memguard_callbacks.torch_engine.below.split.runs import Piece, PieceRun, Result
from memguard_callbacks.torch_engine.below.structure import Path, leaves_by_path, tensors_by_path
from memguard_callbacks.torch_engine.split.fixed_randomness import FixedRandomness
from memguard_callbacks.torch_engine.trainer import TorchTrainer
from memguard_callbacks.torch_engine.undo.graphs import is_reentrant, nodes_from

Run = Callable[[list[torch.Tensor]], Output]
RunPiece = Callable[[Run, list[torch.Tensor], bool], Output]
"""Runs a function of these inputs, under a checkpoint if it is told to."""

_MIXES = "it mixes its rows"
# Each piece makes the whole batch's draw, which more pieces than this can't afford.
_MOST_PARTS_KEEPING_DRAWS = 16
# How far rounding takes a result, as a share of the largest.
_TOLERANCES = {torch.float16: 5e-3, torch.bfloat16: 4e-2}
_FLOAT32_TOLERANCE, _TENSORFLOAT32_TOLERANCE = 2e-5, 2e-3


class Split:
    def __init__(
        self, call: Call, visit: Visit, plan: Plan, trainer: TorchTrainer, least_rows: int
    ) -> None:
        self._call = call
        self._visit = visit
        self._plan, self._knowledge = plan, plan.knowledge
        self._allowed = plan.rung.draws
        self._trainer = trainer
        self._least_rows = least_rows
        self._draws_anew = False

    def run(
        self,
        run_piece: RunPiece,
        ran_out: Callable[[BaseException], bool],
        is_outermost: bool,
        is_redoing: bool,
    ) -> Output:
        """Raises `Unsplittable`, or `Reconsider` once it has learned how to do better."""
        module, knowledge = self._call.module, self._knowledge
        if self._call.is_packed:
            raise Unsplittable("its input is a packed sequence")
        self._run_piece, self._ran_out = run_piece, ran_out
        axis, *others = knowledge.row_axes.get(module) or self._likely_axes()
        try:
            return self._run_along(axis, is_outermost, is_redoing)
        except CannotKeep:
            if self._allowed == "anew":
                raise Unsplittable("it draws random numbers within a checkpoint") from None
            knowledge.draws[module] = "kept" if self._allowed == "none" else "anew"
        except NeedsFormulas:
            knowledge.returns_scalars.add(module)
        except Exception as error:
            if not others or isinstance(error, TooFewRows) or ran_out(error):
                raise
            knowledge.row_axes[module] = others
        raise Reconsider

    def _likely_axes(self) -> list[int]:
        shape = next(
            (
                tensor.shape
                for tensor in self._call.inputs
                if tensor.ndim > 1 and not tensor.is_nested
            ),
            (0, 0),
        )
        if shape[0] not in (sizes := self._trainer.batch_sizes()) and shape[1] in sizes[:1]:
            return [1, 0]
        layers = self._call.module.modules()
        return [0, 1] if any(getattr(m, "batch_first", None) is False for m in layers) else [0]

    def _run_along(self, axis: int, is_outermost: bool, is_redoing: bool) -> Output:
        visit, state = self._visit, self._call.state
        self._inputs = inputs = Inputs(self._call.inputs, axis)
        if inputs.rows < 2 * self._least_rows:
            raise TooFewRows
        parts, visit.piece_load, _ = self._plan.pieces_for(
            self._call.module, inputs.rows, self._least_rows
        )
        is_costly = parts > _MOST_PARTS_KEEPING_DRAWS and not is_redoing
        must = self._allowed == "anew" or (is_costly and self._allowed == "kept")
        # A reentrant checkpoint around an inner call would draw the whole batch's in backward.
        self._draws_anew = must and (is_outermost or torch.is_grad_enabled())
        cuts = cut(inputs.rows, parts, self._least_rows)
        visit.rows, visit.parts, visit.piece_rows = inputs.rows, parts, max(map(len, cuts))
        visit.can_be_finer = sizing.can_be_finer(inputs.rows, parts, self._least_rows)
        visit.remark = None
        pieces, self._gathering = [], Gathering(inputs.rows)
        for rows in cuts:
            pieces.append(self._piece(rows, is_last := rows is cuts[-1]))
            self._gathering.add(pieces[-1], self._is_saved(is_last))
        self._check_draws(pieces)
        verdict = judge(
            [p.trace for p in pieces], [*map(len, cuts)], [p.handed_out for p in pieces]
        )
        if verdict is Verdict.MIXED:
            raise Unsplittable(_MIXES)
        (output, changes), axes = self._joined(pieces, verdict is Verdict.INDEPENDENT)
        after = pieces[-1].after
        del pieces
        if verdict is Verdict.UNKNOWN:
            self._check_by_other_cut(cuts, (output, changes), axes)
        contents = [changes.get(at, old) for at, old in enumerate(state.start.contents)]
        state.write(after._replace(contents=contents))
        return output

    def _piece(self, rows: Rows, is_last: bool = False, is_still: bool = False) -> Piece:
        module, state = self._call.module, self._call.state
        random, axes = state.start.random, self._knowledge.draw_axes.get(module, [])
        if self._draws_anew:  # Python's and NumPy's draws are for the whole call, as in LayerDrop.
            random = state.read().random.with_others_of(random)
        state.write(state.start)
        draws = Draws(
            rows, self._inputs.rows, None if self._draws_anew else axes, self._allowed != "none"
        )
        run = PieceRun(self._call, draws, random, module in self._knowledge.returns_scalars)
        recomputes = torch.is_grad_enabled() and not self._is_saved(is_last)
        with FixedRandomness() if is_still else nullcontext():
            piece = run.piece(rows, self._run_piece(run, self._inputs.take(rows), recomputes))
        roots = (tensor.grad_fn for _, tensor in tensors_by_path(piece.result))
        if self._trainer.has_peers and any(map(is_reentrant, nodes_from(roots))):
            raise Unsplittable(
                "DDP allows a weight one reentrant checkpoint; pass use_reentrant=False"
            )
        return piece

    def _is_saved(self, is_last: bool) -> bool:
        """Whether a piece keeps its activations for backward, in memory or offloaded."""
        rung = self._plan.rung
        is_kept = is_last and rung.keeps_last_piece and not self._plan.has_several_calls
        return torch.is_grad_enabled() and (is_kept or (rung.offloads and not rung.recomputes))

    def _check_draws(self, pieces: list[Piece]) -> None:
        """Which axis of a draw holds the rows shows only once pieces of two sizes have made it."""
        first, module = pieces[0], self._call.module
        if self._draws_anew:
            self._visit.remark = "anew" if any(piece.draws for piece in pieces) else None
            return
        other = next((piece for piece in pieces if len(piece.rows) != len(first.rows)), None)
        known = self._knowledge.draw_axes.get(module, [])
        if other is None:
            if len(known) != len(first.draws):
                raise CannotKeep
            return
        if len(first.draws) != len(other.draws):
            raise CannotKeep
        sizes, axes = (len(first.rows), len(other.rows)), []
        for a, b in zip(first.draws, other.draws, strict=True):
            axes.append(axis := row_axis(a, b, sizes))
            is_interleaved = axis is not None and self._inputs.axis and a[axis] != sizes[0]
            if (axis is None and a != b) or is_interleaved:
                raise CannotKeep
        if axes != known[: len(axes)] or len(known) < len(axes):
            self._knowledge.draw_axes[module] = axes
            raise Reconsider

    def _joined(
        self, pieces: list[Piece], is_proven: bool = False
    ) -> tuple[Result, dict[int, int]]:
        with unwatched():
            for piece in pieces[1:]:
                pairs = zip(pieces[0].after.values, piece.after.values, strict=True)
                if not all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in pairs):
                    raise Unsplittable("it updates a buffer from its rows")
        has_formulas = self._call.module in self._knowledge.returns_scalars
        formulas = [piece.formulas for piece in pieces] if has_formulas else None
        sizes = [len(piece.rows) for piece in pieces]
        joiner = Joiner(sizes, self._inputs.axis, formulas, is_proven, self._gathering.joined)
        return joiner.join([piece.result for piece in pieces]), joiner.axes

    def _check_by_other_cut(self, cuts: list[range], result: Nest, axes: dict[int, int]) -> None:
        is_still, others = self._visit.remark == "anew", other_cut(cuts, self._least_rows)
        try:
            with torch.no_grad():
                if is_still:
                    result, axes = self._joined([self._piece(rows, is_still=True) for rows in cuts])
                self._compare(dict(leaves_by_path(result)), axes, others, is_still)
        except Exception as error:
            if len(others[0]) <= len(cuts[-1]) or not self._ran_out(error):
                raise
            release(error)
            self._visit.remark = "unchecked"

    def _compare(
        self,
        whole: dict[Path, Nest],
        axes: dict[int, int],
        cuts: list[list[int]],
        is_still: bool,
    ) -> None:
        formulas = []
        for rows in cuts:
            piece = self._piece(rows, is_still=is_still)
            formulas.append(piece.formulas)
            for path, found in leaves_by_path(piece.result):
                if (axis := axes.get(id(expected := whole.get(path)))) is not None:
                    expected = take_rows(whole[path], axis, rows, self._inputs.rows)
                if torch.is_tensor(found) and found.ndim:
                    self._require_close(expected, found)
                elif isinstance(found, VALUES) and found != expected:
                    raise Unsplittable(_MIXES)
            del piece
        for path in formulas[0]:
            self._require_close(
                whole[path], whole_scalar([f[path] for f in formulas], [*map(len, cuts)])
            )

    def _require_close(self, expected: torch.Tensor | None, found: torch.Tensor) -> None:
        if expected is None or expected.shape != found.shape:
            raise Unsplittable(_MIXES)
        if expected.numel() and expected.is_floating_point():
            low, high = expected.nan_to_num(0, 0, 0).aminmax()
            margin = self._tolerance(expected) * max(-float(low), float(high))
            is_close = torch.allclose(expected, found, 0, margin, equal_nan=True)
        else:
            is_close = torch.equal(expected, found)
        if not is_close:
            raise Unsplittable(_MIXES)

    def _tolerance(self, tensor: torch.Tensor) -> float:
        kind = tensor.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype
        return _TOLERANCES.get(
            dtype, _FLOAT32_TOLERANCE if tensor.is_cpu else _TENSORFLOAT32_TOLERANCE
        )
