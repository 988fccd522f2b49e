import os

import pytest

from memguard_callbacks.probes import tpu
from tests.tpu.machine import Machine


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(tpu, "ROOT", tpu.ROOT)
    for name in list(os.environ):
        if name.startswith(("TPU_", "JAX_", "PJRT_", "KAGGLE_", "COLAB_", "KERAS_")):
            monkeypatch.delenv(name)
    return Machine(tmp_path)
