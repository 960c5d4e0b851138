"""The pure part, and the controller without the extra."""

import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairslice.controller.config import ControllerConfig
from fairslice.core.errors import InputError
from fairslice.core.openstack.consumption import GPU_MILLI, ProviderInventory, providers
from fairslice.core.openstack.entitlements import LIMITS, OWN_LIMITS, PROJECT, Answer, Problem, changes
from fairslice.core.openstack.machines import describe, instance_id, missing_gpus
from fairslice.core.pool_specs.policy import read_policy
from fairslice.core.reports.node_reports import NodeReport, OpenStackMachine
from fairslice.core.scheduling.cycle import SchedulingCycle
from fairslice.files import config_files
from tests.core.openstack.rig import add_node, add_pod, new_books

DEFAULTS = {name: limit.default for name, limit in LIMITS.items()}
SPEC = {"namespaces": ["vision"], "guarantee": 2, "maximum": 4, "weight": 3}
OWN = {"gpu_guarantee_milli": 2000, "gpu_maximum_milli": 4000, "gpu_weight": 3}


def pool(name="openstack-p", project="p", **spec):
    metadata = {"labels": {PROJECT: project} if project else {}, "annotations": {OWN_LIMITS: ",".join(OWN)}}
    kind = {"apiVersion": "fairslice.io/v1alpha1", "kind": "Pool"}
    return {**kind, "metadata": {"name": name, **metadata}, "spec": SPEC | spec}


def decide(pools, answer, **projects):
    (change,) = changes(projects or {"vision": "p"}, pools, answer)
    return change


def reasons(change):
    return [problem.reason for problem in change.problems]


def test_a_pool_that_is_in_step_is_not_written_whatever_else_was_added_to_it():
    change = decide([pool(parent="research")], Answer(DEFAULTS, {"p": OWN}))
    assert (change.verb, change.problems) == (None, [])


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (Problem("KeystoneUnavailable", ""), "KeystoneUnavailable"),
        (Answer(DEFAULTS, {}), "EmptyAnswer"),
        (Answer(DEFAULTS, {"q": OWN}, {"p": Problem("TooLittleVisible", "")}), "TooLittleVisible"),
        (Answer(DEFAULTS, {"p": OWN | {"gpu_weight": 0}}), "InvalidLimit"),
        (Answer(DEFAULTS, {"p": OWN | {"gpu_guarantee_milli": -1}}), "InvalidLimit"),
    ],
)
def test_an_answer_that_cannot_be_trusted_keeps_the_figures_and_says_why(answer, reason):
    change = decide([pool()], answer)
    assert (change.verb, reasons(change)) == (None, [reason])


@pytest.mark.parametrize("answer", [Problem("Down", ""), Answer(DEFAULTS, {}, {"p": Problem("Down", "")})])
def test_a_project_whose_limits_were_never_known_gets_no_gpu(answer):
    change = decide([], answer)
    assert (change.spec, reasons(change)) == ({"namespaces": ["vision"], "maximum": 0}, ["Down"])


def test_a_project_whose_limits_are_removed_falls_back_to_the_defaults():
    change = decide([pool()], Answer(DEFAULTS, {"q": OWN}))
    assert change.spec == {"namespaces": ["vision"], "guarantee": 0, "maximum": -1, "weight": 1}


def test_a_maximum_binds_even_below_the_guarantee():
    change = decide([pool()], Answer(DEFAULTS, {"p": OWN | {"gpu_maximum_milli": 500}}))
    assert (change.spec["guarantee"], change.spec["maximum"], reasons(change)) == (0.5, 0.5, ["InvalidLimit"])


@given(st.fixed_dictionaries({name: st.integers(-1, 3000) | st.integers(-1, 2**31 - 1) for name in LIMITS}))
def test_any_limits_that_keystone_accepts_make_a_sound_pool(limits):
    assert read_policy([pool(**decide([pool()], Answer(DEFAULTS, {"p": limits})).spec)])[1] == []


def test_an_administrators_pool_keeps_its_name_and_its_namespaces():
    answer = Answer(DEFAULTS, {"p": OWN})
    change = decide([pool(project=None, guarantee=1)], answer)
    assert (change.verb, reasons(change)) == (None, ["NameTaken"])
    change = decide([pool(name="a-copy")], answer, vision="p", speech="p")
    assert (change.verb, change.spec["namespaces"], reasons(change)) == (
        "create",
        ["speech"],
        ["NamespaceTaken"],
    )
    assert changes({}, [pool(name="a-copy"), pool(project=None)], answer) == []


def test_a_label_that_cannot_be_a_projects_id_makes_no_pool():
    change = decide([], Answer(DEFAULTS, {}), vision="My_Project")
    assert (change.verb, reasons(change)) == (None, ["ProjectMissing"])


def test_what_is_faulty_or_held_for_no_project_does_not_look_free():
    cache = new_books()
    add_node(cache, "shared", gpus=2)
    add_node(cache, "faulty", healthy=False)
    add_pod(cache, "untied", "shared", slices=16)
    add_pod(cache, "vision", "faulty", slices=16)
    add_pod(cache, "vision", slices=16)  # it waits
    found = providers(cache, {"vision": "p"})
    assert found["shared"].allocations == {}
    assert found["shared"].inventories[GPU_MILLI] == ProviderInventory(2000, 250, 1)
    assert found["faulty"].inventories[GPU_MILLI] == ProviderInventory(1000, 750, 1)


def test_a_provider_id_counts_before_the_config_drive():
    first, second = (f"{digit * 8}-1378-4288-a2d4-70e13ec132aa" for digit in "12")
    assert instance_id(f"openstack:///{first}", second) == first
    assert instance_id("k3s://node", second) == second
    assert instance_id("openstack:///../flavors", "../flavors") is None


@pytest.mark.parametrize(
    ("extra_specs", "count"),
    [
        ({"pci_passthrough:alias": "A100:2, nic:4,t4-GPU:1"}, 3),
        ({"resources1:VGPU": "1", "resources_b:VGPU": "1", "resources:VGPU_DISPLAY_HEAD": "4"}, 2),
        ({"resources:PGPU": "2", "pci_passthrough:alias": "a100:2"}, 2),
        ({"resources:VGPU": "many", "pci_passthrough:alias": "a100"}, 0),
    ],
)
def test_a_flavors_gpus_are_counted_and_its_other_devices_are_not(extra_specs, count):
    assert describe({"flavor": {"extra_specs": extra_specs}}, None, ["*gpu*", "a100"]).promised_gpus == count


def test_a_card_that_is_skipped_or_split_by_mig_counts_once():
    halves = [{"uuid": name, "index": 1, "model": "A100", "slices": 80, "part": 0.5} for name in "ab"]
    report = NodeReport(
        reported_at="2026-01-01T00:00:00Z", gpus=halves, skipped=[{"index": 0, "reason": "excluded"}]
    )
    assert missing_gpus(OpenStackMachine(promised_gpus=3), report) == 1
    cache = new_books()
    cache.set_report("node", report)
    assert providers(cache, {})["node"].inventories[GPU_MILLI].total == 1000


def best_node(cache, uid):
    scores = SchedulingCycle(cache, uid, now_ns=0).scores(list(cache.nodes))
    return max(scores, key=scores.get)


def three_hosts(policy):
    cache = new_books(policy)
    for node in ("a1", "a2", "a3", "b1", "b2", "c1"):
        add_node(cache, node, host=node[0])
    return cache


def test_spread_parts_replicas_by_host_even_before_the_first_is_bound():
    cache = three_hosts("spread")
    hosts = [best_node(cache, add_pod(cache, "web", owner="one"))[0] for _ in range(6)]
    assert Counter(hosts[:3]) == Counter("abc") == Counter(hosts[3:])


def test_spread_prefers_a_fuller_card_on_another_host_but_only_for_a_replica():
    cache = three_hosts("spread")
    add_pod(cache, "other", "c1", slices=48)
    first, _ = (add_pod(cache, "web", node, owner="one") for node in ("a1", "b1"))
    assert best_node(cache, add_pod(cache, "web", owner="two")) == "a2"
    assert best_node(cache, third := add_pod(cache, "web", owner="one")) == "c1"
    cache.set_pod(first, None)
    assert best_node(cache, third) == "a1"


def test_pack_takes_no_notice_of_hosts():
    cache = three_hosts("pack")
    add_pod(cache, "web", "b1", owner="one")
    assert best_node(cache, add_pod(cache, "web", owner="one")) == best_node(cache, add_pod(cache, "web"))


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("openstack: {clouds: {}}", "name an entry of clouds.yaml"),
        ("openstack: {clouds: {placement: a}}", "needs cluster"),
        ("openstack: {clouds: {keystone: a}}\nmode: kai", "needs mode controller"),
    ],
)
def test_a_configuration_that_cannot_work_is_refused(tmp_path, text, cure):
    (path := tmp_path / "config.yaml").write_text(f"version: 1\n{text}")
    with pytest.raises(InputError, match=cure):
        config_files.load(path, ControllerConfig)


WITHOUT_THE_EXTRA = """
import sys
sys.modules["openstack"] = sys.modules["keystoneauth1"] = None
from fairslice.cli import main
from fairslice.controller.config import DEFAULTS
from fairslice.controller.controller import Controller
Controller(DEFAULTS, None, "fairslice")
print([name for name, module in sys.modules.items() if module and "openstack" in name])
main(["openstack", "register"])
"""


@pytest.mark.slow
def test_without_the_extra_the_controller_loads_none_of_it_and_the_command_names_the_cure():
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("[]\n", 2)
    assert "install fairslice[openstack]" in result.stderr
