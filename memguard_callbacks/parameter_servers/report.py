"""The report on a model's parameter servers, as attributes and as text."""

from memguard_callbacks.escaping import printable
from memguard_callbacks.parameter_servers.balance import (
    BALANCED,
    Advice,
    Cause,
    Layout,
    advise,
    find_causes,
    imbalance,
)
from memguard_callbacks.sizes import format_size

_MOST_NAMED = 8
_BAR = 30


class ParameterServerReport:
    """What `parameter_server_report` returns. It holds no variable, and prints as text.

    Attributes:
        server_bytes: Bytes on each server, by task number, optimizer slots included.
        slot_bytes: The slots' part of those.
        off_server_bytes: Bytes on no server, such as slots that landed on the chief.
        imbalance: The fullest server's bytes over the mean.
        balanced: Whether that is at most 1.1.
        causes: The variables to blame, worst first; none when balanced.
        advice: The partitioner to use and what it would give; None when balanced, or when no
            setting would help.
        notes: What the figures assume or leave out.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.server_bytes = layout.loads()
        self.slot_bytes = layout.loads(slot for v in layout.variables for slot in v.slots)
        total = sum(variable.size + variable.slot_size for variable in layout.variables)
        self.off_server_bytes = total - sum(self.server_bytes)
        self.imbalance = imbalance(self.server_bytes)
        self.balanced = self.imbalance <= BALANCED
        self.causes: tuple[Cause, ...] = () if self.balanced else find_causes(layout)
        self.advice: Advice | None = None if self.balanced else advise(layout)
        self.notes = (*layout.notes, *self._notes_on_the_chief())

    def summary(self) -> str:
        """Return the verdict, the worst causes and the advice in one paragraph."""
        sentences = [self._verdict(), *(f"{printable(cause)}." for cause in self.causes[:3])]
        if advice := self.advice:
            sentences.append(
                f"variable_partitioner={advice.code} would give {advice.imbalance:.2f}x the mean."
            )
        return " ".join(sentences + self._limits())

    def __str__(self) -> str:
        lines = [self._verdict(), "", *self._table()]
        if self.causes:
            lines += ["", "Causes (sizes include slots):"]
            lines += [f"- {printable(cause)}." for cause in self.causes[:_MOST_NAMED]]
            if len(self.causes) > _MOST_NAMED:
                lines.append(f"- and {len(self.causes) - _MOST_NAMED} more, in `.causes`.")
        if advice := self.advice:
            lines += [
                "",
                f"With this partitioner, the fullest server would hold"
                f" {format_size(max(advice.server_bytes))}, {advice.imbalance:.2f}x the mean:",
                "",
                f"    partitioner = {advice.code}",
                "    strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)",
            ]
        for paragraph in (*self._limits(), *self.notes):
            lines += ["", printable(paragraph)]
        return "\n".join(lines)

    __repr__ = __str__

    def _verdict(self) -> str:
        fullest = max(self.server_bytes)
        return (
            f"The parameter servers are {'balanced' if self.balanced else 'unbalanced'}: server"
            f" {self.server_bytes.index(fullest)} holds {format_size(fullest)},"
            f" {self.imbalance:.2f}x the mean of"
            f" {format_size(sum(self.server_bytes) / len(self.server_bytes))}."
        )

    def _table(self) -> list[str]:
        rows = [("server", "holds", "in slots", "advised" if self.advice else "", "")]
        for server, size in enumerate(self.server_bytes):
            advised = format_size(self.advice.server_bytes[server]) if self.advice else ""
            bar = "#" * round(_BAR * size / (max(self.server_bytes) or 1))
            slots = format_size(self.slot_bytes[server])
            rows.append((str(server), format_size(size), slots, advised, bar))
        width = 12 if self.advice else 0
        return [f"{a:>6}{b:>12}{c:>12}{d:>{width}}  {bar}".rstrip() for a, b, c, d, bar in rows]

    def _limits(self) -> list[str]:
        if self.balanced or (self.advice and self.advice.balanced):
            return []
        layout = self._layout
        short = sorted(filter(layout.has_short_axis, layout.placed), key=lambda v: -v.size)
        worst = [variable for variable in short[:3] if 10 * variable.size >= short[0].size]
        names = ", ".join(printable(f"{variable.name} {variable.shape}") for variable in worst)
        limit = f"No partitioner setting tried brings these shapes within {BALANCED}x the mean."
        if not short:
            return [limit]
        return [
            f"{limit} Only the first axis is split, and it is too short in {names}: put the long"
            " axis first, or make several variables of one."
        ]

    def _notes_on_the_chief(self) -> list[str]:
        notes, layout = [], self._layout
        if strays := [v for v in layout.variables if not v.is_on_servers]:
            worst = max(strays, key=lambda variable: variable.size)
            size = format_size(sum(variable.size + variable.slot_size for variable in strays))
            notes.append(
                f"{size} is on no server, in variables made outside `strategy.scope()`, such as"
                f" {worst.name}."
            )
        on_chief = sum(p.size for v in layout.placed for p in v.slots if p.server is None)
        if on_chief:
            notes.append(f"{format_size(on_chief)} of optimizer slots is on the chief.")
        if any(v.slots and not v.slots_follow_shards for v in layout.placed):
            notes.append(
                "Keras 3 puts the slots of a sharded variable on the chief, whole. tf-keras keeps"
                " them with the shards."
            )
        return notes
