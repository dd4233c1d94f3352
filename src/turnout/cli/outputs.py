"""The files that commands write."""

from pathlib import Path

from ..checkpoints.writing import replace_files


def check_output(path: Path, *, overwrite: bool) -> None:
    """Called before the work, so that no work is lost."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    if (path.exists() or path.is_symlink()) and not overwrite:
        raise FileExistsError(f"{path} exists; name another file, or pass --force to replace it")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path.parent}: no such folder")


def write_output(path: Path, content: bytes, *, overwrite: bool) -> None:
    check_output(path, overwrite=overwrite)
    if path.exists() and not path.is_file():  # a pipe or a device, which must stay one
        path.write_bytes(content)
    else:
        target = path.resolve()
        replace_files(target.parent, {target.name: lambda new: new.write_bytes(content)})
