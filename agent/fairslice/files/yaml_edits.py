"""Writes YAML, and changes values in it so that all other lines, and their comments, stay as they were."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import yaml


class _Dumper(yaml.SafeDumper):
    """Also quotes the texts that kubectl, unlike PyYAML, would read as a boolean or a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"([yYnN]|[0-9.]+([eE][-+]?[0-9]+)?|0o[0-7]+)$"), None
)


def dump(*documents: Any) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def copy(value: Any) -> Any:
    """Unlike `deepcopy`, it shares nothing between the places of one alias."""
    if isinstance(value, dict):
        return {key: copy(each) for key, each in value.items()}
    return [copy(each) for each in value] if isinstance(value, list) else value


def has_aliases(document: yaml.Node) -> bool:
    """Such a document is written anew if it changes, since an alias has no place of its own in the text."""

    def below(node: yaml.Node) -> Iterator[yaml.Node]:
        yield node
        for each in node.value if isinstance(node, yaml.CollectionNode) else ():
            for child in each if isinstance(each, tuple) else (each,):
                yield from below(child)

    nodes = list(below(document))
    return len(nodes) != len(set(nodes))


class _Edit(NamedTuple):
    start: int
    end: int
    text: str


def rewrite(text: str, documents: Iterable[tuple[yaml.Node, Any, Any]]) -> str:
    """Each document of the text comes as its node, the value that was read, and the one to write."""
    editor, edits = _Editor(text), []
    for node, old, new in documents:
        if old != new:
            found = None if has_aliases(node) else editor.edits(node, old, new)
            span = editor.at(node.start_mark), editor.at(node.end_mark)
            edits += found or [_Edit(*span, dump(new))]
    pieces, done = [], 0
    for edit in sorted(edits, key=lambda each: each[:2]):
        pieces += [editor.text[done : edit.start], edit.text.replace("\n", editor.newline)]
        done = edit.end
    return "".join([*pieces, editor.text[done:]])


class _Editor:
    def __init__(self, text: str) -> None:
        self.newline = "\r\n" if "\r\n" in text else "\n"
        self.text = text if text.endswith("\n") else text + self.newline
        self._lines = [0, *(each.end() for each in re.finditer("\r\n|[\n\r\x85\u2028\u2029]", self.text))]
        self._lines.append(len(self.text))

    def at(self, mark: Any) -> int:
        return self._lines[int(mark.line)] + int(mark.column)

    def edits(self, node: yaml.Node, old: Any, new: Any) -> list[_Edit] | None:
        """None if it has to be written anew with its key."""
        if old == new:
            return []
        if not isinstance(node, yaml.CollectionNode) or type(old) is not type(new) or not (old and new):
            return None
        if isinstance(node, yaml.MappingNode) and not node.flow_style:
            return self._in_block(node, old, new)
        parts: list[list[_Edit] | None] = [None]
        if isinstance(node, yaml.SequenceNode) and len(old) == len(new):
            parts = [self.edits(*each) for each in zip(node.value, old, new, strict=True)]
        elif isinstance(node, yaml.MappingNode) and old.keys() == new.keys():
            parts = [self.edits(value, old[key.value], new[key.value]) for key, value in node.value]
        if None not in parts:
            return [edit for part in parts for edit in part or ()]
        span = self.at(node.start_mark), self.at(node.end_mark)
        return [_Edit(*span, json.dumps(new, ensure_ascii=False, default=str))] if node.flow_style else None

    def _in_block(self, node: yaml.MappingNode, old: Any, new: Any) -> list[_Edit] | None:
        edits, indent = [], " " * node.value[0][0].start_mark.column

        def lines(entries: dict[str, Any]) -> str:
            return "".join(f"{indent}{line}\n" for line in dump(entries).split("\n")[:-1])

        for place, (key, value) in enumerate(node.value):
            start, name = self.at(key.start_mark), key.value
            if name not in new and self.text[start - len(indent) : start] == indent:
                edits.append(_Edit(start - len(indent), self._after(value), ""))
            elif name not in new:  # it follows the dash of a list, so the next key takes its place
                following = [each for each, _ in node.value[place + 1 : place + 2] if each.value in new]
                if not following:
                    return None
                edits.append(_Edit(start, self.at(following[0].start_mark), ""))
            elif (found := self.edits(value, old[name], new[name])) is not None:
                edits += found
            else:
                edits.append(_Edit(start, self._after(value), lines({name: new[name]}).lstrip(" ")))
        if added := {key: value for key, value in new.items() if key not in old}:
            edits.append(_Edit(self._after(node), self._after(node), lines(added)))
        return edits

    def _after(self, node: yaml.Node) -> int:
        """Where the line after its last value starts."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        end: Any = node.end_mark
        return self._lines[int(end.line) + bool(end.column)]
