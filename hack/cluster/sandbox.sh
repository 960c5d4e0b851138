#!/bin/bash
# Holds a set of private namespaces for as long as its standard input stays open.
#
#   sandbox.sh CGROUP {private|host} [WRITABLE_FOLDER...]
#
# The second argument chooses the network. Prints the host's PID of the first process inside once all
# is ready. That process ends when the input closes, as it does however the owner dies, and the kernel
# then kills everything else inside. Only the cgroup is left to remove.
set -euo pipefail

# The kubelet insists on these values, and they are the host's own: no namespace covers them.
KUBELET_SYSCTLS=(
    vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000
)

# Without the option, mount would keep notes in the host's /run.
mount() { command mount --no-mtab "$@"; }

inside() {
    local network=$1 host_pid folder setting
    shift
    read -r host_pid _ </proc/self/stat # This is still the host's /proc.
    mount -t proc proc /proc

    for folder; do mount --bind "$folder" "$folder"; done
    mount -o remount,bind,ro /
    for folder in /run /var/lib /var/log /dev/shm; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
    mkdir -m 1777 /run/tmp

    umount --recursive --lazy /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    # A cgroup that holds processes cannot hand controllers to its children.
    mkdir /sys/fs/cgroup/programs
    echo 0 >/sys/fs/cgroup/programs/cgroup.procs

    for setting in "${KUBELET_SYSCTLS[@]}"; do
        echo "${setting#*=}" >/run/sysctl
        mount --bind /run/sysctl "/proc/sys/${setting%=*}"
        rm /run/sysctl
    done
    # unshare has cut the ties to the host's mounts, so this shares with containers only.
    mount --make-rshared /
    if [[ $network == private ]]; then ip link set lo up; fi

    echo "$host_pid"
    cat >/dev/null # While it waits for cat, the shell also reaps the sandbox's orphans.
}

remove_cgroup() {
    # Each nsenter that led into the sandbox is a member too, and takes a moment to follow its child.
    for _ in {1..100}; do
        find "$1" -depth -type d -delete 2>/dev/null && return
        sleep 0.1
    done
    echo "sandbox.sh: could not remove $1" >&2
    return 1
}

outside() {
    local cgroup=$1 namespaces=(--cgroup --ipc --mount --pid --uts)
    shift
    if [[ $1 == private ]]; then namespaces+=(--net); fi
    mkdir "$cgroup"
    # shellcheck disable=SC2064
    trap "remove_cgroup ${cgroup@Q}" EXIT
    # A signal sent to a whole tree of processes must not end this one before the sandbox has gone.
    trap : HUP INT TERM
    (
        echo 0 >"$cgroup/cgroup.procs"
        exec unshare "${namespaces[@]}" --propagation private --fork --kill-child bash "$0" --inside "$@"
    )
}

if [[ $1 == --inside && $$ == 1 ]]; then inside "${@:2}"; else outside "$@"; fi
