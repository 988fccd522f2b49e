"""Makes a torch step need memory in proportion to its rows."""

import torch

from tests.support.limits import BALLAST_PER_ROW, WIDE_PER_ROW


def ballast(x, fails_in="forward", per_row=BALLAST_PER_ROW):
    """Reserve memory that Python sizes, so that only `split_step` helps. It is never touched."""
    size, device = len(x) * per_row, x.device
    if fails_in == "forward":
        torch.empty(size, dtype=torch.uint8, device=device)
    elif fails_in == "backward" and x.requires_grad:
        x = x.view_as(x)
        x.register_hook(
            lambda _: torch.empty(size, dtype=torch.uint8, device=device) is None or None
        )
    return x


def wide(x, fails_in="forward", per_row=WIDE_PER_ROW):
    """Add soft bins of `x` to it, or of its gradient to that, by way of real activations."""
    if fails_in == "forward":
        return _with_bins(x, per_row)
    if fails_in == "backward" and x.requires_grad:
        (x := x.view_as(x)).register_hook(lambda gradient: _with_bins(gradient, per_row))
    return x


def _with_bins(x, per_row):
    count = max(per_row // (x[0].numel() * x.element_size()), 1)
    edges = torch.linspace(-1, 1, count, dtype=x.dtype, device=x.device)
    return x + (x[..., None] - edges).relu_().mean(-1) * x / 4


def costly(x, fails_in, per_row, is_ballast):
    return (ballast if is_ballast else wide)(x, fails_in, per_row)
