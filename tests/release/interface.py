"""The public names and commands of whichever Turnout is imported, as plain data."""

import dataclasses
import importlib
import inspect
import re
from typing import Literal, get_args, get_origin, get_type_hints

import typer
from typer.testing import CliRunner

from turnout.cli import app

MODULES = (
    "turnout",
    "turnout.compat.flashinfer",
    "turnout.compat.triton_kernels",
    "turnout.compat.vllm",
    "turnout.integrations.transformers",
    "turnout.integrations.vllm",
    "turnout.nn",
    "turnout.parallel",
    "turnout.reference",
    "turnout.testing",
)


def public_names():
    """Each as "module:name"."""
    modules = map(importlib.import_module, MODULES)
    return [f"{m.__name__}:{name}" for m in modules for name in m.__all__ if not inspect.ismodule(getattr(m, name))]


def parameters_of(function):
    """Each as "KIND name", or "KIND name=default"."""
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def fields_of(kind):
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return list(getattr(kind, "_fields", ()))


def describe(value):
    described = {"parameters": parameters_of(value)}
    if not inspect.isclass(value):
        return described
    ours = (base for base in value.__mro__ if base.__module__.startswith("turnout"))
    members = {name: member for base in ours for name, member in vars(base).items()}
    names = sorted(name for name in members if not name.startswith("_") or name == "__call__")
    return described | {
        "is_dataclass": dataclasses.is_dataclass(value),
        "fields": fields_of(value),
        "properties": [name for name in names if isinstance(members[name], property)],
        "methods": {
            name: parameters_of(getattr(value, name))
            for name in names
            if inspect.isfunction(members[name]) or isinstance(members[name], classmethod)
        },
    }


def commands():
    """Each command's arguments by their position, and its options by their flags."""
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        described[name] = {
            str(arguments.index(each)) if each in arguments else flag: {
                "required": each.required,
                "default": None if each.default is None else str(each.default),
                "is_flag": getattr(each, "is_flag", False),
                "choices": _choices(get_type_hints(inspect.unwrap(command.callback))[each.name]),
            }
            for each in command.params
            for flag in each.opts
        }
    return described


def _choices(hint):
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return [choice for part in get_args(hint) for choice in _choices(part)]


def presets():
    table = CliRunner().invoke(app, ["presets"], env={"COLUMNS": "200"}).output
    return re.findall(r"^\W*([a-z]\w*-[\w.-]+)", table, re.MULTILINE)
