"""Reads the YAML and JSON that people give us. It bounds what a file can cost, and knows the line of each
mistake."""

import json
import re
from collections.abc import Iterator
from typing import Any

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor
from yaml.cyaml import CParser  # type: ignore[attr-defined]
from yaml.resolver import Resolver

from fairslice.core.errors import InputError, quoted

# Counted with every alias written out, since a few lines of aliases can stand for billions of values.
MAX_VALUES = 500_000
MAX_NESTING = 100

_TEXT, _MERGE = "tag:yaml.org,2002:str", "tag:yaml.org,2002:merge"
_SURROGATES = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_SPACE = re.compile(r"\s*")


class YamlError(InputError):
    def __init__(self, line: int | None, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def load_all(data: bytes, as_kubernetes: bool) -> list[tuple[Any, yaml.Node]]:
    return load_text(as_text(data), as_kubernetes)


def load_text(text: str, as_kubernetes: bool) -> list[tuple[Any, yaml.Node]]:
    """The value and the node of each document that is not empty."""
    return [(value, node) for value, node in _parse(text, as_kubernetes) if value is not None]


def as_text(data: bytes) -> str:
    try:
        # YAML tells its encodings apart as JSON does. Files joined by `cat` have byte-order marks inside.
        text = data.decode(json.detect_encoding(data)).replace("\N{BYTE ORDER MARK}", "")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise YamlError(line, "this is not UTF-8 text: save it as UTF-8") from None
    return _as_yaml(text)


class _BoundedComposer(Composer):
    """Python composes, so that we can set bounds."""

    def __init__(self) -> None:
        Composer.__init__(self)
        self._depth = self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, before = self.peek_event(), self._values  # type: ignore[attr-defined]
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
        """Keys are text, and none may be repeated."""
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise _fault("a key is not text; if this is a template, render it first", key)
            if key.tag != _MERGE:
                if key.value in seen:
                    raise _fault(f"{quoted(key.value)} is given twice; is a `---` missing?", key)
                seen.add(key.value)
                key.tag = _TEXT


class _ConfigLoader(_BoundedComposer, yaml.SafeLoader):
    """PyYAML's own scanner takes what people write by hand, such as `{exclude:[1]}`."""

    def __init__(self, text: str) -> None:
        yaml.SafeLoader.__init__(self, text)
        _BoundedComposer.__init__(self)


class _KubernetesLoader(_BoundedComposer, CParser, SafeConstructor, Resolver):
    """libyaml's scanner takes the tabs that kubectl takes."""

    def __init__(self, text: str) -> None:
        CParser.__init__(self, text)
        for base in (_BoundedComposer, SafeConstructor, Resolver):
            base.__init__(self)

    def _tidy(self, node: yaml.Node) -> None:
        """Kubernetes has no dates and no numbers in base 60."""
        if isinstance(node, yaml.ScalarNode) and (":" in node.value or node.tag.endswith("timestamp")):
            node.tag = _TEXT
        super()._tidy(node)


def _fault(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)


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


def _parse(text: str, as_kubernetes: bool) -> Iterator[tuple[Any, yaml.Node]]:
    node = None
    try:
        loader = _KubernetesLoader(text) if as_kubernetes else _ConfigLoader(text)
        while loader.check_node():
            node = loader.get_node()
            assert node
            yield loader.construct_document(node), node
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        near = "".join(text.split("\n")[max(0, line - 2) : line]) if line else ""
        hint = "; use plain spaces, and no tabs" if set(near) & set("\t\N{NO-BREAK SPACE}") else ""
        raise YamlError(line, f"not valid YAML or JSON: {error.problem}{context}{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise YamlError(line, "this is not plain text: save it as UTF-8") from None
    except (ValueError, LookupError) as error:  # from a value that is not what its tag says
        line = node.start_mark.line + 1 if node else None
        raise YamlError(line, f"a value in this document is not valid: {quoted(error)}") from None
