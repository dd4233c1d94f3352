"""Turns the JSON files of compare.py into Markdown tables, on standard output, and a plot."""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator


class Cell(NamedTuple):
    layer: str
    tokens: int
    ours: float
    peer: str  # the fastest
    theirs: float
    lead: float  # NaN where the cell is void


class Run(NamedTuple):
    card: str
    routing: str
    cells: list[Cell]
    peers: list[str]
    failures: list[str]

    @property
    def layers(self) -> list[str]:
        return unique(cell.layer for cell in self.cells)

    @property
    def title(self) -> str:
        return f"{len(self.layers)} layers, {self.routing}"


def unique(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def read(path: Path) -> Run:
    rows, cells, peers = json.loads(path.read_text()), [], []
    for row in rows:
        ours = next((us for name, us in row["us"].items() if name.startswith("*")), math.nan)
        theirs = {name: us for name, us in row["us"].items() if not name.startswith("*")}
        peer, us = min(theirs.items(), key=lambda item: item[1], default=("none", math.nan))
        cells.append(Cell(row["problem"], row["tokens"], ours, peer, us, row["lead"] or math.nan))
        peers += theirs
    failures = unique(f"{name.lstrip('*')} on {row['problem']}" for row in rows for name in row.get("failed", ()))
    routing = f"skew {rows[0]['skew']}" if rows[0]["skew"] else "even routing"
    return Run(rows[0].get("card", "GPU"), routing, cells, sorted(set(peers)), failures)


def table(header: Sequence[object], alignment: str, rows: Iterable[Sequence[object]]) -> str:
    rule = ["---:" if side == ">" else "---" for side in alignment]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, rule, *rows))


def shown(value: float, digits: int) -> str:
    return "void" if math.isnan(value) else f"{value:.{digits}f}"


def mean_lead(cells: Iterable[Cell], digits: int = 2) -> str:
    """One void cell voids the mean, as it might have been the worst."""
    leads = [cell.lead for cell in cells]
    if not leads:
        return ""
    return "void" if any(map(math.isnan, leads)) else shown(geometric_mean(leads), digits)


def overview(runs: list[Run]) -> str:
    rows = []
    for run in runs:
        worst = min(run.cells, key=lambda cell: 0 if math.isnan(cell.lead) else cell.lead)
        where = f"{shown(worst.lead, 2)} ({worst.layer}, T = {worst.tokens})"
        lost = sum(cell.lead < 1 for cell in run.cells)
        rows.append((run.title, len(run.cells), mean_lead(run.cells, 3), lost, where))
    return table(("run", "cells", "geometric-mean lead", "cells lost", "worst cell"), "<>>><", rows)


def leads(run: Run) -> str:
    counts, rows = sorted({cell.tokens for cell in run.cells}), []
    groups = {layer: [cell for cell in run.cells if cell.layer == layer] for layer in run.layers}
    for name, cells in (groups | {"geometric mean": run.cells}).items():
        each = (mean_lead(cell for cell in cells if cell.tokens == tokens) for tokens in counts)
        rows.append((name, *each, mean_lead(cells)))
    return table(("lead at T =", *counts, "geometric mean"), "<" + ">" * (len(counts) + 1), rows)


def times(run: Run) -> str:
    rows = ((c.layer, c.tokens, shown(c.ours, 1), c.peer, shown(c.theirs, 1), shown(c.lead, 2)) for c in run.cells)
    return table(("layer", "tokens", "Turnout, µs", "fastest peer", "peer, µs", "lead"), "<>><>>", rows)


def markdown(runs: list[Run]) -> str:
    parts = [overview(runs)]
    for run in runs:
        failed = f" Failed, and so left out: {', '.join(run.failures)}." if run.failures else ""
        parts += [f"### {run.title}", f"{run.card}, beside {', '.join(run.peers)}.{failed}", leads(run), times(run)]
    return "\n\n".join(parts)


def plot(runs: list[Run]) -> Figure:
    layers = unique(layer for run in runs for layer in run.layers)
    colors = {routing: f"C{index}" for index, routing in enumerate(unique(run.routing for run in runs))}
    columns = min(len(layers), 3)
    rows = math.ceil(len(layers) / columns)
    figure = Figure(figsize=(max(4 * columns, 8), 2.7 * rows + 0.9), dpi=120, layout="constrained")
    figure.suptitle(f"Turnout's lead over the fastest peer, {', '.join(unique(run.card for run in runs))}")
    figure.supylabel("peer's time / Turnout's time (above 1, Turnout is faster)" if rows > 1 else "lead", size="medium")
    lines, first = {}, None
    for index, layer in enumerate(layers):
        axes = figure.add_subplot(rows, columns, index + 1, sharey=first)
        first = first or axes
        axes.axhline(1, color="black", linewidth=1)
        for run in runs:
            if points := sorted((cell.tokens, cell.lead) for cell in run.cells if cell.layer == layer):
                [lines[run.routing]] = axes.plot(*zip(*points, strict=True), "o-", color=colors[run.routing])
        counts = sorted({cell.tokens for run in runs for cell in run.cells if cell.layer == layer})
        axes.set(title=layer, xscale="log", xlabel="tokens")
        axes.set_xticks(counts, [str(count) for count in counts], size="small")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(lines), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="a JSON file for each run")
    parser.add_argument("--plot", type=Path, help="the PNG file to write")
    args, runs = parser.parse_args(), []
    for path in args.results:
        try:
            runs.append(read(path))
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"{path}: expected the rows that compare.py writes, got {error!r}")
    print(markdown(runs))
    if args.plot:
        plot(runs).savefig(args.plot)


if __name__ == "__main__":
    main()
