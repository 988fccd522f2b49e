"""What torch's schemas say about an operator, and the base of the engine's dispatch modes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from memguard_callbacks.aliases import Nest

T = TypeVar("T")
Operator: TypeAlias = OpOverload
"""Such as `torch.ops.aten.add.Tensor`."""
Arguments: TypeAlias = dict[str, Any]

STATISTICS = ("running_mean", "running_var")
"""BatchNorm's operators write to these arguments in training, and most don't declare it."""
# The operators of "fsdp" fill and empty the buffers of its collectives.
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "fsdp")
_TORCHS_OWN = ("aten", "prim", "profiler", *_COLLECTIVES)
_CAST_WITHIN = ("_trilinear", "linalg_pinv")
_KEEPING_STATISTICS = ("functional", "no_training", "no_update")
_OVERWRITING = ("bernoulli_", "copy_", "fill_", "normal_", "uniform_", "zero_")
_UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class Schema:
    """The facts about one operator that the engine acts on.

    Attributes:
        name: Without namespace and overload, such as "add_".
        arguments: The names of all arguments, in order.
        defaults: The values of those that have a default.
        written: The names of the arguments that it changes in place.
        has_statistics: It is a BatchNorm that moves its running statistics in training.
        is_view: Its results share the memory of its first argument, which it doesn't read.
        reads_only_shape: It makes a new tensor like its first argument, as `zeros_like` does.
        overwrites: It writes to its first argument without reading it, as `fill_` does.
        only_reserves: It leaves its results for another kernel to fill, as `empty` does.
        is_composite: It is written in terms of other operators.
        is_random: It may draw from a generator.
        calls_others: It is composite, the user's own, or has a kernel on which autocast acts.
        is_pure: It is torch's own, and changes nothing but its new results.
        is_asynchronous: Another thread or stream may use its tensors after it has returned.
    """

    def __init__(self, operator: Operator) -> None:
        self.operator, arguments = operator, operator._schema.arguments
        self.name: str = (name := operator.overloadpacket.__name__)
        self.arguments = tuple(argument.name for argument in arguments)
        self.defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
        self.is_aten = is_aten = operator.namespace == "aten"
        is_norm = is_aten and STATISTICS[0] in self.arguments and "backward" not in name
        written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.written = tuple(n for n in written if n not in STATISTICS or not is_norm)
        self.has_statistics = is_norm and not name.endswith(_KEEPING_STATISTICS)
        self.is_view = is_aten and (operator.is_view or name in _UNDECLARED_VIEWS)
        is_like = name.endswith("_like") or name.startswith("new_")
        self.reads_only_shape = is_aten and is_like and not written
        self.overwrites = is_aten and name in _OVERWRITING
        self.only_reserves = "empty" in name
        self.is_composite = has_kernel(operator, "CompositeImplicitAutograd")
        self.is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_foreign = operator.namespace not in _TORCHS_OWN
        self.calls_others = self.is_composite or name in _CAST_WITHIN or is_foreign
        self.is_asynchronous = is_collective(operator) or name == "record_stream"
        has_effects = written or is_norm or self.is_random or self.is_asynchronous
        self.is_pure = is_aten and not has_effects

    def by_name(self, args: Nest, kwargs: Arguments) -> Arguments:
        """Return the arguments of a call, each under its name."""
        return dict(zip(self.arguments, args, strict=False), **kwargs)


_schemas: dict[int, Schema] = {}


def schema_of(operator: Operator) -> Schema:
    """Return an operator's facts, cached by `id` since its own hash is slow."""
    if (schema := _schemas.get(id(operator))) is None:
        schema = _schemas[id(operator)] = Schema(operator)
    return schema


def registering(table: dict[str, Any], names: str) -> Callable[[T], T]:
    """Return a decorator that enters a function in a table, under each of some operators' names."""

    def register(function: T) -> T:
        table.update(dict.fromkeys(names.split(), function))
        return function

    return register


@functools.cache
def has_kernel(operator: Operator, dispatch_key: str) -> bool:
    """Return whether a kernel is registered for the operator under this dispatch key."""
    name = operator.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, dispatch_key
    )


def is_collective(operator: object) -> bool:
    """Return whether the operator talks to other ranks."""
    return getattr(operator, "namespace", None) in _COLLECTIVES


def tensors_of(value: Nest) -> Iterator[torch.Tensor]:
    """Yield the tensors among an operator's arguments or results."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from tensors_of(item)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_compiling() -> bool:
    """Return whether `torch.compile` is tracing this code, or would compile what it calls."""
    return (
        torch.compiler.is_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
    )


def hide_from_compiler(function: Callable[..., object], with_callees: bool = True) -> None:
    """Keep `torch.compile` from compiling a function that is called within compiled code."""
    from torch._dynamo import eval_frame, types

    skip, default = types.FrameAction.SKIP, types.FrameAction.DEFAULT
    strategy = types.FrameExecStrategy(skip, skip if with_callees else default)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that leaves compiled code compiled."""

    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        """Skip torch's wrapper of `__torch_dispatch__`, which costs each operator a call."""

    def __init__(self) -> None:
        super().__init__()
        hide_from_compiler(type(self).__torch_dispatch__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextmanager
def unwatched() -> Iterator[None]:
    """Run the guard's own operators unseen by any mode, by autograd and by autocast."""
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._DisableAutocast(),
    ):
        yield


@contextmanager
def without_modes() -> Iterator[None]:
    """Take all dispatch modes off this thread's stack for a while."""
    depth = torch._C._len_torch_dispatch_stack()
    modes = [torch._C._pop_torch_dispatch_stack(None) for _ in range(depth)]
    try:
        yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_dispatch_stack(mode)
