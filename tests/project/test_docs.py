"""The manual's examples run, and it leaves nothing public out."""

import re
from pathlib import Path

import huggingface_hub
import pytest
import torch.distributed as dist

import turnout
from support.tiny_models import HIDDEN, build
from turnout import parallel, testing
from turnout.checkpoints.architectures import ARCHITECTURES

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLE = re.compile(r"^```py(?:thon)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run(page, tmp_path, monkeypatch, request):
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
    for example in EXAMPLE.findall(PAGES[page]):
        exec(compile(example, page, "exec"), names)


def test_every_public_name_and_architecture_is_documented():
    code = " ".join(re.findall(r"`+([^`]+)`+", "\n".join(PAGES.values())))
    assert {*turnout.__all__, *turnout.nn.__all__, *parallel.__all__, *ARCHITECTURES} <= set(re.findall(r"\w+", code))


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", PAGES[page]):
        target = folder / (file or page)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target.name], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_architecture_page_names_files_that_exist():
    files = re.findall(r"`([\w/]+\.py)`", PAGES["architecture.md"])
    assert (
        files
        and [file for file in files if not any((top / file).exists() for top in (ROOT, ROOT / "src/turnout"))] == []
    )
