"""Writing files so that a failure, at any point, cannot leave something that passes for a whole result."""

import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

UNFINISHED = b"A save to this folder was interrupted, so its files do not belong together.\n"


def replace_files(folder: Path, writers: Mapping[str, Callable[[Path], object]]) -> None:
    """Puts files into `folder`, by their names. Each writer is given a path to write its file to.

    All are written aside and then renamed, so links to the old files keep them. The last file must be the one that a
    reader cannot do without, such as a config: while the others are renamed, `UNFINISHED` stands in its place.
    Without any config, a reader might go on as if the folder had never had one.

    The files get the permissions of the last one's predecessor, or else those of the umask.
    """
    *others, last = writers
    with TemporaryDirectory(prefix=".unfinished-", dir=folder) as scratch:
        note, new = Path(scratch, "note"), Path(scratch, "new")
        note.write_bytes(UNFINISHED)
        new.mkdir()
        for name, write in writers.items():
            write(new / name)
            with (new / name).open("rb+") as file:
                os.fsync(file.fileno())
            shutil.copymode(folder / last if (folder / last).is_file() else note, new / name)
        if others:
            note.replace(folder / last)
        for name in writers:
            (new / name).replace(folder / name)


def check_new_folder(folder: Path) -> None:
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        was_killed = folder.is_dir() and any(folder.glob(".unfinished-*"))
        advice = "it holds an unfinished result, so delete it" if was_killed else "name another"
        raise FileExistsError(f"{folder} exists, and is not an empty folder; {advice}")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Gives a folder to fill. If all goes well its files move to `folder`, which must be empty or absent.

    The config moves last, so that whatever is left by a process that was killed does not load.
    """
    check_new_folder(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(prefix=".unfinished-", dir=folder) as scratch:
            yield Path(scratch)
            paths = sorted(Path(scratch).iterdir(), key=lambda path: path.name == "config.json")
            for path in filter(Path.is_file, paths):
                shutil.copymode(paths[-1], path)  # safetensors makes its files private
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            for path in paths:
                path.rename(folder / path.name)
    except BaseException:
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
        raise


def write_json(path: Path, fields: Any) -> None:
    path.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
