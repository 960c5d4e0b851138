# Shows the agent the node's cgroups, so that the driver (615 or later, with cgroup v2) can hold each
# container to its memory quota too. That binds static and musl programs, which the interposer cannot.
#
# Add `cgroupRoot: /host/cgroup` to the agent's configuration, then:
# kubectl -n fairslice patch daemonset fairslice-agent --patch-file daemonset/patches/cgroups.yaml
spec:
  template:
    spec:
      containers:
        - name: agent
          volumeMounts:
            # The agent only looks for a container's folder, and names it to the driver.
            - {name: cgroups, mountPath: /host/cgroup, readOnly: true}
      volumes:
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
