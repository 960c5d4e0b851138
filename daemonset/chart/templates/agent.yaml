{{- range $agent := include "fairslice.agents" . | fromJsonArray }}
{{- with $ }}
{{- $name := print "fairslice-agent" $agent.suffix }}
{{- $config := include "fairslice.config" (list $ $agent) }}
{{- if and (eq ($agent.config.injection | default "") "host-paths") (not $agent.config.driverRoot) }}
{{- fail "injection: host-paths needs agent.config.driverRoot, the node's folder that holds the driver" }}
{{- end }}
{{- if and (eq .Values.mode "kai") (or $agent.config.mig $agent.config.mps $agent.config.hybrid) }}
{{- fail "agent.config.mig, mps and hybrid do not work in mode kai, where KAI gives the GPU: remove them" }}
{{- end }}
{{- if eq ($agent.config.api | default "") "dra" }}
{{- if eq .Values.mode "kai" }}
{{- fail "agent.config.api: dra does not work in mode kai, where KAI gives the GPU: remove it" }}
{{- end }}
{{- if not (has ($agent.config.injection | default "auto") (list "auto" "host-paths")) }}
{{- fail "agent.config.api: dra writes its own CDI files: set agent.config.injection to auto" }}
{{- end }}
{{- end }}
{{- /* Each is a list or the word all, so they are compared as words. */}}
{{- $mps := regexFindAll "[a-z0-9-]+" (toString ($agent.config.mps | default list) | lower) -1 }}
{{- range regexFindAll "[a-z0-9-]+" (toString ($agent.config.hybrid | default list) | lower) -1 }}
{{- if has . $mps }}{{ fail (printf "agent.config.mps and hybrid both name %s: remove it from one of them" .) }}{{ end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fairslice.namespaced" (list $ $name) | nindent 2 }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "fairslice.namespaced" (list $ $name) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "fairslice.groupSelector" (list "agent" $agent) | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # Two agents on one node would fight over its sockets. Tenants run on while there is none.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $agent.maxUnavailable }}}
  template:
    metadata:
      labels:
        {{- include "fairslice.groupSelector" (list "agent" $agent) | nindent 8 }}
        {{- include "fairslice.noSidecars" . | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config | quote }}
        linkerd.io/inject: disabled
    spec:
      serviceAccountName: fairslice-agent
      # NVML names processes by their PIDs on the host.
      hostPID: true
      {{- include "fairslice.placement" (list $ $agent) | nindent 6 }}
      {{- if .Values.openshift }}
      initContainers:
        # CRI-O does not relabel a device plugin's mounts. What the agent makes inherits this label.
        - name: relabel
          {{- include "fairslice.image" . | nindent 10 }}
          command: [chcon, --recursive, --type=container_file_t, --range=s0, {{ quote $agent.stateDir }}]
          securityContext: {runAsUser: 0, privileged: true, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: state, mountPath: {{ quote $agent.stateDir }}}
      {{- end }}
      containers:
        - name: agent
          {{- include "fairslice.image" . | nindent 10 }}
          args:
            - agent
            - --config=/etc/fairslice/config.yaml
            - {{ printf "--state-dir=%s" $agent.stateDir | quote }}
            - --metrics-address=0.0.0.0:9410
            {{- if or $agent.config.mps $agent.config.hybrid }}
            - --external-mps
            {{- end }}
            {{- with $agent.simulate }}
            - {{ printf "--simulate=%s" . | quote }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: POD_UID
              valueFrom:
                fieldRef: {fieldPath: metadata.uid}
            # NVIDIA's runtime then shows the agent every GPU, through NVML only. The self-test of loans needs CUDA too.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: {{ if dig "elastic" "gpus" false $agent.config }}"compute,utility"{{ else }}utility{{ end }}}
            {{- if $agent.config.mig }}
            # And every MIG instance, which it grants only to a privileged container.
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
          # So that its last words are in the pod's status, where `fairslice doctor` finds them.
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: metrics, containerPort: 9410}
          {{- include "fairslice.probes" "metrics" | nindent 10 }}
          {{- $resources := deepCopy $agent.resources }}
          {{- if and (dig "elastic" "gpus" false $agent.config) (eq (dig "limits" "memory" "" $resources | toString) "1Gi") }}
          # The self-test of loans copies up to 2Gi of GPU memory into this container's own.
          {{- $_ := set $resources.limits "memory" "3Gi" }}
          {{- end }}
          resources:
            {{- toYaml $resources | nindent 12 }}
          securityContext:
            # The kubelet's sockets belong to root. Owning them takes no capability.
            runAsUser: 0
            {{- if or $agent.privileged $agent.config.mig $agent.seesHost }}
            privileged: true
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "fairslice.confined" . | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            {{- if ne .Values.mode "kai" }}
            # For DRA. After a change of `api`, the agent still serves the claims that run.
            - {name: plugins-registry, mountPath: /var/lib/kubelet/plugins_registry}
            {{- if not $agent.seesHost }}
            - {name: cdi, mountPath: /var/run/cdi}
            {{- end }}
            {{- end }}
            # The agent hands these paths to the kubelet, so they are the same inside as on the node.
            - {name: state, mountPath: {{ quote $agent.stateDir }}}
            {{- with include "fairslice.driverMounts" $agent }}{{ trim . | nindent 12 }}{{ end }}
            {{- with $agent.config.cgroupRoot }}
            # It only looks for a container's folder, and names that to the driver.
            - {name: cgroups, mountPath: {{ quote . }}, readOnly: true}
            {{- end }}
            {{- with $agent.config.configDrive }}
            - {name: config-drive, mountPath: {{ quote . }}, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        # The kubelet keeps this one here, whatever its --root-dir.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $agent.kubeletRoot | clean | quote }}, type: Directory}
        {{- if ne .Values.mode "kai" }}
        - name: plugins-registry
          hostPath: {path: {{ printf "%s/plugins_registry" $agent.kubeletRoot | clean | quote }}, type: DirectoryOrCreate}
        {{- if not $agent.seesHost }}
        - name: cdi
          hostPath: {path: /run/cdi, type: DirectoryOrCreate}
        {{- end }}
        {{- end }}
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        {{- with include "fairslice.driverVolumes" $agent }}{{ trim . | nindent 8 }}{{ end }}
        {{- if $agent.config.cgroupRoot }}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- end }}
        {{- with $agent.config.configDrive }}
        # The agent must start on a node that has none, too.
        - name: config-drive
          hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
        {{- end }}
{{- end }}
{{- end }}
