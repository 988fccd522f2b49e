"""Checks, on torch_xla's own device, that a batch which is too large for it is recovered.

As in `jax_checks`, such a batch repeats the rows of a small one, which keeps the mean loss.
"""

import functools
import importlib.util
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.storage.guarded_save import guarded_save
from memguard_callbacks.tpu.jax_checks import Guard

if TYPE_CHECKING:
    from torch import Tensor, nn

_ROWS, _FEATURES, _POSITIONS, _WIDTH = 4, 8, 128, 128
_STEPS, _STEPS_THAT_COMPILE = 6, 4
_TOLERANCE = 1e-4
_Train = Callable[["nn.Module", list["Tensor"], list[Guard], Callable[[], None]], None]


def checks(new_guard: Callable[[], Guard], room: int | None = None) -> Iterator[tuple[str, bool]]:
    """Yield each claim and whether it holds. `room` is the device's bytes, if it doesn't say."""
    room = room or next((device.limit for device in device_memory("torch")), None)
    if not room:
        yield "the device says how much memory it has", False
        return
    # One activation is at least the room. A power of two rounds alike in bfloat16.
    repeats = 1 << ((room - 1) // (_ROWS * _POSITIONS * _WIDTH * 4)).bit_length()
    trainers: dict[str, _Train] = {"a plain loop": _in_a_loop}
    if importlib.util.find_spec("pytorch_lightning"):
        trainers["Lightning"] = _in_lightning
    for name, train in trainers.items():
        try:
            results = _checks_of_one(new_guard, train, repeats)
        except Exception as error:
            print(error)
            results = [("a batch that is too large is recovered", False)]
        yield from ((f"{name}: {claim}", holds) for claim, holds in results)
    yield "a guarded save of the device's tensors can be loaded", _save_can_be_loaded()


def _checks_of_one(
    new_guard: Callable[[], Guard], train: _Train, repeats: int
) -> list[tuple[str, bool]]:
    import torch

    guard = new_guard()
    expected, _ = _run(train, [], 1)
    healthy, _ = _run(train, [new_guard()], 1)
    found, programs = _run(train, [guard], repeats)
    is_recovered = any(event.kind in ("split", "recompute") for event in guard.events)
    is_close = torch.allclose(found, expected, _TOLERANCE, _TOLERANCE)
    return [
        ("a batch that fits trains bit for bit", torch.equal(healthy, expected)),
        (f"a batch of {_ROWS * repeats:,} rows runs out, and is recovered", is_recovered),
        (f"its weights are right to within {_TOLERANCE:g}", is_close),
        ("its later steps compile nothing", len(set(programs[_STEPS_THAT_COMPILE:])) == 1),
    ]


def _run(train: _Train, guards: list[Guard], repeats: int) -> tuple["Tensor", list[int]]:
    """Train, and return the weights and the count of compiled programs after each step."""
    import torch
    from torch import nn
    from torch_xla.debug import metrics

    torch.manual_seed(0)
    widths = (_FEATURES, _WIDTH), (_WIDTH, _FEATURES)
    model = nn.Sequential(*(x for pair in widths for x in (nn.Linear(*pair), nn.Tanh())))
    batches = [x.repeat(repeats, 1) for x in torch.randn(_STEPS, _ROWS, _FEATURES)]
    programs: list[int] = []
    train(model, batches, guards, lambda: programs.append(metrics.counter_value("UncachedCompile")))
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()]), programs


def _loss(model: "nn.Module", batch: "Tensor") -> "Tensor":
    import torch

    places = torch.arange(_POSITIONS, device=batch.device)[:, None] / _POSITIONS
    return (model(batch[:, None] + places).mean(1) - batch).square().mean()


def _in_a_loop(
    model: "nn.Module", batches: list["Tensor"], guards: list[Guard], after_step: Callable[[], None]
) -> None:
    import torch
    import torch_xla

    optimizer = torch.optim.SGD(model.to(torch_xla.device()).parameters(), 0.05, 0.9)
    loss = functools.partial(_loss, model)
    with guards[0].loop(model) if guards else nullcontext() as loop:
        for batch in (rows.to(torch_xla.device()) for rows in batches):
            loop.backward(loss, batch) if loop else loss(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
            after_step()


def _in_lightning(
    model: "nn.Module", batches: list["Tensor"], guards: list[Guard], after_step: Callable[[], None]
) -> None:
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def training_step(self, batch: "Tensor") -> "Tensor":
            return _loss(model, batch)

        def on_train_batch_end(self, *args: object, **kwargs: object) -> None:
            after_step()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(model.parameters(), 0.05, 0.9)

    (module := Module()).add_module("model", model)
    trainer = pl.Trainer(
        accelerator="tpu",
        devices=1,
        max_epochs=1,
        callbacks=guards,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, iter(batches))


def _save_can_be_loaded() -> bool:
    import torch
    import torch_xla

    values = torch.arange(8, device=torch_xla.device())
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "values.pt")
        guarded_save(path, functools.partial(torch_xla.core.xla_model.save, values))
        return torch.load(path).tolist() == list(range(8))
