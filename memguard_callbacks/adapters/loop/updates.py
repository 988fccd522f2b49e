"""Getting around the updates of optimizers that the guard was never given.

torch's hooks on optimizers hear of no error, so `step` itself is patched.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from torch.optim import Optimizer

from memguard_callbacks.adapters.torch_shared.runner import StepRunner
from memguard_callbacks.aliases import Nest
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.torch_engine.operators import is_compiling

Handler = Callable[[BaseException], None]


@contextmanager
def guarding_updates(
    runner_for: Callable[[Optimizer], StepRunner | None], on_error: Handler = lambda _: None
) -> Iterator[None]:
    """Guard the steps and loads of optimizers, present and future.

    Args:
        runner_for: Gives None for an optimizer that is to be left alone.
        on_error: Told of an error in a guarded step.
    """
    classes: set[type] = set()

    def step(original: Function, optimizer: Optimizer, /, *args: Nest, **kwargs: Nest) -> Nest:
        if is_compiling() or (runner := runner_for(optimizer)) is None:
            return original(optimizer, *args, **kwargs)
        call = functools.partial(original, optimizer)
        try:
            if args and callable(args[0]):
                return runner.update_with_closure(
                    optimizer, lambda c: call(c, *args[1:], **kwargs), args[0]
                )
            if closure := kwargs.pop("closure", None):
                return runner.update_with_closure(
                    optimizer, lambda c: call(*args, closure=c, **kwargs), closure
                )
            return runner.update(optimizer, functools.partial(call, *args, **kwargs))
        except BaseException as error:
            on_error(error)
            raise

    def load(original: Function, optimizer: Optimizer, state_dict: Nest) -> None:
        runner = runner_for(optimizer)
        with runner.loading_state(optimizer) if runner else nullcontext():
            original(optimizer, state_dict)

    def follow(optimizer: Optimizer) -> None:
        if type(optimizer) not in classes:
            classes.add(type(optimizer))
            patches.enter_context(patch(type(optimizer), "step", step))
        if own := vars(optimizer).get("step"):  # A scheduler's wrapper has the class's old method.
            reference = weakref.ref(optimizer)

            @functools.wraps(own)
            def wrapper(*args: Nest, **kwargs: Nest) -> Nest:
                return step(lambda _, *a, **k: own(*a, **k), reference(), *args, **kwargs)

            vars(optimizer)["step"] = wrapper
            patches.callback(_unwrap, reference, wrapper, own)

    def on_new_group(original: Function, optimizer: Optimizer, group: Nest) -> None:
        original(optimizer, group)
        if len(optimizer.param_groups) == 1:
            follow(optimizer)

    with ExitStack() as patches:
        patches.enter_context(patch(Optimizer, "add_param_group", on_new_group))
        patches.enter_context(patch(Optimizer, "load_state_dict", load))
        for optimizer in (x for x in gc.get_objects() if issubclass(type(x), Optimizer)):
            follow(optimizer)
        yield


def _unwrap(reference: weakref.ref[Optimizer], wrapper: Function, own: Function) -> None:
    if (optimizer := reference()) and vars(optimizer).get("step") is wrapper:
        vars(optimizer)["step"] = own
