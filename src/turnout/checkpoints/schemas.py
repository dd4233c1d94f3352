"""Checking JSON against a msgspec schema. An error names the field."""

import re
from collections.abc import Collection
from typing import Any, TypeVar

import msgspec

_Schema = TypeVar("_Schema")
_PROBLEM = re.compile(r"(?:Object missing required field `(?P<missing>\w+)`|(?P<problem>.*?))(?: - at `\$(?P<at>.*)`)?")


def parse(fields: Any, schema: type[_Schema], name: str = "") -> _Schema:
    """`name` is that of the field that holds `fields`, unless they are a whole file."""
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        found = _PROBLEM.fullmatch(str(error))
        assert found is not None
        field = f"{name}{found['at'] or ''}.{found['missing'] or ''}".replace("[...]", "").strip(".")
        problem = (
            (found["problem"] or "missing").replace("`", "").replace("Expected", "expected").replace(" | ", " or ")
        )
        raise ValueError(f"{field or 'the top level'}: {problem}") from error


def check_supported(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        expected = ", ".join(sorted(map(str, choices)))
        raise ValueError(f"{name}: {value!r} is not supported; expected {'one of ' * (len(choices) > 1)}{expected}")


def compile_pattern(name: str, pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{name}: expected regular expressions, got {pattern!r} ({error.msg})") from error
