"""The rules as they are shipped, in virtual time: when each alert fires, and when it keeps quiet."""

import pytest
import yaml

from hack.cluster.tools import CHECKOUT
from hack.generate import metrics_reference as reference
from hack.harness.prometheus import rule_groups

GIB = 2**30
OF = '{namespace="a",pod="b",container="c",gpu="g"}'


def container(**values):
    return {f"fairslice_container_{name}{OF}": text for name, text in values.items()}


def busy(gpu_s, wait_s, share):
    """With so many seconds of each minute."""
    return container(
        gpu_seconds_total=f"0+{gpu_s}x30", wait_seconds_total=f"0+{wait_s}x30", time_share_ratio=f"{share}x30"
    )


def holding(gpu_seconds, share=0.25):
    return container(
        memory_limit_bytes=f"{GIB}x400", time_share_ratio=f"{share}x400", gpu_seconds_total=gpu_seconds
    )


def replica(name, leader, parts=("certificate", "api_server")):
    series = {f'fairslice_controller_up{{instance="{name}",part="{part}"}}': "1x30" for part in parts}
    return series | {
        f'up{{instance="{name}"}}': "1x30",
        f'fairslice_controller_leader{{instance="{name}"}}': leader,
    }


REPLACED_AGENT = {
    f'{name}{{job="j",instance="old:9410"}}': "1 stale" for name in ("up", "fairslice_agent_tenants")
}

# The alert, the series, a minute at which it is still quiet, and one at which it fires.
TROUBLES = [
    ("AgentDown", {'up{job="j"}': "1 0x30", 'fairslice_agent_tenants{job="j"}': "3 stale"}, 5, 25),
    ("AgentDown", REPLACED_AGENT | {'up{job="j",instance="new:9410"}': "_ 0x30"}, 5, 25),
    ("ControllerDown", dict.fromkeys(replica("a", ""), "1 stale"), 3, 5),
    ("ControllerDown", replica("a", "1 0x29") | replica("b", "0x30"), 3, 5),
    ("ControllerDown", replica("a", "0 stale", parts=()), 2, 4),
    ("RegistrationLost", {'fairslice_agent_up{part="kubelet"}': "0x30"}, 4, 6),
    ("AgentDegraded", {'fairslice_agent_up{part="disk"}': "0x30"}, 9, 11),
    ("SamplesStale", {"fairslice_agent_sample_age_seconds": "1+60x30"}, 5, 7),
    ("GPUFaulty", {'fairslice_gpu_out_of_service{cause="hardware"}': "1x30"}, 0, 2),
    ("GPUContested", {'fairslice_gpu_out_of_service{cause="rival"}': "1x30"}, 9, 11),
    ("GPUSlowed", {'fairslice_gpu_slowed{cause="thermal"}': "1 1 1 0 " * 8}, 9, 11),
    ("EnforcementMissing", {"fairslice_gpu_unenforced_processes": "1x30"}, 4, 6),
    ("ArbiterDown", {'fairslice_agent_up{part="arbiter"}': "0x30"}, 1, 3),
    ("ArbiterDown", {"fairslice_agent_arbiter_restarts_total": "0+1x30"}, 4, 8),
    ("MemoryOverQuota", container(memory_used_bytes=f"{2 * GIB}x30", memory_limit_bytes=f"{GIB}x30"), 4, 6),
    ("ShareMissed", busy(gpu_s=26, wait_s=34, share=0.5), 10, 16),
    ("ShareMissed", busy(gpu_s=0.5, wait_s=40, share=0.5), 10, 16),
    ("OpenStackOutOfStep", {'fairslice_openstack_synced{part="machines"}': "0x30"}, 14, 16),
    ("GPUsMissing", {'fairslice_openstack_missing_gpus{node="n"}': "1x30"}, 14, 16),
    ("FairnessDrift", {"fairslice_gpu_fairness_ratio": "0.8x30"}, 9, 11),
    ("MemoryRefused", container(memory_refusals_total="0x20 1x9"), 20, 22),
    ("MemoryRefused", container(memory_refusals_total="_x20 1x5"), 19, 21),
    ("ReservationIdle", holding("500x400"), 355, 365),
    ("ReservationIdle", holding("0x400", share=0), 355, 365),
]

NO_TROUBLES = {
    "another job's target is down": {'up{job="k"}': "0x30", 'fairslice_agent_tenants{job="j"}': "3x30"},
    "an agent's node is removed": REPLACED_AGENT,
    "a target that is no agent is down": REPLACED_AGENT | {'up{job="j",instance="new:9411"}': "0x30"},
    "another replica takes the lead": replica("a", "1 0x29") | replica("b", "0 0 1x28"),
    "no replica leads beneath KAI": replica("a", "0x30", parts=["certificate"]),
    "the kubelet restarts": {'fairslice_agent_up{part="kubelet"}': "1 1 0 0 0 1x25"},
    "the arbiter restarts once": {"fairslice_agent_arbiter_restarts_total": "0x5 1x25"},
    "a card is cordoned": {'fairslice_gpu_out_of_service{cause="cordon"}': "1x30"},
    "a card is at its power cap": {'fairslice_gpu_slowed{cause="power_cap"}': "1x30"},
    "a whole GPU is full": container(memory_used_bytes=f"{GIB + 2**27}x30", memory_limit_bytes=f"{GIB}x30"),
    "a container borrows memory": container(
        memory_used_bytes=f"{2 * GIB}x30",
        memory_limit_bytes=f"{GIB}x30",
        memory_borrowed_bytes=f"{GIB}x30",
        memory_suspended_bytes="0x30",
    ),
    "a container gets its guarantee and no spare time": busy(gpu_s=15, wait_s=45, share=0.25),
    "a container wants less than its share": busy(gpu_s=6, wait_s=20, share=0.5),
    "a container with no guarantee waits": busy(gpu_s=0.5, wait_s=59.5, share=0),
    "fairness dips": {"fairslice_gpu_fairness_ratio": "1x5 0.5 0.6 1x23"},
    "a container is lightly used": holding("0+1x400"),
    "a container has ended": container(gpu_seconds_total="500x400"),
}


def firing(alert):
    return f'ALERTS{{alertname="Fairslice{alert}", alertstate="firing"}}'


@pytest.mark.parametrize(("alert", "series", "early", "late"), TROUBLES, ids=[each[0] for each in TROUBLES])
def test_an_alert_fires_once_its_trouble_has_lasted(check_rules, alert, series, early, late):
    check_rules(series, [(early, f"absent({firing(alert)})"), (late, firing(alert))])


@pytest.mark.parametrize("case", NO_TROUBLES)
def test_no_alert_fires_when(check_rules, case):
    series = NO_TROUBLES[case]
    end = 400 if any(values.endswith("x400") for values in series.values()) else 30
    check_rules(series, [(end, 'absent_over_time(ALERTS{alertstate="firing"}[7h])')])


def test_a_refusal_is_soon_forgotten_also_when_the_agent_comes_back_at_another_address(check_rules):
    refusals = f"fairslice_container_memory_refusals_total{OF[:-1]}"
    series = {refusals + ',instance="old"}': "0 1x20 stale", refusals + ',instance="new"}': "_x24 1x20"}
    check_rules(series, [(5, firing("MemoryRefused")), (44, "absent_over_time(ALERTS[30m])")])


def test_every_alert_is_tested_here_and_every_rule_is_in_the_manual():
    rules = [rule for group in rule_groups() for rule in group["rules"]]
    assert {rule["alert"] for rule in rules if "alert" in rule} == {
        f"Fairslice{each[0]}" for each in TROUBLES
    }
    manual = (CHECKOUT / "docs/reference/alerts.md").read_text()
    assert [name for rule in rules if (name := rule.get("alert") or rule["record"]) not in manual] == []


def test_the_reference_is_what_the_programs_tables_make_of_it():
    assert reference.PAGE.read_text() == reference.page(), "run `python -m hack.generate.metrics_reference`"


def test_kai_gets_one_series_for_each_queue_in_which_only_fractions_count_by_their_use(check_rules):
    series = {
        f'fairslice_pool_{item}_gpu_seconds_total{{pool="team",namespace="{space}",instance="{node}"}}': text
        for space, node in ("a1", "b1", "a2")
        for item, text in (("reserved", "0+30x20"), ("used", "0+6x20"))
    }
    allocated = {"team": 3.5, "whole-only": 8}
    series |= {
        f'kai_queue_allocated_gpus{{queue_name="{q}",pod="p"}}': f"{n}x20" for q, n in allocated.items()
    }
    used, either = (
        "queue_name:fairslice_used_gpus:rate5m",
        "queue_name:fairslice_used_or_allocated_gpus:rate5m",
    )
    claims = [
        f"count({used}) == 1 and count({either}) == 2",
        f'abs({used}{{queue_name="team"}} - 0.3) < 1e-6',
        f'abs({either}{{queue_name="team"}} - 2.3) < 1e-6',
        f'{either}{{queue_name="whole-only"}} == 8',
    ]
    check_rules(series, [(15, claim) for claim in claims])


def test_gpu_hours_carry_the_project_also_of_a_namespace_that_is_gone_or_has_moved(check_rules):
    ties = {
        ("a", "p", "replica-1"): "1x90",
        ("a", "p", "replica-2"): "1x90",
        ("gone", "p", "replica-1"): "1x70 stale",
        ("moved", "p", "replica-1"): "1x70 stale",
        ("moved", "q", "replica-1"): "_x70 1x20",
    }
    series = {
        f'fairslice_openstack_namespace_info{{namespace="{space}",project_id="{project}",pod="{pod}"}}': text
        for (space, project, pod), text in ties.items()
    }
    series |= {
        f'fairslice_pool_{item}_gpu_seconds_total{{pool="any",namespace="{space}"}}': text
        for space in ("a", "gone", "moved", "untied")
        for item, text in (("reserved", "0+30x90"), ("used", "0+6x90"))
    }
    used, reserved = (f"project_id:fairslice_{item}_gpu_hours:increase1h" for item in ("used", "reserved"))
    claims = [
        f"count({used}) == 2",
        f'abs({used}{{project_id="p"}} - 0.2) < 1e-6',
        f'abs({reserved}{{project_id="q"}} - 0.5) < 1e-6',
    ]
    check_rules(series, [(85, claim) for claim in claims])


def test_the_example_scales_on_the_part_of_its_share_that_a_pod_keeps_busy(check_rules):
    (rule,) = yaml.safe_load((CHECKOUT / "docs/examples/scaling-adapter.yaml").read_text())["rules"]["custom"]
    query = rule["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.Series>>", rule["seriesQuery"])
    series = {}
    for pod, share in ("busy", 0.25), ("best-effort", 0):
        series[f'fairslice_container_gpu_seconds_total{{namespace="n",pod="{pod}"}}'] = "0+30x10"
        series[f'fairslice_container_time_share_ratio{{namespace="n",pod="{pod}"}}'] = f"{share}+0x10"
    query = query.replace("<<.LabelMatchers>>", 'namespace="n"')
    check_rules(series, [(5, f"sum({query}) == 2")])
