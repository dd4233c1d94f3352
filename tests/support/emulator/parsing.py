"""PTX as a list of statements. Each register, parameter and literal becomes the number of a row in one table."""

import re
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|\.loc(?P<loc>.*)|(?P<label>[$\w]+):(?!:)|(?P<text>[^;]*);)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_TYPE = re.compile(r"pred|[bsu](8|16|32|64)|(b?f16|e4m3|e5m2|f32)(x2)?|tf32|f64")
_UNUSED_AXES = {"%ctaid.y": "0", "%ctaid.z": "0", "%nctaid.y": "1", "%nctaid.z": "1"}
_SPECIAL = "%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%laneid", "%warpid", "global_smem", "_"


class Address(NamedTuple):
    base: int
    offset: int
    corner: np.ndarray | None = None  # of a TMA box


@dataclass(slots=True)
class Statement:
    text: str
    place: str
    name: str
    modifiers: list[str]
    types: list[str]
    operands: list  # a row, an array of rows for a vector, or an Address; for a branch, a list of statements
    guard: int | None
    negated: bool


class Program:
    def __init__(self, body, inputs, files=None, first_line=1):
        self.rows, self.literals, self.statements = {}, {}, []
        self._declared, self._labels = {((), name) for name in (*_SPECIAL, *inputs)}, {}
        for text, scope, line, source in list(self._split(re.sub("//.*", "", body), first_line)):
            place = f"line {line} of the PTX" + (f", from {files[source[0]]}:{source[1]}" if source else "")
            self.statements.append(self._parse(text, scope, place))

    def row(self, name, scope=()):
        name = _UNUSED_AXES.get(name, name)
        if name[0] in "-0123456789":
            row = self.rows.setdefault(name, len(self.rows))
            self.literals[row] = _bits(name)
            return row
        return self.rows.setdefault(_innermost(name, scope, self._declared), len(self.rows))

    def _split(self, body, line):
        """Notes declarations and labels, and gives the rest. Inline assembly has scopes of its own."""
        scope, count, source, label = (), 0, None, None
        for token in _TOKEN.finditer(body):
            line += token[0].count("\n")
            if token["brace"]:
                scope = (*scope, token.start()) if token["brace"] == "{" else scope[:-1]
            elif token["loc"]:
                source = token["loc"].split()
            elif token["label"]:
                label = token["label"]
                self._labels[scope, label] = count
            elif (text := " ".join(token["text"].split())).startswith(".reg"):
                for name, number in re.findall(r"([%$\w]+)(?:<(\d+)>)?", re.sub(r"\.\w+", "", text)):
                    names = [f"{name}{each}" for each in range(int(number))] if number else [name]
                    self._declared.update((scope, each) for each in names)
            elif text.startswith(".branchtargets"):
                self._labels[scope, label] = re.findall(r"[$\w]+", text)[1:]
            elif text and not text.startswith(".pragma"):
                count += 1
                yield text, scope, line, source

    def _parse(self, text, scope, place):
        negated, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?([\w.:]+)(.*)", text).groups()
        name, *suffixes = opcode.split(".")
        words = _OPERAND.findall(rest)
        targets = [self._targets(words.pop(), scope)] if name in ("bra", "brx") else []
        operands = [self._operand(word, scope) for word in words] + targets
        modifiers, types = ([each for each in suffixes if bool(_TYPE.fullmatch(each)) == kind] for kind in (0, 1))
        return Statement(text, place, name, modifiers, types, operands, guard and self.row(guard, scope), bool(negated))

    def _targets(self, label, scope):
        found = self._labels[_innermost(label, scope, self._labels)]
        return [self._targets(each, scope)[0] for each in found] if isinstance(found, list) else [found]

    def _operand(self, word, scope):
        names = re.findall(r"[-!%$\w.]+", word)
        if word[0] == "[":
            if "{" in word:
                return Address(self.row(names[0], scope), 0, np.array([self.row(each, scope) for each in names[1:]]))
            return Address(self.row(names[0], scope), sum(int(each, 0) for each in names[1:]))
        rows = [self.row(each, scope) for each in names]
        return np.array(rows) if len(rows) > 1 else rows[0]


def parse_kernel(ptx):
    """The program, the names of its parameters, and the threads of a block."""
    entry = re.search(r"\.entry [^(]*\((.*?)\)(.*?)^\{(.*?)(?:-- End function|\Z)", ptx, re.DOTALL | re.MULTILINE)
    parameters = re.findall(r"\w+_param_\d+", entry[1])
    files = dict(re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx))
    program = Program(entry[3], parameters, files, 1 + ptx.count("\n", 0, entry.start(3)))
    return program, parameters, int(re.search(r"\.(?:req|max)ntid (\d+)", entry[2])[1])


def _innermost(name, scope, known):
    for depth in range(len(scope), -1, -1):
        if (scope[:depth], name) in known:
            return scope[:depth], name
    raise NotImplementedError(f"The emulator does not know the name {name}")


def _bits(literal):
    if literal[:2] in ("0f", "0F", "0d", "0D"):
        return int(literal[2:], 16)
    if "." in literal:
        return int.from_bytes(struct.pack("<f", float(literal)), "little")
    return int(literal.rstrip("U"), 0) % 2**64
