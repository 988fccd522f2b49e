"""Generated steps on TensorFlow and JAX end as without a limit, or with the original error.

The limit is a stand-in: the machine reports little free memory. So a program is refused by the
compiler's analysis on JAX, and by the planner's on TensorFlow. Other tests have real limits.
"""

import itertools
import types

import pytest

from memguard_callbacks import explain
from memguard_callbacks.patching import patch
from memguard_callbacks.recovery import host_limit
from tests.support.children import on_stacks
from tests.support.outcomes import full_text, kinds, largest_difference, new_guard


def need_of(case, expected):
    """Run guarded with room to spare, which must change nothing, and return the step's need."""
    needs = []

    def note(require, limit, size, *args):
        needs.append(size)
        require(limit, size, *args)

    with patch(host_limit.HostLimit, "require", note):
        assert largest_difference(expected, case.run([guard := new_guard()])) == 0
    assert kinds(guard) == []
    return max(needs)


def refusing(stack, nth):
    """Have a stage fail in its nth call, once it has done all that it does."""
    from memguard_callbacks.graph_engine import stages

    calls = itertools.count()

    def compile_refusing(compile_, *args):
        compiled, need = compile_(*args)

        def run(*inputs):
            outputs = compiled(*inputs)
            if next(calls) == nth:
                raise MemoryError
            return outputs

        return run, need

    (step,) = (x for x in stages.TracedStep.__subclasses__() if stack in x.__name__.lower())
    return patch(step, "compile", compile_refusing)


def recovers(case, expected, room):
    guard = new_guard()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(host_limit, "available", lambda: room)
        patches.setattr(host_limit.psutil, "swap_memory", lambda: types.SimpleNamespace(free=0))
        try:
            found, error = case.run([guard]), None
        except MemoryError as refused:
            error = refused
    if error:
        print(case.description, full_text(error))
        assert explain(error).resource == "host_memory"
        assert 'split_step="last"' in full_text(error)
        assert "DEBUG" not in full_text(error), "The engine itself has failed."
        return False
    assert set(kinds(guard)) in ({"split"}, {"recompute"}, {"split", "recompute"})
    assert (gap := largest_difference(expected, found)) < 1e-10, (gap, case.description)
    return True


def check_seeds(stack, seeds, shares):
    from tests.keras.generated import Case

    if stack == "jax":
        import jax

        jax.config.update("jax_enable_x64", True)
    recovered = []
    for seed in seeds:
        case = Case(seed)
        expected = case.run([])
        need = need_of(case, expected)
        for share in shares:
            with refusing(stack, nth=seed % 5 if share == max(shares) and seed % 2 == 0 else -1):
                recovered.append(recovers(case, expected, share * need))
    print(recovered)
    return sum(recovered) / len(recovered)


# Any four seeds in a row use every block. Seed 1 has TensorFlow use XLA, and 3 has two passes.
BY_DEFAULT = {"tensorflow": (1, 2), "jax": (0, 3)}


@on_stacks("tensorflow", "jax", timeout=400)
def test_generated_steps_are_exact(stack):
    assert check_seeds(stack, BY_DEFAULT[stack], [0.7]) == 1


@pytest.mark.exhaustive
@on_stacks("tensorflow", "jax", timeout=400)
def test_the_other_stacks_seeds_are_exact_or_refused(stack):
    assert check_seeds(stack, sorted({0, 1, 2, 3} - {*BY_DEFAULT[stack]}), [0.7]) >= 0.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", [4, 8, 12])
@on_stacks("tensorflow", "jax", timeout=590)
def test_more_seeds_and_tighter_limits(stack, first):
    least = 0.9 if stack == "jax" else 0.5
    assert check_seeds(stack, range(first, first + 4), [0.9, 0.4, 0.1]) >= least
