"""Loader workers whose batches would fill a small, real /dev/shm."""

import pytest

from memguard_callbacks import explain
from tests.storage.disks import mount
from tests.support.children import on_stacks
from tests.support.limits import MIB, soon
from tests.support.outcomes import new_guard


def loader(kind="rows", workers=4, **options):
    """Each batch takes 4 MiB, and depends on its worker's random numbers."""
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 48

        def __getitem__(self, index):
            return torch.rand(1).expand(MIB // 2) + index

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            rows = 6 * (1 + torch.utils.data.get_worker_info().id)  # They end at different times.
            return map(Rows().__getitem__, range(rows))

    if kind == "stream":
        return torch.utils.data.DataLoader(Stream(), 2, num_workers=workers, **options)
    return torch.utils.data.DataLoader(Rows(), 2, True, num_workers=workers, **options)


def train(trainer, guard, batches):
    """Return a number for each batch that two epochs have seen."""
    import torch

    torch.manual_seed(0)
    model, seen = torch.nn.Linear(1, 1), []

    def step(batch):
        seen.append(batch[:, 0].sum().item())
        return model(batch[:, :1]).sum()

    if trainer == "lightning":
        from tests.causes.test_lightning import module
        from tests.support.lightning_jobs import new_trainer

        net = module(training_step=lambda self, batch: step(batch))
        new_trainer([guard] if guard else [], max_epochs=2).fit(net, batches)
        return seen
    if guard:
        guard.protect(model)
    for _ in range(2):
        for batch in batches:
            step(batch).backward()
    return seen


def warnings_of(guard):
    return [event for event in guard.events if event.kind == "shm_low"]


@pytest.mark.parametrize(
    ("trainer", "options"),
    [
        ("lightning", {}),
        ("protect", {"persistent_workers": True}),
        ("protect", {"kind": "stream"}),
    ],
    ids=str,
)
@on_stacks("lightning")
def test_they_are_held_back_and_give_the_same_batches(stack, trainer, options):
    shm = mount("/dev/shm", 160 * MIB)
    healthy, guard = new_guard(), new_guard()
    expected = train(trainer, None, loader(**options))
    if not options:  # With room, the guard leaves any loader alone.
        assert train(trainer, healthy, loader()) == expected
        assert not healthy.events
    (shm / "filler").write_bytes(bytes(138 * MIB))
    assert train(trainer, guard, loader(**options)) == expected
    (event,) = warnings_of(guard)
    assert (event.details["batch_bytes"], event.details["in_flight"]) == (4 * MIB, 8)
    assert "num_workers=1 fits" in event.message


@on_stacks("lightning")
def test_the_loader_dies_unguarded_and_not_with_the_advised_workers(stack):
    import shutil

    mount("/dev/shm", 22 * MIB)

    def read_behind_the_workers(workers):
        batches = iter(loader(workers=workers))
        wanted = min(2 * workers * 4, 20) * MIB
        assert soon(lambda: shutil.disk_usage("/dev/shm").used >= wanted)
        return sum(1 for _ in batches)

    guard = new_guard()
    train("lightning", guard, loader())
    assert read_behind_the_workers(warnings_of(guard)[0].details["num_workers"]) == 24
    with pytest.raises(RuntimeError) as caught:
        read_behind_the_workers(4)
    assert explain(caught.value).resource == "shared_memory"


@on_stacks("lightning")
def test_a_loader_that_is_left_early_ends_its_workers_or_goes_on_after_the_run(stack):
    import psutil
    import torch

    mount("/dev/shm", 60 * MIB)
    with new_guard().loop(torch.nn.Linear(1, 1)):
        next(iter(loader(workers=8)))
        assert not psutil.Process().children()
        batches = iter(loader(workers=2))
    assert sum(1 for _ in batches) == 24
