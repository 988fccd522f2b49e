"""Real limits for Keras's tests, and what must hold under them."""

import functools

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.limits import WIDE_HEADROOM, limited
from tests.support.outcomes import assert_pieces_add_up

# Ballast is sure to fail, so no unguarded run need show that.
assert_microbatches_add_up = functools.partial(assert_pieces_add_up, runs_unguarded=False)


def real_limit(stack):
    """The limit that `keras_jobs.Wide` is sized for."""
    tighten_heap()
    return limited(stack, headroom=WIDE_HEADROOM)
