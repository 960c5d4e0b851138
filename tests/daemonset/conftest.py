import json

import pytest

from hack.harness.prometheus import PROGRAMS, RULE_FILES, promtool
from tests.native.tools import unavailable


@pytest.fixture(scope="session")
def _prometheus_is_installed():
    if not (PROGRAMS / "prometheus").exists():
        unavailable("Prometheus is absent: run hack/install-cluster-tools")


@pytest.fixture
def check_rules(_prometheus_is_installed, tmp_path):
    """Runs the rules over `series`, in Prometheus's notation. A claim is a minute and a query."""

    def check(series, claims, interval="1m"):
        case = {
            "interval": interval,
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f"count({claim}) > bool 0",
                    "eval_time": f"{minute}m",
                    "exp_samples": [{"labels": "{}", "value": 1}],
                }
                for minute, claim in claims
            ],
        }
        path = tmp_path / "case.yaml"
        path.write_text(json.dumps({"rule_files": list(map(str, RULE_FILES)), "tests": [case]}))
        assert promtool("test", "rules", path) == ""

    return check
