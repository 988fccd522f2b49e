"""What to evict, and whether to recompute or offload it: whichever is estimated to be quicker.

Costs are counted in bytes moved in the device's own memory, so no decision depends on a clock.
The order of eviction follows Dynamic Tensor Rematerialization (Kirisame et al., ICLR 2021).
"""

import functools
import heapq
import math
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from memguard_callbacks.torch_engine.operators import tensors_of
from memguard_callbacks.torch_engine.tape import Call, Value, map_views

# Replays nest, and each takes a few frames of Python's stack.
_MOST_REPLAYS_IN_A_CHAIN = 32
_PLAIN_CALL = 1 / 20
"""The cost of calling an operator unwatched, as a share of `_Rates.call`."""
_MOST_SIZES_KEPT = 1 << 14
_result_sizes: dict[Hashable, int] = {}


class _Rates(NamedTuple):
    flops_per_byte: float
    offload: float
    """The cost of a byte's trip to the host or a file, and back."""
    call: float
    """That of the engine's own Python around one replay or chunk."""


# For a core with a local disk, and for a T4 behind PCIe 3.
_ON_CPU, _ON_ACCELERATOR = _Rates(12, 24, 2e6), _Rates(40, 64, 6e7)


@dataclass
class Remedies:
    """What a step has needed.

    Attributes:
        error: The first allocation that was refused.
        recomputed, split: The modules whose results were; None for the step's own code.
        offloaded, place: The bytes, and where the last went.
        chunks: The most that one operator was cut into.
        redrew: A random mask was drawn otherwise than the unlimited run's may be.
        extra_work: What all this has cost, in bytes moved.
    """

    error: BaseException | None = None
    recomputed: dict[torch.nn.Module | None, None] = field(default_factory=dict)
    split: dict[torch.nn.Module | None, None] = field(default_factory=dict)
    offloaded: int = 0
    place: str = ""
    chunks: int = 1
    redrew: bool = False
    extra_work: float = 0

    def __bool__(self) -> bool:
        return bool(self.recomputed or self.split or self.offloaded)

    def note_computed(self, value: Value, share: float = 1) -> None:
        """Count the work of computing a share of a value from its recipe."""
        self.extra_work += share * own_cost(value) + call_cost(value.device)


def _rates(device: torch.device) -> _Rates:
    return _ON_CPU if device.type == "cpu" else _ON_ACCELERATOR


def offload_cost(value: Value) -> float:
    return value.nbytes * _rates(value.device).offload


def call_cost(device: torch.device) -> float:
    return _rates(device).call


def forward_cost(values: Iterable[Value]) -> float:
    """Estimate the cost of all the operators that have led to these values, as recipes show it."""
    pending, costs = list(values), dict[Call, float]()
    while pending:
        if (value := pending.pop()).recipe and value.recipe.call not in costs:
            costs[value.recipe.call] = own_cost(value) + call_cost(value.device) * _PLAIN_CALL
            pending += value.recipe.call.values
    return sum(costs.values())


def replay_cost(value: Value, most: float = math.inf) -> float:
    """Estimate the cost of computing a value again. It is infinite if impossible or over `most`."""
    claim = value.claim()
    return _chain_cost(value, most, claim.height if claim else 0, {})


def _chain_cost(value: Value, most: float, height: int, seen: dict[Value, int]) -> float:
    if value.recipe is None or height >= _MOST_REPLAYS_IN_A_CHAIN:
        return math.inf
    total = own_cost(value)
    for source in value.recipe.call.values:
        if total > most:
            break
        if source.is_resident or seen.get(source, -1) >= height:
            continue
        seen[source], claim = height, source.claim()
        if claim and claim.offloaded:
            total += offload_cost(source) / 2
        else:
            total += _chain_cost(source, most - total, height + 1, seen)
    return total if total <= most else math.inf


def own_cost(value: Value) -> float:
    """Estimate the cost of the operator in a value's recipe, without that of its inputs."""
    assert value.recipe
    call, _, layout = value.recipe
    if call.cost is None:
        moved = value.nbytes + sum(view.layout.nbytes for view in call.views() if view.value)
        flops = 2 * math.prod(layout.shape) * _terms_per_element(call)
        call.cost = moved + flops / _rates(value.device).flops_per_byte
    return call.cost


def _terms_per_element(call: Call) -> int:
    """Count the products that each element of a result adds up."""
    name, shapes = call.schema.name, [view.layout.shape for view in call.views()]
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return shapes[-1][-2]
    if name == "convolution":
        return math.prod(shapes[1][1:])
    if name == "convolution_backward":
        return math.prod(shapes[2][1:])
    return 2 * shapes[1][-2] if "attention" in name else 0


def in_order_of_eviction(values: Iterable[Value], now: int) -> Iterator[Value]:
    """Yield first what is cheap to get back, large, and long unused.

    Evicting a value makes its neighbours dearer, so each is judged again when its turn comes.
    """
    score = functools.partial(_score, now)
    queue = [(score(value), value.key, value) for value in values]
    heapq.heapify(queue)
    while queue:
        earlier, key, value = heapq.heappop(queue)
        if queue and (present := score(value)) > max(earlier, queue[0][0]):
            heapq.heappush(queue, (present, key, value))
        else:
            yield value


def _score(now: int, value: Value) -> float:
    claim, most = value.claim(), offload_cost(value)
    cost = min(replay_cost(value, most), most / 2 if claim and claim.offloaded else most)
    return (cost + (claim.burden if claim else 0)) / value.nbytes / (now - value.used)


def result_bytes(call: Call) -> int:
    """Return the size of a call's new results, or 0 where its inputs' layouts don't tell."""
    if call.schema.written or not call.is_plain or not call.schema.is_aten:
        return 0
    if (size := _result_sizes.get(signature := call.signature())) is None:
        if len(_result_sizes) > _MOST_SIZES_KEPT:
            _result_sizes.clear()
        size = _result_sizes[signature] = _infer_result_bytes(call)
    return size


def _infer_result_bytes(call: Call) -> int:
    given = {
        name: map_views(lambda view: view.layout.on_meta(), item)
        for name, item in call.given().items()
    }
    given.pop("generator", None)
    given.pop("pin_memory", None)
    if "device" in call.schema.arguments:
        given["device"] = torch.device("meta")
    with suppress(Exception):  # It depends on the data, or the real call will say what's wrong.
        return sum(result.nbytes for result in tensors_of(call.operator(**given)))
    return 0
