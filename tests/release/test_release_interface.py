"""Every call and command line that release 2aaa0af took still means the same, and its manual's examples run."""

import dataclasses
import json
import pkgutil
from pathlib import Path

import pytest
from release import interface

from support.manual import run_examples

RECORD = Path(__file__).parent / "record"
RELEASED = json.loads((RECORD / "interface.json").read_text(encoding="utf-8"))


def breaks(released, function):
    """The parameters that make a call which the release took fail, or mean something else."""
    today = [each.split(" ", 1) for each in interface.parameters_of(function)]
    positions = [spelling for kind, spelling in today if kind.startswith("POSITIONAL")]
    keywords = [spelling for kind, spelling in today if kind in ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")]
    found, names = [], set()
    for place, (kind, spelling) in enumerate(each.split(" ", 1) for each in released):
        names.add(spelling.partition("=")[0])
        if kind.startswith("VAR_"):
            is_kept = any(kind == other for other, _ in today)
        else:
            candidates = {*keywords} if kind == "KEYWORD_ONLY" else {*positions[place : place + 1]}
            if kind == "POSITIONAL_OR_KEYWORD":
                candidates &= {*keywords}
            is_kept = any(spelling in (each, each.partition("=")[0]) for each in candidates)  # it may gain a default
        if not is_kept:
            found.append(spelling)
    return found + sorted(each for each in {*positions, *keywords} - names if "=" not in each)


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_public_name_keeps_its_parameters_and_members(name):
    released, value = RELEASED["names"][name], pkgutil.resolve_name(name)
    assert breaks(released["parameters"], value) == []
    if "fields" in released:
        assert dataclasses.is_dataclass(value) >= released["is_dataclass"]  # the manual teaches `replace`
        assert {*released["fields"], *released["properties"]} <= {*interface.fields_of(value), *dir(value)}
        for method, parameters in released["methods"].items():
            assert breaks(parameters, getattr(value, method)) == [], method


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a=0, b=1, c=2, new=3, **more: None, []),
        (lambda b=1, a=0, *, c=2, **options: None, ["a", "b=1"]),
        (lambda a, /, b=1, *, c=2, **options: None, ["a"]),
        (lambda a, *, b=1, c=2, **options: None, ["b=1"]),
        (lambda a, b=1, *, c=20, **options: None, ["c=2"]),
        (lambda a, b, *, c=2, new, **options: None, ["b=1", "new"]),
        (lambda a, b=1, *, renamed=2: None, ["c=2", "options"]),
    ],
)
def test_planted_breaks_are_found(function, expected):
    assert breaks(interface.parameters_of(lambda a, b=1, *, c=2, **options: None), function) == expected


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_arguments_and_options(command):
    released, today = RELEASED["commands"][command], interface.commands()[command]
    for name, option in released.items():
        assert today[name] | {"choices": option["choices"]} == option, name
        assert {*today[name]["choices"]} >= {*option["choices"]}, name
    assert not any(option["required"] for name, option in today.items() if name not in released)


def test_the_presets_keep_their_names():
    assert {*interface.presets()} >= {*RELEASED["presets"]} > {"deepseek-v3-ep8", "qwen3-30b"}


@pytest.mark.parametrize("page", sorted((RECORD / "examples").iterdir()), ids=lambda page: page.name)
def test_the_releases_examples_run(page, request):
    run_examples(page.name, page.read_text(encoding="utf-8"), request)
