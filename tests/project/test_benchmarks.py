"""The page of figures follows from the benchmarks' results, and a run's file means what it should."""

import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BENCHMARKS, PAGE = ROOT / "benchmarks", (ROOT / "docs/performance.md").read_text(encoding="utf-8")

with pytest.MonkeyPatch.context() as path:
    path.syspath_prepend(BENCHMARKS)
    import report
    import runs


def write(path, *timings, **facts):
    facts = runs.Facts(**{"gpu": "NVIDIA H200", "commit": "1234567", "versions": "torch 2.11", "grid": "main"} | facts)
    run = runs.Run(facts, [runs.Timing("qwen3-30b", *timing) for timing in timings])
    with path.open("w") as file:
        runs.write_facts(file, run.facts)
        runs.write_timings(file, run.timings)
    return run


def test_the_page_has_the_results_tables():
    assert report.updated(PAGE, report.read_tables(report.RESULTS)) == PAGE, "run benchmarks/report.py"


def test_the_page_names_scripts_that_exist():
    names = set(re.findall(r"\b[a-z_]+\.py\b", PAGE))
    assert names and names <= {path.name for path in BENCHMARKS.iterdir()}


def test_a_run_reads_as_it_was_written(tmp_path):
    timings = (1, "turnout", 20.5, 0.002), (1, "marlin", None, math.inf), (1, "sonic")
    run = write(tmp_path / "run.csv", *timings, skew=0.5, as_sm=86, backend="triton", note="a: b, c")
    assert runs.read(tmp_path / "run.csv") == run


@pytest.mark.parametrize(
    ("ours", "lead"), [((10.0, 0.0104), "1.50"), ((10.0, 0.0106), "void"), ((None, 0.5), "void")], ids=str
)
def test_a_lead_is_over_the_fastest_peer_that_is_right_and_needs_accuracy(tmp_path, ours, lead):
    peers = (1, "slow", 30.0, 0.01), (1, "fast", 15.0, 0.005), (1, "wrong", None, 0.9)
    run = write(tmp_path / "run.csv", (1, "turnout", *ours), *peers, (8, "turnout", 2.0, 0.01), (8, "slow", 3.0, 0.01))
    assert report.mean_lead(run.cells()) == lead
    assert "left out:" in (caption := report.caption(*report.read_tables(tmp_path))) and "wrong on qwen3-30b" in caption


def test_files_make_one_table_only_if_they_measure_the_same(tmp_path):
    write(tmp_path / "a.csv", (1, "turnout", 10.0), (1, "marlin", 20.0), (8, "turnout", 10.0), (8, "marlin", 11.0))
    write(tmp_path / "b.csv", (1, "turnout", 10.0), (1, "sonic", 9.0), (8, "turnout", 10.0), (8, "sonic", 30.0))
    others = {"gpu": "NVIDIA H100", "commit": "7654321", "skew": 0.5, "as_sm": 86, "backend": "triton", "grid": "other"}
    for name, value in others.items():
        write(tmp_path / f"other-{name}.csv", (1, "turnout", 10.0), (1, "marlin", 5.0), **{name: value})
    both, *apart = report.read_tables(tmp_path)
    assert [(cell.peer, cell.lead) for cell in both.cells] == [("sonic", 0.9), ("marlin", 1.1)]
    assert len(apart) == len(others) and "| Main grid, SM86's PTX on H200 |" in report.updated(PAGE, apart)
    assert len(report.plot([both, *apart]).legends[0].texts) == 4


def test_a_run_must_name_its_commit(tmp_path):
    write(tmp_path / "run.csv", (1, "turnout", 10.0), commit="")
    with pytest.raises(ValueError, match=r"run\.csv.*commit"):
        report.read_tables(tmp_path)


@pytest.mark.slow
def test_the_scripts_import():
    """They reach into the package, and otherwise run only on a GPU."""
    needs_vllm = "drop_ins"
    names = ", ".join(path.stem for path in BENCHMARKS.glob("*.py") if path.stem != needs_vllm)
    code = f"import sys; sys.path[:0] = {[str(BENCHMARKS), str(ROOT / 'tests')]}; import {names}"
    subprocess.run([sys.executable, "-c", code], check=True)
