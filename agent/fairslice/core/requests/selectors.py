"""Label selectors, as Kubernetes defines them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from fairslice.core.errors import InputError
from fairslice.core.requests.fields import Field, shown

Json = Mapping[str, Any]

_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")
_MOST_ENTRIES = 1000


def is_label_value(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", text, re.ASCII))


def check(selector: Field) -> None:
    """For one that the API server has not checked."""
    selector.entries(("matchLabels", "matchExpressions"))
    for each in selector["matchLabels"].entries().values():
        each.read(_text, if_missing='give a value, or ""')
    for rule in selector["matchExpressions"].items("[{key: team, operator: Exists}]", _MOST_ENTRIES):
        rule.entries(("key", "operator", "values"))
        rule["key"].read(_text, if_missing="name a label")
        values, operator = rule["values"].items("[a, b]", _MOST_ENTRIES), rule["operator"]
        for each in values:
            each.read(_text)
        if operator.value not in _OPERATORS:
            operator.refuse(f"write one of {', '.join(_OPERATORS)}")
        elif bool(values) != (operator.value in ("In", "NotIn")):
            rule["values"].refuse("In and NotIn need values, and the other operators take none")


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise InputError(f"{shown(value)} is not text: put it in quotes")
    return value


def selects(selector: Json, labels: Mapping[str, str]) -> bool:
    wanted = (selector.get("matchLabels") or {}).items() <= labels.items()
    return wanted and all_hold(selector.get("matchExpressions") or (), labels)


def all_hold(requirements: Iterable[Json], labels: Mapping[str, str]) -> bool:
    return all(
        _holds(each["operator"], labels.get(each["key"]), each.get("values") or []) for each in requirements
    )


def _holds(operator: str, value: str | None, values: list[str]) -> bool:
    if operator in ("In", "NotIn"):
        return (value in values) == (operator == "In")
    if operator in ("Exists", "DoesNotExist"):
        return (value is not None) == (operator == "Exists")
    try:
        difference = int(value or "") - int(values[0])
    except (ValueError, IndexError):
        return False
    return difference > 0 if operator == "Gt" else difference < 0
