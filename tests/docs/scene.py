"""What the manual's examples take for granted. Each name is made only for pages that use it."""

import importlib
from functools import cached_property
from pathlib import Path

import numpy as np

from memguard_callbacks import MemGuard
from tests.tpu.machine import Machine


def _imported(name, attribute=None):
    def load(self):
        module = importlib.import_module(name)
        return getattr(module, attribute) if attribute else module

    return property(load)


class Scene:
    MemGuard = MemGuard
    np = np
    keras, tf, torch = _imported("keras"), _imported("tensorflow"), _imported("torch")
    lightning, transformers = _imported("pytorch_lightning"), _imported("transformers")
    KFold = _imported("sklearn.model_selection", "KFold")
    x = test = np.random.default_rng(0).normal(size=(40, 6)).astype("float32")
    y, oof = x[:, :1], np.zeros((40, 1))

    def __init__(self):
        self.predictions = []
        Machine(".")  # No example sees this machine's own chips.

    def build(self):
        model = self.keras.Sequential([self.keras.Input((6,)), self.keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    @cached_property
    def model(self):
        return self.build()

    @cached_property
    def fold_models(self):
        return [self.build()]

    @cached_property
    def strategy(self):
        return self.tf.distribute.get_strategy()

    @cached_property
    def guard(self):
        self.model.fit(self.x, self.y, callbacks=[guard := MemGuard()])
        return guard

    @cached_property
    def module(self):
        from tests.support.lightning_jobs import Classifier

        return Classifier(fails_in=None)

    @cached_property
    def loader(self):
        from tests.support.lightning_jobs import loader

        return loader()

    @cached_property
    def network(self):
        from tests.transformers.models import llama

        return llama()

    @cached_property
    def data(self):
        from tests.transformers.models import texts

        return texts(4, length=4)

    @cached_property
    def args(self):
        from tests.transformers.models import new_trainer

        return new_trainer(self.network, self.data, []).args


class WithTpu(Scene):
    def __init__(self):
        from tests.tpu.stand_in import StandInTpu

        self.predictions = []
        Machine(".").attach_chips(2)
        # TensorFlow's own TPUStrategy can't run a step without a TPU.
        strategy = StandInTpu().trainable_strategy()
        self.tf.distribute.TPUStrategy = lambda resolver: strategy


class WithParameterServers(Scene):
    def __init__(self):
        from tests.parameter_servers.cluster import Cluster

        self.strategy = Cluster(servers=2).strategy()

    keras = _imported("tf_keras")


class WithPretrainedModel(Scene):
    """A tiny model in a folder of the published one's name, so that nothing is downloaded."""

    def __init__(self):
        super().__init__()
        self.texts = ["a short text", "a longer text " * 20]
        transformers, name = self.transformers, "sentence-transformers/all-MiniLM-L6-v2"
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.BertConfig(vocab_size=8, num_hidden_layers=1, **sizes)
        transformers.BertModel(config).save_pretrained(name)
        Path(name, "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\ntext\n")

    @cached_property
    def loader(self):
        ids, data = self.torch.arange(8).view(4, 2), self.torch.utils.data
        return data.DataLoader(data.TensorDataset(ids, ids > 0, ids[:, 0] // 4), 2)

    @cached_property
    def batches(self):
        return self.torch.utils.data.DataLoader(self.data, 2)


SCENES = {
    "torch_loop.md": WithPretrainedModel,
    "tpu.md": WithTpu,
    "parameter_servers.md": WithParameterServers,
}
