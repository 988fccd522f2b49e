"""Names what holds memory, in the user's words: the largest, or what has grown between surveys."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from memguard_callbacks.frameworks import Buffer, loaded
from memguard_callbacks.probes.holdings import (
    MOST_GRAPH_NODES,
    Holding,
    Roots,
    package_of,
    survey,
)
from memguard_callbacks.probes.host import descendants, unshared
from memguard_callbacks.probes.objects import user_variables
from memguard_callbacks.probes.tensors import is_tensor
from memguard_callbacks.sizes import MIB, format_size

_MOST_NAMED = 3
_LEAST_SHARE = 0.15
_WORTH_COPYING = 8 * MIB
_KEEP_LESS = "Keep only what you need of each step, or clear it."
_NOTHING = Holding(object)


class Holder(NamedTuple):
    """Something that holds memory, with a sentence that says so and one that says what to do."""

    name: str
    sentence: str
    remedy: str = ""
    entries: int | None = None
    size: int | None = None


class Survey(NamedTuple):
    """What the user's objects hold at one moment.

    Attributes:
        figures: How many of matplotlib's are open.
    """

    holdings: dict[str, Holding]
    figures: int

    @classmethod
    def of(
        cls, parts: Iterable[object], known: Iterable[Buffer] = (), first: Roots = ()
    ) -> "Survey":
        """Survey the user's variables.

        Args:
            parts: The model, the callbacks and the data, which go by their classes.
            known: Memory that is not to be counted.
            first: Values that are to go by these names, whoever else holds them.
        """
        roots = dict(first)
        for part in parts:
            name = type(part).__name__
            roots[name if name not in roots else f"{name}#{len(roots)}"] = part
        pyplot = loaded("matplotlib.pyplot")
        figures = len(pyplot.get_fignums()) if pyplot else 0
        return cls(survey([*roots.items(), *user_variables(with_caller=False)], known), figures)

    def total(self, device: int | None) -> int:
        """Add up what is held on an accelerator, or with None on the host."""
        return sum(h.sizes[device] for h in self.holdings.values() if h.parent is None)

    def without(self, root: str) -> "Survey":
        kept = {name: h for name, h in self.holdings.items() if not name.startswith(root)}
        return self._replace(holdings=kept)


def name_holders(
    before: Survey | None, after: Survey, amount: int, device: int | None
) -> list[Holder]:
    """Name what accounts for a good share of some memory, the largest first.

    Args:
        before: With it, only what has grown since then is named. Without, only sizes count.
        amount: The bytes to account for: the growth between the surveys, or else the total.
        device: The accelerator's index, or None for the host.
    """
    rises = _rises(before, after, device, max(_LEAST_SHARE * amount, 1))
    names = sorted(rises, key=lambda name: -rises[name])
    found = [_described(name, after, after.holdings[name].sizes[device]) for name in names]
    if before and sum(rises.values()) < amount / 2:
        found += _unmeasured(before, after, device)
        found = found or list(_suspects(before, after))
    # A metric keeps several lists, which all go by its name.
    return list({holder.name: holder for holder in found}.values())[:_MOST_NAMED]


def growing_workers(now: Survey) -> list[Holder]:
    """Name the loader's workers, and the list that is most likely what they copy."""
    sizes = sorted(map(unshared, descendants()))
    count = sum(size >= sizes[-1] / 4 for size in sizes)  # Not helpers such as resource trackers.
    sentence = {0: "The loader's workers grow.", 1: "The loader's worker grows."}.get(
        count, f"The {count} loader workers each grow."
    )
    found = [Holder("workers", sentence, entries=count or None)]
    # Reading an object writes its reference count. An array's contents are only read.
    containers = [(name, holding) for name, holding in now.holdings.items() if holding.entries]
    name, most = max(containers, key=lambda pair: pair[1].in_objects, default=("", _NOTHING))
    if most.in_objects >= _WORTH_COPYING:
        size, kind = format_size(most.in_objects), _kind_of(most)
        sentence = f"`{name}`, a {kind}, has {size} of Python objects for them to copy."
        found.append(Holder(name, sentence, "", most.entries, most.sizes[None]))
    return found


def _rises(
    before: Survey | None, after: Survey, device: int | None, least: float
) -> dict[str, int]:
    """Find the innermost holdings that have risen by `least`, or containers that have filled."""
    rises: dict[str, int] = {}
    open_names: set[str | None] = {None}
    for name, holding in after.holdings.items():  # Parents come first.
        was = before.holdings.get(name) if before else _NOTHING
        # A new variable may be an old object under another name.
        if holding.parent not in open_names or (was is None and holding.parent is None):
            continue
        size, entries = holding.sizes[device], holding.entries or 0
        rise, earlier = size - (was or _NOTHING).sizes[device], (was or _NOTHING).entries or 0
        if has_filled := entries > max(earlier, 1):  # Steadier than a difference of two estimates.
            rise = size * (entries - earlier) // entries
        # A large data set beside it can hide a list's rise in the noise of their holder's.
        if not has_filled and (was is not None or holding.parent in rises):
            open_names.add(name)
        if rise >= least and (was is not None or holding.parent in rises):
            rises[name] = rise
    outer = {outer for name in rises for outer in _outer_names(name, after)}
    return {name: rise for name, rise in rises.items() if name not in outer}


def _outer_names(name: str, survey: Survey) -> Iterator[str]:
    while (parent := survey.holdings[name].parent) is not None:
        yield (name := parent)


def _unmeasured(before: Survey, after: Survey, device: int | None) -> Iterator[Holder]:
    """Yield growing holders whose size a survey can't see: autograd graphs, and open plots."""
    for name, holding in after.holdings.items():
        if (was := before.holdings.get(name)) is None:
            continue
        if holding.graph_nodes and _has_more_entries(was, holding):
            yield _described(name, after, holding.sizes[device])
        elif is_tensor(holding.kind) and (
            holding.graph_nodes > was.graph_nodes > 0 or holding.graph_nodes == MOST_GRAPH_NODES
        ):
            yield Holder(name, f"`{name}` holds the graph of every step.", "Add up `.item()`.")
    if device is None and after.figures > before.figures:
        sentence = f"{after.figures:,} matplotlib figures are open."
        yield Holder("matplotlib.pyplot", sentence, "Call `plt.close(figure)`.", after.figures)


def _suspects(before: Survey, after: Survey) -> Iterator[Holder]:
    """Yield the containers that have gained objects of unknown size."""
    for name, holding in after.holdings.items():
        if holding.is_opaque and _has_more_entries(before.holdings.get(name, holding), holding):
            yield _described(name, after, None)


def _has_more_entries(was: Holding, holding: Holding) -> bool:
    return (holding.entries or 0) > max(was.entries or 0, 1)


def _described(name: str, survey: Survey, size: int | None) -> Holder:
    holding = survey.holdings[name]
    owner = survey.holdings.get(str(holding.parent), _NOTHING)
    if holding.entries is None:
        return Holder(name, f"`{name}` holds {format_size(size or 0)}.", _KEEP_LESS, None, size)
    if any(package_of(base) == "torchmetrics" for base in owner.kind.__mro__):
        name, metric = str(holding.parent), owner.kind.__name__
        size = size and max(size, *owner.sizes.values())
        held = f" holding {format_size(size)}" if size else ""
        sentence = (
            f"`{metric}` keeps every prediction (`{name}`, {holding.entries:,} batches{held})."
        )
        remedy = "Call its `reset()` after each epoch."
        return Holder(name, sentence, remedy, holding.entries, size)
    held = "" if size is None else f" holding {format_size(size)}"
    sentence = f"`{name}`, a {_kind_of(holding)}, has {holding.entries:,} entries{held}"
    if holding.graph_nodes:
        remedy = "Keep `.item()` or `.detach()`."
        return Holder(name, f"{sentence}, and the graph of each.", remedy, holding.entries, size)
    return Holder(name, f"{sentence}.", _KEEP_LESS, holding.entries, size)


def _kind_of(holding: Holding) -> str:
    """Name a container's built-in kind. Keras puts classes of its own in their place."""
    standard = ("builtins", "collections")
    return next(base.__name__ for base in holding.kind.__mro__ if base.__module__ in standard)
