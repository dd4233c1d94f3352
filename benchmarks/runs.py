"""The file that holds a run of compare.py: its facts as `# name: value` lines, then CSV with a row for each timing."""

import csv
import math
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec

OURS = "turnout"
WORST_ERROR = 1.05  # Turnout's mean error, over that of the least accurate peer


class Facts(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    gpu: str
    commit: str
    versions: str
    grid: str
    skew: float = 0.0
    as_sm: int | None = None
    backend: str | None = None
    note: str = ""


class Timing(msgspec.Struct, frozen=True):
    layer: str
    tokens: int
    contender: str
    us: float | None = None  # None if it raised, or was wrong
    error: float | None = None  # the mean of its rows'


class Cell(NamedTuple):
    layer: str
    tokens: int
    peer: str | None  # the fastest
    lead: float  # NaN where the cell is void


class Run(NamedTuple):
    facts: Facts
    timings: list[Timing]

    def cells(self) -> list[Cell]:
        return [_cell(list(each)) for _, each in groupby(self.timings, lambda timing: (timing.layer, timing.tokens))]


def _cell(timings: list[Timing]) -> Cell:
    right = {each.contender: each for each in timings if each.us is not None}
    ours, fastest = right.pop(OURS, None), min(right.values(), key=lambda each: each.us, default=None)
    lead = math.nan
    if ours and fastest and (ours.error is None or ours.error <= WORST_ERROR * max(p.error for p in right.values())):
        lead = round(fastest.us / ours.us, 3)
    return Cell(timings[0].layer, timings[0].tokens, fastest and fastest.contender, lead)


def write_facts(file: TextIO, facts: Facts) -> None:
    file.writelines(f"# {name}: {value}\n" for name, value in msgspec.to_builtins(facts).items())
    print(*Timing.__struct_fields__, sep=",", file=file, flush=True)


def write_timings(file: TextIO, timings: Iterable[Timing]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(msgspec.structs.astuple, timings))
    file.flush()


def read(path: Path) -> Run:
    lines = path.read_text(encoding="utf-8").splitlines()
    facts = dict(map(str.strip, line[1:].split(":", 1)) for line in lines if line.startswith("#"))
    rows = list(csv.DictReader(line for line in lines if not line.startswith("#")))
    filled = [{name: value for name, value in each.items() if value} for each in (facts, *rows)]
    return Run(msgspec.convert(filled[0], Facts, strict=False), msgspec.convert(filled[1:], list[Timing], strict=False))
