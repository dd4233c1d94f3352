"""Writing files so that a failure, at any point, cannot leave something that passes for a whole result."""

import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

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
