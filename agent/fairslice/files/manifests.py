"""Files of Kubernetes objects and the like, in YAML or JSON, read as kubectl would and with their lines."""

import codecs
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import Resolver

from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.fields import FieldPath, spelt

MAX_FILE_BYTES = 8 << 20
# Counted with every alias written out, since a few lines of aliases can stand for billions of values.
MAX_VALUES = 500_000
MAX_NESTING = 100

_TEXT, _MERGE = "tag:yaml.org,2002:str", "tag:yaml.org,2002:merge"
_SURROGATES = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True)
class Diagnostic:
    file: str
    line: int | None
    field: str
    cause: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(filter(None, [place, self.field, self.cause]))


def in_order(diagnostics: list[Diagnostic]) -> list[Diagnostic]:
    return sorted(diagnostics, key=lambda diagnostic: (diagnostic.file, diagnostic.line or 0))


@dataclass(frozen=True)
class Manifest:
    file: str
    value: Any
    node: yaml.Node

    def diagnostic(self, path: FieldPath, cause: str) -> Diagnostic:
        """On the line of that field, or of the nearest one above it that exists."""
        node = marked = self.node
        for step in path:
            if not (found := _step(node, step)):
                break
            marked, node = found
        return Diagnostic(self.file, marked.start_mark.line + 1, spelt(path), cause)

    def items(self) -> Iterator["Manifest"]:
        """Itself, or what it lists if it is an array or a Kubernetes list."""
        value, node = self.value, self.node
        if isinstance(value, dict) and "items" in value and str(value.get("kind", "List")).endswith("List"):
            value, node = value["items"] or [], (_step(node, "items") or (node, node))[1]
        if not isinstance(value, list):
            yield self
            return
        for item, item_node in zip(value, node.value, strict=False):
            if item is not None:
                yield from Manifest(self.file, item, item_node).items()


def _step(node: yaml.Node, step: str | int) -> tuple[yaml.Node, yaml.Node] | None:
    """The node that marks an entry's place, and its value's."""
    if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
        return node.value[step], node.value[step]
    pairs = node.value if isinstance(node, yaml.MappingNode) else []
    return next((pair for pair in reversed(pairs) if pair[0].value == step), None)  # merged keys come first


class Unreadable(InputError):
    def __init__(self, file: str, line: int | None, cause: str) -> None:
        self.diagnostic = Diagnostic(file, line, "", cause)
        super().__init__(str(self.diagnostic))


class _Loader(Composer, CParser, SafeConstructor, Resolver):
    """libyaml scans, as it takes the tabs that kubectl takes. Python composes, so that we can set bounds."""

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        for base in (Composer, SafeConstructor, Resolver):
            base.__init__(self)
        self._depth = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self._values
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise _fault(f"it nests more than {MAX_NESTING} deep", event)
        node = super().compose_node(parent, index)
        assert node
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            self._values += self._sizes.get(node, MAX_VALUES)  # not known: it contains itself
        else:
            self._values += 1
            self._sizes[node] = self._values - before
            self._tidy(node)
        if self._values > MAX_VALUES:
            raise _fault(f"it holds more than {MAX_VALUES:,} values", event)
        return node

    def _tidy(self, node: yaml.Node) -> None:
        """Kubernetes has no dates and no numbers in base 60, and its keys are text."""
        if isinstance(node, yaml.ScalarNode) and (":" in node.value or node.tag.endswith("timestamp")):
            node.tag = _TEXT
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a key is not text; if this is a template, render it first", key)
            if key.tag != _MERGE:
                if key.value in seen:
                    raise _fault(f"{quoted(key.value)} is given twice; is a `---` missing?", key)
                seen.add(key.value)
                key.tag = _TEXT


def _fault(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


def read(path: Path) -> list[Manifest]:
    """Every object in the file, or in standard input if it is `-`. Lists are unpacked."""
    file = "<stdin>" if str(path) == "-" else str(path)
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Unreadable(file, None, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Unreadable(file, None, f"is larger than {MAX_FILE_BYTES >> 20} MiB: is it the right file?")
    documents = [each for each in _parse(file, _as_yaml(_decode(file, data))) if each.value is not None]
    if not documents:
        raise Unreadable(file, None, "is empty: is it the right file?")
    return [item for document in documents for item in document.items()]


def _decode(file: str, data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        # Files that were joined with `cat` have byte-order marks in the middle.
        return data.decode(encoding).replace("\N{BYTE ORDER MARK}", "")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(file, line, "this is not UTF-8 text: save it as UTF-8") from None


def _as_yaml(text: str) -> str:
    """JSON is YAML, but for its escapes of emoji, and values in a row as jq writes them. Lines stay put."""
    values, start, decoder = [], 0, json.JSONDecoder()
    try:
        while (begin := _SPACE.match(text, start).end()) < len(text):  # type: ignore[union-attr]
            values.append(text[start : (start := decoder.raw_decode(text, begin)[1])])
    except (ValueError, RecursionError):
        return text
    joined = f"[{','.join(values)}]" if values[1:] else text
    return _SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), joined)


def _parse(file: str, text: str) -> Iterator[Manifest]:
    loader, node = _Loader(text), None
    try:
        while loader.check_node():
            node = loader.get_node()
            assert node
            yield Manifest(file, loader.construct_document(node), node)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        near = "".join(text.split("\n")[max(0, line - 2) : line]) if line else ""
        hint = "; use plain spaces, and no tabs" if set(near) & set("\t\N{NO-BREAK SPACE}") else ""
        raise Unreadable(file, line, f"not valid YAML or JSON: {error.problem}{context}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise Unreadable(file, line, "this is not plain text: save it as UTF-8") from None
    except (ValueError, LookupError) as error:  # from a value that is not what its tag says
        line = node.start_mark.line + 1 if node else None
        raise Unreadable(file, line, f"a value in this document is not valid: {quoted(error)}") from None
