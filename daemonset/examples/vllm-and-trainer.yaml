# A server and a trainer that fit on one 16 GiB GPU. The trainer gets all the time that the server leaves.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        fairslice.io/time-share: "0.7"
        fairslice.io/latency-sensitive: "true"
    spec:
      priorityClassName: fairslice-high
      containers:
        - name: main
          image: vllm/vllm-openai:latest
          # The part is of the quota less one CUDA context, which is all of the GPU that vLLM sees.
          args: [Qwen/Qwen2.5-1.5B-Instruct, --gpu-memory-utilization=0.85, --max-model-len=8192]
          ports:
            - containerPort: 8000
          resources:
            limits:
              fairslice.io/gpu-memory: 8Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  template:
    metadata:
      annotations:
        fairslice.io/time-share: "0.2"
    spec:
      priorityClassName: fairslice-low
      restartPolicy: Never
      containers:
        - name: main
          image: pytorch/pytorch:latest
          command:
            - python
            - -c
            - |
              import torch
              model = torch.nn.Linear(8192, 8192).cuda()
              optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
              for step in range(100_000):
                  optimizer.zero_grad()
                  model(torch.randn(1024, 8192, device="cuda")).square().mean().backward()
                  optimizer.step()
          resources:
            limits:
              fairslice.io/gpu-memory: 6Gi
