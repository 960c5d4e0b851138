"""The rules of docs/development/layout.md that import-linter cannot hold."""

import ast
from collections import defaultdict

from tests.manual import CHECKOUT

PACKAGE = CHECKOUT / "agent/fairslice"
MOST_MODULES = 22


def test_no_two_classes_outside_the_simulators_have_one_name():
    places = defaultdict(list)
    for path in PACKAGE.rglob("*.py"):
        if path.relative_to(PACKAGE).parts[0] not in ("sim", "_proto"):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    places[node.name].append(str(path.relative_to(PACKAGE)))
    assert len(places) > 200
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_no_folder_is_a_heap_of_modules():
    modules = defaultdict(set)
    for top in ("agent", "hack", "tests"):
        for path in (CHECKOUT / top).rglob("*"):
            if path.suffix in (".py", ".c", ".h") and not path.stem.startswith("__"):
                modules[str(path.parent.relative_to(CHECKOUT))].add(path.stem)
    assert {folder: len(names) for folder, names in modules.items() if len(names) > MOST_MODULES} == {}
