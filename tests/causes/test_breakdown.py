"""Where a step's memory goes, and the advice that follows from it, on the stand-in card."""

import re

import pytest

from memguard_callbacks import MemGuard
from memguard_callbacks.report.report import Report
from tests.journal.test_report import Page
from tests.support.children import on_stacks
from tests.support.limits import MIB
from tests.support.outcomes import full_text, new_guard

SMALLER_BATCH = ("smaller batch", "split_step")


def network(width=64, wide=1 << 14):
    """`up` makes 64 KiB a row, and `mix` needs all of that whole."""
    import torch
    from torch import nn

    class Spectrum(nn.Module):
        def forward(self, x):
            return torch.linalg.qr(x.T)[0].T

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.mix = nn.Linear(width, wide), Spectrum()

        def forward(self, x):
            return self.mix(self.up(x)).sum()

    return Net().to("sim:0")


def refusal(model, batch, mebibytes, optimizer=None, **settings):
    """Return a step's error as text, its causes, and the parts in the report."""
    import torch

    guard = new_guard(**settings)
    with torch.sim.limited(mebibytes * MIB), pytest.raises(torch.OutOfMemoryError) as caught:  # noqa: SIM117
        with guard.loop(model) as loop:
            loop.backward(model, batch)
            optimizer.step()
    (run,) = guard.report().to_dict()["runs"]
    print(text := full_text(caught.value))
    assert text.count("Device memory (GPU or TPU) ran out") == 1
    assert f"against a limit of {mebibytes}.0 MiB" in text
    for words in ("weights", "gradients", "optimizer state", "fragments", "other processes"):
        assert words in text
    assert run["memory"]["limit"] == mebibytes * MIB
    return text, run["error"]["causes"], run["memory"]["parts"]


@pytest.mark.parametrize("retry_oom", [True, False])
@on_stacks("sim")
def test_large_activations_are_named_by_module_and_a_smaller_batch_is_advised(stack, retry_oom):
    import torch

    model = network(width=4)
    text, causes, parts = refusal(model, torch.ones(256, 4).to("sim:0"), 24, retry_oom=retry_oom)
    assert causes == ["activations"]
    assert "1. Use a smaller batch, with gradient accumulation" in text
    assert ('split_step="last"' in text) == retry_oom
    assert parts["weights"]["bytes"] == parts["gradients"]["bytes"] == 5 * 4 << 14
    assert parts["activations"]["bytes"] >= 23 * MIB
    if retry_oom:
        assert parts["activations"]["largest"]["`Net.up` (Linear)"] == 16 * MIB
        assert re.search(r"activations +over [\d.]+ MiB  .*`Net.up` \(Linear\) 16.0 MiB", text)


@pytest.mark.parametrize("settings", [{}, {"retry_oom": False}, {"split_step": "last"}], ids=str)
@on_stacks("sim")
def test_a_batch_of_one_row_is_never_told_to_be_smaller(stack, settings):
    import torch

    model = network(width=4)
    model.up.register_forward_pre_hook(lambda _, x: x[0][0])
    text, causes, _ = refusal(model, torch.ones(1, 256, 4).to("sim:0"), 24, **settings)
    assert causes == ["activations"]
    assert "1. Use shorter or smaller inputs" in text
    assert not [words for words in SMALLER_BATCH if words in text]


@on_stacks("sim")
def test_weights_that_fill_the_card_are_blamed_and_not_the_batch(stack):
    import torch

    text, causes, parts = refusal(network(512), torch.ones(16, 512).to("sim:0"), 33)
    assert causes == ["weights", "gradients"]
    assert parts["weights"]["bytes"] == 513 * 4 << 14
    assert "1. Use a smaller model" in text
    assert not [words for words in SMALLER_BATCH if words in text]


@on_stacks("sim")
def test_a_data_set_and_an_earlier_model_on_the_card_are_named(stack):
    import torch

    images, _teacher = torch.ones(30 << 18).to("sim:0"), network(160)
    text, causes, parts = refusal(network(4), images[:256].view(64, 4).clone(), 45)
    assert causes == ["variables"]
    assert parts["variables"]["largest"] == {"`images`": 30 * MIB, "`_teacher`": 161 * 4 << 14}
    assert "1. Delete what you no longer need of `images`, `_teacher`." in text
    assert not [words for words in SMALLER_BATCH if words in text]


@on_stacks("sim")
def test_an_update_that_does_not_fit_is_blamed_on_the_optimizer(stack):
    import torch

    class Orthogonal(torch.optim.SGD):
        def step(self):
            torch.linalg.qr(self.param_groups[0]["params"][0].grad.repeat(16, 1))

    model = network()
    optimizer = Orthogonal(model.parameters())
    text, causes, parts = refusal(model, torch.ones(2, 64).to("sim:0"), 20, optimizer)
    assert causes[0] == "optimizer"
    assert "activations" not in parts
    assert not [words for words in SMALLER_BATCH if words in text]


@pytest.mark.parametrize(
    ("part", "figures", "advice"),
    [
        ("other_processes", {"unreserved": 8 * MIB}, "nvidia-smi"),
        ("fragments", {"idle": 40 * MIB}, "expandable_segments"),
    ],
)
@on_stacks("sim")
def test_what_the_allocator_and_other_processes_hold(stack, part, figures, advice):
    """The stand-in has neither, so the figures that torch would give are set here."""
    import torch

    stats, idle = torch.accelerator.memory_stats, figures.get("idle", 0)

    def memory_stats(card):
        real = stats(card)
        return {**real, "reserved_bytes.all.current": real["allocated_bytes.all.current"] + idle}

    def get_memory_info(card):
        return 8 * MIB - torch.sim.memory_allocated(card), 48 * MIB

    torch.accelerator.memory_stats, torch.accelerator.get_memory_info = (
        memory_stats,
        get_memory_info,
    )
    guard, model = new_guard(), network(4)
    with (
        torch.sim.limited(8 * MIB),
        pytest.raises(torch.OutOfMemoryError),
        guard.loop(model) as loop,
    ):
        loop.backward(model, torch.ones(96, 4).to("sim:0"))
    (run,) = guard.report().to_dict()["runs"]
    assert run["memory"]["parts"][part]["bytes"] == 40 * MIB
    assert run["error"]["causes"][0] == part
    assert advice in run["error"]["remedies"][0]


@on_stacks("sim")
def test_a_healthy_fit_has_its_picture_in_the_stored_report_and_no_survey(stack):
    import torch

    from memguard_callbacks.causes.holders import Survey

    surveys, survey = [], Survey.of
    Survey.of = lambda *args: surveys.append(1) or survey(*args)
    model, guard = network(), MemGuard()
    optimizer = torch.optim.Adam(model.parameters())
    with torch.sim.limited(64 * MIB), guard.loop(model) as loop:
        for _ in range(20):
            loop.backward(model, torch.ones(32, 64).to("sim:0"))
            optimizer.step()
    assert (guard.events, surveys) == ([], [])
    report = Report.of_folder("memguard_logs")
    parts = report.to_dict()["runs"][0]["memory"]["parts"]
    assert parts["weights"]["bytes"] == 65 * 4 << 14
    assert parts["optimizer"]["bytes"] == 2 * parts["weights"]["bytes"] + 8  # With two counters.
    page = Page(report.to_html())
    assert "rect" in page.tags
    assert {"optimizer state", "activations", "limit 64.0 MiB", "Net.mix"} <= set(page.texts)
    assert "Memory of device 0 in a training step" in str(report)
