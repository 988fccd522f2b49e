"""Runs under both generations of FSDP. A case takes the generation and the rank."""

import functools

import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.utils.checkpoint import checkpoint

from memguard_callbacks.patching import patch
from tests.engine import models
from tests.engine.models import ROWS, WIDTH, Block, Network, Norm, Wide, rows, training
from tests.support.limits import MIB
from tests.support.torch_ballast import ballast

PER_ROW, HEADROOM = 4 * MIB, 56 * MIB  # A batch's wide tensor takes 64 MiB.


class _OnTheCpu(FSDPStrategy):
    """Lightning allows only a subclass on a CPU, and FSDP wants that device named."""

    def _setup_model(self, model):
        def on_the_cpu(init, *args, **kwargs):
            return init(*args, **{**kwargs, "device_id": self.root_device})

        with patch(FullyShardedDataParallel, "__init__", on_the_cpu):
            return super()._setup_model(model)


class Module(models.Module):
    shard = None

    def configure_model(self):
        if shard := vars(self).pop("shard", None):
            shard(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.trainer.model.parameters(), 0.02, 0.9)

    def state_dict(self, *args, **kwargs):
        """This rank's shards, which is how `job` reads the weights."""
        shards = (getattr(t, "_local_tensor", t) for t in (*self.parameters(), *self.buffers()))
        return {at: shard.detach() for at, shard in enumerate(shards) if shard.numel()}


class Validating(Module):
    def val_dataloader(self):
        return rows(4 * ROWS)


def fsdp_job(
    version, network, units=(Block,), module=Module, fsdp=None, has_root=True, steps=3, **options
):
    """Modules of the classes in `units` are sharded. `fsdp` has the options of each version."""
    settings = (fsdp or {}).get(version, {})

    def shard(module):
        inner = [m for m in module.network.modules() if type(m) in units]
        for unit in (*reversed(inner), *[module.network] * has_root):
            fully_shard(unit, mesh=module.device_mesh["data_parallel"], **settings)

    def build():
        built = module(network())
        built.shard = shard if version == 2 else None
        return built

    def run(callbacks):
        if version == 2:
            strategy = ModelParallelStrategy(2, 1)
        else:
            environment = LightningEnvironment()
            strategy = _OnTheCpu(
                cluster_environment=environment, auto_wrap_policy=set(units), **settings
            )
        batches = functools.partial(rows, 2 * steps * ROWS)
        return training(build, batches, strategy=strategy, devices=2, **options)(callbacks)

    return run


class Costly(nn.Module):
    """Needs one large tensor, between two layers."""

    def __init__(self, fails_in=None, *middle):
        super().__init__()
        self.first, self.wide = nn.Linear(WIDTH, WIDTH), Wide(fails_in, PER_ROW)
        self.last = nn.Sequential(*middle, nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return x + self.last(self.wide(self.first(x).tanh()))


def stack(fails_in=None, *middle, kind=Costly):
    """Of three units, the second runs out."""
    inner = kind(), kind(fails_in, *middle), kind()
    return nn.Sequential(nn.Linear(6, WIDTH), *inner, nn.Linear(WIDTH, 3))


def light_job(version, fails_in, network=stack, units=(Costly,), **options):
    return fsdp_job(version, lambda: network(fails_in), units, **options)


def on_one(rank, fails_in):
    return fails_in if rank == 1 else None


# One large tensor, which only a split can spare


def forward_and_validation(version, rank):
    return light_job(version, on_one(rank, "forward"), module=Validating, num_sanity_val_steps=1)


def testing_and_prediction(version, rank):
    return light_job(version, on_one(rank, "forward"), evaluates=True)


def backward_on_rank_zero(version, rank):
    return light_job(version, on_one(1 - rank, "backward"))


def both_ranks_in_different_passes(version, rank):
    return light_job(version, ("forward", "backward")[rank])


def accumulation(version, rank):
    return light_job(version, on_one(rank, "backward"), accumulate_grad_batches=2)


def dropout(version, rank):
    def network(fails_in):
        return stack(fails_in, nn.Dropout(0.3))

    return light_job(version, on_one(rank, "forward"), network)


def units_without_a_root(version, rank):
    """Under FSDP2, each then asks for a callback of its own at the end of backward."""

    def network(fails_in):
        return nn.Sequential(nn.ConstantPad1d(1, 0.0), Costly(), Costly(fails_in), Costly())

    return light_job(version, on_one(rank, "backward"), network, has_root=False)


def a_root_without_units(version, rank):
    return light_job(version, on_one(rank, "backward"), units=())


def weights_kept_after_forward(version, rank):
    fsdp = {1: {"sharding_strategy": "SHARD_GRAD_OP"}, 2: {"reshard_after_forward": False}}
    return light_job(version, on_one(rank, "backward"), fsdp=fsdp)


def flat_parameters(version, rank):
    return light_job(version, on_one(rank, "backward"), fsdp={1: {"use_orig_params": False}})


def frozen_layers(version, rank):
    def network(fails_in):
        built = stack(fails_in)
        built[2].first.requires_grad_(False)
        built[3].requires_grad_(False)
        return built

    return light_job(version, on_one(rank, "backward"), network)


def a_unit_called_twice(version, rank):
    class Twice(nn.Sequential):
        def forward(self, x):
            return self[4](self[2](self[3](self[2](self[1](self[0](x))))))

    return light_job(version, on_one(rank, "backward"), lambda f: Twice(*stack(f)))


def a_unit_passed_as_an_argument(version, rank):
    class Caller(nn.Module):
        def __init__(self, fails_in):
            super().__init__()
            self.wide = Wide(fails_in, PER_ROW)

        def forward(self, x, unit):
            return unit(self.wide(x))

    class Passing(nn.Module):
        def __init__(self, fails_in):
            super().__init__()
            self.layers, self.caller = stack(), Caller(fails_in)

        def forward(self, x):
            return self.layers[4](self.caller(self.layers[0](x), self.layers[1]))

    return light_job(version, on_one(rank, "forward"), Passing)


def manual_optimisation(version, rank):
    class Manual(Module):
        def __init__(self, network):
            super().__init__(network)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()

    return light_job(version, on_one(rank, "backward"), module=Manual)


def logs_to_all_ranks(version, rank):
    class Logging(Module):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.log("shared", loss, sync_dist=True)
            return loss

    return light_job(version, on_one(rank, "backward"), module=Logging)


def a_checkpoint_within_a_unit(version, rank):
    class Checkpointing(Costly):
        def forward(self, x):
            hidden = self.wide(self.first(x).tanh())
            return x + checkpoint(self.last, hidden, use_reentrant=False)

    def network(fails_in):
        return stack(fails_in, kind=Checkpointing)

    return light_job(version, on_one(rank, "backward"), network, (Checkpointing,))


def bfloat16(version, rank):
    fsdp = {
        1: {"mixed_precision": MixedPrecision(torch.bfloat16, torch.float32)},
        2: {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)},
    }
    return light_job(version, on_one(rank, "backward"), fsdp=fsdp)


def compiled_units(version, rank):
    def network(fails_in):
        built = stack(fails_in)
        for unit in (built[1], built[3]):
            unit.compile(backend="aot_eager")
        return built

    return light_job(version, on_one(rank, "backward"), network)


def a_result_that_fsdp_does_not_see(version, rank):
    """Its backward pass may come before FSDP has gathered the weights again."""

    class Keeping(nn.Module):
        def __init__(self, fails_in=None):
            super().__init__()
            self.inner = Costly()
            self.probe = nn.Sequential(Wide(fails_in, PER_ROW), nn.Linear(WIDTH, 1))

        def forward(self, x):
            output = self.inner(x)
            self.penalty = self.probe(x.detach()).square().mean()
            return output

    class Penalised(Module):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.network[2].penalty

    network = functools.partial(stack, kind=Keeping)
    return light_job(version, on_one(rank, "forward"), network, (Keeping, Costly), module=Penalised)


# Memory that is needed between the units, where only offloading serves


class _Hoard(torch.autograd.Function):
    @staticmethod
    def forward(context, x, size):
        context.save_for_backward(torch.empty(size, dtype=torch.uint8))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient, None


class Between(nn.Sequential):
    """Saves a large tensor, and later needs so much that only one of the two fits."""

    headroom, size = 240 * MIB, 160 * MIB

    def __init__(self, fails_in):
        super().__init__(*stack())
        self.fails_in = fails_in

    def forward(self, x):
        hidden = _Hoard.apply(self[1](self[0](x)), self.size * bool(self.fails_in))
        return self[4](self.later_units(hidden))

    def later_units(self, hidden):
        return self[3](ballast(self[2](hidden) * 1.0, self.fails_in, self.size // ROWS) * 1.0)


def offloading_in_forward(version, rank):
    return light_job(version, on_one(rank, "forward"), Between, steps=2)


def offloading_in_backward(version, rank):
    return light_job(version, on_one(rank, "backward"), Between, steps=2)


def a_checkpoint_around_units(version, rank):
    class Checkpointing(Between):
        def later_units(self, hidden):
            return checkpoint(super().later_units, hidden, use_reentrant=False)

    return light_job(version, on_one(rank, "backward"), Checkpointing, steps=2)


# Activations that really fill the memory

Deep = functools.partial(Network, length=4096)  # They take about 100 MiB.


def activations(version, rank):
    return fsdp_job(version, Deep, steps=2)


def batch_norm_and_dropout(version, rank):
    return fsdp_job(version, lambda: Deep(lambda: [Norm(WIDTH), nn.Dropout(0.3)]), steps=2)


def every_layer_a_unit(version, rank):
    """Little can be made again, so offloading must serve."""
    return fsdp_job(version, Deep, units=(nn.Linear,), steps=2)
