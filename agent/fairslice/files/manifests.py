"""Files of Kubernetes objects and the like, in YAML or JSON, read as kubectl would and with their lines."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from fairslice.core.errors import InputError
from fairslice.core.requests.fields import FieldPath, spelt
from fairslice.files.yaml_loader import YamlError, as_text, load_text

MAX_FILE_BYTES = 8 << 20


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


def read(path: Path) -> list[Manifest]:
    """Every object in the file, or in standard input if it is `-`. Lists are unpacked."""
    return [item for document in read_with_text(path)[1] for item in document.items()]


def read_with_text(path: Path) -> tuple[str, list[Manifest]]:
    """The text, and its documents."""
    file = "<stdin>" if str(path) == "-" else str(path)
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as stream:
            data = stream.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise Unreadable(file, None, f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise Unreadable(file, None, f"is larger than {MAX_FILE_BYTES >> 20} MiB: is it the right file?")
    try:
        text = as_text(data)
        documents = [Manifest(file, *each) for each in load_text(text, as_kubernetes=True)]
    except YamlError as error:
        raise Unreadable(file, error.line, str(error)) from None
    if not documents:
        raise Unreadable(file, None, "is empty: is it the right file?")
    return text, documents
