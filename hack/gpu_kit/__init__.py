"""The GPU kit: one archive that tries fairslice on a card, with no network and no root.

`build` makes the archive, and `install` is its `run`. `supervisor` runs each of `steps` in a `worker`, which
has an agent of its own. As in the doctor, a check gives findings, and its probes run in child processes.
"""
