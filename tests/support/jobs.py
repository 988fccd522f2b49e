"""The same small run on any stack."""

from tests.support.limits import BALLAST_PER_ROW, MIB, WIDE_HEADROOM

# torch needs no room to compile, so its runs can be smaller and quicker.
_ON_TORCH = 56 * MIB


def headroom_for(stack):
    return WIDE_HEADROOM if stack in ("tensorflow", "jax") else _ON_TORCH


def contract_job(stack, **options):
    """A function of callbacks that trains a classifier with AdamW, and returns an `Outcome`.

    Options:
        fails_in: Where memory is needed: "forward", "backward", "evaluation" or None.
        rows, batch_size, epochs: The size of the run.
        ballast: Need it as ballast, which only `split_step` can serve, under `HEADROOM`. Otherwise
            it is real activations, which need `headroom_for(stack)`.
        per_row: The bytes needed for each row.
        noisy: Add dropout and a BatchNorm named "norm".
        jit: Compile with XLA or `torch.compile`.
        evaluates: Also validate, test and predict.
        hook: Called from a callback before each training step.
    """
    if options.get("ballast"):
        options.setdefault("per_row", BALLAST_PER_ROW)
    else:
        options.setdefault("per_row", headroom_for(stack) // 29)
    if stack == "lightning":
        from tests.support import lightning_jobs as jobs
    elif stack in ("transformers", "loop"):
        from tests.support import torch_jobs as jobs

        options["stack"] = stack
    else:
        from tests.support import keras_jobs as jobs
    return jobs.contract_job(**options)
