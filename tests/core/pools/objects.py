"""Pool objects, briefly."""

from datetime import UTC, datetime

from fairslice.core.pool_specs.policy import read_policy

NOW = datetime(2026, 3, 4, 12, tzinfo=UTC)  # a Wednesday


def pool(name, **spec):
    return {"apiVersion": "fairslice.io/v1alpha1", "kind": "Pool", "metadata": {"name": name}, "spec": spec}


def policy(*objects):
    made, mistakes = read_policy(objects)
    assert mistakes == []
    return made
