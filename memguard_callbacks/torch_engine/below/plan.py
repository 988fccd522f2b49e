"""The ladder: which remedies a phase's steps get, and which to add when memory still runs out."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from memguard_callbacks.recovery.excess import Excess
from memguard_callbacks.recovery.loads import FailedLoads
from memguard_callbacks.recovery.split.sizing import Choice, choose
from memguard_callbacks.sizes import MIB
from memguard_callbacks.torch_engine.below.layout import Layout, may_split

Draws = Literal["none", "kept", "anew"]
"""Whether a call that is split may draw no random numbers, the whole batch's, or any."""
Treatment = Literal["split", "recompute"]


class Rung(NamedTuple):
    splits: bool = True
    keeps_last_piece: bool = False
    """Its activations are needed first, so it need not be recomputed."""
    recomputes: bool = False
    draws: Draws = "kept"
    offloads: bool = False


WHOLE = Rung(splits=False, draws="none")
_FOR_HEAVY_WEIGHTS = Rung(splits=False, recomputes=True, draws="none")
_FIRST_SPLIT = Rung(keeps_last_piece=True, draws="none")
# Keeping a draw costs the whole batch's random numbers for each piece, so recomputing comes first.
_RUNGS = (
    WHOLE,
    _FOR_HEAVY_WEIGHTS,
    _FIRST_SPLIT,
    Rung(draws="none"),
    Rung(recomputes=True, draws="none"),
    Rung(recomputes=True),
    Rung(recomputes=True, offloads=True),
    Rung(offloads=True),  # For a block or a row that is too large to recompute.
    Rung(recomputes=True, draws="anew"),
    Rung(recomputes=True, draws="anew", offloads=True),
)
_LIGHT_WEIGHTS = 128 * MIB


@dataclass
class Visit:
    """One call of a module, with the range of autograd nodes that it made."""

    module: nn.Module
    first_node: int
    end_node: int = 0
    treatment: Treatment | None = None
    rows: int = 0
    parts: int = 1
    piece_rows: int = 0
    piece_load: float = 0
    can_be_finer: bool = False
    remark: Literal["anew", "unchecked", None] = None


@dataclass
class Knowledge:
    """What calls have shown of each module. It outlasts a plan."""

    unfit: defaultdict[Treatment, dict[nn.Module, str]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """With the reason."""
    draws: dict[nn.Module, Draws] = field(default_factory=dict)
    """What a split of it needs to be allowed."""
    row_axes: dict[nn.Module, list[int]] = field(default_factory=dict)
    """The axes of its input that may still be its rows, likeliest first."""
    draw_axes: dict[nn.Module, list[int | None]] = field(default_factory=dict)
    returns_scalars: set[nn.Module] = field(default_factory=set)


class Plan:
    def __init__(self, layout: Layout, knowledge: Knowledge) -> None:
        self.layout = layout
        self.knowledge = knowledge
        self.rung = WHOLE
        self.recomputes_in_pieces = self.is_exhausted = self.has_several_calls = False
        self._has_heavy_weights = False
        self.load = 1
        """Of the step under way. A piece of a call counts as the same share of it."""
        self.excess: Excess | None = None
        """Of the latest failure that was in no piece."""
        self._loads: dict[nn.Module, FailedLoads] = {}
        self._failed_pieces: dict[nn.Module, tuple[float, Excess | None]] = {}
        self._singled_out: set[type] = set()

    def splits(self, module: nn.Module) -> bool:
        return (
            self.rung.splits
            and self._is_suspected(module)
            and self._may_split(module, self.rung.draws)
        )

    def pieces_for(self, module: nn.Module, rows: int, least_rows: int) -> Choice:
        """A failure is sized up here, since the graph of one in backward is freed only by now.

        What has fitted is not noted, so larger pieces are never tried. They would save little
        recomputing, and not every backward pass can be resumed.
        """
        if module not in self._loads:
            self._loads[module] = FailedLoads()
            self._loads[module].note_failure(self.load, self.excess.factor if self.excess else 1)
        if module in self._failed_pieces:
            piece_load, excess = self._failed_pieces.pop(module)
            self._loads[module].note_failure(piece_load, excess.factor if excess else 1)
        return choose(self._loads[module], self.load, rows, least_rows)

    def recomputes(self, module: nn.Module) -> bool:
        """A block is not recomputed around a split, which would then run three times."""
        return (
            self.rung.recomputes
            and self.is_block(module)
            and self._singled_out.isdisjoint(type(m) for m in module.modules() if m is not module)
        )

    def is_block(self, module: nn.Module) -> bool:
        return module in self.layout.blocks and module not in self.knowledge.unfit["recompute"]

    def weigh(self, activations: int) -> None:
        """Each piece makes a gradient for every weight, which can cost more than recomputing."""
        weights = sum(
            p.nbytes for p in self.layout.root.parameters() if p.requires_grad and not is_lazy(p)
        )
        self._has_heavy_weights = weights > max(_LIGHT_WEIGHTS, activations / 8)

    def escalate(self, path: list[Visit], has_gradients: bool, excess: Excess | None) -> bool:
        """Add a remedy after a failure in these calls, outermost first. False if none is left."""
        if split := next((visit for visit in path if visit.treatment == "split"), None):
            if split.can_be_finer:
                self._failed_pieces[split.module] = split.piece_load, excess
                return True
            if has_gradients and not self.recomputes_in_pieces:
                self.recomputes_in_pieces = True
                return True
        else:
            self.excess = excess
            if self._single_out(path if self._is_stuck(has_gradients) else self._in_blocks(path)):
                self._move_to(_FIRST_SPLIT)
                return True
        self.is_exhausted = not self.climb(has_gradients)
        return not self.is_exhausted

    def climb(self, has_gradients: bool) -> bool:
        for rung in _RUNGS[_RUNGS.index(self.rung) + 1 :]:
            if rung == _FOR_HEAVY_WEIGHTS and not self._has_heavy_weights:
                continue
            if self._effect(rung, has_gradients) != self._effect(self.rung, has_gradients):
                self._move_to(rung)
                return True
        return False

    def _move_to(self, rung: Rung) -> None:
        self.rung, self.recomputes_in_pieces = rung, False
        self._loads.clear()
        self._failed_pieces.clear()

    def _is_stuck(self, has_gradients: bool) -> bool:
        """Whether nothing saved for backward is in the way, so the failure is where it shows."""
        return self.rung.offloads if has_gradients else self.rung.splits

    def _in_blocks(self, path: list[Visit]) -> list[Visit]:
        """Where a first failure may be blamed on a block that no large module would split."""
        is_covered = any(self._is_suspected(v.module) and may_split(v.module) for v in path)
        if is_covered or self.rung != WHOLE:
            return []
        return [visit for visit in path if visit.module in self.layout.blocks]

    def _single_out(self, path: list[Visit]) -> bool:
        for visit in path:
            if not self._is_suspected(visit.module) and self._may_split(visit.module, "anew"):
                self._singled_out.add(type(visit.module))
                return True
        return False

    def _may_split(self, module: nn.Module, draws: Draws) -> bool:
        allowed = ("none", "kept", "anew").index
        needs = self.knowledge.draws.get(module, "none")
        is_unfit = module in self.knowledge.unfit["split"]
        return not is_unfit and allowed(needs) <= allowed(draws) and may_split(module)

    def _effect(self, rung: Rung, has_gradients: bool) -> tuple[object, ...]:
        """Rungs with the same effect on this model need not both be tried."""
        suspects = filter(self._is_suspected, list(self.layout.names)) if rung.splits else ()
        split = {module for module in suspects if self._may_split(module, rung.draws)}
        if not has_gradients:
            return rung.splits, split
        recomputes = rung.recomputes and any(map(self.is_block, self.layout.blocks))
        return split, bool(split) and rung.keeps_last_piece, recomputes, rung.offloads

    def _is_suspected(self, module: nn.Module) -> bool:
        return (
            module is self.layout.root
            or module in self.layout.large_modules
            or type(module) in self._singled_out
        )
