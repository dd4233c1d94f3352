"""A checkpoint's files, in a folder or on the Hugging Face Hub. Each is fetched and opened when first needed."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from ..errors import bad_type, bad_value
from .reading import existing, json_fields, open_tensors

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise bad_type("source", "a folder or a hub id", type(source).__name__)
        self.source = os.fspath(source)
        self._folder = _folder_of(source)
        self._revision = revision
        self._opened: dict[str, Any] = {}
        if self._folder is not None and revision is not None:
            raise bad_value("revision", "None for a folder", repr(revision))
        self.config_path = self._fetch(CONFIG)
        if self._folder is None:
            self._revision = self.config_path.parent.name  # the commit, so that all files are of one version

    def locate_tensors(self) -> tuple[Path, dict[str, str]]:
        """The file that lists the tensors, and the name of the file that holds each."""
        try:
            return self._fetch(SINGLE), dict.fromkeys(self._open(SINGLE).keys(), SINGLE)
        except FileNotFoundError as no_single:
            try:
                path = self._fetch(INDEX)
            except FileNotFoundError as no_index:
                raise FileNotFoundError(f"found no safetensors weights. {no_single}. {no_index}") from no_index
        with json_fields(path) as index:
            files = index.get("weight_map", dict)
            for name, file in files.items():
                if not isinstance(file, str) or not file:
                    raise bad_value(f"weight_map: {name}", "a file name", repr(file))
        return path, files

    def read(self, file: str, name: str) -> torch.Tensor:
        """The result may be a view of the file."""
        try:
            return self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{self._fetch(file)}: cannot read {name} ({error})") from error

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            self._opened[file] = open_tensors(self._fetch(file))
        return self._opened[file]

    def _fetch(self, file: str) -> Path:
        if self._folder is None:
            return _download(self.source, file, self._revision)
        return existing(self._folder / file)


def _folder_of(source: str | os.PathLike[str]) -> Path | None:
    """None for a hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise NotADirectoryError(f"{path}: expected the folder that holds {CONFIG}, got a file")
    if isinstance(source, str) and source.count("/") == 1 and source[0].isalnum():
        return None
    raise FileNotFoundError(f"{path}: no such folder")


def _download(repository: str, file: str, revision: str | None) -> Path:
    import huggingface_hub as hub  # slow to import, and a folder does not need it

    try:
        return Path(hub.hf_hub_download(repository, file, revision=revision))
    except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
        raise FileNotFoundError(f"{repository}: not a folder, and the hub did not give {file} ({error})") from error
