"""What a download or a copy that went wrong does to a file."""

import re

import pytest

FAULTS = ("missing", "dangling", "empty", "truncated", "header-only", "zeroed", "lfs", "web-page")


def reports_damage(path, fault):
    """Damages the file. Inside, an error must name it and the cause."""
    whole, broken = path.read_bytes(), "not valid JSON" if path.suffix == ".json" else "truncated or damaged"
    contents, cause = {
        "missing": (None, "no such file"),
        "dangling": (None, "no such file; it is a link to gone"),
        "empty": (b"", "the file is empty"),
        "truncated": (whole[:-9], broken),
        "header-only": (whole[:20], broken),
        "zeroed": (bytes(len(whole)), "damaged, with zeros"),
        "lfs": (b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        "web-page": (b"\n<!DOCTYPE html>\n<title>Sign in</title>", "a web page"),
    }[fault]
    path.unlink()
    if fault == "dangling":
        path.symlink_to("gone")
    elif contents is not None:
        path.write_bytes(contents)
    return pytest.raises(FileNotFoundError if contents is None else ValueError, match=re.escape(f"{path}: {cause}"))
