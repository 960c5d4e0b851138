"""The images that tests run, built with no registry from a Debian made on the spot."""

import hashlib
import os
import platform
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from hack.cluster import tools
from hack.cluster.podman import BUILD_TIMEOUT_S, FOLDER, Podman, sandboxed_podman

# Debian with Python. Left to itself it sleeps, so it also serves as the pause image.
BASE = "localhost/fairslice-base:test"
AGENT = "localhost/fairslice:test"
TENANT = "localhost/fairslice-tenant:test"
SCHEDULER = "localhost/fairslice-scheduler:test"
TINYGRAD = "localhost/fairslice-tinygrad:test"
PRELOADING = "localhost/fairslice-preloading:test"
ALL = (AGENT, TENANT, PRELOADING, SCHEDULER, TINYGRAD)

HERE = tools.CHECKOUT / "hack/cluster"
RECIPES = {  # a Dockerfile, and its context
    AGENT: (tools.CHECKOUT / "Dockerfile", tools.CHECKOUT),
    TENANT: (HERE / "tenant/Dockerfile", HERE / "tenant"),
    PRELOADING: (HERE / "preloading/Dockerfile", HERE / "preloading"),
    SCHEDULER: (HERE / "scheduler/Dockerfile", tools.KUBERNETES / "bin"),
    TINYGRAD: (HERE / "tinygrad/Dockerfile", HERE / "tinygrad"),
}
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"

# Another cluster that shares the cache may yet load an archive that is young, or among the latest.
KEEP_ARCHIVES_S, KEEP_ARCHIVES = 600, 4
KEEP_UNUSED_LAYERS = "168h"


def build(*names: str) -> Path:
    """Brings these images up to date with the checkout. Returns an archive of them and of BASE."""
    archive = FOLDER / f"{_digest(*names, _inputs())}.tar"
    with suppress(FileNotFoundError):
        os.utime(archive)
        return archive  # without waiting for podman, which serves one checkout at a time
    with sandboxed_podman(host_network=True) as podman:
        if not archive.exists():
            _build_base(podman)
            for name in names:
                podman.build(name, *RECIPES[name], BASE, *["EXTRAS=openstack"] * (name == AGENT))
            podman("image", "prune", "--force", f"--filter=until={KEEP_UNUSED_LAYERS}")
            _save(podman, [BASE, *names], archive)
    return archive


def _inputs() -> str:
    """A digest of all that the images are made from."""
    rules = (tools.CHECKOUT / ".dockerignore").read_text().splitlines()
    sources = [tools.CHECKOUT / rule[1:] for rule in rules if rule.startswith("!")]
    recipes = [HERE / "images.py", HERE / "podman.py", *(dockerfile for dockerfile, _ in RECIPES.values())]
    digest = hashlib.sha256(f"{public_names()}{Path(CERTIFICATES).read_text()}".encode())
    for top in sources + recipes:
        for path in [top, *sorted(top.rglob("*"))]:
            name = path.relative_to(tools.CHECKOUT)
            if path.is_file() and not {"__pycache__", "_native", "_proto"} & set(name.parts):
                digest.update(b"%s\0%s\0" % (bytes(name), path.read_bytes()))
    return digest.hexdigest()


def public_names() -> dict[str, str]:
    """The names by which the chart, the examples and the manual ask for these images."""
    version = (tools.KUBERNETES / ".contents").read_text().strip()
    return {
        BASE: "docker.io/library/python:3.12-slim",
        AGENT: f"docker.io/library/fairslice:{metadata.version('fairslice')}",
        SCHEDULER: f"registry.k8s.io/kube-scheduler:v{version}",
        TINYGRAD: "docker.io/library/python:3.13-slim",
    }


def _build_base(podman: Podman) -> None:
    tarball = "/run/tmp/base.tar"
    bootstrap = [
        "mmdebstrap",
        "--variant=apt",
        "--include=python3,python3-venv",
        "--dpkgopt=path-exclude=/usr/share/doc/*",
        "--dpkgopt=path-exclude=/usr/share/locale/*",
        "--dpkgopt=path-exclude=/usr/share/man/*",
        # pip must trust in a build what it trusts on the host, which may be behind a proxy.
        f"--customize-hook=upload {CERTIFICATES} {CERTIFICATES}",
        platform.freedesktop_os_release()["VERSION_CODENAME"],
        tarball,
    ]
    settings = [
        "--change=ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        f"--change=ENV PIP_CERT={CERTIFICATES}",
        '--change=CMD ["sleep", "infinity"]',
    ]
    recipe = _digest(*bootstrap, *settings, Path(CERTIFICATES).read_text())
    if not podman("images", "--quiet", f"--filter=reference={BASE}", f"--filter=label=recipe={recipe}"):
        podman.sandbox.run(*bootstrap, timeout_s=BUILD_TIMEOUT_S)
        podman("import", *settings, f"--change=LABEL recipe={recipe}", tarball, BASE)


def _save(podman: Podman, names: list[str], archive: Path) -> None:
    draft = FOLDER / "draft.tar"
    draft.unlink(missing_ok=True)
    podman("save", "--multi-image-archive", f"--output={draft}", *names)
    draft.rename(archive)
    for other in sorted(FOLDER.glob("*.tar"), key=os.path.getmtime)[:-KEEP_ARCHIVES]:
        if other.stat().st_mtime < time.time() - KEEP_ARCHIVES_S:
            other.unlink()


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
