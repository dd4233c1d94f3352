"""Turnout's times on the main grid with other versions of Triton, over those with the installed one.

    pip install --no-deps --target triton-3.8 'triton==3.8.*'
    PYTHONPATH=tests python benchmarks/tritons.py triton-3.8

Each layer has a process for each version, and they take turns. Cells are measured and checked as in compare.py.
"""

import argparse
import math
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import geometric_mean, mean
from unittest.mock import patch

import triton
from compare import Contest
from harness import begin
from layers import LAYERS, TOKENS
from report import markdown
from workers import Worker, started

Cells = dict[tuple[str, int], list[float]]
_MOST_PROCESSES = 9  # that fit in 80 GB


class Side(Contest):
    def __init__(self, layer: str) -> None:
        super().__init__(layer, argparse.Namespace(tokens=TOKENS, skew=0.0, peers=[], backend=None, as_sm=None))

    def version(self) -> str:
        return triton.__version__


def microseconds(sides: list[Worker], tokens: int) -> list[float]:
    """Large batches go there and back, so that a warming GPU favours none. NaN where a side failed."""
    times: dict[Worker, list[float]] = {side: [] for side in sides}
    for side in sides + sides[::-1] * (tokens >= 1024):
        timings = side.ask("measure", tokens)
        times[side].append(timings[0].us if timings and timings[0].us else math.nan)
    return [mean(each) for each in times.values()]


def measure(layers: list[str], folders: list[Path], patience: float) -> tuple[list[str], Cells]:
    """The versions, and each cell's time with each."""
    starts, workers, cells = {layer: partial(Side, layer) for layer in layers}, [], {}
    with ExitStack() as stack:
        for paths in ([], *([str(folder.resolve())] for folder in folders)):
            with patch.object(sys, "path", paths + sys.path):  # a new process is born with this one's
                workers.append(stack.enter_context(started(starts, patience)))
        versions = [each[layers[0]].ask("version") for each in workers]
        for layer in layers:
            for tokens in TOKENS:
                cells[layer, tokens] = microseconds([each[layer] for each in workers], tokens)
                print(f"{layer:<20}{tokens:>6}", *(f"{us:>9.1f}" for us in cells[layer, tokens]))
    return versions, cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path, help="each holds a version's `triton` package")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=LAYERS, metavar="LAYER", help="%(choices)s")
    parser.add_argument("--patience", type=float, default=1200, help="seconds for each version to compile")
    args, cells = parser.parse_args(), Cells()
    if missing := [folder for folder in args.folders if not (folder / "triton").is_dir()]:
        parser.error(f"folders: expected a package named triton in {missing[0]}")
    begin()
    together = max(1, _MOST_PROCESSES // (1 + len(args.folders)))
    for first in range(0, len(args.layers), together):
        versions, more = measure(args.layers[first : first + together], args.folders, args.patience)
        cells |= more
    for index, version in enumerate(versions[1:], 1):
        ratios = {cell: times[index] / times[0] for cell, times in cells.items()}
        rows = [(layer, *(f"{ratios[layer, tokens]:.2f}" for tokens in TOKENS)) for layer in args.layers]
        print(f"\nTriton {version} over {versions[0]}: geometric mean {geometric_mean(ratios.values()):.3f}\n")
        print(markdown(("T =", *TOKENS), "<" + ">" * len(TOKENS), rows))
    sys.exit(any(math.isnan(us) for times in cells.values() for us in times))


if __name__ == "__main__":
    main()
