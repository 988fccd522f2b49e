"""Draws docs/time_against_memory.png from the `less-memory` table of docs/benchmarks.md."""

import itertools
from pathlib import Path

from matplotlib import pyplot

_DOCS = Path(__file__).parents[1] / "docs"
_SHARES = (2, 4, 8)


def read_table():
    lines = (_DOCS / "benchmarks.md").read_text().splitlines()
    lines = itertools.dropwhile(lambda line: "| By hand: memory |" not in line, lines)
    headings, _, *rows = (line.strip("| ").split(" | ") for line in itertools.takewhile(str, lines))
    return [dict(zip(headings, row, strict=True)) for row in rows]


def main():
    rows = read_table()
    figure, panels = pyplot.subplots(2, 4, figsize=(10, 5), sharex=True, sharey=True)
    for row, panel in zip(rows, panels.flat, strict=True):
        times = [1, *(float(row[f"In 1/{n}"]) for n in _SHARES)]
        by_hand = float(row["By hand: memory"]), float(row["By hand: time"])
        panel.plot([1, *(1 / n for n in _SHARES)], times, "o-", label="MemGuard")
        panel.plot(*by_hand, "s", label="torch.utils.checkpoint, by hand")
        panel.plot(1, 1, "ko", label="Unguarded")
        panel.set(title=row["Model"], xscale="log", xlim=(1.2, 0.1))
        panel.set_xticks([1, *(1 / n for n in _SHARES)], ["1", *(f"1/{n}" for n in _SHARES)])
        panel.minorticks_off()
    panels.flat[0].set_ylim(bottom=0)
    panels.flat[0].legend(fontsize=7, loc="upper left")
    figure.supxlabel("Share of the activations' memory")
    figure.supylabel("Time ÷ the unlimited step's")
    figure.tight_layout()
    figure.savefig(_DOCS / "time_against_memory.png", dpi=100)


if __name__ == "__main__":
    main()
