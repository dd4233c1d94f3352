"""What the plugins for vLLM and SGLang do without their engines."""

import logging
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from turnout.integrations.serving.plugin import Engine

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("engine", "group", "tested"),
    [("vllm", "vllm.general_plugins", "0.35.1"), ("sglang", "sglang.srt.plugins", "1.0.1")],
)
def test_the_entry_point_touches_its_engine_only_when_switched_on(engine, group, tested, monkeypatch, caplog):
    register, switch = resolve_name(PROJECT["entry-points"][group]["turnout"]), f"TURNOUT_{engine.upper()}"
    hollow = SimpleNamespace(__version__=tested)
    monkeypatch.setitem(sys.modules, engine, hollow)
    monkeypatch.setitem(sys.modules, "vllm.logger", SimpleNamespace(init_logger=logging.getLogger))
    monkeypatch.delenv(switch, raising=False)
    register()
    for setting, error, message in (
        ("yes", ValueError, f"{switch}: expected one of '0', '1', got 'yes'"),
        ("1", ImportError, engine),  # on a tested release, the installation is broken
    ):
        monkeypatch.setenv(switch, setting)
        with pytest.raises(error, match=message):
            register()
    assert not caplog.messages
    hollow.__version__ = "9.0.0"
    register()
    sys.modules[register.__module__]._install.cache_clear()
    assert "this is 9.0.0. Every layer stays with" in caplog.text


def test_a_layer_that_lacks_an_attribute_stays_only_on_an_untested_release(caplog):
    tested, untested = (Engine("vLLM", version, ("0.35",), logging.getLogger()) for version in ("0.35.0", "0.350.0"))
    with pytest.raises(AttributeError):
        tested.choose("experts", lambda: object().block)
    assert untested.choose("experts", lambda: object().block) is None
    assert caplog.messages == ["experts stays with vLLM: 'object' object has no attribute 'block'"]
