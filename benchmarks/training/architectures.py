"""Public architectures at their published widths, with random weights and small inputs.

Each is called with a batch's items as keywords, and returns a mapping with "loss".
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

CLASSES = 10


class Architecture(NamedTuple):
    """`blocks` gives the modules that a person would put `torch.utils.checkpoint` around."""

    build: Callable[[], nn.Module]
    batch: Callable[[int], dict]
    blocks: Callable[[nn.Module], list[nn.Module]]

    def by_hand(self, model):
        """Save memory as a person would."""
        model.is_chunked = True
        for block in self.blocks(model):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


class UNet(nn.Module):
    """With BatchNorm, skip connections, and a Dice loss over the whole batch."""

    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()
        self.down = nn.ModuleList(map(_double_convolution, (3, *widths), widths))
        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(a, b, 2, 2) for a, b in pairs)
        self.up = nn.ModuleList(_double_convolution(a, b) for a, b in pairs)
        self.head = nn.Conv2d(widths[0], 1, 1)

    def forward(self, pixel_values, labels):
        skips = [self.down[0](pixel_values)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            x = block(torch.cat([grow(x), skips.pop()], 1))
        logits = self.head(x)
        dice = 2 * (logits.sigmoid() * labels).sum() / (logits.sigmoid().sum() + labels.sum())
        return {"loss": F.binary_cross_entropy_with_logits(logits, labels) + 1 - dice}


class LanguageModel(nn.Module):
    """A small Llama with a real vocabulary, whose head and loss can be chunked by hand."""

    is_chunked = False

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
        config = hf.LlamaConfig(vocab_size=32_000, num_hidden_layers=2, use_cache=False, **sizes)
        self.llama = hf.LlamaForCausalLM(config)

    def forward(self, input_ids, labels):
        if not self.is_chunked:
            return self.llama(input_ids=input_ids, labels=labels)
        hidden, targets = self.llama.model(input_ids).last_hidden_state[0, :-1], labels[0, 1:]
        chunks = zip(hidden.split(128), targets.split(128), strict=True)
        total = sum(checkpoint(self._summed_loss, *chunk, use_reentrant=False) for chunk in chunks)
        return {"loss": total / len(targets)}

    def _summed_loss(self, hidden, targets):
        return F.cross_entropy(self.llama.lm_head(hidden), targets, reduction="sum")


def _double_convolution(inputs, width):
    def unit(channels):
        return nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    return nn.Sequential(*unit(inputs), nn.ReLU(True), *unit(width), nn.ReLU(True))


def _images(size):
    return lambda rows: {
        "pixel_values": torch.randn(rows, 3, size, size),
        "labels": torch.randint(CLASSES, (rows,)),
    }


def _masks(rows):
    pixels = torch.randn(rows, 3, 64, 64)
    return {"pixel_values": pixels, "labels": (pixels[:, :1] > 0).float()}


def _sentences(rows):
    return {"input_ids": torch.randint(999, (rows, 128)), "labels": torch.randint(2, (rows,))}


def text(rows, length=128):
    tokens = torch.randint(999, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def _named(*names):
    return lambda model: [module for module in model.modules() if type(module).__name__ in names]


def _resnet(**options):
    return lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=CLASSES, **options))


def _efficientnet():
    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    model = hf.EfficientNetForImageClassification(hf.EfficientNetConfig(num_labels=CLASSES, **b0))
    for module in model.modules():  # Its own start makes the gradients vanish.
        if isinstance(module, (nn.BatchNorm2d, nn.Conv2d)):
            module.reset_parameters()
    return model


def _deberta():
    """The size of DeBERTa-v3-xsmall, with half its layers and a small vocabulary."""
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    config = hf.DebertaV2Config(
        vocab_size=1000, num_hidden_layers=6, pooler_hidden_size=384, **sizes,
        relative_attention=True, position_buckets=256, pos_att_type=["p2c", "c2p"],
        share_att_key=True, position_biased_input=False,
    )  # fmt: skip
    return hf.DebertaV2ForSequenceClassification(config)


def _gpt2():
    """Half the width and depth, with a vocabulary of 8,000."""
    sizes = {"n_embd": 384, "n_head": 6, "n_layer": 6, "vocab_size": 8000, "use_cache": False}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


_RESNET_BLOCKS = _named("ResNetEmbeddings", "ResNetBasicLayer", "ResNetBottleNeckLayer")
ARCHITECTURES = {
    "ResNet-18": Architecture(
        _resnet(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]),
        _images(112),
        _RESNET_BLOCKS,
    ),
    "ResNet-50": Architecture(_resnet(), _images(96), _RESNET_BLOCKS),
    "EfficientNet-B0": Architecture(
        _efficientnet, _images(96), _named("EfficientNetEmbeddings", "EfficientNetBlock")
    ),
    "ConvNeXt-T": Architecture(
        lambda: hf.ConvNextForImageClassification(
            hf.ConvNextConfig(num_labels=CLASSES, drop_path_rate=0.1)
        ),
        _images(96),
        _named("ConvNextLayer"),
    ),
    "Swin-T": Architecture(
        lambda: hf.SwinForImageClassification(
            hf.SwinConfig(num_labels=CLASSES, image_size=96, window_size=3)
        ),
        _images(96),
        _named("SwinLayer"),
    ),
    "U-Net": Architecture(UNet, _masks, lambda model: [*model.down, *model.up]),
    "DeBERTa": Architecture(_deberta, _sentences, _named("DebertaV2Layer")),
    "GPT-2": Architecture(_gpt2, text, _named("GPT2Block")),
}


def named(name):
    """For "one row", a batch's size is its number of tokens."""
    if name == "one row":
        return Architecture(LanguageModel, functools.partial(text, 1), lambda _: [])
    return ARCHITECTURES[name]
