"""Rules of docs/architecture.md that no import contract can hold."""

import ast
from collections import defaultdict
from fnmatch import fnmatch
from pathlib import Path

import turnout
from turnout.formats import FORMATS
from turnout.routing import SCORES

SOURCE = Path(turnout.__file__).parent
TREES = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}


def files_by(found_in):
    files = defaultdict(set)
    for file, tree in TREES.items():
        for node in ast.walk(tree):
            for name in found_in(node):
                files[name].add(file)
    return files


def files_naming(words):
    found = files_by(lambda node: [node.value] if isinstance(node, ast.Constant) and node.value in words else [])
    return set().union(*found.values())


def test_only_tables_name_a_format():
    tables = "formats/__init__.py", "backends/*/__init__.py", "cli/presets.py"
    others = [file for file in files_naming(FORMATS) if not any(fnmatch(file, each) for each in tables)]
    owners = [Path(file).parts[: 1 if file.startswith("checkpoints") else 2] for file in others]
    assert all(owner[0] in ("checkpoints", "compat", "integrations") for owner in owners), others
    assert len(set(owners)) == len(owners), sorted(others)


def test_a_score_is_written_once_for_each_backend():
    written = {
        file for file in files_naming(set(SCORES) - {"softmax", "sigmoid"}) if not file.startswith(("cli", "check"))
    }
    assert written == {"routing.py", "reference.py", "backends/torch/scores.py", "backends/common/scores.py"}


def test_no_two_classes_share_a_name():
    classes = files_by(lambda node: [node.name.lstrip("_")] if isinstance(node, ast.ClassDef) else [])
    assert {name: files for name, files in classes.items() if len(files) > 1} == {}


def private_names(node):
    if isinstance(node, ast.ImportFrom) and not node.level:
        names = [*node.module.split("."), *(each.name for each in node.names)]
    elif isinstance(node, ast.Import):
        names = [part for each in node.names for part in each.name.split(".")]
    else:
        names = [node.attr] if isinstance(node, ast.Attribute) else []
    return [name for name in names if name.startswith("_") and not name.endswith("__")]


def own_names(node):
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    is_set_on_self = (
        isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    )
    return [node.attr] if is_set_on_self else []


def test_each_private_api_is_used_in_one_module():
    # NamedTuple's are documented, and torch._C only holds private functions.
    public = {"_replace", "_asdict", "_fields", "_make", "_C", *files_by(own_names)}
    used = files_by(private_names)
    assert used and {name: files for name, files in used.items() if len(files) > 1 and name not in public} == {}
