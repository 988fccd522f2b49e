"""A step's scalars as formulas, by which the whole batch's values follow from its microbatches'.

A loss is a small formula over reductions: `(losses * mask).sum() / mask.sum()`, or
`cross_entropy(...) + 0.1 * penalty.mean()`. Each reduction adds up by its own denominator.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch.overrides import TorchFunctionMode

from memguard_callbacks import nests
from memguard_callbacks.aliases import Nest
from memguard_callbacks.patching import Function
from memguard_callbacks.recovery.microbatching.weights import (
    Reading,
    Rule,
    combine,
    find_rule,
    gap,
    rules_for,
    shares,
)
from memguard_callbacks.torch_engine.arrays import detached
from memguard_callbacks.torch_engine.operators import Arguments, tensors_of

Scalar: TypeAlias = torch.Tensor | float

_ARITHMETIC = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "neg", "mul", "rmul", "imul"),
    *("div", "rdiv", "idiv", "truediv", "rtruediv", "itruediv", "divide", "true_divide"),
    *("pow", "sqrt", "square", "exp", "log", "log10", "log1p", "abs", "reciprocal"),
    *("clamp", "clamp_min", "clamp_max", "clip", "maximum", "minimum", "nan_to_num"),
    *("stack", "sum", "mean", "detach"),
}
_CONVERSIONS = {"to", "type", "type_as", "float", "double", "cpu", "clone", "contiguous", "squeeze"}
_DIVISIONS = {"div", "divide", "true_divide", "__truediv__"}
_SUMS = {"sum", "nansum", "count_nonzero"}
_LOSSES = {"cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}
# A longer chain, such as a sum over all parameters, is taken as one opaque number.
_MOST_OPERATIONS = 150


class Leaf:
    """A reduction's result, or any scalar whose origin is unknown."""

    def __init__(
        self, value: Scalar, declared: Rule | None = None, numel: int = 0, count: Scalar = math.nan
    ) -> None:
        self.value, self.declared, self.numel, self.count = value, declared, numel, count
        self.has_gradient: bool = getattr(value, "requires_grad", False)

    def settle(self) -> None:
        """Read the numbers, and let go of the microbatch's graph."""
        self.value, self.count = detached(self.value), detached(self.count)
        number = float(self.value) if torch.is_tensor(self.value) else self.value
        self.reading = Reading(number, float(self.count))


class Operation:
    """A call of an arithmetic function on leaves, constants and other operations."""

    def __init__(self, function: Function, args: list[Nest], kwargs: Arguments) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        operands = (leaf for _, leaf in nests.leaves([args, kwargs]))
        self.size: int = 1 + sum(each.size for each in operands if isinstance(each, Operation))


Node = Leaf | Operation


def _fold(node: Nest, of_leaf: Callable[[Leaf], Nest], of_call: Function) -> Nest:
    """Work a formula out from its leaves up, with `of_call(function, args, kwargs)`."""
    if isinstance(node, Operation):
        kwargs = {key: _fold(arg, of_leaf, of_call) for key, arg in node.kwargs.items()}
        return of_call(node.function, _fold(node.args, of_leaf, of_call), kwargs)
    if isinstance(node, list):
        return [_fold(item, of_leaf, of_call) for item in node]
    return of_leaf(node) if isinstance(node, Leaf) else node


class Formula:
    """One microbatch's scalar. `structure` is equal for microbatches that took the same path."""

    def __init__(self, root: Node, result: Nest, rows: int) -> None:
        self.root, self.result, self.rows, self.value = root, result, rows, math.nan
        places: dict[Leaf, int] = {}
        self.structure = _fold(root, lambda x: (places.setdefault(x, len(places)),), lambda *x: x)
        self.leaves = list(places)

    def settle(self) -> None:
        """Read the numbers, and let go of the microbatch's graph."""
        self.result = detached(self.result)
        self.value = float(self.result)
        for leaf in self.leaves:
            leaf.settle()

    @property
    def values(self) -> list[float]:
        return [leaf.reading.value for leaf in self.leaves]

    def summand(self, index: int) -> Reading:
        """Return a leaf as a term of a sum: 0 for a `max(count, 1)` with nothing to count."""
        leaf, values = self.leaves[index], self.values
        if leaf.reading.value != 1 or leaf.declared or leaf.has_gradient:
            return leaf.reading
        doubled = [*values[:index], 2, *values[index + 1 :]]
        return Reading(0) if self.evaluate(doubled) == self.evaluate(values) else leaf.reading

    def evaluate(self, values: Sequence[float]) -> float:
        """Return the formula's value for other values of its leaves."""
        return float(detached(self._run(values)[0]))

    @torch.enable_grad()
    def slopes(self, values: Sequence[float]) -> list[float]:
        """Return the derivative by each leaf that carries a gradient, and 0 for the others."""
        result, inputs = self._run(values)
        if not getattr(result, "requires_grad", False):
            return [0.0] * len(inputs)
        wanted = [x for leaf, x in inputs.items() if leaf.has_gradient]
        found = iter(torch.autograd.grad(result, wanted, materialize_grads=True))
        return [float(next(found)) if leaf.has_gradient else 0.0 for leaf in inputs]

    def _run(self, values: Sequence[float]) -> tuple[Scalar, dict[Leaf, Scalar]]:
        inputs = {
            leaf: torch.tensor(value, dtype=torch.float64, device="cpu")
            if torch.is_tensor(leaf.value)
            else value
            for leaf, value in zip(self.leaves, values, strict=True)
        }

        def copy_of(leaf: Leaf) -> Scalar:  # A call may be in place.
            x: Nest = inputs[leaf]
            return x.requires_grad_(leaf.has_gradient).clone() if torch.is_tensor(x) else x

        return _fold(self.root, copy_of, lambda call, args, kwargs: call(*args, **kwargs)), inputs


@dataclass
class Combiner:
    """How one scalar of a step combines over the microbatches that have it, its `parts`.

    Attributes:
        structure: The formula that `leaf_rules` is for; None if only `rule` is known.
    """

    structure: object = None
    leaf_rules: list[Rule] = field(default_factory=list)
    rule: Rule = Rule.MEAN
    is_exact: bool = False

    @classmethod
    def learn(cls, name: str, whole: Formula, parts: list[Formula], tolerance: float) -> "Combiner":
        """Find the rules from a probe in which the same rows ran whole and in parts."""
        values, candidates = [Reading(part.value) for part in parts], rules_for(name, whole.value)
        rule = find_rule(Reading(whole.value), values, _rows(parts), candidates, tolerance)
        is_constant = bool(whole.value) and all(part.value == whole.value for part in parts)
        # A score can agree on a few rows by chance.
        is_exact = rule is Rule.SUM or (rule is not None and ("loss" in name or is_constant))
        opaque = cls(rule=rule or Rule.MEAN, is_exact=is_exact)
        if not (alike := cls(whole.structure).alike(parts)):
            return opaque
        rules = [_leaf_rule(name, at, whole, alike, tolerance) for at in range(len(whole.leaves))]
        if None in rules:
            return opaque
        traced = cls(whole.structure, [rule for rule in rules if rule], opaque.rule, is_exact=True)
        return traced if gap(whole.value, traced.value(parts)) <= tolerance else opaque

    @classmethod
    def guess(cls, parts: list[Formula]) -> "Combiner":
        """Find the rules without a probe, from what each reduction declares."""
        if not parts or any(part.structure != parts[0].structure for part in parts):
            return cls()
        rules = []
        for index, leaf in enumerate(parts[0].leaves):
            values = [part.values[index] for part in parts]
            if values == _rows(parts) and not torch.is_tensor(leaf.value):
                rules.append(Rule.SUM)  # len(batch)
            elif len(set(values)) == 1 and leaf.has_gradient:
                rules.append(Rule.MEAN)  # A regulariser
            else:
                rules.append(leaf.declared or Rule.MEAN)
        return cls(parts[0].structure, rules)

    def alike(self, parts: list[Formula]) -> list[Formula]:
        """Return the parts with this structure, if all others are zero; or else none."""
        is_served = all(part.structure == self.structure or part.value == 0 for part in parts)
        return [part for part in parts if is_served and part.structure == self.structure]

    def value(self, parts: list[Formula]) -> float:
        """Return the whole batch's value."""
        if alike := self.alike(parts):
            return alike[0].evaluate(self._whole_leaves(alike))
        return combine(self.rule, [Reading(part.value) for part in parts], _rows(parts))

    def coefficients(self, alike: list[Formula]) -> dict[Formula | None, list[float]]:
        """Return, for each of the parts that are `alike`, its leaves' weights in the gradient."""
        slopes, columns = alike[0].slopes(self._whole_leaves(alike)), []
        for index, (slope, rule) in enumerate(zip(slopes, self.leaf_rules, strict=True)):
            by_part = shares(rule, _rows(alike), [each.count for each in _readings(alike, index)])
            columns.append([slope * share if slope and share else 0.0 for share in by_part])
        return {part: [column[at] for column in columns] for at, part in enumerate(alike)}

    def has_unsteady_constant(self, alike: list[Formula]) -> bool:
        """Return whether a Python number taken for a constant differs between microbatches."""
        return any(
            rule is Rule.MEAN
            and any(not torch.is_tensor(part.leaves[index].value) for part in alike)
            and len({part.values[index] for part in alike}) > 1
            for index, rule in enumerate(self.leaf_rules)
        )

    def _whole_leaves(self, parts: list[Formula]) -> list[float]:
        return [_whole_leaf(rule, index, parts) for index, rule in enumerate(self.leaf_rules)]


def _rows(parts: list[Formula]) -> list[int]:
    return [part.rows for part in parts]


def _readings(parts: list[Formula], index: int) -> list[Reading]:
    return [part.leaves[index].reading for part in parts]


def _whole_leaf(rule: Rule, index: int, parts: list[Formula]) -> float:
    if rule is not Rule.SUM:
        return combine(rule, _readings(parts, index), _rows(parts))
    total = combine(rule, [part.summand(index) for part in parts], _rows(parts))
    return total or (1 if all(part.values[index] == 1 for part in parts) else total)


def _leaf_rule(
    name: str, index: int, whole: Formula, parts: list[Formula], tolerance: float
) -> Rule | None:
    leaf, readings, rows = whole.leaves[index], _readings(parts, index), _rows(parts)
    total = leaf.reading
    if leaf.declared and leaf.numel == sum(part.leaves[index].numel for part in parts):
        return find_rule(total, readings, rows, (leaf.declared, Rule.MEAN, Rule.SUM), tolerance)
    if whole.root is leaf:  # Nothing is known about it that `Combiner.rule` doesn't say.
        return None
    if "loss" not in name and torch.is_tensor(leaf.value):
        is_constant = total.value and all(reading.value == total.value for reading in readings)
        return Rule.MEAN if is_constant else None
    summands = [part.summand(index) for part in parts]
    as_mean = find_rule(total, readings, rows, [Rule.MEAN], tolerance)
    return as_mean or find_rule(total, summands, rows, [Rule.SUM], tolerance)


class LossTracer(TorchFunctionMode):
    """Notes the reductions and the scalar arithmetic of one microbatch's step.

    Attributes:
        target_counts: The denominators of the losses that can ignore or weigh targets.
    """

    def __init__(self) -> None:
        super().__init__()
        self.target_counts: list[torch.Tensor] = []
        # By the `id` of a tensor, which they hold so that it is not used again.
        self._nodes: dict[int, tuple[torch.Tensor, Node, bool]] = {}
        self._scaled: dict[int, tuple[torch.Tensor, torch.Tensor, Node]] = {}
        self._items: dict[float, Node] = {}

    def formula(self, value: Scalar, rows: int) -> Formula:
        """Return the formula by which a scalar tensor or a Python number came about."""
        root = self._node(value) if torch.is_tensor(value) else self._items.get(value)
        return Formula(root or Leaf(value), value, rows)

    def __torch_function__(
        self, func: Function, types: Nest, args: Nest = (), kwargs: Arguments | None = None
    ) -> Nest:
        kwargs, spelled = kwargs or {}, getattr(func, "__name__", "")
        if (name := spelled.strip("_")) == "get":  # Attributes, such as `shape`.
            return func(*args, **kwargs)
        node = self._scalar_node(name, func, args, kwargs)
        result = func(*args, **kwargs)
        if name in ("item", "float") and isinstance(result, float) and result % 1:
            self._items[result] = self._node(args[0])  # Whole numbers could be anything.
        if not torch.is_tensor(result):
            return result
        self._nodes.pop(id(result), None)  # It may have been changed in place.
        self._scaled.pop(id(result), None)
        if node is None and result.ndim == 0 and args and torch.is_tensor(args[0]):
            node = self._reduction(name, result, args, kwargs)
        elif node is None and spelled in _DIVISIONS and len(args) == 2 and not kwargs:
            self._note_division(result, *args)
        if node is not None:
            self._nodes[id(result)] = result, node, result.requires_grad
        return result

    def _note_division(self, result: torch.Tensor, rows: Scalar, divisor: Scalar) -> None:
        """Note a division by a scalar, since `(losses / count).sum()` is `losses.sum() / count`."""
        if id(divisor) in self._nodes and getattr(rows, "shape", None) == result.shape:
            self._scaled[id(result)] = result, rows, self._node(divisor)

    def _reduction(self, name: str, result: Nest, args: Nest, kwargs: Arguments) -> Node | None:
        if name in ("sum", "mean") and id(args[0]) in self._scaled:
            _, rows, divisor = self._scaled[id(args[0])]
            rows = rows.to(result.dtype)
            numerator = _reduction(name, getattr(rows, name)(), (rows,), {})
            return Operation(torch.div, [numerator, divisor], {}) if numerator else None
        leaf = _reduction(name, result, args, kwargs)
        if leaf and torch.is_tensor(leaf.count):
            self.target_counts.append(leaf.count)
        return leaf

    def _scalar_node(self, name: str, func: Function, args: Nest, kwargs: Arguments) -> Node | None:
        if name in _CONVERSIONS:
            return self._node(args[0]) if id(args[0]) in self._nodes else None
        if func is torch.where and len(args) == 3 and all(getattr(x, "ndim", 0) == 0 for x in args):
            chosen = args[1] if args[0] else args[2]
            return self._node(chosen) if torch.is_tensor(chosen) else None
        if name not in _ARITHMETIC:
            return None
        flat = list(tensors_of([*args, *kwargs.values()]))
        # Beside a traced value, a tensor of its size is a weight and has no rows.
        sizes = {x.numel() for x in flat if id(x) in self._nodes}
        if not all(x.ndim == 0 or (x.ndim == 1 and x.numel() in sizes) for x in flat):
            return None
        named = {key: self._operand(arg) for key, arg in kwargs.items() if key != "dtype"}
        operation = Operation(func, self._operand(args), named)
        return operation if operation.size <= _MOST_OPERATIONS else None

    def _operand(self, arg: Nest) -> Nest:
        if isinstance(arg, (list, tuple)):
            return [self._operand(item) for item in arg]
        if torch.is_tensor(arg) and arg.ndim and id(arg) not in self._nodes:
            return Operation(torch.stack, [[Leaf(item.clone()) for item in arg]], {})
        if torch.is_tensor(arg):
            return self._node(arg)
        return Leaf(arg) if is_scalar(arg) else arg

    def _node(self, tensor: torch.Tensor) -> Node:
        _, node, required_grad = self._nodes.get(id(tensor), (None, None, None))
        # What a reentrant checkpoint returns was recorded without its gradient.
        if node is None or required_grad != tensor.requires_grad:
            return Leaf(tensor.clone())
        return node


def is_scalar(value: Nest) -> bool:
    """Return whether a value is one real number, in a tensor or not."""
    if torch.is_tensor(value):
        return value.ndim == 0 and not value.is_complex() and value.dtype != torch.bool
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _reduction(name: str, result: torch.Tensor, args: Nest, kwargs: Arguments) -> Leaf | None:
    source, weight = args[0], kwargs.get("weight")
    if source.ndim == 0 or source.is_nested or result.is_complex():
        return None
    how = kwargs.get("reduction") if name.endswith("_loss") or name in _LOSSES else name
    if how not in (*_SUMS, "mean", "nanmean", "batchmean"):
        return None
    count = len(source) if how == "batchmean" else source.numel()
    if how in _SUMS:
        count = math.nan
    elif how == "nanmean":
        count = (~source.isnan()).sum()
    elif name in ("cross_entropy", "nll_loss") and not args[1].is_floating_point():
        counted = args[1] != kwargs.get("ignore_index", -100)
        count = counted.sum() if weight is None else (weight[args[1] * counted] * counted).sum()
    elif name in ("mse_loss", "l1_loss") and weight is not None:
        count = weight.sum()
    # A copy, because `loss += ...` would change the original.
    return Leaf(result.clone(), Rule.SUM if how in _SUMS else Rule.COUNTED, source.numel(), count)
