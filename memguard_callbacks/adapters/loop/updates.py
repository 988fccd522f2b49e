"""Getting around the updates of optimizers that the guard was never given.

torch's hooks on optimizers hear of no error, so `step` itself is patched.
"""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch.optim import Optimizer

from memguard_callbacks.aliases import Nest
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.torch_engine.operators import is_compiling
from memguard_callbacks.torch_engine.runner import StepRunner

Guard = Callable[[Optimizer, Callable[[StepRunner], Nest]], Nest]
"""Calls the function with a runner if the optimizer is its own, and else returns NotImplemented."""


@contextmanager
def guarding_updates(guard: Guard) -> Iterator[None]:
    """Offer the steps and loads of all optimizers, present and future, to `guard`."""
    classes: set[type] = set()

    def step(original: Function, optimizer: Optimizer, /, *args: Nest, **kwargs: Nest) -> Nest:
        if is_compiling():
            return original(optimizer, *args, **kwargs)

        def guarded(runner: StepRunner) -> Nest:
            if closure := kwargs.pop("closure", None):
                return runner.update(optimizer, lambda c: plain(closure=c), closure)
            if args and callable(args[0]):
                return runner.update(
                    optimizer, lambda c: original(optimizer, c, *args[1:], **kwargs), args[0]
                )
            with runner.updating(optimizer):
                return plain()

        def plain(**closure: Function) -> Nest:
            return original(optimizer, *args, **kwargs, **closure)

        result = guard(optimizer, guarded)
        return plain() if result is NotImplemented else result

    def load(original: Function, optimizer: Optimizer, state_dict: Nest) -> None:
        def guarded(runner: StepRunner) -> None:
            with runner.loading_state(optimizer):
                original(optimizer, state_dict)

        if guard(optimizer, guarded) is NotImplemented:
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
