"""Reads the ResourceClaims and templates that a new pod names, for the webhook."""

import asyncio
import re

from fairslice.core.dra import claims, preparation
from fairslice.core.dra.requests import read_requests
from fairslice.core.errors import InputError
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.request import DRIVER
from fairslice.kube.api import Api, ApiError, Object, claims_path
from fairslice.kube.pods import owner_of

LOOKUP_S = 5  # the API server waits 10 s for a review
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]{0,252}")


async def read_specs(api: Api, draft: MutablePod, pod: Object) -> dict[str, Object]:
    """By the pod's name for each claim. One that does not exist yet is empty, or refused."""
    entries = pod["spec"].get("resourceClaims", ())
    try:
        async with asyncio.timeout(LOOKUP_S):
            return {each["name"]: await _read_spec(api, draft, pod, each) for each in entries}
    except (ApiError, TimeoutError) as error:
        cause = str(error) or "the API server is slow"
        raise InputError(f"the pod's ResourceClaims cannot be read ({cause}): try again") from None


async def _read_spec(api: Api, draft: MutablePod, pod: Object, entry: Object) -> Object:
    template = entry.get("resourceClaimTemplateName")
    kind = "ResourceClaimTemplate" if template else "ResourceClaim"
    name = template or entry.get("resourceClaimName", "")
    if not _NAME.fullmatch(name):  # the API server refuses the pod, but only after this review
        return {}
    try:
        item = await api.get(f"{claims_path(draft.namespace, f'{kind.lower()}s')}/{name}")
    except ApiError as error:
        if error.status != 404:
            raise
        # A pod's owner tries again. Other software may make a pod first, and its claim later.
        if template and owner_of(pod["metadata"]):
            raise InputError(f"{kind} {name} does not exist: create it before the pod") from None
        draft.warnings.append(
            f"{kind} {name} does not exist. If it is for {DRIVER}, create the pod again after it"
        )
        return {}
    spec: Object = item["spec"].get("spec", {}) if template else item["spec"]
    if not template and read_requests(name, spec):
        for other in preparation.consumers(item).values():
            if not owner_of(pod["metadata"]):  # a workload's next pod waits for the claim instead
                raise claims.shared_claim(name, (other, pod["metadata"].get("name", "this one")))
    return spec
