"""Whose checkpoint is whose, what a stop leaves behind, and the signals. See also the sweep."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.rescue.programs import X, assert_same, train, warm_up
from tests.support.children import on_stacks, stack_environment
from tests.support.clock import Clock, guard_with
from tests.support.machine import end_script, events_of, last_run, run_program
from tests.support.outcomes import full_text

RESUME = {"resume": True}
TRAINERS = ("torch", "lightning", "transformers")


def sigterm_in(wanted):
    return lambda step: step == wanted and os.kill(os.getpid(), signal.SIGTERM)


def checkpoints():
    return sorted(
        path.name for path in Path("memguard_logs").glob("rescue*") if path.suffix != ".fit"
    )


def stopped_in(stack, wanted, settings=RESUME, **options):
    """Train until the time runs out in a step. Returns the guard, and what `train` does."""
    guard = guard_with(clock := Clock(), time_limit="8h", **settings)
    return guard, train(
        stack, guard, lambda step: clock.advance(9 * 3600 * (step == wanted)), **options
    )


def whole_job(stack, settings=RESUME, **options):
    """Run a script of one fit to its end. Returns the steps that it ran, and its events."""

    def script():
        trained = train(stack, guard := MemGuard(**settings), **options)
        end_script()
        return trained.steps, {event.kind: event.message for event in guard.events}

    ending = run_program(script)
    assert ending.status == 0, ending.result
    return ending.result


# Whose checkpoint is whose


@on_stacks(*TRAINERS, default=("lightning", "transformers"))
def test_no_other_fit_resumes_replaces_or_deletes_a_checkpoint(stack):
    warm_up(stack)
    run_program(lambda: train(stack, {}, sigterm_in(8)))
    (name,) = checkpoints()
    others = {
        "model": {"width": 9},
        "optimizer": {"optimizer": "sgd"},
        "data": {"first_row": 1},
        "length": {"epochs": 1},
        "seed": {"seed": 1},
    }
    for part, other in others.items():
        steps, events = whole_job(stack, **other)
        assert steps == 6 * other.get("epochs", 3), part
        assert f"differs in its {part}" in events["checkpoint_waiting"]
    steps, events = whole_job(stack, {})
    assert steps == 18
    assert "resume=True" in events["checkpoint_waiting"]
    run_program(lambda: train(stack, {}, sigterm_in(2)))  # Requeued without `resume`.
    assert name in checkpoints()
    assert len(checkpoints()) == 2
    assert whole_job(stack)[0] == 9


@pytest.mark.parametrize("seeds", [(0, 1, 2), (None,) * 3], ids=["seeded", "unseeded"])
@on_stacks("lightning")
def test_fits_that_differ_only_in_their_first_weights_are_not_mixed_up(stack, seeds):
    warm_up(stack)

    def script(interrupted):
        guard, trained = MemGuard(resume=True), []
        for number, seed in enumerate(seeds):
            trained.append(
                train(stack, guard, sigterm_in(3 if number == interrupted else -1), seed=seed)
            )
            np.save(f"{interrupted} {number}", trained[-1].weights[0])
        end_script()
        return [each.steps for each in trained]

    run_program(lambda: script(interrupted=1))
    assert run_program(lambda: script(interrupted=None)).result == [0, 14, 18]
    assert np.array_equal(np.load("1 0.npy"), np.load("None 0.npy"))
    assert checkpoints() == []


@on_stacks("lightning")
def test_a_seeded_script_may_skip_its_own_folds_but_not_load_other_weights(stack):
    import torch

    warm_up(stack)

    def script(draws, interrupted=-1, scale=1.0):
        torch.manual_seed(0)
        torch.rand(draws)  # As an earlier fold does.
        reset = torch.nn.Linear.reset_parameters
        torch.nn.Linear.reset_parameters = lambda self: (reset(self), self.weight.data.mul_(scale))
        torch.manual_seed = lambda seed: None
        steps = train(stack, RESUME, sigterm_in(interrupted)).steps
        end_script()
        return steps

    run_program(lambda: script(5, interrupted=8))
    assert run_program(lambda: script(5, scale=2.0)).result == 18
    assert run_program(lambda: script(0)).result == 9


@on_stacks("torch")
def test_a_cell_that_is_run_again_resumes_with_the_same_model(stack):
    import keras

    def build():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(4)])
        model.compile("adam", "mse")
        return model

    def fit(model, *callbacks):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        return model.fit(X[:24], X[:24], 4, 3, 0, [halving, *callbacks]).history["loss"]

    def two_stages(model, *callbacks):
        model.layers[0].trainable = False
        model.compile("adam", "mse")
        losses = fit(model, *callbacks)
        model.layers[0].trainable = True
        model.compile("sgd", "mse")
        return losses + fit(model, *callbacks)

    steps, guard = [], MemGuard(resume=True)
    ctrl_c = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: (
            steps.append(0) or (len(steps) in (8, 44) and signal.raise_signal(2))
        )
    )
    expected, model = fit(build()), build()
    with pytest.raises(KeyboardInterrupt):
        fit(model, guard, ctrl_c)
    assert guard.stopped
    assert fit(model, guard, ctrl_c) == expected
    assert (len(steps), guard.stopped) == (18, False)

    with pytest.raises(KeyboardInterrupt):
        two_stages(build(), guard, ctrl_c)
    assert two_stages(build(), guard, ctrl_c) == two_stages(build())
    assert len(steps) == 18 + 36
    fit(
        build(), guard, ctrl_c
    )  # A fit that has finished in this job is trained if asked for again.
    assert len(steps) == 18 + 36 + 18


@on_stacks("lightning")
def test_a_checkpoint_that_a_living_process_is_using_is_left_alone(stack):
    def meanwhile(step):
        if step == 9:
            assert checkpoints()
            assert whole_job(stack)[0] == 18

    train(stack, {"resume": True, "save_every": 1e-6}, meanwhile)


def test_finished_fits_are_kept_until_a_script_ends_well():
    """Python itself must exit. The first run is a fork, so that torch is imported only once."""
    script = (
        "import glob, os, torch; from memguard_callbacks import MemGuard\n"
        "ends_well = os.fork() and os.wait()\n"
        "found = glob.glob('memguard_logs/*.pt')\n"
        "print(found, len(list(MemGuard(resume=True).epochs(2, []))))\n"
        "assert ends_well\n"
    )
    command = [sys.executable, "-c", script]
    printed = subprocess.check_output(command, env=stack_environment("loop"), text=True)
    assert printed.splitlines() == ["[] 2", "['memguard_logs/rescue.pt'] 0"]
    assert list(Path("memguard_logs").glob("rescue*")) == []


@on_stacks("lightning")
def test_a_copied_folder_resumes_and_a_damaged_one_is_refused(stack):
    warm_up(stack)
    run_program(lambda: train(stack, RESUME, sigterm_in(8)))
    for copy in ("moved", "cut", "alone"):
        shutil.copytree("memguard_logs", copy)
    os.truncate("cut/rescue.ckpt", 1000)
    shutil.rmtree("alone/rescue.fit")
    assert whole_job(stack, {**RESUME, "log_dir": "moved"})[0] == 9
    for folder, reason in (("cut", "can't be read"), ("alone", "must be copied with it")):
        assert reason in run_program(lambda f=folder: train(stack, {**RESUME, "log_dir": f})).result
        assert os.path.exists(f"{folder}/rescue.ckpt")


@on_stacks("torch")
def test_a_model_without_a_config_is_saved_as_weights(stack):
    import keras

    warm_up(stack)

    class Opaque(keras.optimizers.Adam):
        def get_config(self):
            raise NotImplementedError

    settings = {**RESUME, "rescue_path": "r.keras"}
    run_program(lambda: train(stack, settings, sigterm_in(3), optimizer=Opaque()))
    assert last_run()["checkpoint"].endswith("r.weights.h5")
    assert whole_job(stack, settings, optimizer=Opaque())[0] == 14
    assert os.listdir() == ["memguard_logs"]


# A stop


@on_stacks(*TRAINERS)
def test_a_stop_ends_no_epoch_and_a_later_fit_trains_no_step(stack):
    validated = []
    guard, first = stopped_in(stack, 8, in_validation=validated.append)
    assert (first.steps, len(validated), guard.stopped) == (9, 2, True)
    assert MemGuard(time_limit="8h").stopped
    assert not MemGuard().stopped
    later = train(stack, guard, width=9, in_validation=validated.append)
    assert (later.steps, len(validated), len(checkpoints())) == (0, 2, 1)
    assert list(guard.folds(range(3))) == [0]
    assert [event.kind for event in guard.events] == ["rescue", "rescue", "out_of_time"]
    assert [run.status for run in guard.report().runs] == ["stopped"] * 2
    assert 'class="status stopped"' in Report.of_folder("memguard_logs").to_html()


@on_stacks("torch", "lightning")
def test_a_stop_leaves_the_trainers_own_checkpoint_at_the_last_whole_epoch(stack):
    warm_up(stack)

    def own():
        if stack == "lightning":
            saver = sys.modules["pytorch_lightning"].callbacks.ModelCheckpoint(
                "own", save_last=True
            )
            return {"more": lambda: [saver], "enable_checkpointing": True, "ckpt_path": "last"}
        backup = sys.modules["keras"].callbacks.BackupAndRestore("own")
        return {"more": lambda: [backup], "data": built}

    def built(x):
        return sys.modules["torch"].utils.data.DataLoader(list(zip(x, x, strict=True)), 4)

    run_program(lambda: stopped_in(stack, 8, **own())[1])
    shutil.copytree("own", "left")
    resumed = run_program(lambda: train(stack, RESUME, **own())).result
    assert resumed.steps == 9
    shutil.rmtree("own", ignore_errors=True)
    assert_same(resumed, run_program(lambda: train(stack, None, **own())).result)
    shutil.rmtree("own", ignore_errors=True)
    os.rename("left", "own")
    assert run_program(lambda: train(stack, None, **own())).result.steps == 12


@on_stacks("lightning")
def test_a_fit_stops_in_time_for_its_longest_step_and_validation(stack):
    guard = guard_with(clock := Clock(), time_limit="2h")
    train(stack, guard, lambda _: clock.advance(300), 9, 6, 8, lambda _: clock.advance(900))
    # An epoch takes an hour, and the second's validation would end too late.
    assert (clock.offset, guard.stopped) == (90 * 60, True)


@on_stacks("lightning")
def test_saves_by_the_clock(stack):
    for settings, steps in ((RESUME, [8, 16]), ({"save_every": "9 min"}, [5, 10, 15]), ({}, [])):
        guard = guard_with(clock := Clock(), **settings)
        train(stack, guard, lambda _, clock=clock: clock.advance(120))
        assert [event.details["step"] for event in guard.events if event.kind == "rescue"] == steps


@on_stacks("lightning")
def test_slow_saves_are_made_less_often(stack):
    import pytorch_lightning as pl

    class Slow(pl.Callback):
        def on_save_checkpoint(self, *_):
            clock.advance(13)

    guard = guard_with(clock := Clock(), resume=True)
    train(stack, guard, lambda _: clock.advance(120), epochs=4, more=lambda: [Slow()])
    assert [event.details["step"] for event in guard.events if event.kind == "rescue"] == [8, 19]


@pytest.mark.parametrize(
    ("variables", "log_dir", "advice"),
    [
        ({"COLAB_RELEASE_TAG": "1"}, "logs", "/content/drive/MyDrive"),
        ({"COLAB_RELEASE_TAG": "1"}, "drive/MyDrive/logs", None),
        (
            {"COLAB_RELEASE_TAG": "1", "KAGGLE_KERNEL_RUN_TYPE": "Interactive"},
            "logs",
            "Persistence",
        ),
        ({}, "logs", None),
    ],
)
def test_a_folder_that_goes_with_the_machine_is_told_of(variables, log_dir, advice, monkeypatch):
    from tests.journal.support import begin_run, events

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    guard = MemGuard(resume=True, log_dir=log_dir)
    for _ in range(2):
        begin_run(guard).close()
    told = [advice in event.message for event in events(guard, "ephemeral_folder")]
    assert told == [True] * bool(advice)


# Errors


@on_stacks(*TRAINERS)
def test_an_error_that_the_guard_explains_is_saved_first(stack):
    def fail(error):
        def hook(step):
            if step >= 2:
                error()

        return hook

    with pytest.raises(ZeroDivisionError):
        train(stack, {}, in_validation=fail(lambda: 1 / 0))
    assert checkpoints() == []
    with pytest.raises(MemoryError) as caught:
        train(stack, {}, in_validation=fail(lambda: np.empty(1 << 60, "uint8")))
    (name,) = checkpoints()
    assert f"Saved a checkpoint to {os.path.abspath('memguard_logs')}/{name}" in full_text(
        caught.value
    )
    resumed = train(stack, RESUME)
    assert resumed.steps == 6
    assert_same(resumed, train(stack, None))


@on_stacks("tensorflow")
def test_an_error_in_a_callback_just_before_a_compiled_step_is_saved_first(stack):
    with pytest.raises(MemoryError):
        train(stack, {}, lambda step: np.empty((step == 2) << 60, "uint8"))
    assert train(stack, RESUME).steps == 16


@on_stacks("lightning", "transformers")
def test_an_update_whose_second_batch_fails_is_saved_as_of_its_start(stack):
    option = "accumulate_grad_batches" if stack == "lightning" else "gradient_accumulation_steps"
    with pytest.raises(MemoryError):
        train(stack, RESUME, lambda step: step == 9 and np.empty(1 << 60, "uint8"), **{option: 2})
    resumed = train(stack, RESUME, **{option: 2})
    assert resumed.steps == 18 - 8
    assert_same(resumed, train(stack, None, **{option: 2}))


@on_stacks("lightning", "transformers")
def test_weights_that_a_failed_update_has_torn_are_not_saved(stack):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []
    register_optimizer_step_post_hook(
        lambda *_: (len(steps) > 8 and np.empty(1 << 60, "uint8")) or None
    )
    for settings in ({}, {"retry_oom": False}):
        steps.clear()
        with pytest.raises(MemoryError):
            train(stack, settings, steps.append)
        assert checkpoints() == []


# The data


@on_stacks("lightning")
def test_done_batches_are_skipped_without_being_read(stack):
    import torch

    warm_up(stack)

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 400

        def __getitem__(self, index):
            with open("read", "a") as file:
                file.write(".")
            return X[index] + np.float32(np.random.random())

    def fit(guard, each_step=None):
        def data(_):
            return torch.utils.data.DataLoader(Rows(), 4, shuffle=True, num_workers=2)

        return train(stack, guard, each_step, epochs=1, data=data)

    run_program(lambda: fit(RESUME, sigterm_in(90)))
    os.unlink("read")
    resumed = run_program(lambda: fit(RESUME)).result
    assert os.path.getsize("read") <= 4 * (9 + 1 + 4)  # One to drop, and Lightning's own prefetch.
    assert_same(resumed, fit(None))


@pytest.mark.exhaustive_where_traced
@on_stacks("tensorflow")
def test_an_unseeded_pipeline_goes_back_to_its_epochs_start(stack):
    def fit(guard, each_step=None):
        def data(x):
            return (
                sys.modules["tensorflow"]
                .data.Dataset.from_tensor_slices((x, x))
                .shuffle(24)
                .batch(4)
            )

        return train(stack, guard, each_step, data=data, seed=None)

    run_program(lambda: fit(RESUME, sigterm_in(8)))
    assert "epoch's start" in events_of(last_run(), "rescue")[-1]["message"]
    assert run_program(lambda: fit(RESUME)).result[1:] == (18, 12)


@on_stacks("lightning")
def test_a_hook_that_looks_at_a_batch_does_not_move_the_place(stack):
    import pytorch_lightning as pl
    import torch

    warm_up(stack)

    class Preview(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            next(iter(trainer.train_dataloader))

    options = {
        "data": lambda x: torch.utils.data.DataLoader(x, 4, True),
        "more": lambda: [Preview()],
    }
    run_program(lambda: train(stack, RESUME, sigterm_in(8), **options))
    assert_same(train(stack, RESUME, **options), train(stack, None, **options))


@on_stacks("lightning")
def test_an_order_that_turns_out_to_be_another_starts_the_epochs_data_over(stack):
    import torch

    warm_up(stack)

    class Unseeded(torch.utils.data.Sampler):
        def __len__(self):
            return 24

        def __iter__(self):
            return iter(np.random.default_rng().permutation(24).tolist())

    def data(x):
        return torch.utils.data.DataLoader(x, 4, sampler=Unseeded())

    run_program(lambda: train(stack, RESUME, sigterm_in(8), data=data))
    steps, events = whole_job(stack, data=data)
    assert steps == 12
    assert "starts over" in events["inexact_resume"]


# Signals


@on_stacks("torch", "lightning")
def test_the_earlier_handler_acts_after_the_save(stack):
    warm_up(stack)
    ending = run_program(lambda: train(stack, {}, sigterm_in(3)))
    assert (ending.status, ending.result) == {
        "torch": (-signal.SIGTERM, None),
        "lightning": (1, "SIGTERMException: "),
    }[stack]
    stopped = last_run()
    assert (stopped["status"], stopped["stopped_for"]) == ("stopped", "sigterm")
    os.unlink(stopped["checkpoint"])

    def handler(number, frame):
        raise TimeoutError(checkpoints())

    def with_a_handler():
        signal.signal(signal.SIGTERM, handler)
        with pytest.raises(TimeoutError, match="rescue"):
            train(stack, {}, sigterm_in(3))
        assert signal.getsignal(signal.SIGTERM) is handler

    assert run_program(with_a_handler).status == 0


@on_stacks("torch")
def test_the_handlers_leave_no_trace_and_hold_no_workers_signal(stack):
    def end_a_worker(step):
        if step == 2:
            reader, writer = os.pipe()
            if (worker := os.fork()) == 0:
                os.write(writer, b".")
                signal.pause()
                os._exit(0)
            os.read(reader, 1)
            os.kill(worker, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM

    guard = MemGuard(resume=True)
    train(stack, guard, end_a_worker)
    assert guard.events == []
    assert (signal.getsignal(signal.SIGTERM), signal.set_wakeup_fd(-1)) == (signal.SIG_DFL, -1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@on_stacks("torch")
def test_a_second_ctrl_c_acts_at_once(stack):
    after = []

    def twice(step):
        for _ in range(2 * (step == 3)):
            signal.raise_signal(signal.SIGINT)
            after.append(step)

    with pytest.raises(KeyboardInterrupt):
        train(stack, RESUME, twice)
    assert after == [3]


@on_stacks("torch")
def test_a_step_that_hangs_in_native_code_can_still_be_ended(stack):
    import ctypes
    import threading

    class Racing(Clock):
        def monotonic(self):
            self.advance(self.offset and 10)
            return super().monotonic()

    def hang(step):
        if step == 3:
            threading.Timer(0.2, lambda: (os.kill(os.getpid(), 15), clock.advance(1))).start()
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)

    clock = Racing()
    assert run_program(lambda: train(stack, guard_with(clock), hang)).status == -signal.SIGTERM
    assert "no save" in events_of(last_run(), "rescue")[0]["message"]


# As people write


@on_stacks("lightning")
def test_the_best_checkpoint_survives_a_loggers_new_folder(stack):
    import pytorch_lightning as pl

    warm_up(stack)

    def fit(guard, each_step=None):
        best = pl.callbacks.ModelCheckpoint(monitor="score", mode="max")  # The first epoch's.
        options = {"logger": pl.loggers.CSVLogger("."), "enable_checkpointing": True}
        train(stack, guard, each_step, more=lambda: [best], **options)
        return os.path.relpath(best.best_model_path)

    run_program(lambda: fit(RESUME, sigterm_in(8)))
    assert fit(RESUME) == "lightning_logs/version_0/checkpoints/epoch=0-step=6.ckpt"
    assert len(list(Path("lightning_logs").rglob("*.ckpt"))) == 1


@on_stacks("lightning")
def test_a_full_dev_shm_is_saved_first(stack):
    import torch

    from tests.storage.disks import MIB, fill, mount

    warm_up(stack)

    def data(x):
        return torch.utils.data.DataLoader(torch.from_numpy(x), 4, True, num_workers=1, timeout=20)

    def fill_in_the_second_epoch():
        shm = mount("/dev/shm", 8 * MIB)
        train(stack, RESUME, lambda step: step == 7 and fill(shm), data=data)

    run_program(fill_in_the_second_epoch)
    assert (last_run()["error"]["resource"], checkpoints()) == ("shared_memory", ["rescue.ckpt"])
    resumed = train(stack, RESUME, data=data)
    assert 0 < resumed.steps <= 10
    assert_same(resumed, train(stack, None, data=data))


@pytest.mark.exhaustive_where_traced
@on_stacks("torch", "tensorflow")
def test_a_model_with_two_optimizers_of_its_own(stack):
    import keras

    warm_up(stack)

    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.one, self.other = (
                keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]) for _ in "ab"
            )
            self.first, self.second = keras.optimizers.Adam(0.1), keras.optimizers.RMSprop(0.1)
            self.built = True

        def call(self, x):
            return self.one(x)

        def train_step(self, x):
            for part, optimizer in ((self.one, self.first), (self.other, self.second)):
                noise = keras.random.normal(())
                optimizer.apply([w * keras.ops.mean(x) + noise for w in part.weights], part.weights)
            return {"noise": noise}

    def fit(guards, wanted=-1):
        keras.utils.set_random_seed(0)
        (model := Pair()).compile()
        hook = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs: sigterm_in(wanted)(epoch)
        )
        history = model.fit(X[:24], None, 4, 3, 0, [*guards, hook]).history
        return model.get_weights(), history["noise"]

    run_program(lambda: fit([MemGuard(resume=True)], 1))
    resumed = run_program(lambda: fit([MemGuard(resume=True)])).result
    assert events_of(last_run(), "resume")
    np.testing.assert_equal(resumed, run_program(lambda: fit([])).result)


@pytest.mark.parametrize("site", ["each_step", "in_validation"])
@pytest.mark.exhaustive_where_traced
@on_stacks("torch", "jax", "tensorflow")
def test_a_keras_step_that_is_refused_is_saved_first(stack, site):
    """The last batch is a million times as long as the others."""
    import keras

    from tests.support.limits import limited

    class Batches(keras.utils.PyDataset):
        num_batches = 4

        def __init__(self, is_long):
            super().__init__()
            self.is_long = is_long

        def __getitem__(self, index):
            length = 2_000_000 if self.is_long and index == 3 else 2 + index
            return np.ones((1, length, 1), "float32"), np.ones((1, 1), "float32")

    layers = keras.layers
    wide = [layers.Dense(512), layers.Lambda(lambda x: keras.ops.sort(x, axis=1))]
    model = keras.Sequential([keras.Input((None, 1)), *wide, layers.GlobalMaxPooling1D()])
    model.compile("adam", "mse")
    data = {"x": Batches(site == "each_step"), "validation_data": Batches(site == "in_validation")}
    with limited(stack), pytest.raises(Exception, match="Saved a checkpoint"):
        model.fit(**data, shuffle=False, verbose=0, callbacks=[MemGuard(resume=True)])
    weights = model.get_weights()
    model.set_weights([0 * weight for weight in weights])
    model.load_weights(last_run()["checkpoint"])
    assert int(model.optimizer.iterations) == 3 + (site == "in_validation")
    np.testing.assert_equal(model.get_weights(), weights)


@pytest.mark.parametrize("trainer", ["lightning", "transformers", "epochs"])
@on_stacks("sim")
def test_every_cards_generator_is_restored(stack, trainer):
    import pytorch_lightning as pl
    import torch

    from tests.sim.trainers import lightning_trainer, transformers_trainer

    class Net(pl.LightningModule):
        def __init__(self, clock, late_in):
            super().__init__()
            self.weight, self.steps = torch.nn.Parameter(torch.ones(4)), itertools.count()
            self.tick = lambda: clock.advance(9 * 3600 * (next(self.steps) == late_in))

        def forward(self, labels):
            self.tick()
            self.drawn = [torch.rand((), device="sim:1") + sum(getattr(self, "drawn", []))]
            draws = sum(torch.rand(4, device=f"sim:{card}").to(labels.device) for card in (0, 1))
            return {"loss": (self.weight * draws - labels).square().mean()}

        def training_step(self, batch):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    def fit(limit, late_in=-1):
        torch.manual_seed(0)
        guard = guard_with(clock := Clock(), time_limit=limit, resume=True)
        net, rows = Net(clock, late_in), [{"labels": torch.from_numpy(row)} for row in X[:16]]
        loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)
        if trainer == "lightning":
            lightning_trainer([guard], max_epochs=3, accumulate_grad_batches=3).fit(net, loader)
        elif trainer == "transformers":
            transformers_trainer(net, rows, [guard], per_device_train_batch_size=4).train()
        else:
            optimizer = net.to("sim:0").configure_optimizers()
            for _ in guard.epochs(3, net, optimizer):
                for batch in loader:
                    net(batch["labels"].to("sim:0"))["loss"].backward()
                    optimizer.step()
        return net.weight.tolist(), next(net.steps), net.drawn[0].item()

    expected, steps, drawn = fit("7h")
    _, before, _ = fit("8h", late_in=5)
    assert fit("7h") == (expected, steps - before, drawn)
    assert 0 < before < steps


@on_stacks("transformers")
def test_a_finished_fit_leaves_no_circle_around_its_model_or_data(stack):
    import gc
    import weakref

    import transformers

    class Watcher(transformers.TrainerCallback):
        def on_train_end(self, *args, model, train_dataloader, **kwargs):
            left.extend(map(weakref.ref, (model, train_dataloader.base_dataloader)))

    train(stack, None)  # Its imports keep their frames.
    gc.disable()
    for guard in (None, MemGuard(resume=True)):
        left = []
        train(stack, guard, more=lambda: [Watcher()])
        assert [each() for each in left] == [None, None], guard
