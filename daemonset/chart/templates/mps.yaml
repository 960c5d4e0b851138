{{- range $agent := include "fairslice.agents" . | fromJsonArray }}
{{- if or $agent.config.mps $agent.config.hybrid }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "fairslice.namespaced" (list $ (print "fairslice-mps" $agent.suffix)) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "fairslice.groupSelector" (list "mps" $agent) | nindent 6 }}
  # MPS clients end with this pod, so an upgrade leaves it until its node has been drained.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels:
        {{- include "fairslice.groupSelector" (list "mps" $agent) | nindent 8 }}
        {{- include "fairslice.noSidecars" . | nindent 8 }}
      annotations:
        linkerd.io/inject: disabled
    spec:
      # Only for OpenShift's constraints: it never calls the API server.
      serviceAccountName: fairslice-agent
      automountServiceAccountToken: false
      # A daemon knows its clients by their PIDs.
      hostPID: true
      {{- include "fairslice.placement" (list $ $agent) | nindent 6 }}
      containers:
        - name: mps
          {{- include "fairslice.image" $ | nindent 10 }}
          args: [mps, {{ printf "--state-dir=%s" $agent.stateDir | quote }}]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility"}
          # No limit and no probe: either could end every client on the node.
          resources:
            requests: {cpu: 20m, memory: 256Mi}
          securityContext: {runAsUser: 0, privileged: {{ or $agent.privileged $agent.seesHost }}, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: state, mountPath: {{ quote $agent.stateDir }}}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- with include "fairslice.driverMounts" $agent }}{{ trim . | nindent 12 }}{{ end }}
      volumes:
        - name: state
          hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}
        - name: shared-memory
          hostPath: {path: /dev/shm/fairslice-mps, type: DirectoryOrCreate}
        {{- with include "fairslice.driverVolumes" $agent }}{{ trim . | nindent 8 }}{{ end }}
{{- end }}
{{- end }}
