"""Changing values in a text."""

import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fairslice.files import yaml_edits
from fairslice.files.yaml_loader import load_text

SCALARS = st.sampled_from([None, 1, True, "a", "n", "1e3", "é 🙂", "two\nlines\n", "# no comment", ""])
KEYS = st.sampled_from("abcd")
VALUES = st.recursive(
    SCALARS, lambda each: st.lists(each, max_size=2) | st.dictionaries(KEYS, each), max_leaves=8
)
DOCUMENTS = st.dictionaries(KEYS, VALUES, min_size=1)


def rewritten(text, *new):
    old = load_text(text, as_kubernetes=True)
    return yaml_edits.rewrite(text, [(node, was, now) for (was, node), now in zip(old, new, strict=True)])


def mixed(data, old):
    """The value, with some of its parts replaced, removed or added."""
    if isinstance(old, dict) and data.draw(st.integers(0, 4)):
        kept = {key: mixed(data, each) for key, each in old.items() if data.draw(st.integers(0, 4))}
        return kept | data.draw(st.dictionaries(KEYS, VALUES, max_size=1))
    if isinstance(old, list) and data.draw(st.integers(0, 4)):
        return [mixed(data, each) for each in old]
    return data.draw(VALUES) if not data.draw(st.integers(0, 2)) else old


@pytest.mark.parametrize("flow", [False, None, True])
@settings(max_examples=100, derandomize=True, deadline=None)
@given(old=DOCUMENTS, data=st.data(), newline=st.sampled_from(["\n", "\r\n"]))
def test_the_text_reads_as_the_new_values(flow, old, data, newline):
    text = yaml.safe_dump_all([old, {"last": 1}], default_flow_style=flow, allow_unicode=True)
    new = {key: mixed(data, each) for key, each in old.items()} | data.draw(
        st.dictionaries(KEYS, VALUES, max_size=1)
    )
    result = rewritten(text.replace("\n", newline), new, {"last": 1})
    assert json.dumps([value for value, _ in load_text(result, True)], sort_keys=True) == json.dumps(
        [new, {"last": 1}], sort_keys=True
    )


def test_lines_that_do_not_change_stay_with_their_comments():
    text = "# top\na:   'x'  # why\nb:\n    gone: 1\n    script: |\n      run\n\n# next\nc: 0755"
    assert rewritten(text, {"a": "x", "b": {"script": "run\n", "new": "1"}, "c": 0o755}) == (
        "# top\na:   'x'  # why\nb:\n    script: |\n      run\n\n    new: '1'\n# next\nc: 0755\n"
    )


def test_a_change_at_one_place_of_an_alias_leaves_the_other():
    result = rewritten(
        "a: &same {k: 1}\nb: *same\n---\nc: 1 # stays\n", {"a": {"k": 2}, "b": {"k": 1}}, {"c": 1}
    )
    assert list(yaml.safe_load_all(result)) == [{"a": {"k": 2}, "b": {"k": 1}}, {"c": 1}]
    assert "# stays" in result


def test_the_first_key_after_a_dash_goes_and_the_rest_stay():
    assert rewritten("l:\n- gone: 1\n  name: a # why\n", {"l": [{"name": "a"}]}) == "l:\n- name: a # why\n"
