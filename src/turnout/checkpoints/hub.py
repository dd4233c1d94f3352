"""A model's files on the Hugging Face Hub, all of one commit."""

from pathlib import Path

import huggingface_hub as hub

_resolved: set[tuple[str, str | None]] = set()  # revisions whose newest commit this process has looked up
_DENIED = (401, 403)


class HubFiles:
    def __init__(self, repository: str, revision: str | None, first: str) -> None:
        """`first` is a file at the top that every commit has."""
        self._repository, self._revision, self._has_commit = repository, revision, False
        path = self.cached(first) if (repository, revision) in _resolved else None
        path = path or self._download(first)
        if path is None:
            raise self._error(first, "no such file")
        _resolved.add((repository, revision))
        self._revision, self._has_commit, self.first = path.parent.name, True, path

    def cached(self, file: str) -> Path | None:
        entry = hub.try_to_load_from_cache(self._repository, file, revision=self._revision)
        return Path(entry) if isinstance(entry, str) else None

    def find(self, file: str) -> Path | None:
        """None if the commit has no such file. The cache remembers that too."""
        entry = hub.try_to_load_from_cache(self._repository, file, revision=self._revision)
        return self._download(file) if entry is None else self.cached(file)

    def fetch(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise self._error(file, "no such file")
        return path

    def folder(self, without: list[str]) -> Path:
        """With every file but those that match one of the wildcards."""
        return Path(hub.snapshot_download(self._repository, revision=self._revision, ignore_patterns=without))

    def _download(self, file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(self._repository, file, revision=self._revision))
        except hub.errors.RemoteEntryNotFoundError:
            return None
        except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError, hub.errors.HFValidationError) as error:
            # With nothing cached, the client calls most answers a connection failure, and keeps them as the cause.
            answer = error.__cause__ if isinstance(error.__cause__, hub.errors.HfHubHTTPError) else error
            status = answer.response.status_code if isinstance(answer, hub.errors.HfHubHTTPError) else None
            if status == 404 and self._has_commit:  # a mirror does not say what is missing, but it can only be the file
                return None
            denial = f"access was denied with status {status}; check the name, and your token's rights. "
            raise self._error(file, f"{denial * (status in _DENIED)}{str(answer).strip()}") from error

    def _error(self, file: str, cause: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self._repository}: not a folder, and the hub did not give {file} ({cause})")
