"""Where a framework has moved a private name, training goes on and the guard says what is off.

The frameworks need their own names, so a name is hidden from the guard's code alone.
"""

import builtins
import functools
import importlib
import logging.handlers
import sys
import types

import pytest

from memguard_callbacks import MemGuard, explain
from memguard_callbacks.recovery.malloc import tighten_heap
from tests.contract.test_harmless import assert_identical
from tests.support.children import run_in_child
from tests.support.jobs import contract_job, headroom_for
from tests.support.limits import limited
from tests.support.outcomes import KEPT_ALIVE, assert_same, full_text


def is_the_guard_asking():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("memguard_callbacks.")


def hide_modules(prefix):
    real_import = builtins.__import__

    def moved(name, *args, **kwargs):
        if name.startswith(prefix) and is_the_guard_asking():
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        return real_import(name, *args, **kwargs)

    builtins.__import__ = moved


def hide_attribute(owner, hidden):
    if isinstance(owner, types.ModuleType):
        owner.__class__ = type("Moved", (types.ModuleType,), {})
        owner = type(owner)
    real_lookup = owner.__getattribute__

    def moved(self, name):
        if name == hidden and is_the_guard_asking():
            raise AttributeError(name)
        return real_lookup(self, name)

    owner.__getattribute__ = moved


def hide(seam):
    """`seam` is "package.module", or "package.module:Class.attribute"."""
    module, _, path = seam.partition(":")
    if not path:
        return hide_modules(module)
    *owners, name = path.split(".")
    return hide_attribute(functools.reduce(getattr, owners, importlib.import_module(module)), name)


def forget_the_torch_engine():
    """Undo the parent's import of it, so that it is imported with the name missing."""
    vars(sys.modules["memguard_callbacks"]).pop("torch_engine", None)
    for name in [n for n in sys.modules if n.startswith("memguard_callbacks.torch_engine")]:
        del sys.modules[name]


def train_without(stack, seam):
    tighten_heap()
    job = contract_job(stack, evaluates=True, rows=32, epochs=1)
    expected, warnings = job([]), logging.handlers.BufferingHandler(99)
    logging.getLogger("memguard_callbacks").addHandler(warnings)
    forget_the_torch_engine()
    hide(seam)
    healthy = job([MemGuard()])
    assert_identical(expected, healthy)
    assert healthy.logs["memguard/host_used_gib"]
    try:
        with limited(stack, headroom=headroom_for(stack)):
            found = job([MemGuard()])
    except Exception as error:
        KEPT_ALIVE.append(failure := error)
    else:
        return assert_same(expected, found)
    # The retry is what went off. The user has the allocator's own error, and was told why.
    if not explain(failure).allocation_failed:
        raise failure
    said = " ".join([full_text(failure), *(record.getMessage() for record in warnings.buffer)])
    assert seam.rpartition(".")[2].rpartition(":")[2] in said, said


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.exhaustive)


@pytest.mark.parametrize(
    ("stack", "seam"),
    [
        slow("tensorflow", "keras.src"),
        slow("tensorflow", "keras:Model._flatten_layers"),
        slow("jax", "keras.src"),
        slow("jax", "keras.src.trainers.data_adapters"),
        slow("jax", "keras:Model._flatten_layers"),
        slow("jax", "keras:Model._jax_state"),
        slow("jax", "jax._src"),
        ("torch", "keras.src"),
        ("torch", "keras.src.losses.loss:reduce_weighted_values"),
        ("torch", "keras:Model._flatten_layers"),
        ("torch", "keras:Variable._value"),
        ("torch", "torch:Tensor._version"),
        ("torch", "torch.utils._python_dispatch"),
        ("lightning", "torch.utils._python_dispatch"),
        ("lightning", "torch:Tensor._version"),
        ("lightning", "torch.nn:Module._buffers"),
        ("lightning", "torchmetrics:Metric._defaults"),
        ("lightning", "torchmetrics:Metric._forward_cache"),
        ("lightning", "pytorch_lightning:LightningModule._current_fx_name"),
        ("lightning", "pytorch_lightning:Trainer._results"),
        ("lightning", "pytorch_lightning:Trainer._logger_connector"),
        ("lightning", "pytorch_lightning.strategies:Strategy.batch_to_device"),
    ],
)
def test_a_moved_name_costs_at_most_the_retry(stack, seam, tmp_path):
    run_in_child(stack, train_without, {"stack": stack, "seam": seam}, tmp_path)
