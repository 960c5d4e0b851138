# A Deployment that grows while its pods keep more than 70% of their shares of GPU time busy.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embedder
spec:
  selector:
    matchLabels: {app: embedder}
  template:
    metadata:
      labels: {app: embedder}
      annotations:
        fairslice.io/time-share: "0.25"
    spec:
      containers:
        - name: main
          image: embedder # your server
          resources:
            limits:
              fairslice.io/gpu-memory: 4Gi
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: embedder
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: embedder}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: gpu_share_used}
        target: {type: AverageValue, averageValue: 700m}
