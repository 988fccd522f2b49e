"""Seeded property test: the region of any view holds that view's elements."""

import random

import torch

from memguard_callbacks.torch_engine.splitting import region_of
from memguard_callbacks.torch_engine.storages import Layout


def some_view(rng, x):
    for _ in range(rng.randint(1, 5)):
        dim = rng.randrange(x.dim())
        start, step = rng.randrange(x.shape[dim]), rng.choice([1, 1, 2])
        stop = rng.randint(start + 1, x.shape[dim])
        x = rng.choice(
            [
                x.permute(rng.sample(range(x.dim()), x.dim())),
                x[(slice(None),) * dim + (slice(start, stop, step),)],
                x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
                x.select(dim, start) if x.dim() > 1 else x,
                x.unflatten(dim, (2, -1)) if x.shape[dim] % 2 == 0 else x,
                x.view(-1, x.shape[-1]) if x.is_contiguous() else x,
                x.view(-1) if x.is_contiguous() else x,
            ]
        )
    return x


def elements_of(base, view):
    layout = Layout.of(base)
    boxes, packed = region_of(layout, Layout.of(view))
    parts = [layout.narrowed(box).on(base.untyped_storage()) for box in boxes]
    memory = torch.cat([part.permute(layout.order).flatten() for part in parts])
    return packed.on(memory.untyped_storage()), memory.numel()


def test_any_chain_of_views_is_followed():
    for seed in range(1500):
        rng = random.Random(seed)
        shape = [rng.choice([1, 3, 4, 6]) for _ in range(rng.randint(1, 4))]
        base = torch.randn(shape).permute(rng.sample(range(len(shape)), len(shape)))
        view = some_view(rng, base)
        assert torch.equal(elements_of(base, view)[0], view), seed


def test_tokens_across_two_rows_and_columns_cost_only_themselves():
    logits = torch.randn(2, 100, 50)
    for view in (logits.view(200, 50)[95:105], logits.mT[:, 7:9], logits[:, :-1][1, 3:5]):
        assert elements_of(logits, view)[1] == view.numel()
