import pytest

from support.tiny_models import build


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder of shards, and the model that is in it."""
    folder, model = tmp_path_factory.mktemp("sharded"), build("deepseek_v3", num_hidden_layers=3)
    model.save_pretrained(folder, max_shard_size="150KB")
    return folder, model
