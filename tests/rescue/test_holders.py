"""What a leak event names, in real fits and with no framework."""

import functools
import itertools
import sys
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.causes.holders import Survey, name_holders
from memguard_callbacks.probes import holdings
from tests.journal.support import MIB, events
from tests.support.children import KERAS_STACKS, on_stacks
from tests.support.clock import Clock, guard_with

DATA = np.ones((40, 4), "float32")


def block():
    return np.ones(MIB, "uint8")


def named(part, grow):
    """The holders after `grow` has taken 10 MiB more."""
    for _ in range(30):
        grow()
    before = Survey.of([part])
    for _ in range(10):
        grow()
    return name_holders(before, Survey.of([part]), 10 * MIB, None)


class Slotted:
    __slots__ = ("items", "unset")


class Net:
    shared = []  # noqa: RUF012

    def __init__(self):
        self.data = [np.ones(2 * MIB, "uint8") for _ in range(30)]  # Larger, and not growing.
        self.losses, self.kept, self.by_key, self.queue = [], [], {}, deque()
        self.history, self.joined, self.slotted = defaultdict(list), np.ones(0, "uint8"), Slotted()
        self.slotted.items, self.counter, self.numbers = [], itertools.count(), []
        self.by_row = {row: [] for row in range(30)}
        self.cached = functools.cache(lambda key: block())


LEAKS = {
    "Net.kept": lambda net: net.kept.append({"outputs": (SimpleNamespace(x=block()), 1.0)}),
    "Net.by_key": lambda net: net.by_key.update({next(net.counter): bytes(block())}),
    "Net.queue": lambda net: net.queue.append(block()[:1]),
    "Net.history['x']": lambda net: net.history["x"].append(block()),
    "Net.joined": lambda net: setattr(net, "joined", np.concatenate([net.joined, block()])),
    "Net.slotted.items": lambda net: net.slotted.items.append(block()),
    "Net.by_row": lambda net: net.by_row[next(net.counter) % 30].append(block()),
    "Net.cached.cache": lambda net: net.cached(next(net.counter)),
    "Net.losses": lambda net: net.losses.append(np.random.rand(181, 181).tolist()),
    "Net.shared": lambda net: net.shared.append(block()),
}


@pytest.mark.parametrize("name", LEAKS)
def test_what_grows_is_named_and_not_what_is_large_or_small(name):
    net = Net()
    (holder,) = named(net, lambda: (LEAKS[name](net), net.numbers.append(0.5)))
    Net.shared.clear()
    assert holder.name == name
    assert holder.size == pytest.approx(40 * MIB, rel=0.15)


def test_rows_of_many_arrays_do_not_each_count_as_a_whole_array():
    rows = [row for _ in range(40) for row in block().reshape(256, -1)]
    assert holdings.bytes_in(rows) < 41 * MIB


def test_views_of_the_data_and_numbers_are_not_blamed():
    net = Net()
    assert named(net, lambda: (net.kept.append(net.data[0][:9]), net.losses.append(0.5))) == []


@on_stacks("lightning")
def test_the_search_runs_none_of_the_users_code(stack):
    import torch

    calls = []

    def spy(name, base):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(base, name)(self, *args, **kwargs)

        return method

    names = "__len__ __iter__ __getitem__ __sizeof__ __getattribute__ __repr__ __eq__ __bool__"
    spies = [
        type("Spy", (base,), {name: spy(name, base) for name in names.split()})
        for base in (list, dict, deque, object, bytes)
    ]

    class Lazy:
        __dict__ = __class__ = size = property(lambda self: calls.append("property"))

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    net, odd = Net(), [*(kind() for kind in spies), Lazy(), torch.ones(2).as_subclass(Watched)]
    vars(net).update((f"odd{place}", thing) for place, thing in enumerate(odd))
    calls.clear()
    (holder,) = named(net, lambda: list.append(net.odd0, (block(), *odd[1:])))
    assert (holder.name, calls) == ("Net.odd0", []), (holder, calls)


def test_the_search_meets_a_bounded_number_of_objects_and_the_nearest_first(monkeypatch):
    def tree(depth):
        return SimpleNamespace(
            items=[], **{f"c{n}": tree(depth - 1) for n in range(8 * (depth > 0))}
        )

    monkeypatch.setattr(holdings, "_MOST_OBJECTS", 500)
    found = holdings.survey([("root", tree(4))])
    assert "root.c7.items" in found
    assert len(found) <= 500


def test_open_figures_are_named(monkeypatch):
    figures = SimpleNamespace(count=0)
    pyplot = SimpleNamespace(get_fignums=lambda: list(range(figures.count)))
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", pyplot)
    (holder,) = named(Net(), lambda: setattr(figures, "count", figures.count + 1))
    assert holder[1:3] == ("40 matplotlib figures are open.", "Call `plt.close(figure)`.")


def leak_in_lightning(step, data=None, **loader):
    import pytorch_lightning as pl
    import torch
    import torchmetrics

    class Net(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.auroc = torch.nn.Linear(4, 1), torchmetrics.AUROC("binary")
            self.kept_outputs, self.total = [], 0

        def training_step(self, batch):
            step(self, self.layer(batch).mean())
            clock.pass_time(0.02)
            return self.layer(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    guard = guard_with(clock := Clock())
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(max_epochs=1, callbacks=[guard], **quiet)
    rows = np.ones((100, 4), "float32") if data is None else data
    trainer.fit(Net(), torch.utils.data.DataLoader(rows, **loader))
    (event,) = events(guard, "leak")
    assert event.details["advice"] in guard.report().advice
    return event.message


@pytest.mark.parametrize("kept", ["outputs", "losses", "sum", "metric"])
@on_stacks("lightning")
def test_the_usual_leaks_of_a_lightning_module(stack, kept):
    import torch

    def large(output):
        return (output + torch.ones(MIB // 2)).sin()

    def add_up(net, output):
        net.total += large(output).mean()

    def score(net, output):
        net.auroc.update(large(output).detach().abs(), torch.ones(MIB // 2, dtype=torch.int8))

    step, words = {
        "outputs": (lambda net, y: net.kept_outputs.append(large(y).detach()), "a list, has "),
        "losses": (lambda net, y: net.kept_outputs.append(large(y).mean()), "the graph of each"),
        "sum": (add_up, "`Net.total` holds the graph of every step. Add up `.item()`"),
        "metric": (score, "`BinaryAUROC` keeps every prediction (`Net.auroc`"),
    }[kept]
    message = leak_in_lightning(step)
    assert words in message
    assert ("`Net.kept_outputs`" in message) == (kept in ("outputs", "losses"))


@pytest.mark.parametrize("workers", [0, 2])
@on_stacks("lightning")
def test_a_data_set_that_keeps_its_rows(stack, workers):
    class Images:
        def __init__(self):
            self.cache = {}

        def __len__(self):
            return 100

        def __getitem__(self, index):
            self.cache[index] = np.ones(4 * MIB, "uint8")
            return DATA[0]

    message = leak_in_lightning(lambda *_: None, Images(), num_workers=workers)
    assert ("The 2 loader workers each grow" if workers else "`Images.cache`, a dict") in message


@pytest.mark.exhaustive_where_traced
@on_stacks(*KERAS_STACKS)
def test_a_keras_callback_that_keeps_tensors(stack):
    import keras

    class Previews(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.images = []

        def on_train_batch_begin(self, batch, logs=None):
            self.images.append(keras.ops.ones(MIB // 2) * batch)

    model, guard = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]), MemGuard()
    model.compile("sgd", "mse")
    model.fit(DATA, DATA, batch_size=1, epochs=3, verbose=0, callbacks=[Previews(), guard])
    (event,) = events(guard, "leak")
    assert event.details["holders"][0]["name"] == "Previews.images"
