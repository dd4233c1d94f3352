"""The manual's examples run, and it leaves nothing public out."""

import re
from pathlib import Path

import huggingface_hub
import pytest
from tiny_models import build

import turnout
from turnout.checkpoints.architectures import ARCHITECTURES

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run(page, tmp_path, monkeypatch):
    if page == "checkpoints.md":  # a tiny Granite stands in for the download
        build("granitemoe", num_hidden_layers=13).save_pretrained(tmp_path)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, file, revision: tmp_path / file)
    if page == "transformers.md":
        build("granitemoe").save_pretrained(tmp_path / "ibm-granite/granite-3.1-1b-a400m-instruct")
        monkeypatch.chdir(tmp_path)
    names = {}
    for example in EXAMPLE.findall(PAGES[page]):
        exec(compile(example, page, "exec"), names)


def test_every_public_name_and_architecture_is_documented():
    code = " ".join(re.findall(r"`+([^`]+)`+", "\n".join(PAGES.values())))
    assert {*turnout.__all__, *ARCHITECTURES} <= set(re.findall(r"\w+", code))
