"""An exported solution, loaded as FlashInfer-Bench loads it: unpacked into a package of the harness's naming."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from support.flashinfer_bench_problem import answer, make_tensors, make_weights
from turnout.cli import app
from turnout.testing import assert_rows_close

PROGRAM = """
import importlib, inspect, sys, torch

beside, device = sys.argv[1] == "beside", sys.argv[2]
if beside:
    from turnout.compat import flashinfer
else:  # as if none of these were installed
    sys.modules |= dict.fromkeys(["turnout", "safetensors", "huggingface_hub", "typer", "rich", "matplotlib"])
from bundle.main import run

assert len(inspect.signature(run).parameters) == 11
for backend in ("gluon.hopper", "triton"):
    importlib.import_module(f"bundle.turnout.backends.{backend}")
tensors = torch.load("tensors.pt", map_location=device)
output = torch.full(tensors[2].shape, torch.nan, dtype=torch.bfloat16, device=device)
run(*tensors, 64, 2.5, output)
torch.save(output.cpu(), "output.pt")

if beside:
    tensors[0].requires_grad_()  # so that each copy goes through its own torch.library op
    for layer in (flashinfer, sys.modules["bundle.turnout.compat.flashinfer"]):
        assert torch.equal(layer.run(*tensors, 64, 2.5, precision="high"), output)
    assert torch.ops.turnout.layer.default is not torch.ops.bundle_turnout.layer.default
"""


def export(folder, *options):
    result = CliRunner().invoke(app, ["export-solution", str(folder / "solution.json"), *options])
    assert result.exit_code == 0, result.output
    return json.loads((folder / "solution.json").read_text())


@pytest.mark.parametrize(
    ("company", "device"), [("alone", "cpu"), ("beside", "cpu"), pytest.param("alone", "cuda", marks=pytest.mark.gpu)]
)
def test_its_sources_run(tmp_path, company, device):
    for source in export(tmp_path, "--precision", "high")["sources"]:
        path = tmp_path / "bundle" / source["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source["content"], encoding="utf-8")
    torch.manual_seed(0)
    tensors = make_tensors(24, make_weights(256, 128))
    tensors["routing_bias"] *= 0.1
    torch.save(list(tensors.values()), tmp_path / "tensors.pt")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = str(Path(sys.modules["turnout"].__file__).parents[1])
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    subprocess.run([sys.executable, "-c", PROGRAM, company, device], cwd=tmp_path, env=environment, check=True)
    assert_rows_close(torch.load(tmp_path / "output.pt"), answer(tensors, 64, 2.5))


@pytest.mark.parametrize(("options", "precision"), [((), "fast"), (("--precision", "high"), "high")])
def test_it_has_the_published_form(tmp_path, options, precision):
    solution = export(tmp_path, "--author", "me", *options)
    sources = {source["path"]: source["content"] for source in solution["sources"]}
    assert (solution["name"], solution["author"]) == (f"turnout_{precision}", "me")
    assert solution["spec"]["entry_point"] == "main.py::run" and f"precision='{precision}'" in sources["main.py"]
    assert len(sources) == len(solution["sources"]) and all(sources.values())
    assert not any(path.startswith(("turnout/cli", "turnout/checkpoints")) for path in sources)
