import pytest

import hatch_build
from fairslice.core.errors import InputError
from fairslice.core.requests.request import MAX_GPUS_PER_CONTAINER, TimeRequest, parse_annotations
from fairslice.core.units import GIB, MIB, parse_bytes


def parse(container="main", **values):
    annotations = {f"fairslice.io/{key.replace('_', '-')}": value for key, value in values.items()}
    return parse_annotations(annotations | {"example.com/time-share": "x"}, container, ["main", "side"])


def test_a_pod_that_says_nothing_gets_the_defaults():
    assert parse() == TimeRequest(None, 1.0, False)


def test_a_containers_own_values_override_the_pods():
    values = {
        "time_share": "0.2",
        "time_limit": " .5 ",
        "containers": '{"side": {"time-share": 0.1, "latency-sensitive": true}}',
    }
    assert parse("main", **values) == TimeRequest(0.2, 0.5, False)
    assert parse("side", **values) == TimeRequest(0.1, 0.5, True)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        *(
            ({"time_share": text}, "time-share is")
            for text in ["2", "-0.1", "", "nan", "inf", "30%", "0,3", "1_0"]
        ),
        ({"time_limit": "0"}, "from 0.001 to 1"),
        ({"time_share": "0.6", "time_limit": "0.5"}, "is above"),
        ({"latency_sensitive": "yes"}, '"true" or "false"'),
        ({"time_limt": "0.5"}, "did you mean 'time-limit'"),
        ({"containers": "{main: 1}"}, "is not JSON"),
        ({"containers": "[" * 100_000}, "is not JSON"),
        ({"containers": '{"main": 0.3}'}, "is not a map"),
        ({"containers": '{"mian": {}}'}, "did you mean 'main'"),
        ({"containers": '{"main": {"timelimit": "0.1"}}'}, "did you mean 'time-limit'"),
        ({"containers": '{"main": {"time-limit": null}}'}, "time-limit is 'null'"),
    ],
)
def test_a_mistake_is_named(values, cause):
    with pytest.raises(InputError, match=cause):
        parse(**values)


def test_a_users_text_stays_short_and_harmless_in_a_message():
    with pytest.raises(InputError) as error:
        parse(time_share="\x1b[2J\n" + "9" * 10_000)
    assert str(error.value).isprintable()
    assert len(str(error.value)) < 200


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [("2Gi", 2 * GIB), ("1.5 GiB", 1536 * MIB), ("512Mi", 512 * MIB), ("2G", 2 * 10**9)],
)
def test_sizes_are_read_as_kubernetes_writes_them(text, size_bytes):
    assert parse_bytes(text) == size_bytes


@pytest.mark.parametrize("text", ["16", "0", "3k", "500m", "-1Gi", "", "2 gigs"])
def test_a_size_that_is_surely_a_slip_is_refused(text):
    with pytest.raises(InputError, match="like 512Mi or 4Gi"):
        parse_bytes(text)


def test_a_container_may_have_as_many_gpus_as_the_interposers_status_page_holds():
    header = (hatch_build.SOURCES / "interposer/base/protocol.h").read_text()
    assert f"#define MAX_GPUS {MAX_GPUS_PER_CONTAINER}\n" in header
