"""Holding Keras's randomness still, so that the same rows give the same result in any batch."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from keras import ops
from keras.src import backend

from memguard_callbacks.patching import intercepted

_CONSTANT_DRAWS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "normal": lambda given: given["mean"] + 0.5 * given["stddev"],
    "truncated_normal": lambda given: given["mean"] + 0.5 * given["stddev"],
    "uniform": lambda given: 0.25 * given["minval"] + 0.75 * given["maxval"],
    "randint": lambda given: given["minval"],
    "categorical": lambda given: 0,
    "binomial": lambda given: given["counts"],
    "gamma": lambda given: given["alpha"],
    "beta": lambda given: 0.6,
}


@contextmanager
def watching_randomness(still: bool, on_draw: Callable[[], None]) -> Iterator[None]:
    """Report each draw. If `still`, dropout is off and other draws are constants."""

    def draw(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        on_draw()
        if not still:
            return original(*args, **kwargs)
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if name == "dropout":
            return given["inputs"]
        if name == "shuffle":  # No row stays in place, so mixing rows shows.
            return ops.roll(given["x"], 1, given["axis"])
        drawn = original(*args, **kwargs)
        return ops.zeros_like(drawn) + ops.cast(_CONSTANT_DRAWS[name](given), drawn.dtype)

    with ExitStack() as stack:
        for name in ("dropout", "shuffle", *_CONSTANT_DRAWS):
            stack.enter_context(intercepted(backend.random, name, functools.partial(draw, name)))
        yield
