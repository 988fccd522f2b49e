"""The prediction, the causes and the advice, against a plain simulation of the placement."""

import random

import pytest

from memguard_callbacks.parameter_servers import ParameterServerReport, parameter_server_report
from memguard_callbacks.parameter_servers.balance import Layout, Placement, Variable, imbalance

MIB = 1 << 20
UNSEEN = None


def place(shapes, servers, shards=lambda variable: 1, slots=2, **partitioner):
    """Deals float32 variables out row by row. An `UNSEEN` one only takes a turn."""
    turn, variables = 0, []
    for number, shape in enumerate(shapes):
        if shape is UNSEEN:
            turn += 1
            continue
        rows, columns = shape
        count = min(shards(Variable("", shape, (Placement(0, 4 * rows * columns),))), rows)
        placements = tuple(
            Placement((turn + shard) % servers, 4 * columns * len(range(shard, rows, count)))
            for shard in range(count)
        )
        turn += count
        variables.append(Variable(f"v{number}", shape, placements, slots * placements))
    return Layout(servers, tuple(variables), **partitioner)


def reasons(report):
    return {cause.name: cause.reasons for cause in report.causes}


@pytest.mark.parametrize("seed", range(4))
def test_the_advice_does_what_it_says(seed):
    rng, advised = random.Random(seed), 0
    for _ in range(40):
        servers, has_short_axes = rng.randint(1, 12), rng.random() < 0.4
        rows = [1, 2, 5, 300, 70_000] if has_short_axes else [1000, 4097, 70_000]
        shapes = [(rng.choice(rows), rng.choice([1, 16, 9000])) for _ in range(rng.randint(1, 12))]
        shapes = rng.sample([*shapes, UNSEEN, UNSEEN], len(shapes) + 2)
        most, slots = rng.randint(1, servers + 2), rng.randint(0, 3)
        report = ParameterServerReport(place(shapes, servers, lambda _, n=most: n, slots))

        total = (1 + slots) * sum(4 * r * c for r, c in filter(None, shapes))
        assert (sum(report.server_bytes), len(report.server_bytes)) == (total, servers)
        assert bool(report.causes) != report.balanced
        best = report
        if advice := report.advice:
            advised += 1
            best = ParameterServerReport(place(shapes, servers, advice.partitioner.shards, slots))
            assert best.server_bytes == advice.server_bytes
            assert best.imbalance < report.imbalance
            assert advice.code in str(report)
        even = place(shapes, servers, lambda _, n=servers: n, slots)
        assert best.balanced or imbalance(even.loads()) > 1.1
        assert best.balanced or has_short_axes
        assert ("No partitioner setting" in str(report)) != best.balanced
        if not report.balanced:
            fullest = report.server_bytes.index(max(report.server_bytes))
            assert any(fullest in cause.servers for cause in report.causes)
    assert advised > 10


def test_each_reason_is_told_from_the_others():
    big, small = (4096, 256), (256, 1)
    report = ParameterServerReport(place([big, small], 3))
    assert reasons(report) == {"v0": ("not_partitioned",)}
    assert report.server_bytes == (12 * MIB, 3072, 0)
    assert report.slot_bytes == (8 * MIB, 2048, 0)

    capped = {"partitioner": "MinSizePartitioner", "most_shards": 1}
    report = ParameterServerReport(place([big], 3, **capped))
    assert reasons(report) == {"v0": ("too_few_shards",)}
    assert "MinSizePartitioner gives at most 1 for 3 servers" in str(report)

    report = ParameterServerReport(place([big, small] * 4, 2))
    assert set(reasons(report).values()) == {("round_robin", "not_partitioned")}
    report = ParameterServerReport(place([big], 3, lambda _: 4))
    assert reasons(report) == {"v0": ("round_robin",)}

    report = ParameterServerReport(place([(2, MIB), small], 4, lambda _: 4))
    assert reasons(report) == {"v0": ("short_first_axis",)}
    assert report.advice is None
    assert "too short in v0 (2, 1048576)" in str(report)


def test_a_name_cannot_break_the_text():
    variable = Variable("a\n\x1b[2Jb", (1, 9), (Placement(0, 36),))
    report = ParameterServerReport(Layout(2, (variable,)))
    assert "a\\n\\x1b[2Jb" in str(report)
    assert report.summary().isprintable()


@pytest.mark.parametrize("received", [None, 3, "model.keras", [object()], {"a": 1.5}])
def test_other_input_is_refused(received):
    with pytest.raises(TypeError, match=r"takes a tf-keras or Keras model.*Received: "):
        parameter_server_report(received)


def test_no_variables_are_refused():
    with pytest.raises(ValueError, match="found none"):
        parameter_server_report([])
