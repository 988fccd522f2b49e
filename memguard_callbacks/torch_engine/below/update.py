"""The optimizer's own step, in which its state is made and its temporaries come on top.

When one of its operations fails, the gradients that it doesn't need wait in the vault. Nothing is
run twice, so no update is applied twice.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.optim import Optimizer

from memguard_callbacks import nests
from memguard_callbacks.aliases import Nest
from memguard_callbacks.events import contained
from memguard_callbacks.frameworks.memory import device_memory
from memguard_callbacks.patching import Function, patch
from memguard_callbacks.reasons import has_reason
from memguard_callbacks.recovery.attempts import Attempts
from memguard_callbacks.recovery.failures import release
from memguard_callbacks.recovery.refusal import TORN_WEIGHTS, UPDATE_DOES_NOT_FIT
from memguard_callbacks.sizes import format_size
from memguard_callbacks.torch_engine.below.announcements import announce_offload
from memguard_callbacks.torch_engine.below.operations import (
    Arguments,
    OperationMode,
    Operator,
    tensors_of,
    unwatched,
)
from memguard_callbacks.torch_engine.below.vault import NoRoom, Parcel, Vault


class Updates:
    """One for each run. An update is protected until one with the same parameters has fitted."""

    def __init__(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._fitted: dict[Optimizer, int] = {}
        self._short: set[Optimizer] = set()
        attempts.run.cleanup.callback(self._fitted.clear)
        attempts.run.cleanup.callback(self._short.clear)

    def forget_model(self) -> None:
        """Callbacks may add layers or unfreeze them between epochs."""
        for optimizer, count in list(self._fitted.items()):
            if count != _trainable(optimizer):
                del self._fitted[optimizer]

    def is_at_risk(self, optimizer: Optimizer) -> bool:
        if optimizer in self._fitted:
            return False
        # Another's kernels may read a gradient's memory unseen.
        step = getattr(type(optimizer), "step", None)
        is_torchs = getattr(step, "__module__", "").startswith("torch.optim")
        return is_torchs and not any(parameter.is_xla for parameter in _parameters_of(optimizer))

    @contextmanager
    def protecting(self, optimizer: Optimizer) -> Iterator[None]:
        def around(step: Function, closure: Callable[[], object] | None = None) -> object:
            return self._step(optimizer, step, closure)

        with patch(optimizer, "step", around):
            yield

    def refuse_if_ran_out(self, optimizer: Optimizer, error: Exception) -> None:
        if self._attempts.ran_out(error) and not has_reason(error):
            words = [UPDATE_DOES_NOT_FIT, TORN_WEIGHTS]
            with contained("sizing an update"):
                release(error)
                words.insert(1, _sizes_beside_limit(optimizer, self._attempts))
            self._attempts.refuse(error, " ".join(words))

    def _step(
        self, optimizer: Optimizer, step: Function, closure: Callable[[], object] | None
    ) -> object:
        attempts, vault = self._attempts, Vault(self._attempts.run.settings.spill_dir)
        paging = _PagingGradients(optimizer, vault, attempts)
        with _one_tensor_at_a_time(optimizer, optimizer in self._short), ExitStack() as update:

            def then_page() -> object:
                update.close()
                loss = closure() if closure else None
                update.enter_context(paging.active())
                return loss

            result = step(closure=then_page) if closure else (then_page(), step())[1]
        if paging.resource:
            self._short.add(optimizer)
            with contained("reporting a recovery"):
                announce_offload(
                    attempts.run, "the optimizer's update", "training", paging.resource, vault
                )
        elif optimizer not in self._short:
            self._fitted[optimizer] = _trainable(optimizer)
        return result


@contextmanager
def _one_tensor_at_a_time(optimizer: Optimizer, is_short: bool) -> Iterator[None]:
    """With `foreach`, the default on a GPU, the temporaries are as large as all the weights."""
    groups = [
        g for g in optimizer.param_groups if is_short and "foreach" in g and not g.get("fused")
    ]
    before = [group["foreach"] for group in groups]
    for group in groups:
        group["foreach"] = False
    try:
        yield
    finally:
        for group, foreach in zip(groups, before, strict=True):
            group["foreach"] = foreach


class _PagingGradients(OperationMode):
    """Attributes:
    resource: The memory that has run out, if any has.
    """

    def __init__(self, optimizer: Optimizer, vault: Vault, attempts: Attempts) -> None:
        super().__init__()
        self.resource: str | None = None
        self._parameters = _parameters_of(optimizer)
        self._vault = vault
        self._attempts = attempts
        self._away: dict[torch.UntypedStorage, Parcel] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self:
                yield
            for storage in list(self._away):
                self._bring_back(storage)
        finally:
            self._vault.close()
            for parameter in self._parameters if self._away else ():
                if _storages([parameter.grad]) & self._away.keys():
                    parameter.grad = None  # It has no memory, and reading it would crash.
            self._away.clear()

    def run(self, operator: Operator, args: Nest, kwargs: Arguments) -> Nest:
        while True:
            try:
                for storage in self._needed(args, kwargs) & self._away.keys() if self._away else ():
                    self._bring_back(storage)
                return operator(*args, **kwargs)
            except Exception as error:
                if not (resource := self._attempts.ran_out(error)):
                    raise
                is_first, self.resource = self.resource is None, resource
                release(error)
                if not self._send_away(self._needed(args, kwargs)) and not is_first:
                    raise

    def _needed(self, args: Nest, kwargs: Arguments) -> set[torch.UntypedStorage]:
        return _storages(tensors_of([args, list(kwargs.values())]))

    def _send_away(self, needed: set[torch.UntypedStorage]) -> bool:
        count = len(self._away)
        with unwatched(), suppress(NoRoom):
            for storage in _storages(p.grad for p in self._parameters) - needed:
                if storage.nbytes() and storage.resizable():
                    self._away[storage] = self._vault.store(storage)
                    storage.resize_(0)
        return len(self._away) > count

    def _bring_back(self, storage: torch.UntypedStorage) -> None:
        with unwatched():
            storage.resize_(self._away[storage].size)
            self._away.pop(storage).copy_to(storage)


def _storages(tensors: Iterable[torch.Tensor | None]) -> set[torch.UntypedStorage]:
    plain = (
        t
        for t in tensors
        if t is not None and type(t) is torch.Tensor and t.layout == torch.strided
    )
    return {tensor.untyped_storage() for tensor in plain}


def _parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _trainable(optimizer: Optimizer) -> int:
    return sum(parameter.requires_grad for parameter in _parameters_of(optimizer))


def _sizes_beside_limit(optimizer: Optimizer, attempts: Attempts) -> str:
    """What an update must hold at once, for its refusal."""
    parameters = _parameters_of(optimizer)
    weights, gradients = _bytes(parameters), _bytes(p for p in parameters if p.requires_grad)
    so_far = _bytes(leaf for _, leaf in nests.leaves(list(optimizer.state.values())))
    copies = _copies_in_state(optimizer)
    state = format_size(copies * gradients) if copies else f"at least {format_size(so_far)}"
    words = (
        f"The weights take {format_size(weights)}, their gradients {format_size(gradients)} and "
        f"{type(optimizer).__name__}'s state {state}"
    )
    held = weights + so_far + _bytes(parameter.grad for parameter in parameters)
    limits = [d.limit for d in device_memory("torch") if d.limit and not parameters[0].is_cpu]
    if (limit := min(limits, default=held + attempts.limit.headroom())) < float("inf"):
        words += f", and the limit leaves {format_size(int(limit))} for them and the temporaries"
    return f"{words}."


def _copies_in_state(optimizer: Optimizer) -> int:
    """How many tensors of a parameter's size it keeps for each, as a tiny twin of it shows."""
    with contained("sizing an optimizer's state"), torch.no_grad():
        if type(optimizer).__module__.startswith("torch.optim"):
            parameter = torch.nn.Parameter(torch.ones(4, 4, device="cpu"))
            parameter.grad = torch.ones_like(parameter)
            options = {"params": [parameter], "foreach": False, "fused": False, "capturable": False}
            twin = type(optimizer)([{**optimizer.param_groups[0], **options}], lr=0.1)
            twin.step()
            return sum(getattr(x, "shape", None) == (4, 4) for x in twin.state[parameter].values())
    return 0


def _bytes(tensors: Iterable[object]) -> int:
    """Of a sharded tensor, only this rank's part."""
    local = (getattr(t, "to_local", lambda t=t: t)() for t in tensors)
    return sum(t.numel() * t.element_size() for t in local if isinstance(t, torch.Tensor))
