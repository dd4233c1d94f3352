"""Writes the tables of leads in docs/performance.md, and docs/lead.png, from the files in benchmarks/results.

Files whose facts agree, but for the versions, make one table. So a grid can be measured in parts, and peers that cannot
be installed together in separate runs. A cell that is in several files has the least of its leads.
"""

import argparse
import math
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple, TypeVar

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from runs import OURS, Cell, Facts, Run, read

RESULTS, DOCS = Path(__file__).parent / "results", Path(__file__).parents[1] / "docs"
GENERATED = re.compile(r"(?<=<!-- report.py writes from here -->\n).*(?=<!-- to here -->)", re.DOTALL)
Value = TypeVar("Value")


class Table(NamedTuple):
    title: str
    runs: list[Run]

    @property
    def facts(self) -> Facts:
        return self.runs[0].facts

    @property
    def cells(self) -> list[Cell]:
        found = defaultdict(list)
        for cell in (cell for run in self.runs for cell in run.cells()):
            found[cell.layer, cell.tokens].append(cell)
        return [worst(cells) for cells in found.values()]


def title(facts: Facts) -> str:
    options = [f"skew {facts.skew}"] * bool(facts.skew) + [f'`backend="{facts.backend}"`'] * bool(facts.backend)
    where = f"SM{facts.as_sm}'s PTX on {facts.gpu}" if facts.as_sm else facts.gpu
    return ", ".join([f"{facts.grid.title()} grid", *options, where.replace("NVIDIA ", "")])


def read_tables(folder: Path) -> list[Table]:
    found = defaultdict(list)
    for path in sorted(folder.glob("*.csv"), key=lambda path: path.stem):
        try:
            run = read(path)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if not run.timings:
            raise ValueError(f"{path}: it has no timings")
        found[title(run.facts), run.facts.commit].append(run)
    return [Table(name, runs) for (name, _), runs in found.items()]


def unique(values: Iterable[Value]) -> list[Value]:
    return list(dict.fromkeys(values))


def worst(cells: Iterable[Cell]) -> Cell:
    return min(cells, key=lambda cell: 0 if math.isnan(cell.lead) else cell.lead)


def mean_lead(cells: Iterable[Cell], digits: int = 2) -> str:
    """One void cell voids the mean, as it might have been the worst."""
    if not (leads := [cell.lead for cell in cells]):
        return ""
    return "void" if any(map(math.isnan, leads)) else f"{geometric_mean(leads):.{digits}f}"


def markdown(header: Sequence[object], alignment: str, rows: Iterable[Sequence[object]]) -> str:
    rule = ["---:" if side == ">" else "---" for side in alignment]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in (header, rule, *rows))


def overview(tables: list[Table]) -> str:
    rows = []
    for table in tables:
        cells, least = table.cells, worst(table.cells)
        where, lost = f"{mean_lead([least])} ({least.layer}, T = {least.tokens})", sum(cell.lead < 1 for cell in cells)
        rows.append((table.title, table.facts.commit, len(cells), mean_lead(cells, 3), lost, where))
    return markdown(("run", "commit", "cells", "geometric-mean lead", "cells lost", "worst cell"), "<<>>><", rows)


def caption(table: Table) -> str:
    timings, wins = [each for run in table.runs for each in run.timings], Counter(cell.peer for cell in table.cells)
    peers = sorted({each.contender for each in timings} - {OURS}, key=lambda peer: (-wins[peer], peer))
    versions = unique(version for run in table.runs for version in run.facts.versions.split(", "))
    sentences = [f"**{table.title}**, with {', '.join(versions)}.", *unique(run.facts.note for run in table.runs)]
    sentences.append(f"Cells in which each peer was the fastest: {', '.join(f'{p} {wins[p]}' for p in peers)}.")
    if failures := unique(f"{each.contender} on {each.layer}" for each in timings if each.us is None):
        sentences.append(f"Failed, and so left out: {', '.join(failures)}.")
    return textwrap.fill(" ".join(filter(None, sentences)), 120, break_on_hyphens=False)


def leads(cells: list[Cell]) -> str:
    counts, rows = sorted({cell.tokens for cell in cells}), []
    groups = {layer: [cell for cell in cells if cell.layer == layer] for layer in unique(cell.layer for cell in cells)}
    for name, group in (groups | {"geometric mean": cells}).items():
        each = (mean_lead(cell for cell in group if cell.tokens == tokens) for tokens in counts)
        rows.append((name, *each, mean_lead(group)))
    return markdown(("lead at T =", *counts, "geometric mean"), "<" + ">" * (len(counts) + 1), rows)


def updated(page: str, tables: list[Table]) -> str:
    parts = [overview(tables), "![Turnout's lead over the fastest peer, by token count, for each layer](lead.png)"]
    parts += [part for table in tables for part in (caption(table), leads(table.cells))]
    before, after = GENERATED.split(page)
    return "\n\n".join([before.removesuffix("\n"), *parts, after])


def plot(tables: list[Table]) -> Figure:
    """The main grid, as each GPU runs it by default."""
    tables = [each for each in tables if each.facts.grid == "main" and not (each.facts.as_sm or each.facts.backend)]
    layers = unique(cell.layer for table in tables for cell in table.cells)
    rows = math.ceil(len(layers) / 3)
    figure, lines, first = Figure(figsize=(12, 2.7 * rows + 0.9), dpi=120, layout="constrained"), {}, None
    figure.suptitle("Turnout's lead over the fastest peer")
    figure.supylabel("peer's time / Turnout's time (above 1, Turnout is faster)", size="medium")
    for index, layer in enumerate(layers):
        axes = figure.add_subplot(rows, 3, index + 1, sharey=first)
        first, counts = first or axes, set()
        axes.axhline(1, color="black", linewidth=1)
        for number, table in enumerate(tables):
            points = dict(sorted((cell.tokens, cell.lead) for cell in table.cells if cell.layer == layer))
            [lines[number]] = axes.plot(list(points), list(points.values()), "o-", color=f"C{number}")
            counts.update(points)
        axes.set(title=layer, xscale="log", xlabel="tokens")
        axes.set_xticks(sorted(counts), map(str, sorted(counts)), size="small")
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(alpha=0.3)
    figure.legend(lines.values(), [each.title for each in tables], loc="outside lower center", ncols=3, frameon=False)
    return figure


def main() -> None:
    parser, page = argparse.ArgumentParser(description=__doc__), DOCS / "performance.md"
    parser.parse_args()
    try:
        tables = read_tables(RESULTS)
    except ValueError as error:
        parser.error(str(error))
    page.write_text(updated(page.read_text(encoding="utf-8"), tables), encoding="utf-8")
    plot(tables).savefig(DOCS / "lead.png")


if __name__ == "__main__":
    main()
