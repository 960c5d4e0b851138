import pytest

from fairslice.core.requests.selectors import selects
from fairslice.core.scheduling.constraints import allows

LABELS = {"zone": "a", "gpus": "8"}
TAINT = {"key": "team", "value": "x", "effect": "NoSchedule"}


def spec(selector=(), terms=(), tolerations=()):
    return {"nodeSelector": dict(selector), "terms": terms, "tolerations": tolerations}


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("requirement", "holds"),
    [
        (("zone", "In", "a", "b"), True),
        (("zone", "NotIn", "a"), False),
        (("rack", "NotIn", "a"), True),
        (("rack", "Exists"), False),
        (("rack", "DoesNotExist"), True),
        (("gpus", "Gt", "4"), True),
        (("gpus", "Lt", "8"), False),
        (("zone", "Gt", "4"), False),
    ],
)
def test_each_operator_means_what_it_does_in_kubernetes(requirement, holds):
    assert allows(spec(terms=[term(*requirement)]), "n", LABELS, []) is holds
    assert selects(term(*requirement), LABELS) is holds


def test_one_term_is_enough_but_the_selector_must_hold_too():
    by_name = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]}
    assert allows(spec({"zone": "a"}, [term("rack", "Exists"), by_name]), "n", LABELS, [])
    assert not allows(spec({"zone": "b"}, [by_name]), "n", LABELS, [])
    assert not allows(spec(terms=[{}]), "n", LABELS, [])


@pytest.mark.parametrize(
    ("toleration", "tolerates"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "team", "value": "x"}, True),
        ({"key": "team", "value": "y"}, False),
        ({"key": "team", "operator": "Exists", "effect": "NoExecute"}, False),
    ],
)
def test_a_taint_needs_its_toleration(toleration, tolerates):
    assert allows(spec(tolerations=[toleration]), "n", {}, [TAINT]) is tolerates
    assert allows(spec(tolerations=[toleration]), "n", {}, [TAINT | {"effect": "PreferNoSchedule"}])
