"""The real limit that `keras_jobs.Wide` is sized for."""

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.support.limits import WIDE_HEADROOM, limited


def real_limit(stack):
    tighten_heap()
    return limited(stack, headroom=WIDE_HEADROOM)
