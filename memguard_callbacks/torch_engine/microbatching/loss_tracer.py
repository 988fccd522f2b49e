"""Watches how a step turns rows into scalars, changing nothing.

A loss is a small formula over reductions: `(losses * mask).sum() / mask.sum()`, or
`cross_entropy(...) + 0.1 * penalty.mean()`. With that formula and each reduction's denominator,
the whole batch's loss follows from its microbatches.
"""

import numbers
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from memguard_callbacks.recovery.microbatching.weights import Rule
from memguard_callbacks.torch_engine.microbatching.formulas import Formula, Leaf, Operation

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
