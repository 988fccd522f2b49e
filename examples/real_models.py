"""Fine-tunes real models under `host_limit`, and prints how far they end from unlimited runs.

    python examples/real_models.py distilgpt2 | trainer | resnet18 | mobilenet

All but the last need `transformers` or `timm`, and download their weights from huggingface.co.
The last runs on the backend that KERAS_BACKEND names.
"""

import codecs
import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Callable

import numpy as np
import psutil
from sklearn.datasets import load_digits

from memguard_callbacks import MemGuard

Train = Callable[[list], list[np.ndarray]]
STEPS = 2
GPT2 = "distilbert/distilgpt2"


def digit_images(rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    digits = load_digits()
    images = np.kron(digits.images[:rows] / 8 - 1, np.ones((size // 8, size // 8)))
    return np.repeat(images[..., None], 3, -1).astype("float32"), digits.target[:rows]


def in_lightning(build: Callable, loss: Callable, batches: list) -> Train:
    import pytorch_lightning as pl
    import torch

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net = build()

        def training_step(self, batch: object) -> torch.Tensor:
            return loss(self.net, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 1e-3)

    def train(callbacks: list) -> list[np.ndarray]:
        torch.manual_seed(0)
        module = Module()
        quiet = {f"enable_{x}": False for x in ("checkpointing", "progress_bar", "model_summary")}
        trainer = pl.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=callbacks, logger=False, **quiet
        )
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
        return [parameter.detach().numpy() for parameter in module.parameters()]

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    return train


def zen_of_python() -> list[dict]:
    """As padded batches for DistilGPT-2."""
    import transformers

    with contextlib.redirect_stdout(io.StringIO()):
        import this
    lines = codecs.decode(this.s, "rot13").splitlines()[2:]
    texts = [" ".join(lines[row % 19 : row % 19 + row % 5 + 1]) for row in range(24 * STEPS)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    batches = [tokenizer(texts[i::STEPS], padding=True, return_tensors="pt") for i in range(STEPS)]
    return [{**b, "labels": b["input_ids"].where(b["attention_mask"] == 1, -100)} for b in batches]


def distilgpt2() -> dict[str, tuple[Train, int]]:
    import transformers

    def build() -> object:
        return transformers.AutoModelForCausalLM.from_pretrained(GPT2).train()

    train = in_lightning(build, lambda net, batch: net(**batch).loss, zen_of_python())
    return {"padded text": (train, 1700)}


def trainer() -> dict[str, tuple[Train, int]]:
    """DistilGPT-2 again, in transformers' `Trainer` and in a plain loop."""
    import torch
    import transformers
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    batches = zen_of_python()

    def in_a_trainer(callbacks: list) -> list[np.ndarray]:
        model = AutoModelForCausalLM.from_pretrained(GPT2)
        args = TrainingArguments(
            per_device_train_batch_size=1,  # Each item is a whole batch.
            num_train_epochs=1,
            optim="sgd",
            learning_rate=1e-3,
            save_strategy="no",
            use_cpu=True,
        )
        Trainer(model, args, lambda items: items[0], batches, callbacks=callbacks).train()
        return [parameter.detach().numpy() for parameter in model.parameters()]

    def in_a_loop(guards: list) -> list[np.ndarray]:
        transformers.set_seed(0)
        model = AutoModelForCausalLM.from_pretrained(GPT2).train()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        with guards[0].loop(model) if guards else contextlib.nullcontext() as loop:
            for batch in batches:
                if loop:
                    loop.backward(lambda b: model(**b).loss, batch)
                else:
                    model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return [parameter.detach().numpy() for parameter in model.parameters()]

    return {"Trainer": (in_a_trainer, 1700), "plain loop": (in_a_loop, 1700)}


def resnet18() -> dict[str, tuple[Train, int]]:
    import timm
    import torch

    x, y = digit_images(32 * STEPS, 224)
    images = torch.tensor(x).permute(0, 3, 1, 2).contiguous()
    batches = list(zip(images.split(32), torch.tensor(y).split(32), strict=True))

    def variant(trains_statistics: bool) -> Train:
        return in_lightning(
            lambda: timm.create_model(
                "hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=10
            ).train(trains_statistics),
            lambda net, batch: torch.nn.functional.cross_entropy(net(batch[0]), batch[1]),
            batches,
        )

    return {"BatchNorm frozen": (variant(False), 650), "BatchNorm training": (variant(True), 650)}


def mobilenet() -> dict[str, tuple[Train, int]]:
    import keras

    x, y = digit_images(32 * STEPS, 128)
    keras.utils.set_random_seed(0)  # This loads libraries, which should not count as the step.

    def variant(trains_statistics: bool) -> Train:
        def train(callbacks: list) -> list[np.ndarray]:
            keras.utils.set_random_seed(0)
            model = keras.applications.MobileNet(
                x.shape[1:], dropout=0.0, weights=None, classes=10, classifier_activation=None
            )
            norms = [a for a in model.layers if isinstance(a, keras.layers.BatchNormalization)]
            for norm in norms:
                norm.momentum = 0.0
            model(x[:8], training=True)  # There are no pretrained statistics to freeze.
            for norm in norms:
                norm.momentum, norm.trainable = 0.99, trains_statistics
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile(keras.optimizers.SGD(1e-4), loss)
            model.fit(x, y, 32, verbose=0, shuffle=False, callbacks=callbacks)
            return [variable.numpy() for variable in model.trainable_weights]

        return train

    return {"BatchNorm frozen": (variant(False), 600), "BatchNorm training": (variant(True), 600)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    models = {model.__name__: model for model in (distilgpt2, trainer, resnet18, mobilenet)}
    if len(sys.argv) != 2 or sys.argv[1] not in models:
        sys.exit(__doc__)
    results = {}
    variants = models[sys.argv[1]]()
    # Guarded runs go first: memory freed by an unlimited run would stay with the process.
    for label, (train, room_mib) in variants.items():
        limit = psutil.Process().memory_info().rss + (room_mib << 20)
        guard = MemGuard(host_limit=limit, log_dir=None)
        results[label] = train([guard]), [event.kind for event in guard.events]
    for label, (train, _) in variants.items():
        weights, kinds = results[label]
        gap = max(np.abs(a - b).max() for a, b in zip(train([]), weights, strict=True))
        print(f"{sys.argv[1]}, {label}: events {kinds}, largest weight difference {gap:.1e}")
