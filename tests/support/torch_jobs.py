"""The contract's run for the thin adapters: transformers' `Trainer` and a plain loop."""

import os

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.limits import BALLAST_PER_ROW
from tests.support.outcomes import Outcome
from tests.support.torch_ballast import costly

DEVICE = "cpu" if os.environ.get("CUDA_VISIBLE_DEVICES") == "" else "cuda"


class Classifier(nn.Module):
    """The ballast comes early, so that in backward later layers have their gradients first."""

    def __init__(self, fails_in="forward", per_row=BALLAST_PER_ROW, noisy=False, ballast=True):
        super().__init__()
        self.fails_in, self.costs = fails_in, (per_row, ballast)
        self.first, self.middle = nn.Linear(6, 8), nn.Sequential()
        self.last = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))
        if noisy:
            self.middle.add_module("norm", nn.BatchNorm1d(8))
            self.middle.add_module("dropout", nn.Dropout(0.3))

    def forward(self, x, labels):
        fails_in = self.fails_in
        if fails_in == "evaluation":
            fails_in = None if self.training else "forward"
        features = torch.compiler.disable(costly)(self.first(x).tanh(), fails_in, *self.costs)
        logits = self.last(self.middle(features))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def table(rows=64):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 6, generator=generator)
    return {"x": x, "labels": torch.randint(3, (rows,), generator=generator)}


def batches(rows=64, batch_size=32):
    data = table(rows)
    starts = range(0, rows, batch_size)
    return [
        {key: value[at : at + batch_size].to(DEVICE) for key, value in data.items()}
        for at in starts
    ]


def weights_of(model):
    return [value.double().cpu().numpy() for value in model.state_dict().values()]


class Unguarded:
    """What `guard.loop` stands for."""

    def __init__(self, backward=torch.Tensor.backward):
        self._backward = backward

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def backward(self, step, batch):
        output = step(batch)
        loss = output[0] if isinstance(output, tuple) else output
        with torch.autocast(DEVICE, enabled=False):
            self._backward(loss["loss"] if isinstance(loss, dict) else loss)
        return output

    def forward(self, step, batch):
        with torch.no_grad():
            return step(batch)

    def end_epoch(self):
        return {}


def contract_job(
    stack, fails_in="forward", rows=64, batch_size=32, per_row=BALLAST_PER_ROW, noisy=False,
    jit=None, evaluates=False, hook=None, epochs=2, ballast=False,
):  # fmt: skip
    """See `tests.support.jobs`."""

    def run(callbacks):
        torch.manual_seed(0)
        model = Classifier(fails_in, per_row, noisy, ballast).to(DEVICE)
        if jit:
            model.last = torch.compile(model.last, backend="aot_eager")
        train = _in_a_loop if stack == "loop" else _in_a_trainer
        outcome = train(
            model, callbacks, rows, batch_size, epochs, evaluates, hook or (lambda: None)
        )
        outcome.weights, outcome.subject = weights_of(model), model
        return outcome

    return run


def _in_a_loop(model, guards, rows, batch_size, epochs, evaluates, hook):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    outcome, data = Outcome(logs={"loss": []}), batches(rows, batch_size)
    with guards[0].loop(model) if guards else Unguarded() as loop:
        for _ in range(epochs):
            model.train()
            for batch in data:
                hook()
                outcome.logs["loss"].append(
                    loop.backward(lambda b: model(**b)["loss"], batch).item()
                )
                optimizer.step()
                optimizer.zero_grad()
                outcome.steps += 1
            model.eval()
            for batch in data if evaluates else ():
                logits = loop.forward(lambda b: model(**b)["logits"], batch)
                outcome.predictions.append(logits.cpu().numpy())
            for key, value in loop.end_epoch().items():
                outcome.logs.setdefault(key, []).append(value)
    return outcome


def _in_a_trainer(model, callbacks, rows, batch_size, epochs, evaluates, hook):
    from transformers import TrainerCallback

    from tests.transformers.models import new_trainer, outcome_of

    class Hook(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            hook()

    data = torch.utils.data.StackDataset(**table(rows))
    trainer = new_trainer(
        model,
        data,
        [*callbacks, Hook()],
        batch_size,
        num_train_epochs=epochs,
        optim="adamw_torch",
        learning_rate=0.01,
        eval_strategy="epoch" if evaluates else "no",
    )
    trainer.train()
    return outcome_of(trainer, evaluates)
