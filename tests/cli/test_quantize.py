"""`turnout quantize` as a command. Who reads its result is tested with the transformers plugin."""

import re
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import turnout
from support.tiny_models import build
from turnout.checkpoints import shards
from turnout.cli import app


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    build("mixtral").save_pretrained(folder := tmp_path_factory.mktemp("source"), max_shard_size="100KB")
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja"):
        (folder / name).write_text(name)
    return folder


def quantize(source, dest, *options):
    return CliRunner().invoke(app, ["quantize", str(source), str(dest), "--format", "mxfp4", *options])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_reports_errors_and_sizes_and_copies_the_tokenizer(source, tmp_path):
    result = quantize(source, tmp_path)
    errors = re.findall(r"layer +\d +rounding error +([\d.]+)% +196.6 kB to 52.2 kB", result.output)
    assert result.exit_code == 0 and len(errors) == 2 and "saves 288.8 kB" in result.output, result.output
    for layer, error in enumerate(errors):
        before, after = (
            torch.cat([turnout.dequantize(each).double().flatten() for each in (experts.gate_up, experts.down)])
            for experts in (turnout.load_experts(folder, layer).experts for folder in (source, tmp_path))
        )
        assert float(error) == pytest.approx(100 * float((after - before).norm() / before.norm()), abs=0.006)
    for name in ("tokenizer.json", "tokenizer.model", "chat_template.jinja", "generation_config.json"):
        assert contents(tmp_path)[name] == contents(source)[name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format", "int8"], "format: expected one of"),
        (["--block", "32"], "--block: expected"),
        (["--block", "1x32"], "cannot be stored as mxfp4"),
        (["--zero-point"], "cannot be stored as mxfp4"),
    ],
)
def test_bad_options_write_nothing(source, tmp_path, options, message):
    result = quantize(source, tmp_path / "dest", *options)
    assert result.exit_code == 2 and message in result.output and not contents(tmp_path), result.output


def test_nothing_is_overwritten(source):
    before = contents(source)
    for dest in (source, source / "config.json"):
        result = quantize(source, dest)
        assert result.exit_code == 2 and "is not an empty folder" in result.output
    assert contents(source) == before


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError("No space left on device")])
def test_no_half_written_folder_loads(source, tmp_path, monkeypatch, failure):
    def fail_at_the_second(*args, save=shards.save_file):
        save(*args)
        monkeypatch.setattr(shards, "save_file", fail)

    def fail(*args):
        shutil.copytree(tmp_path / "dest", tmp_path / "killed")  # what would be left with no chance to clean up
        raise failure

    monkeypatch.setattr(shards, "save_file", fail_at_the_second)
    assert quantize(source, tmp_path / "dest").exit_code != 0 and not (tmp_path / "dest").exists()
    with pytest.raises(FileNotFoundError):
        turnout.load_experts(tmp_path / "killed", 0)
    assert "it holds an unfinished result" in quantize(source, tmp_path / "killed").output


PEAK = """
import atexit, pathlib, turnout.cli
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
turnout.cli.main()
"""


@pytest.mark.slow
def test_ten_times_the_layers_take_the_same_memory(tmp_path):
    """The larger source has 250 MB, which is several times the margin."""
    peaks = []
    for layers in (2, 20):
        build("mixtral", num_hidden_layers=layers, intermediate_size=4096).save_pretrained(tmp_path / f"in{layers}")
        arguments = tmp_path / f"in{layers}", tmp_path / f"out{layers}", "--format", "fp8_block", "--device", "cpu"
        output = subprocess.check_output([sys.executable, "-c", PEAK, "quantize", *arguments], text=True)
        peaks.append(int(re.search(r"VmHWM:\s*(\d+) kB", output)[1]))
    assert peaks[1] < 1.1 * peaks[0], peaks
