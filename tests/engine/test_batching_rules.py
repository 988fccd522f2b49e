"""Each batching rule and decomposition alone: in chunks, it gives what the whole operator gives."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from memguard_callbacks.torch_engine import batching_rules, chunks, decompositions, pager, policy
from tests.support.children import on_stacks
from tests.support.outcomes import new_guard

aten = torch.ops.aten
LABELS = torch.arange(5 * 6 * 8).view(5, 6, 8) % 4
INDEX = torch.tensor([3, 0, 3, 1])
# Only CUDA or ROCm has kernels for these. The last test has those of BatchNorm.
WITHOUT_KERNELS = {
    *("cudnn_batch_norm", "cudnn_batch_norm_backward", "_fused_rms_norm"),
    *("miopen_batch_norm", "miopen_batch_norm_backward", "_fused_rms_norm_backward"),
}


def weight(*shape):
    count = torch.Size(shape).numel()
    return torch.linspace(-1, 2, count, dtype=torch.float64).sin().view(shape)


def norm(function, x, *statistics, **options):
    """The weights come from `x`, so that their gradients are compared too."""
    return function(x, *statistics, x[0, :, 0, 0].clone(), x[1, :, 0, 0].clone(), **options), *(
        statistic for statistic in statistics if torch.is_tensor(statistic)
    )


def legit(operator, x, *flags):
    return operator(x.detach(), weight(4), weight(4), weight(4), weight(4).exp(), *flags, 0.1, 1e-5)


def through_a_view(x):
    (y := x * 2).view(5, -1).relu_()
    return y


def attention(x, **options):
    return F.scaled_dot_product_attention(x, x.sin(), x.cos(), **options)


LOSSES = (
    F.mse_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.soft_margin_loss,
    F.binary_cross_entropy_with_logits,
)
REDUCTIONS = ("none", "mean", "sum")
# Each is given a tensor of shape (5, 4, 6, 8).
SAMPLES = {
    "pointwise": lambda x: (x * x[0, :, :1] + x.mT.mT.exp()).float().double().sub_(1).tanh(),
    "in place": lambda x: (
        x.clone().fill_(2) * x,
        x.clone().zero_(),
        x.clone().copy_(x.detach()[0] // 1),
    ),
    "masks": lambda x: (x.masked_fill(x[0] > 0, 1), torch.where(x > 0, x, x[:1] * 2)),
    "activations": lambda x: [
        f(x)
        for f in (
            F.hardswish,
            F.hardsigmoid,
            F.relu6,
            F.leaky_relu,
            F.elu,
            F.mish,
            F.softplus,
            F.gelu,
            F.silu,
            F.glu,
        )
    ],
    "prelu": lambda x: F.prelu(x, x[0, :, 0, 0]),
    "likes": lambda x: (torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 3)),
    "constants": lambda x: (
        torch.zeros(5, 3),
        torch.ones(5, 3),
        torch.full((5, 3), True),
        x.new_zeros(7),
        x.new_ones(2, 9),
        x.new_full((9,), 2),
    ),
    "changed through a view": through_a_view,
    "losses": lambda x: [f(x, x.detach().sign(), reduction=r) for f in LOSSES for r in REDUCTIONS],
    "binary cross-entropy": lambda x: [
        F.binary_cross_entropy(x.sigmoid(), x.detach().cos() ** 2, weight(8), reduction=r)
        for r in REDUCTIONS
    ],
    "cross-entropy": lambda x: [
        F.cross_entropy(
            x.flatten(1)[:, :4],
            LABELS[:, 0, 0] + INDEX[:1],
            weight(4).exp(),
            reduction=r,
            ignore_index=1,
        )
        for r in REDUCTIONS
    ],
    "cross-entropy of pixels": lambda x: [
        F.cross_entropy(x, LABELS, ignore_index=1, reduction=r) for r in REDUCTIONS
    ],
    "softmax": lambda x: (x.softmax(0), x.log_softmax(-1), aten._safe_softmax(x, 2), x.cumsum(1)),
    "order": lambda x: (*x.sort(0), *x.topk(2, 2), x.flip(0, 2), x.roll(1, 1), x.tril(1), x.triu()),
    "gather": lambda x: (x.gather(1, LABELS[:, None]), x.gather(1, LABELS[:1, None, :3])),
    "joins": lambda x: (
        torch.cat([x, x[:, :1]], 1),
        torch.stack([x, x.sin()], -2),
        F.pad(x, (1, 2, 0, 0, 1, 0)),
    ),
    "slices": lambda x: (x[:, 1:3] * 2, x[:, :, 4] * 2, x[1:, :, ::2].clone()),
    "sums": lambda x: (
        x.sum(),
        x.sum((0, 2)),
        x.sum(1, keepdim=True),
        x.nansum(0),
        x.mean(),
        x.mean((2, 3)),
        x.mean(0),
    ),
    "extremes": lambda x: (
        x.max(),
        x.min(),
        *x.max(1),
        *x.min(0, True),
        x.amax((0, 1)),
        x.amin(0),
        x.argmax(2),
        x.argmin(0),
        (x > 2).any(),
        (x > -2).all(0),
    ),
    "spreads": lambda x: (
        x.var(),
        x.std(0),
        *torch.var_mean(x, (0, 3), correction=0),
        x.prod(3),
        x.logsumexp(1),
        x.norm(),
        torch.linalg.vector_norm(x, 1, 2),
        torch.linalg.vector_norm(x, torch.inf, 2),
    ),
    "products": lambda x: (
        x @ x.mT,
        x @ weight(8),
        x.view(-1, 8).T @ x.view(-1, 8),
        F.linear(x.view(-1, 8), x[0, 0], x[1, 0, :, 0]),
        torch.baddbmm(x[0, :, :1, :6], x[1], x[2].mT),
    ),
    "convolutions": lambda x: (
        F.conv2d(x, x[:2, :2, :3, :3], x[0, 0, 0, :2], 2, 1, groups=2),
        F.conv_transpose2d(x, x[:4, :, :2, :2]),
        F.conv2d(x.to(memory_format=torch.channels_last), x[:, :, :1, :1]),
    ),
    "pools": lambda x: (
        F.max_pool2d(x, 2),
        F.avg_pool2d(x, 2),
        F.adaptive_avg_pool2d(x, 3),
        F.max_pool3d(x[:, None], 2),
        F.avg_pool3d(x[:, None], 2),
    ),
    "resampling": lambda x: (
        [F.interpolate(x, scale_factor=2, mode=m) for m in ("nearest", "bilinear", "bicubic")]
        + [F.interpolate(x[:, None], scale_factor=2, mode=m) for m in ("nearest", "trilinear")]
        + [F.interpolate(x[:, 0], 11)]
    ),
    "pixels": lambda x: (
        F.pixel_shuffle(x, 2),
        F.pad(x, (1, 1, 2, 0), "reflect"),
        F.grid_sample(x, x[..., :2].tanh(), align_corners=True),
    ),
    "LayerNorm": lambda x: F.layer_norm(x, (6, 8), x[0, 0].clone(), x[0, 1].clone()),
    "GroupNorm": lambda x: norm(F.group_norm, x, 2),
    "BatchNorm": lambda x: norm(F.batch_norm, x + 100, weight(4), weight(4).exp(), training=True),
    "frozen BatchNorm": lambda x: norm(F.batch_norm, x, weight(4), weight(4).exp()),
    "InstanceNorm": lambda x: F.instance_norm(x),
    "compiled BatchNorm": lambda x: (
        *legit(aten._native_batch_norm_legit, x, True),
        *legit(aten._native_batch_norm_legit_functional, x, True),
        legit(aten._native_batch_norm_legit_no_training, x)[0],
    ),
    "attention": lambda x: (
        attention(x, is_causal=True),
        attention(x, attn_mask=weight(1, 4, 6, 6)),
    ),
    "dropout": lambda x: (F.dropout(x, 0.3), *torch.native_dropout(x, 0.3, True)),
    "lookups": lambda x: (
        F.embedding(LABELS, x[0, 0], 1),
        x.index_select(1, INDEX),
        x[INDEX],
        x[:, LABELS[0]],
        x.scatter(1, LABELS[:, None], 2.0),
    ),
    "foreach": lambda x: torch._foreach_mul(list(x.detach()), [1, 2, 3, 4, 5]),
}


def results_and_gradient(function, x):
    torch.manual_seed(0)
    with torch.enable_grad():
        output = function(x.clone())
        results = [output] if torch.is_tensor(output) else list(output)
        terms = [
            (y * torch.arange(y.numel()).view(y.shape).to(y).cos()).sum()
            for y in results
            if y.requires_grad
        ]
        return [y.detach() for y in results] + list(
            torch.autograd.grad(sum(terms), x) if terms else ()
        )


def split_everything(used):
    """Have each operator cut into a few chunks, and each large result left evicted."""

    def prepare(chunker, call):
        chunker._chunk_bytes = 16
        return 64

    def noting(name, function, *args):
        found = function(*args)
        used.update([name] * (found is not None))
        return found

    pager.Pager.fits_whole = lambda *_: False
    pager.Pager.keeps_budget = property(lambda _: True, lambda *_: None)
    chunks.Chunker._prepare, chunks._MOST_CHUNKS_AT_FIRST = prepare, 7
    for table in (batching_rules.RULES, decompositions.DECOMPOSITIONS):
        table.update({name: functools.partial(noting, name, f) for name, f in table.items()})


@pytest.mark.parametrize("backup", ["recipes", "offload"])
@on_stacks("sim", timeout=400)
def test_chunks_give_the_whole(stack, backup):
    split_everything(used := set())
    policy.offload_cost = lambda value: 0 if backup == "offload" else 1000 * value.nbytes
    torch.manual_seed(0)
    x = torch.randn(5, 4, 6, 8, dtype=torch.float64, requires_grad=True)
    on_card = x.detach().float().to("sim").requires_grad_()
    jobs = [(name, function, x) for name, function in SAMPLES.items()]
    for name, function, given in [*jobs, ("fused attention", attention, on_card)]:
        # The whole of it draws a mask whole, which `test_steps` compares.
        if name == "dropout":
            pager.Pager.fits_whole = lambda _, call, *rest: (
                call.schema.name == "bernoulli_" and call.args[0].layout.dtype == torch.bool
            )
        expected = results_and_gradient(function, given)
        with new_guard(verbose=False).loop(nn.Linear(1, 1)) as loop:
            found = loop.forward(functools.partial(results_and_gradient, function), given)
        tolerance = 1e-10 if given is x else 1e-5
        torch.testing.assert_close(
            found, expected, rtol=tolerance, atol=tolerance, msg=f"{name}: {{}}".format
        )
        assert [y.stride() for y in found] == [y.stride() for y in expected], name
    untried = {*batching_rules.RULES, *decompositions.DECOMPOSITIONS} - used - WITHOUT_KERNELS
    assert not untried, untried


@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_the_batch_norm_of_gpu_libraries_is_decomposed_like_torchs_own(library):
    def decomposed(name, *args):
        operator = getattr(aten, name).default
        names = (argument.name for argument in operator._schema.arguments)
        return decompositions.DECOMPOSITIONS[name](operator, dict(zip(names, args, strict=False)))

    x, gradient = weight(5, 4, 6) * 3, weight(5, 4, 6).cos()
    running, own = [weight(4), weight(4).exp()], [weight(4), weight(4).exp()]
    found = decomposed(f"{library}_batch_norm", x, weight(4), weight(4), *running, True, 0.1, 1e-5)
    expected = aten.native_batch_norm(x, weight(4), weight(4), *own, True, 0.1, 1e-5)
    torch.testing.assert_close((*found[:3], *running), (*expected, *own))
    assert len(found) == len(getattr(aten, f"{library}_batch_norm").default._schema.returns)
    found = decomposed(
        f"{library}_batch_norm_backward", x, gradient, weight(4), *own, *expected[1:], 1e-5
    )
    wanted = aten.native_batch_norm_backward(
        gradient, x, weight(4), *own, *expected[1:], True, 1e-5, [True] * 3
    )
    torch.testing.assert_close(found, wanted)
