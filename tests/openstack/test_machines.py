"""Which machine a node is, against the stand-in for Nova and Ironic; and the config drive."""

import json
import uuid

import pytest

from fairslice.node.reporting.config_drive import read_instance
from hack.cluster.waiting import wait_until

GPU = {"vendor_id": "10de", "type": "GPU"}


def add_node(api, name, provider_id="", announced=""):
    annotations = {"fairslice.io/openstack-instance": announced}
    api.put(
        "nodes", {"metadata": {"name": name, "annotations": annotations}, "spec": {"providerID": provider_id}}
    )
    set_gpus(api, name, 1)


def set_gpus(api, name, count):
    gpus = [
        {"uuid": f"{name}-{number}", "index": number, "model": "T4", "slices": 64} for number in range(count)
    ]
    api.put(
        "gpunodes",
        {"metadata": {"name": name}, "status": {"reportedAt": "2026-01-01T00:00:00Z", "gpus": gpus}},
    )


def machines(api):
    listed = [(each["metadata"]["name"], each["status"]) for each in api.objects("gpunodes")]
    return {name: status["machine"] for name, status in listed if "machine" in status}


@pytest.mark.slow
def test_each_gpunode_is_linked_to_its_machine_and_stays_so_in_an_outage(cloud, api, syncing):
    project, compute = cloud.add_project(), cloud.compute
    cloud.add_application_credential("nova", "reader", project)
    ids = {name: str(uuid.uuid4()) for name in ("vm-1", "vm-2", "vm-3", "metal-1", "metal-2", "alone")}
    for name, host in (("vm-1", "h1"), ("vm-2", "h1"), ("vm-3", "h2")):
        compute.add_server(ids[name], project, host, "g1", {"resources:VGPU": "1"})
        add_node(api, name, f"openstack://RegionOne/{ids[name]}")
    compute.servers[ids["vm-3"]]["flavor"] = {
        "original_name": "g2",
        "extra_specs": {"pci_passthrough:alias": "gpu:2"},
    }
    for name in ("metal-1", "metal-2"):
        compute.add_server(ids[name], project, "ironic-compute", "bm", {"resources:CUSTOM_BM": "1"})
        compute.add_node(f"ironic-{name}", ids[name], "bm", {"accelerators": [GPU]})
        add_node(api, name, f"openstack:///{ids[name]}")
    compute.add_node(ids["alone"], None, "big", {})
    add_node(api, "alone", announced=ids["alone"])
    add_node(api, "elsewhere", "aws:///us-east-1a/i-0123")
    syncing.start(clouds={"nova": "nova", "ironic": "reader"}, cloudsFile=cloud.clouds_file)

    wait_until("a round has ended", lambda: syncing.metric("synced") == {"machines": 1})
    found = machines(api)
    assert found.keys() == ids.keys()
    assert found["vm-1"]["host"] == found["vm-2"]["host"]
    assert len({each["host"] for each in found.values()}) == 5
    assert found["metal-1"] == {
        "instance": ids["metal-1"],
        "ironicNode": "ironic-metal-1",
        "host": "ironic-metal-1",
        "flavor": "bm",
        "zone": "zone-a",
        "promisedGpus": 1,
        "missingGpus": 0,
    }
    assert (found["alone"]["ironicNode"], found["alone"]["flavor"]) == (ids["alone"], "big")
    wait_until("the metric shows it", lambda: syncing.metric("missing_gpus").get("vm-3") == 1)

    compute.status = 503
    wait_until("a round has failed", lambda: syncing.metric("synced") == {"machines": 0})
    assert machines(api) == found
    compute.status = None
    compute.add_server(ids["vm-2"], project, "h2", "g1", {})
    set_gpus(api, "vm-3", 2)
    wait_until("the migration shows", lambda: machines(api)["vm-2"]["host"] == found["vm-3"]["host"])
    wait_until("the card is back", lambda: not any(syncing.metric("missing_gpus").values()))
    assert [(each["involvedObject"]["name"], each["message"]) for each in api.objects("events")] == [
        ("vm-3", "flavor g2 promises 2 GPUs, and NVML shows 1")
    ]


@pytest.mark.slow
def test_an_administrator_finds_other_projects_instances_and_their_hosts_names(cloud, api, syncing, caplog):
    known, gone = str(uuid.uuid4()), str(uuid.uuid4())
    cloud.compute.add_server(known, "another-project", "h7", "g1", {})
    add_node(api, "known", f"openstack:///{known}")
    add_node(api, "gone", f"openstack:///{gone}")
    syncing.start(clouds={"nova": "admin"}, cloudsFile=cloud.clouds_file)
    wait_until("a round has ended", lambda: syncing.metric("synced") == {"machines": 0})
    assert {name: each["host"] for name, each in machines(api).items()} == {"known": "h7"}
    assert f"node gone is instance {gone}" in caplog.text


INSTANCE = "83679162-1378-4288-a2d4-70e13ec132aa"
META_DATA = json.dumps({"uuid": INSTANCE, "admin_pass": "hunter2"})


@pytest.mark.parametrize(
    ("content", "instance"),
    [
        (META_DATA.encode(), INSTANCE),
        (META_DATA.upper().replace("UUID", "uuid").encode("utf-16"), INSTANCE),
        (META_DATA.encode()[:-1], None),
        (b'{"uuid": 7}', None),
        (b"[]", None),
        (None, None),
    ],
)
def test_the_config_drive_gives_an_id_or_a_warning_that_quotes_nothing(tmp_path, caplog, content, instance):
    (folder := tmp_path / "openstack/latest").mkdir(parents=True)
    if content:
        (folder / "meta_data.json").write_bytes(content)
    assert read_instance(tmp_path) == instance
    assert ("meta_data.json" in caplog.text) == (instance is None)
    assert "hunter2" not in caplog.text
