"""ResourceClaims as a user writes them."""

DRIVER = "gpu.fairslice.io"


def request(name="gpu", count=1, device_class=DRIVER, **amounts):
    capacity = {"capacity": {"requests": amounts}} if amounts else {}
    return {"name": name, "exactly": {"deviceClassName": device_class, "count": count, **capacity}}


def claim(name, *requests, parameters=None, **devices):
    if parameters:
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": parameters}}]
    spec = {"devices": {"requests": requests, **devices}}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
        "spec": spec,
    }


def template(name, *requests, **devices):
    made = claim(name, *requests, **devices)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def claiming(pod, *templates, key="resourceClaimTemplateName"):
    """Each container that names no claim yet gets all of these."""
    pod["spec"]["resourceClaims"] = [{"name": name, key: name} for name in templates]
    for container in pod["spec"]["containers"]:
        container["resources"].setdefault("claims", [{"name": name} for name in templates])
    return pod


def booked(kubectl):
    """By pod, the device, memory and time of each of our results."""
    found = {}
    for item in kubectl.list("resourceclaims"):
        for consumer in item["status"].get("reservedFor", ()):
            found.setdefault(consumer["name"], []).extend(
                (each["device"], each["consumedCapacity"]["memory"], each["consumedCapacity"]["time"])
                for each in item["status"]["allocation"]["devices"]["results"]
                if each["driver"] == DRIVER
            )
    return found
