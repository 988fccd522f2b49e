"""Running a job on the stand-in accelerator or a GPU, unlimited and then in a share of its need."""

import gc

import pytest
import torch

from tests.support.outcomes import full_text, kinds, new_guard

CARDS = (0, 1)


class Unlimited:
    """A job's unguarded run, and the memory that it takes on each card.

    Args:
        job: `job(guards, on_start)` returns all that the user sees, as tensors and numbers. It
            calls `on_start` once its model is on the card.
    """

    def __init__(self, job):
        self._job = job
        gc.collect()
        self.outcome = job([], self._note_start)
        self.needs = [torch.sim.max_memory_allocated(c) - self._held[c] for c in CARDS]
        self.allocations = torch.sim.allocations(0) - self._allocations

    def _note_start(self):
        self._held = [torch.sim.memory_allocated(card) for card in CARDS]
        self._allocations = torch.sim.allocations(0)
        for card in CARDS:
            torch.sim.reset_peak_memory_stats(card)

    def leave(self, share):
        for card, need in enumerate(self.needs):
            torch.sim.set_limit(need and torch.sim.memory_allocated(card) + share * need, card)

    def run(self, guards, on_start):
        gc.collect()
        with torch.sim.limited():
            return self._job(guards, on_start)

    def assert_same(self, on_start, tolerance=1e-10, **settings):
        """Run it guarded, and return the guard."""
        guard = new_guard(verbose=False, **settings)
        outcome = self.run([guard], on_start)
        assert not {"approximate", "unguarded"} & {event.kind for event in guard.events}
        torch.testing.assert_close(
            outcome, self.outcome, rtol=tolerance, atol=tolerance, check_device=False
        )
        assert not torch._C._len_torch_dispatch_stack()
        return guard


class UnlimitedOnGpus(Unlimited):
    """The limit is on what CUDA's allocator reserves, so its fragments count too."""

    def __init__(self, job):
        self._job, self._cards = job, range(min(torch.cuda.device_count(), len(CARDS)))
        gc.collect()
        self.outcome = job([], self._note_start)
        self.needs = [torch.cuda.max_memory_allocated(c) - self._held[c] for c in self._cards]

    def _note_start(self):
        self._held = [torch.cuda.memory_allocated(card) for card in self._cards]
        for card in self._cards:
            torch.cuda.reset_peak_memory_stats(card)

    def leave(self, share):
        torch.cuda.empty_cache()
        for card, need in enumerate(self.needs):
            limit = torch.cuda.memory_reserved(card) + share * need
            total = torch.cuda.get_device_properties(card).total_memory
            torch.cuda.set_per_process_memory_fraction(limit / total if need else 1.0, card)

    def run(self, guards, on_start):
        gc.collect()
        try:
            return self._job(guards, on_start)
        finally:
            for card in self._cards:
                torch.cuda.set_per_process_memory_fraction(1.0, card)


def assert_exact_in(share, job, tolerance=1e-10, **settings):
    """With this share of its need, the job dies unguarded and is the same guarded."""
    unlimited = Unlimited(job)
    with pytest.raises(torch.OutOfMemoryError):
        unlimited.run([], lambda: unlimited.leave(share))
    guard = unlimited.assert_same(lambda: unlimited.leave(share), tolerance, **settings)
    assert kinds(guard)
    return guard


def refusal_in(share, job, **settings):
    """Return the text of the original error, with which the guarded job ends."""
    unlimited = Unlimited(job)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory") as caught:
        unlimited.run([new_guard(**settings)], lambda: unlimited.leave(share))
    assert not torch._C._len_torch_dispatch_stack()
    return full_text(caught.value)


def in_lightning(build, data=None, evaluates=False, dtype=torch.float64, **options):
    """Make a job of a builder of `models.Module`."""
    from tests.engine.models import rows
    from tests.sim.trainers import lightning_trainer

    data = data or rows

    def job(guards, on_start):
        torch.manual_seed(0)
        module = build().to("sim:0", dtype)
        precision = {"precision": "64-true"} if dtype == torch.float64 else {}
        fresh = {name: option() if callable(option) else option for name, option in options.items()}
        trainer = lightning_trainer(guards, **precision, **fresh)
        on_start()
        trainer.fit(module, data(), data() if evaluates else None)
        optimizers = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
        return {
            "weights": module.state_dict(),
            "optimizers": optimizers,
            "logs": {k: v for k, v in trainer.logger.values.items() if "memguard/" not in k},
            "predictions": trainer.predict(module, data()) if evaluates else [],
            "notes": module.notes.values,
            "random": [torch.get_rng_state(), torch.sim.get_rng_state(0)],
        }

    return job


def in_a_loop(build, step, batches, optimizer=lambda weights: torch.optim.SGD(weights, 0.1)):
    """Make a job in which `step(model, batch)` gives the loss, or a tuple that begins with it."""
    from tests.support.torch_jobs import Unguarded

    def job(guards, on_start):
        torch.manual_seed(0)
        model, outputs = build().to("sim:0", torch.float64), []
        updater, data = optimizer(model.parameters()), batches()
        on_start()
        with guards[0].loop(model) if guards else Unguarded() as loop:
            for batch in data:
                output = loop.backward(lambda rows: step(model, rows), batch)
                outputs += [
                    x.detach().cpu() for x in (output if type(output) is tuple else [output])
                ]
                del output
                updater.step()
                updater.zero_grad()
        state = [x.cpu() for entry in updater.state.values() for x in entry.values()]
        return outputs, [x.cpu() for x in model.state_dict().values()], state

    return job
