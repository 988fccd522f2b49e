"""What `split_step="first"` costs. Ballast sets what fits, which no other remedy can serve."""

import statistics
from dataclasses import replace

from benchmarks.harness.figures import MIB, Figure, mebibytes, milliseconds, seconds
from benchmarks.harness.turns import ArmFailed, alternate, in_rounds
from benchmarks.training import Job
from benchmarks.training.paced import PacedFit, steady
from benchmarks.training.peaks import UPDATES, PeakFit
from memguard_callbacks import explain

ROWS, LENGTH, HEADROOM = 48, 64, 2048 * MIB
# 16 long rows fit and 24 don't. So the best size is a third of the batch.
BEST_ROWS = 16
TOO_LARGE = Job(width=256, hidden=1024, rows=ROWS, group_rows=ROWS, ballast=90 * MIB // LENGTH)
_EARLY = 32


def every_batch(setting):
    guard, parts = _each_step_a_turn(TOO_LARGE, setting.size(128, 5)), ROWS // BEST_ROWS
    by_hand = replace(guard, job=_by_hand(guard.job), callback=None, first=parts, every=parts)
    _check_dies(setting, replace(by_hand, job=by_hand.job.but(rows=ROWS // (parts - 1))))
    rounds = in_rounds(setting, {"by hand": by_hand, "guard": guard}, 2)
    return [_against_hand([(r["guard"], r["by hand"]) for r in rounds])]


def _against_hand(pairs):
    return {
        "Update by hand": milliseconds([statistics.median(steady(b)) for _, b in pairs]),
        "Rows a microbatch": f"{pairs[0][0].result.piece_rows} against {BEST_ROWS}",
        "Time": Figure([_total_ratio(*pair) for pair in pairs]),
        f"First {_EARLY}": Figure([_total_ratio(*pair, _EARLY) for pair in pairs]),
        "Median step": Figure([_median_ratio(*pair) for pair in pairs]),
        "Start, with compilation": " against ".join(
            seconds([record.seconds[0] for record in side]) for side in zip(*pairs, strict=True)
        ),
    }


def peak_of_every_batch(setting):
    job = TOO_LARGE.but(lengths=(LENGTH,) * UPDATES)
    arms = {"guard": PeakFit(job, True, HEADROOM), "best": PeakFit(_by_hand(job), False, HEADROOM)}
    rounds = [{name: r[name].result for name in arms} for r in in_rounds(setting, arms, 2)]
    ratios = [(r["guard"].size - r["guard"].gradient_bytes) / r["best"].size for r in rounds]
    return [
        {
            "By hand": mebibytes([r["best"].size for r in rounds]),
            "Guard": mebibytes([r["guard"].size for r in rounds]),
            "Less gradients ÷ by hand": Figure(ratios, "{:.2f}"),
        }
    ]


def one_recovery(setting):
    """A run's first failure, and then the same work again once all is compiled."""
    job = TOO_LARGE.but(ballast=TOO_LARGE.ballast * BEST_ROWS * 2 // ROWS)  # Halves fit.
    guard = _each_step_a_turn(job, 14)
    healthy = replace(guard, job=guard.job.but(ballast=job.ballast // 2), callback=None)
    rounds = in_rounds(setting, {"healthy": healthy, "guard": guard}, 3)
    steps, once, collecting, failure, split = ([] for _ in range(5))
    for records in rounds:
        steps.append(step := statistics.median(steady(records["healthy"])))
        times = steady(records["guard"])
        usual = statistics.median(times)
        split.append(usual / step)
        # The guard tries the whole batch once more in these steps, and fails again.
        failure.append((max(times) - usual) / step)
        first = records["guard"].seconds[0] - records["healthy"].seconds[0] + step
        once.append(first - max(times))
        collecting.append(records["guard"].result.longest_collection)
    total = Figure(list(map(sum, zip(failure, split, strict=True))), "{:.2f}")
    return [
        {
            "Healthy step": milliseconds(steps),
            "Failed attempt": f"{statistics.median(failure):.2f}",
            "Microbatches": f"{statistics.median(split):.2f}",
            "Recovery": total,
            "Once in a run": Figure(once, "{:.1f}", " s"),
            "Of that, collecting garbage": seconds(collecting),
        }
    ]


def _by_hand(job):
    return job.but(rows=BEST_ROWS, accumulate=ROWS // BEST_ROWS)


def _each_step_a_turn(job, turns):
    return PacedFit(job.but(lengths=(LENGTH,) * (turns + 2)), "guard", 1, 1, turns, HEADROOM)


def _total_ratio(ours, theirs, turns=None):
    return sum(steady(ours)[:turns]) / sum(steady(theirs)[:turns])


def _median_ratio(ours, theirs):
    return statistics.median(a / b for a, b in zip(steady(ours), steady(theirs), strict=True))


def _check_dies(setting, arm):
    """The hand-tuned size is the best only if the next one up doesn't fit."""
    try:
        alternate(setting, {"larger": arm})
    except ArmFailed as failure:
        if explain(str(failure)).resource in ("host_memory", "device_memory"):
            return
        raise
    raise ArmFailed(f"batches of {arm.job.rows} rows fit too, so {BEST_ROWS} is not the best size")
