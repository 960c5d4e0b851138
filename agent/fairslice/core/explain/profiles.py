"""A profile in words."""

from fairslice.core.reports.profiles import Profile

_MEANINGS = {
    "light": "it seldom has work",
    "narrow": "its kernels leave room for others beside them",
    "saturating": "it can use all of a GPU",
    "bursty": "it works in bursts, and others can use its pauses",
    "moderate": "it leaves short gaps between its kernels",
}


def describe(profile: Profile) -> str:
    """What is unknown is left out."""
    kind = ": ".join(filter(None, [profile.category.capitalize(), _MEANINGS.get(profile.category)]))
    alone = f"Alone it would keep a GPU busy for {profile.demand:.0%} of the time"
    if profile.width is not None:
        alone += f", on {profile.width:.0%} of the multiprocessors"
    sentences = [kind, alone]
    if profile.kernel_seconds:
        bursts = f", in bursts of {_duration(profile.burst_seconds)}" if profile.burst_seconds else ""
        sentences.append(f"Its kernels take {_duration(profile.kernel_seconds)} on average{bursts}")
    if profile.slowdown and profile.slowdown >= 1.05:
        sentences.append(f"Among its neighbours its work takes {profile.slowdown:g} times as long")
    return " ".join(f"{each}." for each in sentences)


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:g} {unit}"
