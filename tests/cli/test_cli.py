"""The `turnout` command, as a user types it."""

import json
import re

import pytest
import torch
from typer.testing import CliRunner

from support.tiny_models import build
from turnout import __version__, reference
from turnout.cli import app, measurement, presets, roofline, workload
from turnout.cli.baseline import Baseline
from turnout.testing import random_experts, row_errors

CEILINGS = roofline.Ceilings(1e9, 1e10, 2e10)


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    """Every preset keeps its format, router and activation, at a size that takes no time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("turnout.cli.timing._BUDGET", 0)
    for name, preset in presets.PRESETS.items():
        sizes = {"hidden": 128, "intermediate": 128, "experts": 16, "held": preset.held and 4}
        monkeypatch.setitem(presets.PRESETS, name, preset._replace(**sizes))


@pytest.fixture
def known_ceilings(monkeypatch):
    monkeypatch.setattr("turnout.cli.ceilings_of", lambda device: CEILINGS)


def turnout(line, status=0):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return " ".join(result.output.split())


def test_run_without_a_model():
    printed = turnout("run --device cpu")
    assert "model granite-1b, random weights" in printed and "backend torch" in printed
    assert 0 < float(re.search(r"error ([\d.]+)% in the worst of 64 rows, within", printed)[1]) < 1
    assert re.search(r"time [\d.]+ [mu]?s roofline \d+% \((memory|compute)-bound: \d+ GB/s", printed)


def test_version():
    assert turnout("--version") == f"turnout {__version__}" and re.fullmatch(r"\d+\.\d+\.\d+.*", __version__)


@pytest.mark.parametrize("command", ["run", "bench"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cpu_is_for_checking_only(command, device, known_ceilings):
    assert ("for checking only" in turnout(f"{command} --tokens 1 --device {device}")) == (device == "cpu")


@pytest.mark.parametrize(
    ("line", "precision", "limit", "rate"),
    [
        ("deepseek-v4-flash", "fast", 0.01, CEILINGS.flops),
        ("deepseek-v4-flash --precision fp8", "fp8", 0.08, CEILINGS.fp8_flops),
        ("deepseek-v4-flash-w4a8", "fp8", 0.08, CEILINGS.fp8_flops),
        ("deepseek-v4-flash-w4a8 --precision fast", "fast", 0.01, CEILINGS.flops),
    ],
)
def test_the_precision_sets_the_limit_and_the_roofline(tmp_path, line, precision, limit, rate, known_ceilings):
    turnout(f"bench {line} --tokens 64 --device cpu --json sweep.json")
    sweep = json.loads((tmp_path / "sweep.json").read_text())
    assert (sweep["precision"], sweep["results"][0]["error_limit"]) == (precision, limit)
    assert sweep["results"][0]["roofline_seconds"] == pytest.approx(64 * 6 * 6 * 128 * 128 / rate)


@pytest.mark.parametrize(
    ("name", "block", "zero_points"),
    [("kimi-k2-int4-ep8", (1, 32), False), ("qwen3-30b-awq", (1, 128), True), ("glm-air-fp8-channel", (1, 128), False)],
)
def test_presets_share_scales_as_their_checkpoints_do(name, block, zero_points):
    down = presets.random_layer(presets.PRESETS[name], torch.device("cpu")).experts.down
    assert (down.block, down.zero_point is not None) == (block, zero_points)


@pytest.mark.parametrize("name", presets.PRESETS)
def test_every_preset_is_listed_and_runs(name, known_ceilings):
    assert name in turnout("presets").split()
    assert "within the limit" in turnout(f"run {name} --tokens 9 --device cpu")


@pytest.mark.parametrize("model_type", ["deepseek_v4", "qwen2_moe"])
def test_run_a_checkpoint(model_type, known_ceilings):
    build(model_type).save_pretrained("tiny")
    printed = turnout("run tiny --layer 0 --device cpu")
    assert "tiny, layer 0" in printed and "+ 1 shared, top 2, H 128, I 64, bfloat16" in printed


def test_a_wrong_row_fails_the_command(monkeypatch, known_ceilings):
    moe = measurement.moe
    monkeypatch.setattr(measurement, "moe", lambda **call: moe(**call).index_fill(0, torch.tensor(99), 0))
    assert "100.00% in the worst of 64 rows, OVER" in turnout("run --tokens 100 --device cpu", status=1)
    assert "over its error limit at 100 tokens" in turnout("bench --tokens 100 --device cpu", status=1)


@pytest.mark.parametrize(
    ("model", "device"), [("deepseek-v3-ep8", "cpu"), pytest.param("gpt-oss-20b", "cuda", marks=pytest.mark.gpu)]
)
def test_bench_writes_its_table_json_and_plot(tmp_path, model, device):
    printed = turnout(f"bench {model} --tokens 16,4 --device {device} --json sweep.json --plot sweep.png")
    results = json.loads((tmp_path / "sweep.json").read_text())["results"]
    assert [result["tokens"] for result in results] == [4, 16]
    for result in results:
        assert 0 < result["error"] < result["error_limit"] and result["roofline_seconds"] > 0
        assert f"{result['baseline_seconds'] / result['seconds']:.2f}x" in printed
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("command", ["bench --tokens 1 --device cpu --json", "export-solution"])
def test_a_file_is_replaced_only_by_force(tmp_path, command, known_ceilings):
    mine = tmp_path / "mine.json"
    mine.write_text("precious")
    assert "mine.json exists" in turnout(f"{command} mine.json", status=2)
    assert mine.read_text() == "precious"
    turnout(f"{command} mine.json --force")
    assert json.loads(mine.read_text())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run qwen", "MODEL: expected a folder, a hub id or a preset (granite-1b, "),
        ("run qwen3-30b --layer 1", "--layer: expected none for the preset"),
        ("run .", "--layer: say which layer"),
        ("run . --layer 1", "config.json: no such file"),
        ("run --device cuda:99", "--device: expected one that is present: cpu"),
        ("run --device cpu --backend hopper", "it needs an SM90 GPU"),
        ("run --tokens 0", "--tokens"),
        ("bench --tokens 1,x", "--tokens: expected positive whole numbers"),
        ("bench --plot sweep.txt", "--plot's file type: expected one of '.png'"),
        ("bench --plot a.svg --json a.svg", "two different files"),
        ("bench --json nowhere/sweep.json", "nowhere: no such folder"),
        ("export-solution . --force", "is a folder"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, line, message):
    assert message in turnout(line, status=2)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "model",
    [
        "deepseek-v3-ep8",
        "gpt-oss-20b",
        "qwen3-30b-awq",
        "deepseek_v4",
        "qwen2_moe",
        "gemma4_text",
        "llama4_text",
        "nemotron_h",
    ],
)
def test_the_baseline_computes_the_same_layer(model):
    if model not in presets.PRESETS:
        build(model).save_pretrained(model)
    work = workload.open_workload(model, None if model in presets.PRESETS else 0, "cpu", None)
    batch = work.batch(32)
    assert row_errors(Baseline(work.layer.experts)(batch), reference.moe(**batch)).max() < 0.02


def test_the_floor_counts_chosen_experts_once_and_only_local_routes():
    experts = random_experts(4, 128, 64)
    few = roofline.floor_of(experts, torch.tensor([[0, 1], [1, 9]]), 100, CEILINGS)
    assert few == (pytest.approx((2 * 3 * 128 * 64 * 2 + 2 * 100) / 1e9), "memory")
    many = roofline.floor_of(experts, torch.tensor([[0, 9]] * 1000), 100, CEILINGS)
    assert many == (pytest.approx(1000 * 6 * 128 * 64 / 1e10), "compute")
