"""ResNet-50 and GPT-2 with random weights, and the batch and the memory cap that each gets."""

import transformers

from benchmarks.cases.remedies import DistilGpt2, Fit, ResNet18
from benchmarks.harness.figures import MIB


class ResNet50(ResNet18):
    config = transformers.ResNetConfig(num_labels=1000)


class Gpt2(DistilGpt2):
    def load(self):
        return transformers.GPT2LMHeadModel(self.config)


class _SmallResNet(ResNet50):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[32] * 4, depths=[12, 1, 1, 1]
    )


class _SmallGpt2(Gpt2):
    config = transformers.GPT2Config(
        vocab_size=64, n_embd=16, n_head=1, bos_token_id=0, eos_token_id=0, use_cache=False
    )


# Each cap lies about halfway between the needs of a plain step and of one with checkpoints.
FITS = {
    "ResNet-50": Fit(ResNet50, 64, 224, 3584 * MIB, steps=6),
    "GPT-2": Fit(Gpt2, 8, 512, 5632 * MIB, steps=6),
}
QUICK_FITS = {
    "ResNet-50": Fit(_SmallResNet, 32, 128, 130 * MIB, steps=2),
    "GPT-2": Fit(_SmallGpt2, 256, 32, 130 * MIB, steps=2),
}
