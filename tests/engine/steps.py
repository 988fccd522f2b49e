"""Lightning modules whose steps keep state, use hooks or make their own updates."""

import copy
import io
import pickle

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.engine.models import WIDTH, Module


class Variational(nn.Module):
    def forward(self, x):
        self.divergence = x.square().mean()
        return x + 0.1 * torch.randn_like(x)


class Checkpointed(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.linear, self.is_reentrant = nn.Linear(WIDTH, WIDTH), is_reentrant

    def forward(self, x):
        return checkpoint(self.linear, x, use_reentrant=self.is_reentrant)


def with_divergence(module, x, y):
    return F.cross_entropy(module.network(x), y) + module.network[3].divergence


def siamese(module, x, y):
    first, second = module.network(x), module.network(x.flip(1))
    penalty = sum(parameter.square().sum() for parameter in module.parameters())
    return F.cross_entropy(first * second, y) + 0.01 * penalty


def cutmix_in_place(module, x, y):
    order = torch.randperm(len(x))
    x[:, :2] = x[order, :2]
    logits = module.network(x)
    logits[:, 0] += torch.tensor([0.5], device=x.device)
    return 0.7 * F.cross_entropy(logits, y) + 0.3 * F.cross_entropy(logits, y[order])


def with_jacobian(module, x, y):
    jacobian = torch.func.vmap(torch.func.jacrev(module.network[:2]))(x)
    return F.cross_entropy(module.network(x), y) + jacobian.square().mean()


def with_gradient_penalty(module, x, y):
    logits = module.network(x := x.clone().requires_grad_())
    (slope,) = torch.autograd.grad(logits.sum(), x, create_graph=True)
    return F.cross_entropy(logits, y) + slope.norm()


def saving_itself(module, x, y):
    logits, twin = module.network(x), pickle.loads(pickle.dumps(copy.deepcopy(module.network)))
    torch.save(module, io.BytesIO())
    scripted = torch.jit.script(module.network[0])
    return F.cross_entropy(logits + twin(x).detach(), y) + scripted(x).mean()


def with_hook_on_weights(network):
    module = Module(network)

    def on_start():  # Once they are on the device.
        for layer in (network[0], network[-1]):
            layer.weight.register_hook(lambda gradient: gradient.clamp(-0.02, 0.02))

    module.on_train_start = on_start
    return module


class Gan(Module):
    """The critic is small, and has been updated by the time the generator runs out."""

    def __init__(self, generator):
        super().__init__(generator)
        self.critic, self.automatic_optimization = nn.Linear(3, 1), False

    def training_step(self, batch, batch_idx):
        self.notes.add([batch_idx, self.global_step])
        for_generator, for_critic = self.optimizers()
        self.update(for_critic, lambda: self.critic(batch[0][:, :3]).sigmoid().mean())
        if batch_idx:
            noise = torch.randn_like(batch[0])
            self.update(for_generator, lambda: -self.critic(self.network(noise)).sigmoid().mean())

    def update(self, optimizer, loss):
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss())
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (self.network, self.critic)]


class SharedForward(Gan):
    """The generator's one pass is older than the critic's update, and its graph is kept."""

    def training_step(self, batch, batch_idx):
        for_generator, for_critic = self.optimizers()
        self.fake = fake = self.network(torch.randn_like(batch[0]))
        self.update(for_critic, lambda: self.critic(fake.detach()).sigmoid().mean())
        for_generator.zero_grad()
        self.manual_backward(-self.critic(fake).mean(), retain_graph=True)
        self.manual_backward(fake.square().mean(), retain_graph=True)
        for_generator.step()

    def on_train_batch_start(self, *_):
        self.fake = None


class SharpnessAware(Module):
    def __init__(self, network):
        super().__init__(network)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.notes.add([batch_idx, self.global_step])
        optimizer = self.optimizers()
        self.manual_backward(F.cross_entropy(self.network(batch[0]), batch[1]))
        climbs = [(p, 0.05 * p.grad) for p in self.parameters()]
        with torch.no_grad():
            for parameter, climb in climbs:
                parameter += climb
        optimizer.zero_grad()
        self.manual_backward(F.cross_entropy(self.network(batch[0]), batch[1]))
        with torch.no_grad():
            for parameter, climb in climbs:
                parameter -= climb
        optimizer.step()
        optimizer.zero_grad()


class SkippingBatches(Module):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if self.current_epoch == 0 and batch_idx == 1 else loss


class WithClosure(Module):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


STEPS = {
    "attribute in the loss": lambda make: Module(make(Variational()), with_divergence),
    "two calls": lambda make: Module(make(nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)), siamese),
    "own checkpoints": lambda make: Module(make(Checkpointed(False), Checkpointed(True))),
    "changes in place": lambda make: Module(make(), cutmix_in_place),
    "functional transforms": lambda make: Module(make(), with_jacobian),
    "gradient penalty": lambda make: Module(make(), with_gradient_penalty),
    "saves itself": lambda make: Module(make(), saving_itself),
    "hooks on weights": lambda make: with_hook_on_weights(make()),
    "GAN": lambda make: Gan(make()),
    "kept graph": lambda make: SharedForward(make()),
    "SAM": lambda make: SharpnessAware(make()),
    "skips a batch": lambda make: SkippingBatches(make()),
    "closure": lambda make: WithClosure(make()),
}
"""Each builds a module, given a function that makes a network around some layers."""
