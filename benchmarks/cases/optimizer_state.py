"""A model whose weights, gradients and AdamW state don't fit together, in float32."""

import statistics
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
import transformers as hf

from benchmarks.harness import devices
from benchmarks.harness.figures import mebibytes
from benchmarks.harness.turns import ArmFailed, alternate
from benchmarks.training.architectures import text
from memguard_callbacks import MemGuard
from tests.support.limits import limited

_LAYERS_THAT_FIT, _LAYERS = 10, 19


@dataclass(frozen=True)
class _Training:
    """One arm, whose turns are its steps. `room` is for all of the model, weights included."""

    layers: int
    room: int | None = None
    is_guarded: bool = False

    def __call__(self, turns):
        setting = turns.setting
        devices.map_blocks_above(64 << 10)
        self._train(setting, _Training(1)._build(setting), lambda: None)  # Loads what it needs.
        peak = devices.Peak(setting)
        with limited("loop", setting.device, self.room) if self.room else nullcontext():
            self._train(setting, model := self._build(setting), turns.end)
        sketch = torch.cat([weight.detach().flatten()[:256] for weight in model.parameters()])
        return {
            "peak": peak.rise(),
            "bytes": sum(weight.nbytes for weight in model.parameters()),
            "weights": sketch.cpu().numpy(),
        }

    def _build(self, setting):
        torch.manual_seed(0)
        width = setting.size(512, 384) * (4 if setting.device == "gpu" else 1)
        sizes = {"n_embd": width, "n_head": 8, "n_layer": self.layers, "n_positions": 128}
        config = hf.GPT2Config(
            vocab_size=1000, use_cache=False, bos_token_id=0, eos_token_id=0, **sizes
        )
        model = hf.GPT2LMHeadModel(config).to("cuda" if setting.device == "gpu" else "cpu")
        return MemGuard(log_dir=None).protect(model) if self.is_guarded else model

    def _train(self, setting, model, end_turn):
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(setting.size(5, 3)):
            end_turn()
            batch = {name: x.to(model.device) for name, x in text(1, 64).items()}
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        end_turn()


def state_on_the_host(setting):
    small = alternate(setting, {"arm": _Training(_LAYERS_THAT_FIT)})["arm"].result
    large = _Training(_LAYERS)
    arms = {"plain": large, "guard": replace(large, room=small["peak"], is_guarded=True)}
    plain, guard = alternate(setting, arms).values()
    if plain.result["peak"] <= small["peak"]:
        raise ArmFailed("The larger model fits unguarded.")
    ours, theirs = (statistics.median(record.seconds[3:-1]) for record in (guard, plain))
    difference = abs(guard.result["weights"] - plain.result["weights"]).max()
    return [
        {
            "Room": mebibytes([small["peak"]]),
            "Weights that fit unguarded": mebibytes([small["bytes"]]),
            "Weights": mebibytes([guard.result["bytes"]]),
            "Size": f"{guard.result['bytes'] / small['bytes']:.2f}",
            "Unlimited step": f"{theirs:.2f} s",
            "Time": f"{ours / theirs:.2f}",
            "Weights differ by": f"{difference:.0e}",
        }
    ]
