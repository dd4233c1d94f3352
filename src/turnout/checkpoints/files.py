"""A checkpoint's files, in a folder or on the Hugging Face Hub. Each is fetched and opened when first needed."""

import os
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec
import torch
from safetensors import SafetensorError

from ..errors import bad_type, bad_value
from .config import read_config
from .quantization import ProducerConfig, read_quantization
from .reading import existing, naming, open_tensors, read_json
from .schemas import parse

CONFIG, SINGLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
_WEIGHTS = ("safetensors", "bin", "pt", "pth", "ckpt", "gguf", "h5", "msgpack", "onnx", "index.json")


class _Index(msgspec.Struct):
    weight_map: dict[str, Annotated[str, msgspec.Meta(min_length=1)]]


class _Folder:
    def __init__(self, path: Path) -> None:
        self._path, self.first = path, existing(path / CONFIG)

    def find(self, file: str) -> Path | None:
        return self.fetch(file) if os.path.lexists(self._path / file) else None

    cached = find

    def fetch(self, file: str) -> Path:
        return existing(self._path / file)

    def folder(self, without: list[str]) -> Path:
        return self._path


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None) -> None:
        if not isinstance(source, str | os.PathLike):
            raise bad_type("source", "a folder or a hub id", type(source).__name__)
        self.source, folder = os.fspath(source), _folder_of(source)
        if folder is None:
            from .hub import HubFiles  # slow to import, and a folder does not need it

            self._files: _Folder | HubFiles = HubFiles(self.source, revision, CONFIG)
        elif revision is not None:
            raise bad_value("revision", "None for a folder", repr(revision))
        else:
            self._files = _Folder(folder)
        self._opened: dict[str, Any] = {}
        self.config_path = self._files.first
        self.config = read_config(self.config_path)

    @cached_property
    def quantization(self) -> tuple[Path, ProducerConfig | None]:
        """With the file that states it. Older exports of ModelOpt have one of their own."""
        if self.config.quantization is not None or (path := self._files.find(MODELOPT_CONFIG)) is None:
            return self.config_path, self.config.quantization
        fields = read_json(path)
        with naming(path):
            return path, read_quantization(fields)

    def locate_tensors(self) -> tuple[Path, dict[str, str]]:
        """The file that lists the tensors, and the name of the file that holds each."""
        listing = self.config.weights_file or self._usual_listing()
        path = self._files.fetch(listing)
        if not listing.endswith(".json"):
            return path, dict.fromkeys(self._open(listing).keys(), listing)
        fields = read_json(path)
        with naming(path):
            return path, parse(fields, _Index).weight_map

    def read(self, file: str, name: str) -> torch.Tensor:
        """The result may be a view of the file."""
        try:
            return self._open(file).get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"{self._files.fetch(file)}: cannot read {name} ({error})") from error

    def close(self) -> None:
        """Pages that were read count as the process's memory until their file is closed. Reading opens it again."""
        self._opened.clear()

    def other_files(self) -> dict[str, Path]:
        """Those at the top that hold no weights, such as the tokenizer's, and its chat templates."""
        without = [".*", *(f"*.{ending}" for ending in _WEIGHTS)]
        folder = self._files.folder(without)
        paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
        wanted = (path for path in paths if not path.is_dir() and not any(fnmatch(path.name, each) for each in without))
        return {path.relative_to(folder).as_posix(): existing(path) for path in sorted(wanted)}

    def _usual_listing(self) -> str:
        for look in (self._files.cached, self._files.find):  # so that a cached model needs no request
            for file in (SINGLE, INDEX):
                if look(file):
                    return file
        absent = ". ".join(f"{self.config_path.parent / file}: no such file" for file in (SINGLE, INDEX))
        raise FileNotFoundError(f"found no safetensors weights. {absent}")

    def _open(self, file: str) -> Any:
        if file not in self._opened:
            self._opened[file] = open_tensors(self._files.fetch(file))
        return self._opened[file]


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
