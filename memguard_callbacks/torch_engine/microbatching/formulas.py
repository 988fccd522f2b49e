"""A step's scalars as formulas, by which the whole batch's values follow from its microbatches'.

A loss is a small formula over reductions: `(losses * mask).sum() / mask.sum()`, or
`cross_entropy(...) + 0.1 * penalty.mean()`. Each reduction adds up by its own denominator.
"""

import math
import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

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


@dataclass(eq=False)
class Leaf:
    """A reduction's result, or any scalar whose origin is unknown."""

    value: Any
    declared: Rule | None = None
    elements: int = 0
    count: Any = math.nan


@dataclass(eq=False)
class Operation:
    """A call of an arithmetic function on leaves, constants and other operations."""

    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    size: int = field(init=False)

    def __post_init__(self) -> None:
        operands = _operands([self.args, list(self.kwargs.values())])
        self.size = 1 + sum(getattr(operand, "size", 0) for operand in operands)


def _operands(nest: Any) -> Iterator[Leaf | Operation]:
    if isinstance(nest, list):
        for item in nest:
            yield from _operands(item)
    elif isinstance(nest, (Leaf, Operation)):
        yield nest


class Formula:
    """One microbatch's scalar. `structure` is equal for microbatches that took the same path."""

    def __init__(self, root: Leaf | Operation, result: Any) -> None:
        self.result = result
        self.leaves: list[Leaf] = []
        self.structure = self._flatten(root)
        self.value = math.nan
        self.readings: list[Reading] = []
        self.has_gradient: list[bool] = []

    def _flatten(self, node: Any) -> Any:
        if isinstance(node, Leaf):
            if node not in self.leaves:
                self.leaves.append(node)
            return "leaf", self.leaves.index(node)
        if isinstance(node, Operation):
            named = tuple((key, self._flatten(arg)) for key, arg in node.kwargs.items())
            return "call", node.function, self._flatten(node.args), named
        if isinstance(node, list):
            return "list", *map(self._flatten, node)
        return "as is", node

    def settle(self) -> None:
        """Read the numbers, and let go of the microbatch's graph."""
        self.value = float(detached(self.result))
        self.result = detached(self.result)
        self.has_gradient = [getattr(leaf.value, "requires_grad", False) for leaf in self.leaves]
        self.readings = [
            Reading(_number(leaf.value), float(detached(leaf.count))) for leaf in self.leaves
        ]
        self.leaves = [
            Leaf(detached(leaf.value), leaf.declared, leaf.elements) for leaf in self.leaves
        ]

    def summand(self, index: int) -> Reading:
        """Return a leaf as a term of a sum: 0 for a `max(count, 1)` with nothing to count."""
        reading, values = self.readings[index], [reading.value for reading in self.readings]
        if reading.value != 1 or self.leaves[index].declared or self.has_gradient[index]:
            return reading
        doubled = [*values[:index], 2, *values[index + 1 :]]
        return Reading(0) if self.evaluate(doubled) == self.evaluate(values) else reading

    def evaluate(self, values: Sequence[float]) -> float:
        return float(evaluate(self.structure, self._inputs(values)))

    def slopes(self, values: Sequence[float]) -> list[float]:
        """Return the derivative by each leaf that carries a gradient, and 0 for the others."""
        inputs = self._inputs(values)
        wanted = [
            x.requires_grad_() for x, has in zip(inputs, self.has_gradient, strict=True) if has
        ]
        with torch.enable_grad():
            result = evaluate(self.structure, inputs)
            if not getattr(result, "requires_grad", False):
                return [0.0] * len(inputs)
            found = iter(torch.autograd.grad(result, wanted, materialize_grads=True))
        return [float(next(found)) if has else 0.0 for has in self.has_gradient]

    def _inputs(self, values: Sequence[float]) -> list[Any]:
        return [
            torch.tensor(value, dtype=torch.float64, device="cpu")
            if torch.is_tensor(leaf.value)
            else value
            for leaf, value in zip(self.leaves, values, strict=True)
        ]


def evaluate(structure: Any, inputs: list[Any]) -> Any:
    kind, *rest = structure
    if kind == "leaf":
        value = inputs[rest[0]]
        return value.clone() if torch.is_tensor(value) else value  # The call may be in place.
    if kind == "list":
        return [evaluate(item, inputs) for item in rest]
    if kind == "call":
        function, args, named = rest
        return function(*evaluate(args, inputs), **{k: evaluate(v, inputs) for k, v in named})
    return rest[0]


def _number(value: Any) -> float:
    return float(value.detach()) if torch.is_tensor(value) else value


@dataclass
class Combiner:
    """How one scalar of a step combines over microbatches."""

    structure: Any = None
    """The formula that `leaf_rules` is for; None if only `rule` is known."""
    leaf_rules: list[Rule] = field(default_factory=list)
    rule: Rule = Rule.MEAN
    is_exact: bool = False

    @classmethod
    def learn(
        cls, name: str, whole: Formula, parts: list[Formula], rows: Sequence[int], tolerance: float
    ) -> "Combiner":
        """Find the rules from a probe in which the same rows ran whole and in parts."""
        values = [Reading(part.value) for part in parts]
        candidates = rules_for(name, whole.value)
        rule = find_rule(Reading(whole.value), values, rows, candidates, tolerance)
        is_constant = bool(whole.value) and all(part.value == whole.value for part in parts)
        # A score can agree on a few rows by chance.
        is_exact = rule is Rule.SUM or (rule is not None and ("loss" in name or is_constant))
        opaque = cls(rule=rule or Rule.MEAN, is_exact=is_exact)
        if not (alike := _alike(whole.structure, parts, rows)):
            return opaque
        leaf_rules = [
            _leaf_rule(name, index, whole, *alike, tolerance) for index in range(len(whole.leaves))
        ]
        if None in leaf_rules:
            return opaque
        traced = cls(whole.structure, [r for r in leaf_rules if r], opaque.rule, is_exact=True)
        return traced if gap(whole.value, traced.value(parts, rows)) <= tolerance else opaque

    @classmethod
    def guess(cls, parts: list[Formula], rows: Sequence[int]) -> "Combiner":
        """Find the rules without a probe, from what each reduction declares."""
        if any(part.structure != parts[0].structure for part in parts):
            return cls()
        rules = []
        for index, leaf in enumerate(parts[0].leaves):
            values = [part.readings[index].value for part in parts]
            if values == list(rows) and not torch.is_tensor(leaf.value):
                rules.append(Rule.SUM)  # len(batch)
            elif len(set(values)) == 1 and parts[0].has_gradient[index]:
                rules.append(Rule.MEAN)  # A regulariser
            else:
                rules.append(leaf.declared or Rule.MEAN)
        return cls(parts[0].structure, rules)

    def applies_to(self, parts: Sequence[Formula | None], rows: Sequence[int]) -> bool:
        return self.structure is not None and bool(_alike(self.structure, parts, rows))

    def value(self, parts: Sequence[Formula | None], rows: Sequence[int]) -> float:
        if self.structure is not None and (alike := _alike(self.structure, parts, rows)):
            return alike[0][0].evaluate(self._whole_leaves(*alike))
        present = [(Reading(part.value), n) for part, n in zip(parts, rows, strict=True) if part]
        return combine(self.rule, [reading for reading, _ in present], [n for _, n in present])

    def coefficients(
        self, parts: Sequence[Formula | None], rows: Sequence[int]
    ) -> list[list[float] | None]:
        """Return each microbatch's leaves' weights in the whole gradient. Needs `applies_to`."""
        kept, kept_rows = _alike(self.structure, parts, rows) or ([], [])
        slopes = kept[0].slopes(self._whole_leaves(kept, kept_rows))
        by_leaf = [
            shares(rule, kept_rows, [part.readings[index].count for part in kept])
            for index, rule in enumerate(self.leaf_rules)
        ]
        by_microbatch = {
            id(part): [
                s * leaf[at] if s and leaf[at] else 0.0
                for s, leaf in zip(slopes, by_leaf, strict=True)
            ]
            for at, part in enumerate(kept)
        }
        return [by_microbatch.get(id(part)) for part in parts]

    def has_unsteady_constant(self, parts: Sequence[Formula | None], rows: Sequence[int]) -> bool:
        """Return whether a Python number taken for a constant differs between microbatches."""
        kept, _ = _alike(self.structure, parts, rows) or ([], [])
        return any(
            rule is Rule.MEAN
            and any(not torch.is_tensor(part.leaves[index].value) for part in kept)
            and len({part.readings[index].value for part in kept}) > 1
            for index, rule in enumerate(self.leaf_rules)
        )

    def _whole_leaves(self, parts: list[Formula], rows: list[int]) -> list[float]:
        return [_whole_leaf(rule, index, parts, rows) for index, rule in enumerate(self.leaf_rules)]


def _whole_leaf(rule: Rule, index: int, parts: list[Formula], rows: list[int]) -> float:
    if rule is not Rule.SUM:
        return combine(rule, [part.readings[index] for part in parts], rows)
    total = combine(rule, [part.summand(index) for part in parts], rows)
    return total or (1 if all(part.readings[index].value == 1 for part in parts) else total)


def _alike(
    structure: Any, parts: Sequence[Formula | None], rows: Sequence[int]
) -> tuple[list[Formula], list[int]] | None:
    """Return the microbatches with this structure, if all others have returned None or zero."""
    kept, kept_rows = [], []
    for part, count in zip(parts, rows, strict=True):
        if part and part.structure == structure:
            kept.append(part)
            kept_rows.append(count)
        elif part and part.value != 0:
            return None
    return (kept, kept_rows) if kept else None


def _leaf_rule(
    name: str, index: int, whole: Formula, parts: list[Formula], rows: list[int], tolerance: float
) -> Rule | None:
    leaf, total = whole.leaves[index], whole.readings[index]
    readings = [part.readings[index] for part in parts]
    if leaf.declared and leaf.elements == sum(part.leaves[index].elements for part in parts):
        return find_rule(total, readings, rows, (leaf.declared, Rule.MEAN, Rule.SUM), tolerance)
    if whole.structure[0] == "leaf":  # Nothing is known about it that `rule` doesn't say.
        return None
    if "loss" not in name and torch.is_tensor(leaf.value):
        is_constant = total.value and all(reading.value == total.value for reading in readings)
        return Rule.MEAN if is_constant else None
    summands = [part.summand(index) for part in parts]
    as_mean = find_rule(total, readings, rows, [Rule.MEAN], tolerance)
    return as_mean or find_rule(total, summands, rows, [Rule.SUM], tolerance)


class LossTracer(TorchFunctionMode):
    """Notes the reductions and the scalar arithmetic of one microbatch's step."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes: dict[int, tuple[Any, Leaf | Operation, bool]] = {}
        self.target_counts: list[Any] = []
        """The denominators of the losses that can ignore or weigh targets."""
        self._scaled: dict[int, tuple[Any, Any, Leaf | Operation]] = {}
        self._items: dict[float, Leaf | Operation] = {}

    def formula(self, value: Any) -> Formula:
        """Return the formula by which a scalar tensor or a Python number came about."""
        if torch.is_tensor(value):
            return Formula(self._node(value), value)
        return Formula(self._items.get(value) or Leaf(value), value)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        spelled = getattr(func, "__name__", "")
        name = spelled.strip("_")
        if name == "get":  # Attributes, such as `shape`.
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

    def _note_division(self, result: Any, rows: Any, divisor: Any) -> None:
        """Note a division by a scalar, since `(losses / count).sum()` is `losses.sum() / count`."""
        if id(divisor) in self._nodes and torch.is_tensor(rows) and rows.shape == result.shape:
            self._scaled[id(result)] = result, rows, self._node(divisor)

    def _reduction(self, name: str, result: Any, args: Any, kwargs: Any) -> Leaf | Operation | None:
        if name in ("sum", "mean") and id(args[0]) in self._scaled:
            _, rows, divisor = self._scaled[id(args[0])]
            rows = rows.to(result.dtype)
            numerator = _reduction(name, getattr(rows, name)(), (rows,), {})
            return Operation(torch.div, [numerator, divisor], {}) if numerator else None
        leaf = _reduction(name, result, args, kwargs)
        if leaf and torch.is_tensor(leaf.count):
            self.target_counts.append(leaf.count)
        return leaf

    def _scalar_node(self, name: str, func: Any, args: Any, kwargs: Any) -> Leaf | Operation | None:
        if name in _CONVERSIONS:
            return self._node(args[0]) if id(args[0]) in self._nodes else None
        if func is torch.where and len(args) == 3 and all(getattr(x, "ndim", 0) == 0 for x in args):
            chosen = args[1] if args[0] else args[2]
            return self._node(chosen) if torch.is_tensor(chosen) else None
        if name not in _ARITHMETIC:
            return None
        flat = [x for arg in (*args, *kwargs.values()) for x in _spread(arg) if torch.is_tensor(x)]
        # Beside a traced value, a tensor of its size is a weight and has no rows.
        sizes = {x.numel() for x in flat if id(x) in self._nodes}
        if not all(x.ndim == 0 or (x.ndim == 1 and x.numel() in sizes) for x in flat):
            return None
        operands = [self._operand(arg) for arg in args]
        named = {key: self._operand(arg) for key, arg in kwargs.items() if key != "dtype"}
        operation = Operation(func, operands, named)
        return operation if operation.size <= _MOST_OPERATIONS else None

    def _operand(self, arg: Any) -> Any:
        if isinstance(arg, (list, tuple)):
            return [self._operand(item) for item in arg]
        if torch.is_tensor(arg) and arg.ndim and id(arg) not in self._nodes:
            return Operation(torch.stack, [[Leaf(item.clone()) for item in arg]], {})
        if torch.is_tensor(arg):
            return self._node(arg)
        is_number = isinstance(arg, numbers.Real) and not isinstance(arg, bool)
        return Leaf(arg) if is_number else arg

    def _node(self, tensor: Any) -> Leaf | Operation:
        _, node, required_grad = self._nodes.get(id(tensor), (None, None, None))
        # What a reentrant checkpoint returns was recorded without its gradient.
        if node is None or required_grad != tensor.requires_grad:
            return Leaf(tensor.clone())
        return node


def _spread(arg: Any) -> Any:
    return arg if isinstance(arg, (list, tuple)) else (arg,)


def _reduction(name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> Leaf | None:
    source = args[0]
    if source.ndim == 0 or source.is_nested or result.is_complex():
        return None
    elements = source.numel()
    how = kwargs.get("reduction") if name.endswith("_loss") or name in _LOSSES else name
    # A copy, because `loss += ...` would change the original.
    if how in _SUMS:
        return Leaf(result.clone(), Rule.SUM, elements)
    if how == "nanmean":
        return Leaf(result.clone(), Rule.COUNTED, elements, (~source.isnan()).sum())
    if how == "batchmean":
        return Leaf(result.clone(), Rule.COUNTED, elements, len(source))
    if how == "mean":
        return Leaf(result.clone(), Rule.COUNTED, elements, _denominator(name, args, kwargs))
    return None


def _denominator(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    weight = kwargs.get("weight")
    if name in ("cross_entropy", "nll_loss") and not args[1].is_floating_point():
        counted = args[1] != kwargs.get("ignore_index", -100)
        return counted.sum() if weight is None else (weight[args[1] * counted] * counted).sum()
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return weight.sum()
    return args[0].numel()
