"""One batch in 50 is too large: `split_step="first"` against small batches, accelerate and toma."""

import functools
import importlib
import itertools
from dataclasses import dataclass

from benchmarks.cases.splitting import BEST_ROWS, HEADROOM, LENGTH, ROWS, TOO_LARGE
from benchmarks.harness import devices
from benchmarks.harness.figures import Figure, ratios, seconds
from benchmarks.harness.turns import in_rounds
from benchmarks.training import Job, new_training
from benchmarks.training.paced import memory_limit
from memguard_callbacks import MemGuard, explain

_SHORT, _PERIOD, _GROUPS_A_TURN = 4, 50, 5
# Both peers know torch's errors by their text, and no other framework's.
_TORCH_TEXT = "DefaultCPUAllocator: can't allocate memory"


@dataclass
class Progress:
    rows: int = 0
    steps_redone: int = 0
    restarts: int = 0


@dataclass(frozen=True)
class Way:
    name: str
    job: Job

    def __call__(self, turns):
        progress = Progress()
        train = functools.partial(self._train, turns, progress)
        if self.name in ("accelerate", "toma"):
            importlib.import_module(self.name)
        turns.end()  # Imports are not counted.
        with memory_limit(turns.setting, HEADROOM):
            if self.name == "accelerate":
                from accelerate.utils import find_executable_batch_size

                find_executable_batch_size(train, starting_batch_size=ROWS)()
            elif self.name == "toma":
                from toma import simple

                simple.batch(train, ROWS)
            else:
                train(ROWS if self.name == "guard" else BEST_ROWS)
        return progress

    def _train(self, turns, progress, batch_size):
        setting, job, begun = turns.setting, self.job.but(rows=batch_size), 0
        rows_a_turn = _GROUPS_A_TURN * ROWS

        def before_step():
            nonlocal begun
            if setting.backend == "jax":  # Or the error would come late, if at all.
                devices.wait_for_steps(setting)
            if begun and begun * batch_size % rows_a_turn < batch_size:
                turns.end()
            begun += 1

        callbacks = [MemGuard(split_step="first")] if self.name == "guard" else []
        try:
            new_training(setting, job).fit(callbacks, before_step)
        except Exception as error:
            progress.restarts += 1
            progress.steps_redone += max(begun - 1, 0)
            if setting.backend == "torch" or not explain(error).allocation_failed:
                raise
            devices.ignore_failed_arrays(setting)
            raise RuntimeError(_TORCH_TEXT) from error
        if callbacks and not any(event.kind == "split" for event in callbacks[0].events):
            raise AssertionError("no batch was too large")
        progress.rows = batch_size
        progress.steps_redone += begun - len(job.shapes())


def one_in_fifty(setting):
    for peer in ("accelerate", "toma"):
        if importlib.util.find_spec(peer) is None:
            raise ModuleNotFoundError(f'this case needs {peer}: pip install ".[bench]"')
    period = setting.size(_PERIOD, 6)
    lengths = tuple(LENGTH if index == period // 2 else _SHORT for index in range(period))
    job = TOO_LARGE.but(lengths=lengths * setting.size(12, 2))
    ways = {name: Way(name, job) for name in ("guard", "small batch", "accelerate", "toma")}
    rounds, rows = in_rounds(setting, ways, 2), []
    last_period = -max(period // _GROUPS_A_TURN, 1)
    for name in ways:
        times = [sum(r[name].seconds[1:]) for r in rounds]
        late = [sum(r[name].seconds[last_period:]) for r in rounds]
        progress = rounds[0][name].result
        row = {"Way": name, "Rows": progress.rows, "Restarts": progress.restarts}
        row.update({"Steps redone": progress.steps_redone, "To the end": seconds(times)})
        if name == "guard":
            ours, ours_late = times, late
        else:
            row["Guard ÷ this"] = ratios(ours, times)
            row["In the last 50 batches"] = ratios(ours_late, late)
        if name == "small batch":  # Its turns hold the same rows as the guard's.
            batches = [_behind_for(r["guard"], r[name]) * _GROUPS_A_TURN for r in rounds]
            row["Guard behind until batch"] = Figure(batches, "{:.0f}")
        rows.append(row)
    return rows


def _behind_for(ours, theirs):
    """The number of turns after which `ours` stays ahead."""
    totals = zip(*(itertools.accumulate(r.seconds[1:]) for r in (ours, theirs)), strict=False)
    return max((turn for turn, (a, b) in enumerate(totals, 1) if a > b), default=0)
