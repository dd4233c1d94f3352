"""The files that commands write."""

from pathlib import Path


def check_output(path: Path, *, overwrite: bool) -> None:
    """Called before the work, so that no work is lost."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists; name another file, or pass --force to replace it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path.parent}: no such folder")


def write_output(path: Path, content: bytes, *, overwrite: bool) -> None:
    with path.open("wb" if overwrite else "xb") as file:
        file.write(content)
