"""Entitlements, against a real Keystone."""

import asyncio
import json
import shutil
import signal

import pytest

from fairslice.controller.openstack.entitlements import ask
from fairslice.core.openstack.entitlements import PROJECT, changes
from fairslice.openstack import service as adapter
from fairslice.openstack.service import KEYSTONE, Service
from hack.cluster.waiting import wait_until

pytestmark = pytest.mark.slow


def answer(cloud, user, service, *projects):
    by_namespace = dict(enumerate(projects))
    return asyncio.run(ask(Service(KEYSTONE, cloud.clouds_file, user), service, by_namespace))


def doubts(answer):
    return {project: problem.reason for project, problem in answer.unknown.items()}


def tie(api, namespace, project):
    api.put("namespaces", {"metadata": {"name": namespace, "labels": {PROJECT: project}}})


def test_registering_adds_only_what_is_missing_and_a_dry_run_adds_nothing(cloud, run):
    assert run("register", "--service=gpus", "--dry-run").output.count("Would add") == 4
    assert answer(cloud, "reader", "gpus").reason == "NotRegistered"
    report = json.loads(run("register", "--service=gpus", "-o", "json").output)
    assert (report["dry_run"], len(report["added"])) == (False, 4)
    assert report["added"][-1] == {"kind": "limit", "name": "gpu_weight", "default": 1}

    (service,) = cloud.keystone("GET", "/services?type=gpus")["services"]
    listed = cloud.keystone("GET", f"/registered_limits?service_id={service['id']}")["registered_limits"]
    paths = {each["resource_name"]: f"/registered_limits/{each['id']}" for each in listed}
    cloud.keystone("PATCH", paths["gpu_maximum_milli"], {"registered_limit": {"default_limit": 500}})
    cloud.keystone("DELETE", paths["gpu_weight"])
    assert run("register", "--service=gpus").output == "Added limit gpu_weight, by default 1\n"
    defaults = {"gpu_guarantee_milli": 0, "gpu_maximum_milli": 500, "gpu_weight": 1}
    assert answer(cloud, "reader", "gpus").defaults == defaults


def test_a_reader_may_not_register(run):
    result = run("register", os_cloud="reader")
    assert result.exit_code == 2
    assert "identity:create_service" in result.output


def test_all_limits_are_read_although_keystone_cuts_its_list_short(cloud, service):
    wanted = {cloud.add_project(): {"gpu_guarantee_milli": n, "gpu_weight": n} for n in (1, 2, 3)}
    for project, limits in wanted.items():
        cloud.set_limits(project, service, **limits)
    assert answer(cloud, "reader", service, *wanted).own == wanted


def test_a_limit_for_our_region_counts_before_one_for_none(cloud, service, tmp_path):
    cloud.set_limits(project := cloud.add_project(), service, gpu_guarantee_milli=500, gpu_weight=2)
    cloud.keystone("POST", "/regions", {"region": {"id": "north"}})
    (found,) = cloud.keystone("GET", f"/services?type={service}")["services"]
    weight = {"service_id": found["id"], "region_id": "north", "resource_name": "gpu_weight"}
    cloud.keystone("POST", "/registered_limits", {"registered_limits": [weight | {"default_limit": 1}]})
    cloud.keystone("POST", "/limits", {"limits": [weight | {"project_id": project, "resource_limit": 7}]})
    entry = json.loads(cloud.clouds_file.read_text())["clouds"]["reader"]
    entry |= {"region_name": "north", "identity_endpoint_override": cloud.urls["keystone"]}
    (file := tmp_path / "clouds.yaml").write_text(json.dumps({"clouds": {"north": entry}}))

    northern = asyncio.run(ask(Service(KEYSTONE, file, "north"), service, {"vision": project}))
    assert northern.own[project] == {"gpu_guarantee_milli": 500, "gpu_weight": 7}
    assert answer(cloud, "reader", service, project).own[project]["gpu_weight"] == 2


def test_a_token_speaks_only_for_the_projects_that_it_can_see(cloud, service):
    domain = cloud.add_domain()
    inside, bare, outside = cloud.add_project(domain), cloud.add_project(domain), cloud.add_project()
    projects = inside, bare, outside
    cloud.add_user("of-domain", "reader", domain_id=domain)
    cloud.add_application_credential("of-project", "reader", inside)
    for project in (inside, outside):
        cloud.set_limits(project, service, gpu_weight=2)

    def hidden_from(user):
        found = doubts(answer(cloud, user, service, *projects))
        assert set(found.values()) <= {"TooLittleVisible"}
        return set(found)

    assert hidden_from("reader") == hidden_from("service") == set()
    assert hidden_from("of-domain") == {outside}
    assert hidden_from("of-project") == {bare, outside}


def test_a_project_that_is_deleted_is_not_taken_for_one_with_no_limits(cloud, service):
    project = cloud.add_project()
    cloud.set_limits(project, service, gpu_maximum_milli=500)
    cloud.keystone("DELETE", f"/projects/{project}")
    assert doubts(answer(cloud, "reader", service, project)) == {project: "ProjectMissing"}


def test_a_project_gets_nothing_while_it_or_its_domain_is_disabled(cloud, service):
    domain = cloud.keystone("POST", "/domains", {"domain": {"name": service}})["domain"]["id"]
    project = cloud.keystone("POST", "/projects", {"project": {"name": "p", "domain_id": domain}})["project"][
        "id"
    ]
    cloud.set_limits(project, service, gpu_guarantee_milli=2000)

    def figures():
        (change,) = changes({"vision": project}, [], answer(cloud, "reader", service, project))
        return change.spec["guarantee"], change.spec["maximum"], [each.reason for each in change.problems]

    for kind, key in (("project", project), ("domain", domain)):
        cloud.keystone("PATCH", f"/{kind}s/{key}", {kind: {"enabled": False}})
        assert figures() == (0, 0, ["ProjectDisabled"])
        cloud.keystone("PATCH", f"/{kind}s/{key}", {kind: {"enabled": True}})
        assert figures() == (2, -1, [])


def test_a_keystone_that_hangs_is_given_up_and_holds_up_nothing_else(cloud, monkeypatch):
    async def ask_and_tick():
        asking = asyncio.create_task(ask(Service(KEYSTONE, cloud.clouds_file, "reader"), "any", {}))
        ticks = 0
        while not asking.done():
            ticks += await asyncio.sleep(0.01, 1)
        return asking.result(), ticks

    monkeypatch.setattr(adapter, "REQUEST_S", 0.5)
    cloud.processes["keystone"].send_signal(signal.SIGSTOP)
    try:
        problem, ticks = asyncio.run(ask_and_tick())
    finally:
        cloud.processes["keystone"].send_signal(signal.SIGCONT)
    assert problem.reason == "KeystoneUnavailable"
    assert ticks > 2


def test_a_token_that_lapses_during_a_round_is_replaced(cloud):
    async def read_after_revocation():
        async with Service(KEYSTONE, cloud.clouds_file, "reader") as keystone:
            await keystone.call(
                "DELETE", "/auth/tokens", headers={"X-Subject-Token": keystone.token.auth_token}
            )
            return await keystone.get("/projects", name="admin")

    assert asyncio.run(read_after_revocation())["projects"][0]["id"] == cloud.admin_project


def test_a_pool_outlasts_its_credential_and_follows_again_with_a_new_one(
    cloud, service, api, syncing, tmp_path
):
    project, file = cloud.add_project(), tmp_path / "clouds.yaml"
    name, credential = f"openstack-{project}", cloud.add_application_credential("brief", "reader", project)
    shutil.copy(cloud.clouds_file, file)
    cloud.set_limits(project, service, gpu_guarantee_milli=1500)
    tie(api, "vision", project)
    tie(api, "stray", "Not_An_ID")
    syncing.start(clouds={"keystone": "brief"}, cloudsFile=file, service=service)

    def specs():
        return [pool["spec"] for pool in api.objects("pools") if pool["metadata"]["name"] == name]

    def reasons():
        return [reason for reason, _ in syncing.view.sync_problems.get(name, ())]

    first = {"namespaces": ["vision"], "guarantee": 1.5, "maximum": -1, "weight": 1}
    wait_until("the Pool has the limits", lambda: specs() == [first])

    cloud.keystone("DELETE", credential)
    assert wait_until("the Pool has a problem", reasons) == ["CredentialRefused"]
    cloud.set_limits(project, service, gpu_guarantee_milli=250)
    tie(api, "speech", project)
    wait_until(
        "only the namespaces change", lambda: specs() == [first | {"namespaces": ["speech", "vision"]}]
    )
    assert syncing.metric("synced") == {"entitlements": 0}
    assert {event["involvedObject"]["name"] for event in api.objects("events")} == {"stray"}

    file.write_text(
        json.dumps({"clouds": {"brief": json.loads(cloud.clouds_file.read_text())["clouds"]["reader"]}})
    )
    wait_until("the Pool follows", lambda: specs()[0]["guarantee"] == 0.25 and not reasons())
    for namespace in ("vision", "speech"):
        api.remove("namespaces", namespace)
    wait_until("the Pool is gone", lambda: not specs())


def test_a_project_gets_no_gpu_until_keystone_has_given_its_limits(cloud, service, api, syncing):
    tie(api, "vision", project := cloud.add_project())
    cloud.set_limits(project, service, gpu_maximum_milli=2000)

    def maximums():
        return [pool["spec"]["maximum"] for pool in api.objects("pools")]

    cloud.processes["keystone"].send_signal(signal.SIGSTOP)
    try:
        syncing.start(clouds={"keystone": "reader"}, cloudsFile=cloud.clouds_file, service=service)
        assert wait_until("there is a Pool", maximums, timeout_s=adapter.REQUEST_S) == [0]
        assert syncing.view.awaits_keystone
    finally:
        cloud.processes["keystone"].send_signal(signal.SIGCONT)
    wait_until("the Pool has the limits", lambda: maximums() == [2])


def test_only_the_leader_syncs_but_every_replica_names_the_projects(cloud, service, api, syncing):
    tie(api, "vision", project := cloud.add_project())
    syncing.leads = False
    syncing.start(clouds={"keystone": "reader"}, cloudsFile=cloud.clouds_file, service=service)
    assert wait_until("it has listed", lambda: syncing.metric("namespace_info")) == {f"vision/{project}": 1}
    with pytest.raises(TimeoutError):
        wait_until("a follower writes", lambda: api.objects("pools"), timeout_s=2)
    assert syncing.view.awaits_keystone
    syncing.leads = True
    wait_until("the leader writes", lambda: api.objects("pools") and not syncing.view.awaits_keystone)


def test_a_dry_run_shows_the_pools_and_writes_nothing(cloud, run, service, api, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(api.kubeconfig))
    tie(api, "vision", project := cloud.add_project())
    tie(api, "speech", "mistyped")
    cloud.set_limits(project, service, gpu_maximum_milli=2000)
    result = run("dry-run", f"--service={service}", "--context=it", os_cloud="reader")
    spec = '{"guarantee": 0, "maximum": 2, "namespaces": ["vision"], "weight": 1}'
    assert result.output.splitlines() == [
        f"create openstack-{project} {spec}",
        'create openstack-mistyped {"maximum": 0, "namespaces": ["speech"]}',
        "  ProjectMissing: Keystone has no project with the ID mistyped",
    ]
    assert {verb for verb, _ in api.requests} == {"GET"}


@pytest.mark.parametrize(
    ("files", "cure"),
    [
        ({}, "No such file"),
        ({"clouds": ""}, "nothing under `clouds:`"),
        ({"clouds": "clouds:\n  admin: {auth: {password: *hunter2}}"}, "clouds.yaml, line 2: not valid YAML"),
        ({"clouds": "clouds: {admin: {}}", "secure": "password: hunter2: x"}, "secure.yaml, line 1"),
        ({"clouds": "clouds: {other: {auth: {password: hunter2}}}"}, "no cloud 'admin', only: other"),
        ({"clouds": "clouds: {admin: {auth: {password: hunter2}}}"}, "auth_url"),
    ],
)
def test_a_bad_clouds_file_is_explained_without_its_password(run, tmp_path, caplog, files, cure):
    for name, text in files.items():
        (tmp_path / f"{name}.yaml").write_text(text)
    result = run("register", file=tmp_path / "clouds.yaml")
    assert result.exit_code == 2
    assert cure in result.output
    assert "hunter2" not in result.output + caplog.text
