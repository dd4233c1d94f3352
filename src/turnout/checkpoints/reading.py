"""Opening one JSON or safetensors file. What is wrong with it is reported with its path and the cause."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from .writing import UNFINISHED

_STAND_INS = {
    b"version https://git-lfs": "a Git LFS pointer in place of the file; run `git lfs pull`",
    b"<!doctype html": "a web page in place of the file; download it again",
    b"<html": "a web page in place of the file; download it again",
    bytes(16): "damaged, with zeros in place of its contents",
    UNFINISHED.lower(): "a save to this folder was interrupted, so its files do not belong together; save it again",
}


def read_json(path: Path) -> Any:
    try:
        return json.loads(existing(path).read_bytes(), parse_float=_number)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: {_diagnose(path) or f'not Unicode text; save it as UTF-8 ({error})'}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path}: {_diagnose(path) or f'not valid JSON ({error})'}") from error


def _number(text: str) -> int | float:
    """JSON has one kind of number, so tools write 2 and 2.0 for each other."""
    value = float(text)
    return int(value) if value.is_integer() else value


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """An error that is raised inside is about this file's contents, and gains its path."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from error


def open_tensors(path: Path) -> Any:
    cause = _diagnose(existing(path))  # first, as safetensors reports a file that it may not read as missing
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        cause = cause or f"truncated or damaged, at {path.stat().st_size} bytes ({error})"
        raise ValueError(f"{path}: {cause}") from error


def existing(path: Path) -> Path:
    if not path.is_file():
        link = f"; it is a link to {path.readlink()}" if path.is_symlink() else ""
        raise FileNotFoundError(f"{path}: no such file{link}")
    return path


def _diagnose(path: Path) -> str | None:
    """What a download or a save that went wrong leaves behind."""
    with path.open("rb") as file:
        start = file.read(128).lower()
    if not start:
        return "the file is empty"
    return next((cause for mark, cause in _STAND_INS.items() if start.lstrip().startswith(mark)), None)
