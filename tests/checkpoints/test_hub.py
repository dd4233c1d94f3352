"""Loading by a hub id, through the real client. Its requests are answered in this process."""

import hashlib
import json

import huggingface_hub
import pytest
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory

import turnout
from support.stored import INDEX
from support.tiny_models import LAYER, assert_same_block, build

MODEL, COMMIT = "someone/tiny", "1" * 40


class Hub:
    def __init__(self, folder):
        self.folder, self.commit, self.status, self.asked = folder, COMMIT, None, []
        self.says_why = {"X-Error-Code": "EntryNotFound"}

    def answer(self, request):
        revision, file = request.url.path.split("/")[-2:]
        if "/resolve/" not in request.url.path:
            return httpx.Response(404)
        self.asked.append((revision, file))
        headers = {"X-Repo-Commit": self.commit}
        if self.status:
            return httpx.Response(self.status)
        if not (self.folder / file).exists():
            return httpx.Response(404, headers=headers | self.says_why)
        content = (self.folder / file).read_bytes()
        return httpx.Response(200, headers=headers | {"ETag": hashlib.sha1(content).hexdigest()}, content=content)


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    hub = Hub(saved[0])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    as_a_new_process(monkeypatch)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(hub.answer)))
    yield hub
    huggingface_hub.set_client_factory(default_client_factory)


def as_a_new_process(monkeypatch):
    monkeypatch.setattr("turnout.checkpoints.hub._resolved", set())


def test_downloads_only_the_layers_shards_from_one_commit(saved, hub):
    assert_same_block(turnout.load_experts(MODEL, LAYER, revision="v2"), saved[1])
    files = json.loads((saved[0] / INDEX).read_text())["weight_map"]
    needed = {file for name, file in files.items() if f"layers.{LAYER}.mlp." in name}
    assert {file for _, file in hub.asked if "-of-" in file} == needed < set(files.values())
    assert all(revision == ("v2" if file == "config.json" else COMMIT) for revision, file in hub.asked)


def test_a_mirror_need_not_say_what_is_missing(saved, hub):
    hub.says_why = {}
    assert_same_block(turnout.load_experts(MODEL, LAYER), saved[1])


def test_a_cached_model_is_asked_for_once(saved, hub, monkeypatch):
    for path in saved[0].iterdir():  # as `hf download` leaves the cache, with no record of what does not exist
        huggingface_hub.hf_hub_download(MODEL, path.name)
    for status in (None, 503):
        as_a_new_process(monkeypatch)
        hub.asked, hub.status = [], status
        for layer in (1, 2, 1):
            assert_same_block(turnout.load_experts(MODEL, layer), saved[1], layer)
        assert hub.asked == [("main", "config.json")]


def test_a_new_process_sees_a_new_commit(hub, tmp_path, monkeypatch):
    turnout.load_experts(MODEL, LAYER)
    hub.folder, hub.commit, newer = tmp_path / "newer", "2" * 40, build("mixtral")
    newer.save_pretrained(hub.folder)
    as_a_new_process(monkeypatch)
    assert_same_block(turnout.load_experts(MODEL, LAYER), newer)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_denial_is_not_called_a_connection_failure(hub, status, file):
    if file != "config.json":  # as for a gated model, whose config anyone may read
        huggingface_hub.hf_hub_download(MODEL, "config.json")
    hub.status = status
    with pytest.raises(
        FileNotFoundError, match=f"did not give {file} .access was denied with status {status}"
    ) as caught:
        turnout.load_experts(MODEL, LAYER)
    assert "connection" not in str(caught.value).lower()


def test_a_missing_file_and_a_bad_name(hub, tmp_path):
    hub.folder = tmp_path
    with pytest.raises(FileNotFoundError, match=rf"{MODEL}: not a folder, .* did not give config\.json \(no such file"):
        turnout.load_experts(MODEL, LAYER)
    with pytest.raises(FileNotFoundError, match="someone/two words: not a folder"):
        turnout.load_experts("someone/two words", LAYER)
