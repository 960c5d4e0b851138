# The fairslice node agent. Set the image below, then: kubectl apply -f daemonset/fairslice.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: fairslice
  labels:
    # hostPID and hostPath volumes need this level. The container itself is not privileged.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: fairslice-agent
  namespace: fairslice
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: fairslice-agent
rules:
  # To follow the annotations of the pods on its node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  # To tell a pod's owner about a bad annotation or a refused allocation.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: fairslice-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: fairslice-agent
subjects:
  - kind: ServiceAccount
    name: fairslice-agent
    namespace: fairslice
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: fairslice-agent
  namespace: fairslice
data:
  config.yaml: |
    version: 1
    # How the GPU and its driver reach a container: envvar, cdi, volume-mounts or host-paths.
    # It must match the node's container runtime; the wrong one leaves containers with no GPU.
    injection: envvar
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: fairslice-agent
  namespace: fairslice
  labels:
    app.kubernetes.io/name: fairslice
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: fairslice
      app.kubernetes.io/component: agent
  updateStrategy:
    type: RollingUpdate
    # Two agents on one node would fight over its sockets. Tenants run on while there is none.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: fairslice
        app.kubernetes.io/component: agent
    spec:
      # Where only some nodes have GPUs, add a nodeSelector for them.
      # Where NVIDIA's runtime is not the default, add runtimeClassName: nvidia.
      serviceAccountName: fairslice-agent
      priorityClassName: system-node-critical
      # NVML names processes by their PIDs on the host.
      hostPID: true
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          image: fairslice:0.1.0
          args:
            - agent
            - --config=/etc/fairslice/config.yaml
            - --state-dir=/var/lib/fairslice
            - --metrics-address=0.0.0.0:9410
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            # NVIDIA's runtime then shows the agent every GPU, through NVML only.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9410}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            # No CPU limit: a throttled arbiter would leave the GPU idle between turns.
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            # The kubelet's sockets belong to root. Owning them takes no capability.
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          # The agent hands paths to the kubelet, so they must be the same inside as on the host.
          volumeMounts:
            - {name: config, mountPath: /etc/fairslice, readOnly: true}
            - {name: state, mountPath: /var/lib/fairslice}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
      volumes:
        - name: config
          configMap: {name: fairslice-agent}
        - name: state
          hostPath: {path: /var/lib/fairslice, type: DirectoryOrCreate}
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
        - name: pod-resources
          hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
