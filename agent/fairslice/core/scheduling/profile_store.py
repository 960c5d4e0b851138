"""The profiles that the controller remembers, so that a workload's next pod is known before it runs."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

from pydantic import ValidationError

from fairslice.core.messages import Message
from fairslice.core.reports.profiles import Profile
from fairslice.core.requests.request import PREFIX

PROFILE = PREFIX + "profile"  # on a pod: its `StoredProfiles`

# Together these keep the stored text within the 1 MiB of a ConfigMap.
MAX_ENTRIES, MAX_KEY_LENGTH, MAX_CATEGORY_LENGTH = 2000, 300, 32
DAY_S = 86_400
FORGET_AFTER_S = 30 * DAY_S


class StoredProfiles(Message):
    """What was remembered when a pod was made. It only informs: the pod's owner can change it."""

    version: Literal[1] = 1
    workload: str
    containers: dict[str, Profile]

    @classmethod
    def of(cls, annotations: Mapping[str, str]) -> "StoredProfiles | None":
        try:
            return cls.model_validate_json(annotations[PROFILE])
        except (KeyError, ValidationError):
            return None

    def text(self) -> str:
        return self.model_dump_json(exclude_none=True)


class _Entry(Message):
    profile: Profile
    seen_at: int  # in Unix time. While a pod runs it is up to two days behind.


class _Stored(Message):
    version: Literal[1] = 1
    workloads: dict[str, _Entry]  # by NAMESPACE/KIND/NAME/CONTAINER


def _length(text: str) -> int:
    """With JSON's escapes: a pod may name any text as its owner."""
    return len(json.dumps(text)) - len('""')


class ProfileStore:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def recall(self, namespace: str, workload: str, container: str) -> Profile | None:
        entry = self._entries.get(f"{namespace}/{workload}/{container}")
        return entry.profile if entry else None

    def learn(self, namespace: str, workload: str, container: str, profile: Profile, now_s: int) -> None:
        key = f"{namespace}/{workload}/{container}"
        old = self._entries.get(key)
        is_known = old and profile.resembles(old.profile) and now_s - old.seen_at < DAY_S
        if not is_known:
            self._keep(key, profile, now_s)

    def merge(self, text: str) -> None:
        """Takes in what any replica has stored, where that is newer. Raises ValueError if it is damaged."""
        for key, entry in _Stored.model_validate_json(text).workloads.items():
            if key not in self._entries or self._entries[key].seen_at < entry.seen_at:
                self._keep(key, entry.profile, entry.seen_at)

    def _keep(self, key: str, profile: Profile, seen_at_s: int) -> None:
        if _length(key) <= MAX_KEY_LENGTH and _length(profile.category) <= MAX_CATEGORY_LENGTH:
            self._entries[key] = _Entry(profile=profile.outline(), seen_at=seen_at_s)

    def trim(self, now_s: int) -> None:
        """Namespaces keep their newest entries in turn, so none can push out another's few."""
        # An entry from a clock that was far ahead would never be forgotten.
        entries = {k: each for k, each in self._entries.items() if abs(now_s - each.seen_at) < FORGET_AFTER_S}
        if len(entries) > MAX_ENTRIES:
            by_namespace = defaultdict[str, list[str]](list)
            for key in sorted(entries, key=lambda key: -entries[key].seen_at):
                by_namespace[key.partition("/")[0]].append(key)
            ranked = sorted(
                (place, -entries[key].seen_at, key)
                for keys in by_namespace.values()
                for place, key in enumerate(keys)
            )
            entries = {key: entries[key] for *_, key in ranked[:MAX_ENTRIES]}
        self._entries = entries

    def text(self) -> str:
        """Equal memories give equal texts."""
        return _Stored(workloads=dict(sorted(self._entries.items()))).model_dump_json(exclude_none=True)
