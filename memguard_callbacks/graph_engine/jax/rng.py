"""A chunk's share of the random bits that the whole step would have drawn.

JAX's default generator hashes each element's position with the key, so any part can be made alone.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.random import threefry2x32_p

from memguard_callbacks.aliases import Array
from memguard_callbacks.graph_engine.program import Shape


def can_be_drawn_in_parts(equation: core.JaxprEqn) -> bool:
    key, bits = equation.invars[0].aval, equation.outvars[0].aval
    if key.shape or bits.dtype not in (jnp.uint32, jnp.uint64) or bits.size >= 1 << 32:
        return False
    with equation.ctx.manager:
        return _gives_the_same_bits(key.dtype, bits.dtype, jax.config.jax_threefry_partitionable)


def part_of_draw(key: Array, shape: Shape, dtype: np.dtype[Any], axis: int, rows: Array) -> Array:
    """Return the random bits at `rows` on `axis` of the draw for `shape`, making no others."""
    indices = [rows if at == axis else jnp.arange(size) for at, size in enumerate(shape)]
    grids = jnp.meshgrid(*(x.astype("uint32") for x in indices), indexing="ij", sparse=True)
    position = sum(grid * jnp.uint32(math.prod(shape[at + 1 :])) for at, grid in enumerate(grids))
    words = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(position), position)
    high, low = (word.astype(dtype) for word in words)
    return high << 32 | low if dtype == jnp.uint64 else high ^ low


@functools.cache
def _gives_the_same_bits(generator: object, dtype: np.dtype[Any], is_partitionable: bool) -> bool:
    """Return whether `part_of_draw` matches a whole draw, for this generator and JAX release."""

    def compare() -> Array:
        key = jax.random.key(7, impl="threefry2x32")
        part = part_of_draw(key, (2, 5, 3), dtype, 1, jnp.arange(3, 5))
        return (key.dtype == generator) & (
            part == jax.random.bits(key, (2, 5, 3), dtype)[:, 3:]
        ).all()

    return is_partitionable and bool(jax.jit(compare).lower().compile()())
