"""Whatever is overwritten is afterwards the old, the new, or refused with that cause."""

import copy
import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from turnout import Router
from turnout.cli.outputs import write_output
from turnout.nn import MoE, add_lora, load_lora, peft_format, save_lora

FILES = ["adapter_config.json", "adapter_model.safetensors"]
BASE = MoE(32, 32, 4, Router(2))


def tuned(alpha):
    layer = copy.deepcopy(BASE)
    add_lora(layer, 2, alpha=alpha)
    for factors in layer.experts.adapter.values():
        factors.b.data.normal_()
    return layer


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(patch, step):
    """Ctrl-C comes right after the call to the file system that has this number."""
    calls = itertools.count()

    def wrap(real):
        def call(*arguments, **options):
            result = real(*arguments, **options)
            if next(calls) == step:
                raise KeyboardInterrupt
            return result

        return call

    for owner, name in ((os, "replace"), (Path, "write_bytes"), (Path, "write_text"), (peft_format, "save_file")):
        patch.setattr(owner, name, wrap(getattr(owner, name)))


def test_an_interrupted_save_never_mixes_two_adapters(tmp_path):
    old, new = tuned(4), tuned(16)
    save_lora(old, tmp_path / "old")
    save_lora(new, tmp_path / "new")
    outcomes = []
    for step in range(6):
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, step)
            save_lora(new, folder, overwrite=True)
        assert sorted(contents(folder)) == FILES
        outcomes.append(next((name for name in ("old", "new") if contents(folder) == contents(tmp_path / name)), None))
        if outcomes[-1] is None:
            with pytest.raises(ValueError, match=r"adapter_config\.json: a save to this folder was interrupted"):
                load_lora(copy.deepcopy(BASE), folder)
            with pytest.raises(json.JSONDecodeError):
                peft.PeftModel.from_pretrained(copy.deepcopy(BASE), folder)
    assert outcomes == ["old", "old", "old", None, None, "new"]


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_files_that_an_adapter_links_to_are_kept(tmp_path, link):
    save_lora(tuned(4), tmp_path / "backup")
    before = contents(tmp_path / "backup")
    shutil.copytree(tmp_path / "backup", tmp_path / "adapter", copy_function=link)
    save_lora(tuned(16), tmp_path / "adapter", overwrite=True)
    assert contents(tmp_path / "backup") == before
    assert json.loads((tmp_path / "adapter" / FILES[0]).read_text())["lora_alpha"] == 16
    old, new = (load_file(tmp_path / name / FILES[1]) for name in ("backup", "adapter"))
    assert not any(torch.equal(old[key], new[key]) for key in old)


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_permissions_follow_the_umask_and_a_private_adapter_stays_private(tmp_path, umask):
    def modes():
        return {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}

    before = os.umask(umask)
    try:
        save_lora(tuned(4), tmp_path)
        assert modes() == {0o666 & ~umask}
        for name in FILES:
            (tmp_path / name).chmod(0o600)
        save_lora(tuned(4), tmp_path, overwrite=True)
        assert modes() == {0o600}
    finally:
        os.umask(before)


def test_a_commands_file_is_the_old_or_the_new(tmp_path):
    path, backup = tmp_path / "out.json", tmp_path / "backup"
    path.write_bytes(b"old")
    os.link(path, backup)
    for step, expected in enumerate([b"old", b"old", b"new"]):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, step)
            write_output(path, b"new", overwrite=True)
        assert contents(tmp_path) == {"out.json": expected, "backup": b"old"}


def test_a_command_writes_through_a_link_and_into_a_pipe(tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("target")
    with pytest.raises(FileExistsError):
        write_output(link, b"new", overwrite=False)
    write_output(link, b"new", overwrite=True)
    assert link.is_symlink() and (tmp_path / "target").read_bytes() == b"new"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(pipe, b"new", overwrite=True)
        assert reader.read() == b"new" and pipe.is_fifo()
