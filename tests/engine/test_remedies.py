"""Each remedy against the CPU's real allocator, beside a run that dies without the guard."""

import contextlib
import functools
import gc
import mmap

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from memguard_callbacks.recovery.malloc import tighten_heap
from tests.engine.models import (
    LENGTH,
    ROWS,
    WIDTH,
    Block,
    Module,
    Network,
    Norm,
    assert_exact,
    light,
    rows,
    training,
)
from tests.support.children import on_stacks
from tests.support.limits import MIB, host_headroom
from tests.support.outcomes import kinds, new_guard


class Convolution(Block):
    def forward(self, x, edges):
        return super().forward(x.index_add(0, edges[1], 0.1 * x[edges[0]]))


class Graphs(Network):
    """As in PyG, a batch is one graph, whose edges name its rows."""

    def __init__(self):
        super().__init__(blocks=0)
        self.layers = nn.ModuleList(Convolution() for _ in range(10))

    def forward(self, x, edges):
        x = self.spread(x)
        for layer in self.layers:
            x = layer(x, edges)
        return self.head(x.mean(1))


def on_ring(module, x, y):
    nodes = torch.arange(len(x), device=x.device)
    return F.cross_entropy(module.network(x, torch.stack([nodes, nodes.roll(5)])), y)


class Recurrent(Network):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(2, 6, 2, dropout=0.2)
        self.lookup = nn.Embedding(3, 6, sparse=True)

    def forward(self, sequences, labels):
        return super().forward(self.recurrent(sequences)[1][0][-1] + self.lookup(labels))


def packed(module, x, y):
    sequences = rnn.pack_padded_sequence(x.view(len(x), 3, 2), y.cpu() + 1, True, False)
    return F.cross_entropy(module.network(sequences, y), y)


def sorted_activations(module, x, y):
    """`cummax` has no recipe, so its results can only be offloaded."""
    hidden = module.network.spread(x)
    for _ in range(16):
        hidden = hidden.cummax(2).values * 0.9
    return F.cross_entropy(module.network.head(hidden.mean(1)), y)


CASES = {
    "BatchNorm and dropout": (
        lambda: Module(Network(lambda: [Norm(WIDTH), nn.Dropout(0.2)])),
        "recompute",
    ),
    "one tensor too large": (lambda: Module(light("forward")), "split"),
    "one gradient too large": (lambda: Module(light("backward")), "split"),
    "no recipes": (lambda: Module(Network(blocks=0), sorted_activations), "offload"),
    "graphs": (lambda: Module(Graphs(), on_ring), "recompute"),
    "packed sequences, sparse gradients": (lambda: Module(Recurrent(), packed), "recompute"),
}
_SLOW = ("graphs", "one gradient too large")


@on_stacks("lightning", gpu_too=True)
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.exhaustive] * (c in _SLOW)) for c in CASES]
)
def test_the_step_runs_once_and_all_state_is_the_unlimited_runs(stack, device, case):
    build, remedy = CASES[case]
    assert remedy in assert_exact(training(build), device)


@pytest.mark.exhaustive
@on_stacks("lightning", gpu_too=True)
def test_one_row_that_does_not_fit_is_recomputed(stack, device):
    job = training(lambda: Module(Network(length=ROWS * LENGTH)), lambda: rows(2, 1))
    assert "recompute" in assert_exact(job, device)


@on_stacks("lightning", gpu_too=True)
def test_bfloat16_validation_test_and_prediction(stack, device):
    job = training(
        lambda: Module(light()), lambda: rows(ROWS), precision="bf16-mixed", evaluates=True
    )
    assert "split" in assert_exact(job, device, tolerance=1e-2)


@pytest.mark.parametrize(
    "backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)]
)
@on_stacks("lightning", gpu_too=True, timeout=400)
def test_a_compiled_network_stays_compiled_and_keeps_its_draws(stack, device, backend):
    @functools.cache
    def compiled():
        network = Network(
            lambda: [nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH)], blocks=3, length=6 * LENGTH
        )
        return torch.compile(network, backend=backend), {
            k: v.clone() for k, v in network.state_dict().items()
        }

    def build():
        network, start = compiled()
        network._orig_mod.load_state_dict(start)
        torch.manual_seed(0)
        return Module(network)

    assert assert_exact(training(build), device, headroom=200 * MIB)


def language_model(**options):
    import transformers as hf

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=2, **sizes, **options))


def in_less_room(headroom, call, model):
    """Return what `call(loop)` gives under a real limit, at which `call(None)` dies."""
    tighten_heap()
    guard = new_guard()
    with guard.loop(model) as loop, host_headroom(headroom):
        found = call(loop)
    with host_headroom(headroom), pytest.raises(RuntimeError, match="allocate"):
        call(None)
    assert "approximate" not in kinds(guard)
    return found


@on_stacks("transformers")
def test_one_long_row_of_a_language_model_is_split_by_its_tokens(stack):
    model, tokens = language_model(vocab_size=32000), torch.randint(32000, (1, 768))

    def gradients(loop):
        model.zero_grad()
        step = lambda batch: model(batch, labels=batch).loss  # noqa: E731
        loop.backward(step, tokens) if loop else step(tokens).backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients(None)
    torch.testing.assert_close(in_less_room(64 * MIB, gradients, model), expected)


@on_stacks("transformers")
def test_generate_with_rows_that_end_apart_under_inference_mode(stack):
    model = language_model(vocab_size=16, head_dim=256, pad_token_id=0, eos_token_id=1).eval()
    prompts = torch.randint(2, 16, (96, 64))

    @torch.inference_mode()
    def tokens(loop):
        torch.manual_seed(0)
        step = functools.partial(model.generate, max_new_tokens=6, do_sample=True)
        return loop.forward(step, prompts) if loop else step(prompts)

    expected = tokens(None)
    assert 0 < (expected[:, -1] == 0).sum() < len(prompts)
    assert torch.equal(in_less_room(64 * MIB, tokens, model), expected)


@on_stacks("lightning")
def test_a_kept_tensor_can_be_read_after_a_refusal_that_leaves_no_room_to_list_objects(stack):
    model, x, kept = nn.Linear(4, 4), torch.rand(1024, 1024), []

    def step(x):
        kept.extend(x.cummax(1).values + n for n in range(8))
        return x.expand(64, -1, -1).cummax(0).values.sum()

    with new_guard().loop(model) as loop:
        loop.forward(torch.sin, x[:1])  # For what is loaded on first use.
        gc.disable()
        objects = [[] for _ in range(4_000_000)]  # A list of them takes 32 MiB.
        tighten_heap()
        with host_headroom(24 * MIB), pytest.raises(RuntimeError, match="allocate"):
            loop.forward(step, x)
    del objects
    expected = x.cummax(1).values
    assert any(tensor.numel() for tensor in kept)
    for n, tensor in enumerate(kept):
        assert not tensor.numel() or torch.equal(tensor, expected + n)


@on_stacks("sim")
def test_both_gradients_of_a_head_share_each_chunk_of_its_logits(stack):
    from memguard_callbacks.torch_engine.tape import Call
    from tests.engine.on_a_card import assert_exact_in, in_a_loop

    rows, run = [], Call.run

    def counting(call, given):
        result = run(call, given)
        if call.schema.name == "_log_softmax_backward_data" and len(result) > 2:
            rows.append(len(result))
        return result

    def step(head, x):
        labels = torch.arange(len(x), device=x.device)
        return torch.nn.functional.cross_entropy(head(x), labels)

    def head():
        return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1024))

    Call.run = counting
    assert_exact_in(0.2, in_a_loop(head, step, lambda: torch.randn(1, 1024, 4).double().to("sim")))
    assert sum(rows) == 1024


@on_stacks("lightning")
def test_an_error_at_the_limits_last_page_is_read_with_room_to_spare(stack):
    """Without room Python fails to classify it, and some of its releases crash."""
    from memguard_callbacks.recovery import errors

    explain, x, filler = errors.explain, torch.rand(512, 1024), []

    def explain_in_a_mebibyte(error):
        mmap.mmap(-1, MIB, access=mmap.ACCESS_COPY).close()
        return explain(error)

    def step(x):
        terms = [x + n for n in range(8)]
        with contextlib.suppress(OSError):
            while True:
                filler.append(mmap.mmap(-1, MIB // 4, access=mmap.ACCESS_COPY))
        del filler[-1]
        return sum(term.sin().sum() for term in terms)

    expected, errors.explain = sum((x + n).sin().sum() for n in range(8)), explain_in_a_mebibyte
    with new_guard().loop(nn.Linear(4, 4)) as loop:
        loop.forward(torch.sin, x[:1])  # For what is loaded on first use.
        tighten_heap()
        with host_headroom(32 * MIB):
            assert loop.forward(step, x) == expected
