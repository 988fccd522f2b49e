"""Callbacks that keep state as people write them: a resumed fit ends as the whole one does."""

import collections
import copy
import functools
import os
import shutil
import tempfile
import time

import numpy as np

from memguard_callbacks import MemGuard
from tests.rescue.programs import assert_same, train, warm_up
from tests.rescue.test_resume import RESUME, stopped_in
from tests.support.children import on_stacks
from tests.support.machine import run_program


def callbacks():
    """Return the callbacks' classes. Each one's `after_step` moves a weight by what it returns."""
    import pytorch_lightning as pl
    import torch
    import torchmetrics

    class Moving(pl.Callback):
        def on_train_batch_end(self, trainer, module, *_):
            with torch.no_grad():
                module.net[0].bias += 1e-3 * float(self.after_step(trainer.global_step, module))

    class Counts(Moving):
        def __init__(self):
            self.seen = collections.Counter()

        def after_step(self, step, module):
            self.seen[step % 4] += 1
            return self.seen[1]

    class FillsTheScriptsArray(Moving):
        def __init__(self):
            self.labels = np.zeros(2000)
            self.total = self.labels.sum  # The script's own reference.

        def after_step(self, step, module):
            self.labels[step * 7] = step
            return self.total()

    class FillsRowsOfABank(Moving):
        def __init__(self):
            self.bank = torch.zeros(5000, 8)

        def after_step(self, step, module):
            self.bank[step] = 1
            return self.bank.sum()

    class ReplacesAList(Moving):
        def __init__(self):
            self.weights = [1.0, 2.0]
            self.configured = self.weights.copy

        def after_step(self, step, module):
            self.weights = [weight / 2 for weight in self.weights]
            return self.weights[0] + self.configured()[0]

    class FillsALargeDict(Moving):
        def __init__(self):
            self.losses = {row: [0.0] for row in range(3000)}

        def after_step(self, step, module):
            self.losses[step] = [step]
            return sum(each[0] for each in self.losses.values())

    class KeepsOddTensors(Moving):
        def __init__(self):
            self.graph, self.phase = torch.eye(3).to_sparse(), torch.ones(2, dtype=torch.cfloat)

        def after_step(self, step, module):
            self.phase = self.phase * (0.6 + 0.8j)
            return (self.graph @ torch.ones(3)).sum() + self.phase.imag.sum()

    class BuildsOnItsFirstStep(Moving):
        def __init__(self):
            self.is_first, self.started = True, 0.0

        def after_step(self, step, module):
            if self.is_first:
                self.is_first, self.started, self.curve = False, time.time(), lambda x: x / 2
            return self.curve(step)

    class RegistersHooksOnce(Moving):
        has_hooks = False

        def on_train_start(self, trainer, module):
            if not self.has_hooks:
                module.net[0].register_forward_hook(lambda *args: args[-1] * 2)
                self.has_hooks = True

        def after_step(self, step, module):
            return 0

    class SwitchesOnce(Moving):
        is_late = False

        def after_step(self, step, module):
            self.is_late |= step == 3
            return self.is_late

    class CountsEpochs(Moving):
        epochs = 0

        def on_train_epoch_start(self, *_):
            self.epochs += 1
            self.schedule = lambda epochs=self.epochs: epochs

        def after_step(self, step, module):
            return self.schedule()

    class HasATemporaryFolder(Moving):
        def on_train_start(self, *_):
            self.folder = tempfile.mkdtemp(dir=os.getcwd())

        def teardown(self, *_, **__):
            shutil.rmtree(self.folder)

        def after_step(self, step, module):
            return os.path.isdir(self.folder)

    class Average:
        def __init__(self):
            self.shadow = {}

        def state_dict(self):
            return self.shadow

        def load_state_dict(self, state):
            for name in state:
                self.shadow[name].copy_(state[name])

    class FillsItsAverageAtTheStart(Moving):
        def __init__(self):
            self.average = Average()

        def on_train_start(self, trainer, module):
            self.average.shadow["bias"] = torch.zeros(8)

        def after_step(self, step, module):
            return self.average.shadow["bias"].lerp_(module.net[0].bias, 0.1).sum()

    class KeepsAMetric(Moving):
        def __init__(self):
            self.mean = torchmetrics.MeanMetric()

        def after_step(self, step, module):
            self.mean.update(step)
            return self.mean.compute()

    class SeedsAtTheStart(Moving):
        def on_train_start(self, *_):
            self.rng = np.random.default_rng(0)

        def after_step(self, step, module):
            return self.rng.normal()

    class SeedsEachEpoch(SeedsAtTheStart):
        def on_train_epoch_start(self, trainer, module):
            self.rng = np.random.default_rng(trainer.current_epoch)

    return [*Moving.__subclasses__(), SeedsEachEpoch]


@on_stacks("lightning")
def test_each_callback_goes_on_as_it_would_have(stack):
    def job(kind):
        options = {"more": lambda: [kind()]}
        stopped_in(stack, 8, {**RESUME, "log_dir": kind.__name__}, **options)
        resumed = train(stack, guard := MemGuard(**RESUME, log_dir=kind.__name__), **options)
        assert [event.kind for event in guard.events] == ["resume"]
        assert_same(resumed, train(stack, None, **options))

    warm_up(stack)
    endings = {kind.__name__: run_program(functools.partial(job, kind)) for kind in callbacks()}
    failures = {name: ending.result for name, ending in endings.items() if ending.status}
    assert not failures, failures


@on_stacks("lightning")
def test_state_that_only_a_step_makes_a_place_for_is_named(stack):
    import pytorch_lightning as pl

    class Late(pl.Callback):
        ema = rng = None

        def on_train_batch_end(self, trainer, module, *_):
            self.ema = self.ema or copy.deepcopy(module.net)
            self.rng = self.rng or np.random.default_rng(0)

    stopped_in(stack, 8, more=lambda: [Late()])
    train(stack, guard := MemGuard(**RESUME), more=lambda: [Late()])
    told = [event.message for event in guard.events if event.kind == "inexact_resume"]
    assert [message.split()[4] for message in told] == ["Late.ema", "Late.rng"]
