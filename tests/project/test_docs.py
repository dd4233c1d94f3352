"""The manual's examples run, and it leaves nothing public out."""

import re
from pathlib import Path

import pytest

import turnout
from support.manual import EXAMPLE, run_examples
from turnout import parallel
from turnout.checkpoints.architectures import ARCHITECTURES

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if EXAMPLE.search(text)])
def test_examples_run(page, request):
    run_examples(page, PAGES[page], request)


def test_every_public_name_and_architecture_is_documented():
    code = " ".join(re.findall(r"`+([^`]+)`+", "\n".join(PAGES.values())))
    assert {*turnout.__all__, *turnout.nn.__all__, *parallel.__all__, *ARCHITECTURES} <= set(re.findall(r"\w+", code))


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_architecture_page_names_files_that_exist():
    files = re.findall(r"`([\w/]+\.py)`", PAGES["architecture.md"])
    assert (
        files
        and [file for file in files if not any((top / file).exists() for top in (ROOT, ROOT / "src/turnout"))] == []
    )
