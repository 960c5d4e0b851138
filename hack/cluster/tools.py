"""Where `hack/install-cluster-tools` puts the programs, and whether this machine can run them."""

import os
import shutil
import subprocess
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fairslice"

KUBERNETES = CACHE / "tools/kubernetes"
PATH = ":".join(
    [
        str(KUBERNETES / "bin"),
        str(CACHE / "tools/helm/bin"),
        str(CACHE / "tools/containerd/usr/bin"),
        str(CACHE / "tools/debian/usr/bin"),
        "/usr/sbin:/usr/bin:/sbin:/bin",
    ]
)
CNI_PLUGINS = Path("/usr/lib/cni")

PROGRAMS = [
    *("kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "etcd", "helm"),
    *("containerd", "ctr", "runc", str(CNI_PLUGINS / "bridge")),
    *("podman", "conmon", "crun", "mmdebstrap"),
    *("ip", "nsenter", "openssl", "unshare"),
]


def cgroup2_root() -> Path | None:
    """The cgroup v2 tree, which a host that still uses v1 keeps in a subfolder."""
    candidates = [Path("/sys/fs/cgroup"), Path("/sys/fs/cgroup/unified")]
    return next((root for root in candidates if (root / "cgroup.controllers").exists()), None)


def obstacle() -> str | None:
    """Why the cluster cannot run on this machine, if it cannot."""
    if os.geteuid() != 0:
        return "the test cluster needs root"
    if absent := [program for program in PROGRAMS if not shutil.which(program, path=PATH)]:
        return f"the test cluster lacks {', '.join(absent)}: run hack/install-cluster-tools"
    if not (cgroups := cgroup2_root()) or not os.access(cgroups, os.W_OK):
        return "the test cluster needs a writable cgroup v2 tree under /sys/fs/cgroup"
    for folder in (CHECKOUT, CACHE):
        if any(folder.is_relative_to(hidden) for hidden in ("/run", "/var/lib", "/var/log", "/dev/shm")):
            return f"the test cluster's own mounts would hide {folder}: move it"
    trial = ["unshare", "--mount", "--net", "--pid", "--fork", "true"]
    if subprocess.run(trial, env={"PATH": PATH}, capture_output=True).returncode:
        return "the test cluster needs to make namespaces, which takes CAP_SYS_ADMIN"
    return None
