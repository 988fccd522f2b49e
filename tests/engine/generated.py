"""Networks and steps that are built from a seed, as people write them, for an accelerator."""

import ctypes
import importlib.util
import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH = 48, 16
TRAINERS = ("loop", "lightning", "transformers", "protect")
_PACKAGES = {"lightning": ["pytorch_lightning"], "transformers": ["transformers", "accelerate"]}


def card(index=0):
    """Return a card of the stand-in if that is loaded, or else the nearest GPU."""
    if hasattr(torch, "sim"):
        return torch.device("sim", index)
    return torch.device("cuda", min(index, torch.cuda.device_count() - 1))


def enlargement():
    """Return the factor on a batch's rows. CUDA's allocator takes up to 20 MiB at a time."""
    return 1 if hasattr(torch, "sim") else 400


class Mlp(nn.Module):
    def __init__(self, rng):
        super().__init__()
        wide = WIDTH * rng.choice([2, 4, 12])
        activation = rng.choice([nn.GELU, nn.SiLU, nn.Tanh, lambda: nn.ReLU(inplace=True)])
        layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, wide), activation(), nn.Linear(wide, WIDTH)
        self.layers = nn.Sequential(*layers, nn.Dropout(rng.choice([0, 0.2])))

    def forward(self, x):
        return x + self.layers(x)


class Convolution(nn.Module):
    def __init__(self, rng):
        super().__init__()
        wide = WIDTH * rng.choice([1, 4])
        norm = rng.choice([nn.BatchNorm1d, nn.BatchNorm1d, lambda n: nn.GroupNorm(4, n)])(wide)
        self.widen = nn.Sequential(nn.Conv1d(WIDTH, wide, 3, padding=1), norm, nn.ReLU(True))
        self.narrow = nn.Sequential(nn.Conv1d(wide, WIDTH, 1), nn.BatchNorm1d(WIDTH))

    def forward(self, x):
        y = self.narrow(self.widen(x.mT))
        y += x.mT
        return y.mT


class Attention(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.project, self.rate = nn.Linear(WIDTH, 3 * WIDTH), rng.choice([0, 0.1])
        self.is_written_out = rng.random() < 0.5

    def forward(self, x):
        q, k, v = self.project(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if self.is_written_out:
            y = F.dropout((q @ k.mT / 2).softmax(-1), self.rate, self.training) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.rate, is_causal=True)
        return x + y.transpose(1, 2).flatten(2)


class Stateful(nn.Module):
    """It counts its calls, draws from NumPy, branches on the batch's size and moves a buffer."""

    def __init__(self, rng):
        super().__init__()
        self.calls, self.linear = 0, nn.Linear(WIDTH, WIDTH)
        self.register_buffer("centre", torch.zeros(WIDTH))

    def forward(self, x):
        self.calls += 1
        shifted = x - self.centre
        self.centre.data.lerp_(x.detach().mean((0, 1)), 0.1)
        scale = np.random.uniform(0.5, 1) + 0.01 * self.calls + 0.1 * (len(x) > 8)
        return self.linear(shifted + 0.05 * torch.randn_like(x)).sin() * scale + x


class _Doubling(torch.autograd.Function):
    """A kernel that writes through a pointer, as Triton's do."""

    @staticmethod
    def forward(ctx, x):
        result = x.contiguous() + 0
        _double(result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return _Doubling.forward(None, gradient)


def _double(tensor):
    address, values = ctypes.c_void_p(tensor.data_ptr()), np.empty(tensor.numel())
    on_host, size = ctypes.c_void_p(values.ctypes.data), ctypes.c_size_t(values.nbytes)
    copy = _copy_on_a_gpu if tensor.is_cuda else ctypes.memmove
    copy(on_host, address, size)
    values *= 2
    copy(address, on_host, size)


def _copy_on_a_gpu(target, source, size):
    for index in (0, 1):
        torch.cuda.synchronize(card(index))
    assert ctypes.CDLL("libcuda.so.1").cuMemcpy(target, source, size) == 0
    torch.cuda.synchronize()


class CustomKernel(nn.Module):
    def __init__(self, rng):
        super().__init__()

    def forward(self, x):
        return _Doubling.apply(x.cos()).tanh() + x


class Checkpointed(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.block, self.is_reentrant = Mlp(rng), rng.random() < 0.5

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.is_reentrant)


BLOCKS = (Mlp, Mlp, Convolution, Convolution, Attention, Stateful, CustomKernel, Checkpointed)


class Network(nn.Module):
    """Called with tokens and labels, it gives the loss. `notes` has its side effects."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        blocks = [rng.choice(BLOCKS)(rng) for _ in range(rng.randint(3, 6))]
        self.second_card_from = rng.choice([None, None, 2])
        if self.second_card_from is None and rng.random() < 0.5:
            blocks.append(blocks[0])
        self.blocks, self.notes = nn.ModuleList(blocks), []
        self.embedding, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.teacher = nn.Linear(WIDTH, WORDS).requires_grad_(False)
        if rng.random() < 0.5:
            self.head.weight = self.embedding.weight
        self.calls, self.extra_loss = (
            rng.choice([1, 1, 2]),
            rng.choice(["", "dice", "pairs", "ema"]),
        )
        rng.choice(blocks).register_forward_hook(self._note_features)

    def on_cards(self):
        self.double().to(card())
        for block in self.blocks[self.second_card_from :] if self.second_card_from else ():
            block.to(card(1))
        return self

    def _note_features(self, module, inputs, output):
        self.notes.append([len(output), output.detach().std().item()])
        if output.requires_grad:
            output.register_hook(lambda g: self.notes.append([len(g), g.abs().sum().item()]))

    def features(self, tokens):
        x = self.embedding(tokens)
        for index, block in enumerate(self.blocks):
            x = block(x.to(card(1)) if index == self.second_card_from else x)
        return x.to(card())

    def forward(self, tokens, labels):
        views = [self.features(tokens.roll(shift, 1)) for shift in range(self.calls)]
        logits = self.head(views[0])
        loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)
        if self.calls > 1:
            loss = loss + F.mse_loss(*views)
        if self.extra_loss == "dice":
            scores, hot = logits.softmax(-1), F.one_hot(labels.clamp(min=0), WORDS)
            loss = loss + 1 - 2 * (scores * hot).sum() / (scores.sum() + hot.sum())
        elif self.extra_loss == "pairs":
            every = 2 * round(enlargement() ** 0.5)  # So that the pairs grow as the rest does.
            first, last = (F.normalize(x.flatten(0, 1)[::every]) for x in (views[0], views[-1]))
            pairs, matches = first @ last.T, torch.arange(len(first), device=first.device)
            loss = loss + F.cross_entropy(pairs, matches) + F.cross_entropy(pairs.T, matches)
        elif self.extra_loss == "ema":
            loss = loss + 0.1 * F.smooth_l1_loss(logits, self.teacher(views[0].detach()))
            self.teacher.weight.data.lerp_(self.head.weight.data, 0.1)
        self.notes.append([len(tokens), (logits.argmax(-1) == labels).sum().item()])
        return {"loss": loss}


def batches_for(seed, count):
    """Some labels are ignored, and the last batch is short."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    rows, length = rng.choice([(24, 16), (13, 24), (2, 96)])
    rows *= enlargement()
    tokens = torch.randint(WORDS, (count * rows - (rows > 2), length), generator=generator)
    labels = tokens.roll(1, 1).masked_fill(tokens % 7 == 0, -100)
    return torch.utils.data.StackDataset(tokens=tokens, labels=labels), rows


def train(seed, guards, on_start=lambda: None):
    """Make two updates, in the trainer that the seed chooses. Returns all that the user can see."""
    torch.manual_seed(seed), np.random.seed(seed)
    rng, model = random.Random(-seed), Network(seed).on_cards()
    accumulation = rng.choice([1, 1, 2])
    # Adam's usual `eps` would turn the rounding in a gradient of zero into a step.
    optimizer = rng.choice(
        [
            lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9),
            lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3),
            lambda weights: torch.optim.AdamW(weights, 0.01, eps=1e-3, fused=True),
        ]
    )([parameter for parameter in model.parameters() if parameter.requires_grad])
    data, rows = batches_for(seed, 2 * accumulation)
    on_start()
    installed = [t for t in TRAINERS if all(map(importlib.util.find_spec, _PACKAGES.get(t, ())))]
    trainer = globals()[f"_in_{installed[seed % len(installed)]}"]
    logs = trainer(model, optimizer, data, rows, accumulation, guards)
    state = [x for entry in optimizer.state_dict()["state"].values() for x in entry.values()]
    on_cards = [torch.get_device_module(card()).get_rng_state(card(index)) for index in (0, 1)]
    return {
        "weights": [tensor.cpu() for tensor in model.state_dict().values()],
        "optimizer": [tensor.cpu() for tensor in state if tensor is not None],
        "random": [torch.get_rng_state(), *on_cards, np.random.rand()],
        "logs": logs,
        "side effects": [sorted(model.notes), [getattr(b, "calls", 0) for b in model.blocks]],
    }


def _in_loop(model, optimizer, data, rows, accumulation, guards):
    from tests.support.torch_jobs import Unguarded

    losses = []
    with guards[0].loop(model) if guards else Unguarded() as loop:
        for step, batch in enumerate(torch.utils.data.DataLoader(data, rows), 1):
            on_card = {name: tensor.to(card()) for name, tensor in batch.items()}
            losses.append(loop.backward(lambda b: model(**b)["loss"], on_card).item())
            if step % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
    return losses


def _in_protect(model, optimizer, data, rows, accumulation, guards):
    for guard in guards:
        guard.protect(model)
    losses = []
    for index, batch in enumerate(torch.utils.data.DataLoader(data, rows), 1):
        loss = model(**{name: x.to(card()) for name, x in batch.items()})["loss"] / accumulation
        loss.backward()
        losses.append(loss.item())
        if index % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def _in_lightning(model, optimizer, data, rows, accumulation, guards):
    import pytorch_lightning as pl

    if card().type == "sim":
        from tests.sim.trainers import lightning_trainer
    else:
        from tests.support.lightning_jobs import new_trainer as lightning_trainer

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def to(self, *args, **kwargs):  # It is on its cards already.
            return self

        cpu = to

        def training_step(self, batch, batch_idx):
            loss = self.model(**batch)["loss"] * (1 + batch_idx / 10)
            self.log("loss", loss.item(), on_epoch=True, batch_size=len(batch["tokens"]))
            return loss

        def configure_optimizers(self):
            return optimizer

    trainer = lightning_trainer(guards, max_epochs=1, accumulate_grad_batches=accumulation)
    trainer.fit(Module(), torch.utils.data.DataLoader(data, rows))
    return {key: value for key, value in trainer.logger.values.items() if "loss" in key}


def _in_transformers(model, optimizer, data, rows, accumulation, guards):
    import transformers

    model.to = lambda *args, **kwargs: model
    options = {"gradient_accumulation_steps": accumulation, "num_train_epochs": 1}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        "out", per_device_train_batch_size=rows, dataloader_pin_memory=False, **quiet, **options
    )
    assert arguments.device == card()
    arguments._n_gpu = 1  # No `DataParallel`.
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=list(guards))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.optimizer = optimizer
    trainer.train()
    return [[log["loss"], log["grad_norm"]] for log in trainer.state.log_history if "loss" in log]
