"""Naming the variable that keeps an earlier fold alive."""

import io
import pdb
import sys
import types
import weakref

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.sizes import MIB
from tests.folds.training import (
    events_of,
    fit,
    holders_of,
    large_tensor,
    lightning_module,
    trainer,
    weights_of,
)
from tests.support.children import on_stacks


def array(mib=16):
    return np.zeros(mib * MIB, "uint8")


@on_stacks(gpu_too=True)
def test_kept_models_and_tensors_are_named_measured_and_left_intact(stack, device):
    guard, ensemble, outputs = MemGuard(log_dir=None), [], {}
    data_set = large_tensor(stack)
    for fold in guard.folds(range(3)):
        if fold == 0:
            ensemble.append({"model": fit(stack, [guard])})
            outputs["logits"] = large_tensor(stack)
            weights = weights_of(ensemble[0]["model"])
    first, second = events_of(guard, "fold")
    holders = holders_of(first)
    assert set(holders) == {"ensemble", "outputs"}
    assert (holders["ensemble"]["models"], holders["outputs"]["bytes"]) == (1, 16 * MIB)
    # 20 parameters; Lightning's has Adam's two moments and a gradient for each.
    assert (320 if stack == "lightning" else 80) <= holders["ensemble"]["bytes"] < 400
    assert "ensemble" not in first.message  # It is too small to matter.
    assert "`outputs` (tensors, 16.0 MiB, as in outputs['logits'])" in second.message
    assert [event.details["variable"] for event in events_of(guard, "leak")] == ["outputs"]
    assert weights_of(ensemble[0]["model"]) == weights
    assert float(data_set[0]) == 1


@on_stacks("torch", "lightning")
def test_a_model_that_outlives_a_fold_is_named_with_its_path(stack):
    guard, ensemble = MemGuard(log_dir=None), []
    for _ in guard.folds(range(3)):
        ensemble.append({"model": fit(stack, [guard], large=True)})
    (leak,) = events_of(guard, "leak")
    assert "`ensemble` (2 models, " in leak.message
    assert "as in ensemble[0]['model']" in leak.message


@on_stacks("torch")
def test_a_notebooks_output_is_named_with_its_remedy(stack):
    notebook = {"__name__": "__main__", "Out": {}, "guard": MemGuard(log_dir=None), "fit": fit}
    exec("Out[7] = _7 = _ = fit('torch', [guard], large=True).history", notebook)
    exec("guard.new_fold()", notebook)
    fold, leak = notebook["guard"].events
    assert (fold.details["fold"], list(holders_of(fold))) == (2, ["Out[7]"])
    assert "`Out[7]` (1 model" in leak.message
    assert "`%xdel _7`" in leak.message


@on_stacks("loop")
def test_in_real_ipython(stack):
    pytest.importorskip("IPython")
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}), ipython_dir=".")
    for cell in (
        "import numpy, weakref, memguard_callbacks; guard = memguard_callbacks.MemGuard()",
        "numpy.zeros(2**21)",
        "def f():\n global r; a = numpy.ones(1); r = weakref.ref(a); 1 / 0\nf()",
        "was_alive = r() is not None; guard.new_fold()",
        "%xdel _2",
        "guard.new_fold()",
    ):
        shell.run_cell(cell, store_history=True)
    folds = events_of(shell.user_ns["guard"], "fold")
    assert [list(holders_of(fold)) for fold in folds] == [["Out[2]", "shell"], []]
    assert (shell.user_ns["was_alive"], shell.user_ns["r"]()) == (True, None)


@on_stacks("lightning")
def test_a_model_that_no_variable_leads_to_is_still_reported(stack):
    guard = MemGuard(log_dir=None)
    np.cache = fit(stack, [guard], large=True)
    guard.new_fold()
    assert holders_of(guard.events[0])[None]["models"] == 1
    assert "something the guard can't name (1 model" in guard.events[0].message


@on_stacks("lightning")
def test_a_model_that_all_folds_share_is_no_leak(stack):
    guard, model = MemGuard(log_dir=None), lightning_module(large=True)
    for fold in guard.folds(range(3)):
        if fold == 0:
            trainer([guard]).fit(model, sys.modules["torch"].ones(2, 8, 4))
    assert [event.kind for event in guard.events] == ["fold", "fold"]


@on_stacks("loop")
def test_a_reset_at_a_breakpoint_leaves_the_variables_there(stack):
    guard = MemGuard(log_dir=None)

    def loop():
        rows = array()
        commands = io.StringIO("guard.new_fold()\ncontinue\n")
        pdb.Pdb(stdin=commands, stdout=io.StringIO(), nosigint=True, readrc=False).set_trace()
        return rows, guard

    assert loop()[0].nbytes == 16 * MIB
    assert "rows" in holders_of(guard.events[0])


@on_stacks("loop")
def test_a_variable_that_each_fold_replaces_is_listed_but_is_no_leak(stack):
    guard = MemGuard(log_dir=None)
    references = []
    for _ in guard.folds(range(3)):
        rows = array()
        assert not any(reference() is not None for reference in references)
        references.append(weakref.ref(rows))
    assert [event.kind for event in guard.events] == ["fold", "fold"]
    assert list(holders_of(guard.events[1])) == ["rows"]


@on_stacks("loop")
def test_a_leak_is_reported_once(stack):
    guard = MemGuard(log_dir=None)
    kept = []
    for _ in guard.folds(range(4)):
        kept.append(array())
    assert [event.kind for event in guard.events] == ["fold", "fold", "leak", "fold"]
    assert guard.events[-1].details["held_bytes"] == 48 * MIB


@on_stacks("loop")
def test_views_small_arrays_and_mapped_files_are_not_counted(stack):
    guard = MemGuard(log_dir=None)
    data = array()
    for _ in guard.folds(range(2)):
        _held = [data[1:], array(1), np.memmap("file", "uint8", "w+", shape=16 * MIB)]
    assert guard.events[0].details["holders"] == []


@on_stacks("loop")
def test_without_a_loop_the_data_set_is_not_called_a_leak(stack):
    guard = MemGuard(log_dir=None)
    _data = array()
    guard.new_fold()
    guard.new_fold()
    assert [event.kind for event in guard.events] == ["fold", "fold"]


@on_stacks("loop")
def test_attributes_closures_classes_and_shared_memory(stack):
    guard = MemGuard(log_dir=None)

    class Config:
        pass

    def remember(value):
        return lambda: value

    for _ in guard.folds(range(2)):
        state = types.SimpleNamespace(best=[array()])
        _callback = remember(state.best[0])
        Config.oof = array()
    event = guard.events[0]
    assert set(holders_of(event)) == {"state", "_callback", "Config"}
    assert "state.best[0]" in event.message
    assert "Config.oof" in event.message
    assert event.details["held_bytes"] == 32 * MIB


@on_stacks("loop")
def test_looking_runs_none_of_the_users_code(stack):
    guard = MemGuard(log_dir=None)
    calls = []

    class Proxy:
        def __getattribute__(self, name):
            calls.append(name)
            raise RuntimeError

    for _ in guard.folds(range(2)):
        proxy = Proxy()
        proxy.rows = array()
    assert calls == []
    assert "proxy.rows" in guard.events[0].message
