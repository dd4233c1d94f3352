"""Runs the Python examples on a page of the manual, with what the page takes for granted."""

import re

import huggingface_hub
import torch.distributed as dist

import turnout
from support.tiny_models import HIDDEN, build
from turnout import parallel, testing

EXAMPLE = re.compile(r"^```py(?:thon)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run_examples(page, text, request):
    tmp_path, monkeypatch = map(request.getfixturevalue, ("tmp_path", "monkeypatch"))
    names = {}
    if page == "checkpoints.md":  # a tiny Granite stands in for the download
        build("granitemoe", num_hidden_layers=13).save_pretrained(tmp_path)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, file, revision: tmp_path / file)
    if page == "transformers.md":
        build("granitemoe").save_pretrained(tmp_path / "ibm-granite/granite-3.1-1b-a400m-instruct")
        monkeypatch.chdir(tmp_path)
    if page == "parallel.md":  # what a script under torchrun would have by then, for a group of one
        build("granitemoe", num_hidden_layers=13).save_pretrained(tmp_path)
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
        names = {"turnout": turnout, "parallel": parallel, "source": tmp_path, "device": "cpu", "rank": 0, "ranks": 1}
        names |= {"x": testing.random_rows(3, HIDDEN), "logits": testing.random_rows(3, 4)}
    for example in EXAMPLE.findall(text):
        exec(compile(example, page, "exec"), names)
