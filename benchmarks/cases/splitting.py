"""What steps in pieces cost, when every batch is too large."""

import statistics
from dataclasses import replace

from benchmarks.harness.figures import MIB, Figure, mebibytes, milliseconds, seconds
from benchmarks.harness.turns import ArmFailed, alternate, in_rounds
from benchmarks.training import Job
from benchmarks.training.paced import PEAK_STEPS, PacedFit, steady

ROWS, LENGTH, HEADROOM = 48, 64, 2048 * MIB
# 16 long rows fit and 24 don't. So the best size is a third of the batch, which halving misses.
BEST_ROWS = 16
TOO_LARGE = Job(width=256, hidden=1024, rows=ROWS, group_rows=ROWS, ballast=90 * MIB // LENGTH)
# The guard checks its pieces on these split steps, counted from 1.
_CHECKED_STEPS = (1, 4, 16)


def every_batch(setting):
    updates = setting.size(32, 5)
    guard, parts = _each_step_a_turn(TOO_LARGE, updates), ROWS // BEST_ROWS
    by_hand = replace(
        guard,
        job=guard.job.but(rows=BEST_ROWS, accumulate=parts),
        callback=None,
        first=parts,
        every=parts,
    )
    _check_dies(setting, replace(by_hand, job=by_hand.job.but(rows=ROWS // (parts - 1))))
    rounds = in_rounds(setting, {"by hand": by_hand, "guard": guard}, 2)
    pairs = [(r["guard"], r["by hand"]) for r in rounds]
    time = Figure([sum(steady(ours)) / sum(steady(theirs)) for ours, theirs in pairs])
    gradients = pairs[0][0].result.gradient_bytes
    peak = Figure([(a.result.peak - gradients) / b.result.peak for a, b in pairs], "{:.2f}")
    return [
        {
            "Update by hand": milliseconds([statistics.median(steady(b)) for _, b in pairs]),
            "Rows a piece": f"{pairs[0][0].result.piece_rows} against {BEST_ROWS}",
            "Time": time,
            "≤ 1.05": time.at_most(1.05),
            "Median step": Figure([_median_ratio(*pair) for pair in pairs]),
            "Start, with compilation": " against ".join(
                seconds([record.seconds[0] for record in side]) for side in zip(*pairs, strict=True)
            ),
            "Peak by hand": mebibytes([theirs.result.peak for _, theirs in pairs]),
            "Peak, less gradients": peak,
            "≤ 1.05 ": peak.at_most(1.05),
        }
    ]


def one_recovery(setting):
    """A run's first failure, and then the same work again once all is compiled."""
    job = TOO_LARGE.but(ballast=TOO_LARGE.ballast * BEST_ROWS * 2 // ROWS)  # Halves fit.
    guard = _each_step_a_turn(job, _CHECKED_STEPS[2] - 2)
    healthy = replace(guard, job=guard.job.but(ballast=job.ballast // 2), callback=None)
    rounds = in_rounds(setting, {"healthy": healthy, "guard": guard}, 2)
    steps, first, failure, check, pieces = ([] for _ in range(5))
    for records in rounds:
        steps.append(step := statistics.median(steady(records["healthy"])))
        times = steady(records["guard"])
        checked = times.pop(_CHECKED_STEPS[1] - 2)
        usual = statistics.median(times)
        first.append(records["guard"].seconds[0] - records["healthy"].seconds[0] + step)
        pieces.append(usual / step)
        check.append((checked - usual) / step)
        # The guard tries the whole batch once more in these steps, and fails again.
        failure.append((max(times) - usual) / step)
    total = Figure(list(map(sum, zip(failure, check, pieces, strict=True))), "{:.2f}")
    return [
        {
            "Healthy step": milliseconds(steps),
            "Rows a piece": min(r["guard"].result.piece_rows for r in rounds),
            "Failed attempt": f"{statistics.median(failure):.2f}",
            "Check": f"{statistics.median(check):.2f}",
            "Pieces": f"{statistics.median(pieces):.2f}",
            "Recovery": total,
            "≤ 3": total.at_most(3),
            "The first, with compilation": Figure(first, "{:.1f}", " s"),
        }
    ]


def _each_step_a_turn(job, turns):
    lengths = (LENGTH,) * (1 + turns + PEAK_STEPS + 1)
    return PacedFit(job.but(lengths=lengths), "guard", 1, 1, turns, HEADROOM)


def _median_ratio(ours, theirs):
    return statistics.median(a / b for a, b in zip(steady(ours), steady(theirs), strict=True))


def _check_dies(setting, arm):
    """The hand-tuned size is the best only if the next one up doesn't fit."""
    from memguard_callbacks import explain

    try:
        alternate(setting, {"larger": arm})
    except ArmFailed as failure:
        if explain(str(failure)).resource in ("host_memory", "device_memory"):
            return
        raise
    raise ArmFailed(f"batches of {arm.job.rows} rows fit too, so {BEST_ROWS} is not the best size")
