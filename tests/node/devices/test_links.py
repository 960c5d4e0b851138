"""What the agent makes of machines with NVLink."""

import json
from dataclasses import replace

import pytest

from fairslice.core.errors import InputError
from fairslice.sim.machine import parse_cards

PAIRS, ISLANDS, SWITCH = map(parse_cards, ("4x16Gi/2", "8x16Gi/4", "4x16Gi/switch"))


@pytest.mark.slow
def test_it_reports_pairs_islands_and_a_switch(make_node):
    in_a_rack = [replace(card, nvlink_group=30, clique=8) for card in SWITCH[:2]]
    islands = [replace(card, nvlink_group=card.nvlink_group + 10) for card in ISLANDS]
    node = make_node(*PAIRS, *islands, *in_a_rack, replace(SWITCH[0], nvlink_group=40))
    node.start_agent()
    links = [gpu["links"] for gpu in json.loads(node.get("/report"))["status"]["gpus"]]
    assert [each.get("nvlinkGroup") for each in links] == [0, 0, 2, 2, *[4] * 4, *[8] * 4, 12, 12, None]
    assert [each.get("pcieGroup") for each in links[:6]] == [0, 0, 2, 2, None, None]
    assert [each["numaNode"] for each in links[:12]] == [0, 0, 1, 1, *[0] * 4, *[1] * 4]
    assert [each.get("nvlinkDomain", "")[-2:] for each in links[11:]] == ["", ".7", ".7", ""]


@pytest.mark.parametrize("text", ["8x16Gi/3", "16Gi/2", "4x16Gi/ring"])
def test_links_that_cannot_be_are_refused(text):
    with pytest.raises(InputError, match="NVLink cannot join"):
        parse_cards(text)
