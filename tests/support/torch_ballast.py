"""Makes a torch step need memory in proportion to its rows, without changing its result."""

import torch

from tests.support.limits import BALLAST_PER_ROW


def ballast(x, fails_in="forward", per_row=BALLAST_PER_ROW):
    size, device = len(x) * per_row, x.device
    if fails_in == "forward":
        torch.empty(size, dtype=torch.uint8, device=device)
    elif fails_in == "backward" and x.requires_grad:
        x = x.view_as(x)
        x.register_hook(
            lambda _: torch.empty(size, dtype=torch.uint8, device=device) is None or None
        )
    return x
