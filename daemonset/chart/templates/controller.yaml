{{- if ne .Values.mode "node" }}
{{- $controller := deepCopy .Values.controller }}
{{- $dra := include "fairslice.dra" . }}
{{- if $dra }}{{ $_ := set $controller "config" (merge (dict "dra" true) ($controller.config | default dict)) }}{{ end }}
{{- $schedules := eq .Values.mode "controller" }}
{{- $config := include "fairslice.config" (list $ $controller) }}
{{- $schedulerConfig := include "fairslice.schedulerConfig" . -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-controller") | nindent 2 }}
data:
  config.yaml: |
    {{- $config | nindent 4 }}
  {{- if $schedules }}
  scheduler.yaml: |
    {{- $schedulerConfig | nindent 4 }}
  {{- end }}
{{- if $schedules }}
---
# The controller fills this. It outlives the release, and the next one adopts it.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-profiles") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-controller") | nindent 2 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels:
      {{- include "fairslice.selector" "controller" | nindent 6 }}
  strategy:
    type: RollingUpdate
    # No GPU pod can be created while no replica answers the webhook.
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
  template:
    metadata:
      labels:
        {{- include "fairslice.selector" "controller" | nindent 8 }}
        {{- include "fairslice.noSidecars" . | nindent 8 }}
      annotations:
        linkerd.io/inject: disabled
        checksum/config: {{ print $config $schedulerConfig | sha256sum | quote }}
        kubectl.kubernetes.io/default-container: controller
    spec:
      serviceAccountName: fairslice-controller
      {{- include "fairslice.placement" (list $ $controller) | nindent 6 }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "fairslice.selector" "controller" | nindent 20 }}
      containers:
        - name: controller
          {{- include "fairslice.image" . | nindent 10 }}
          args:
            - controller
            - --config=/etc/fairslice/config.yaml
            - --metrics-address=0.0.0.0:9411
            - --webhook-address=0.0.0.0:9443
            - --extender-address=127.0.0.1:9412
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: metrics, containerPort: 9411}
            - {name: webhook, containerPort: 9443}
          {{- include "fairslice.probes" "metrics" | nindent 10 }}
          lifecycle:
            # It goes on answering until the API server has learnt that it is leaving.
            preStop:
              sleep: {seconds: 3}
          resources:
            {{- toYaml $controller.resources | nindent 12 }}
          securityContext:
            {{- include "fairslice.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- if $controller.config.openstack }}
            - {name: openstack, mountPath: /etc/openstack, readOnly: true}
            {{- end }}
        {{- if $schedules }}
        - name: scheduler
          {{- /* Argo CD gives no patch number, and clouds add a suffix. */}}
          {{- $cluster := semver .Capabilities.KubeVersion.Version }}
          {{- $version := printf "v%d.%d.%d" $cluster.Major $cluster.Minor $cluster.Patch }}
          {{- with .Values.scheduler.image }}
          image: {{ printf "%s:%s" .repository (.tag | default $version) | quote }}
          {{- end }}
          command: [kube-scheduler, --config=/etc/fairslice/scheduler.yaml, --secure-port=0]
          {{- if and $dra (has (int $cluster.Minor) (list 34 35)) }}
          args: [--feature-gates=DRAConsumableCapacity=true]
          {{- end }}
          # The controller's health, on purpose: this container holds the Lease for both, and a pod whose
          # controller is dead must give it up.
          {{- include "fairslice.liveness" 9411 | nindent 10 }}
          resources:
            {{- toYaml .Values.scheduler.resources | nindent 12 }}
          securityContext:
            {{- include "fairslice.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: fairslice-controller}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- if $controller.config.openstack }}
        # Optional, so that its loss stops the sync and not the scheduling.
        - name: openstack
          secret: {secretName: {{ quote $controller.openstackSecret }}, optional: true}
        {{- end }}
{{- if $schedules }}
---
# The scheduler would make this itself, but nobody would then delete it.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice") | nindent 2 }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice-controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "fairslice.selector" "controller" | nindent 6 }}
{{- end }}
