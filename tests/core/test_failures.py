import gc
import weakref

import pytest

from memguard_callbacks.recovery.errors import Collector, release


class Cycle:
    def __init__(self):
        self.itself = self


def old_garbage():
    cycle = Cycle()
    gc.collect(1)
    return weakref.ref(cycle)


@pytest.fixture
def collector():
    gc.disable()
    yield Collector()
    gc.enable()


def test_the_first_failure_frees_garbage_of_any_age(collector):
    left = old_garbage()
    collector.begin_attempt()
    collector.collect()
    assert left() is None


def test_a_later_failure_frees_what_its_attempt_left_and_looks_no_further(collector):
    collector.collect()
    earlier = old_garbage()
    collector.begin_attempt()
    own = weakref.ref(Cycle())
    collector.collect()
    assert own() is None
    assert earlier() is not None

    collector.make_next_full()
    collector.collect()
    assert earlier() is None


def test_garbage_that_grew_old_within_the_attempt_is_freed(collector):
    collector.collect()
    collector.begin_attempt()
    left = old_garbage()
    collector.collect()
    assert left() is None


def test_releasing_an_error_frees_what_only_its_closures_hold():
    class Activations:
        pass

    references, survivors = [], []

    def step(keeps_a_closure):
        activations = Activations()
        references.append(weakref.ref(activations))

        def layer():
            raise MemoryError(type(activations).__name__)

        if keeps_a_closure:
            survivors.append(lambda: activations)
        layer()

    errors = []
    for keeps_a_closure in (False, True):
        with pytest.raises(MemoryError) as caught:
            step(keeps_a_closure)
        errors.append(caught.value)
        release(caught.value)
    assert references[0]() is None
    assert survivors[0]() is references[1]() is not None
