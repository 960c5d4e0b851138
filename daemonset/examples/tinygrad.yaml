# Three pods train tinygrad models, which know nothing of fairslice. On one GPU, `small-share` and `large-share`
# complete steps at 1:3. The model of `too-large` outgrows its 2 GiB, and that pod alone fails, with tinygrad's
# MemoryError. Follow them with `kubectl logs`. The scheduler may part them if the cluster has several GPUs.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tinygrad-trainer
data:
  start.sh: |
    set -e
    export HOME=/tmp PYTHONPATH=/tmp/packages NVRTC_PATH=/tmp/packages/nvidia/cuda_nvrtc/lib
    # NVRTC must know the card, and be no newer than the driver's CUDA. Blackwell needs 12.8 or later.
    pip install --quiet --no-compile --target /tmp/packages tinygrad==0.14.0 nvidia-cuda-nvrtc-cu12==12.2.140
    # Without PARALLEL=0, tinygrad starts a compiler process for each of the node's cores.
    DEV=CUDA PARALLEL=0 exec python3 -u /trainer/train.py "$@"
  train.py: |
    """Teaches a network of LAYERS layers to reproduce its input."""
    import sys
    import time

    from tinygrad import Context, Tensor, TinyJit, nn

    LAYERS, WIDTH, BATCH = int(sys.argv[1]), 2048, 16384

    layers = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)]
    optimizer = nn.optim.SGD(nn.state.get_parameters(layers), lr=0.01)
    samples = Tensor.randn(BATCH, WIDTH).realize()


    @TinyJit
    def learn(wanted: Tensor) -> Tensor:
        optimizer.zero_grad()
        x = wanted
        for layer in layers:
            x = layer(x).tanh()
        loss = (x - wanted).square().mean().backward()
        return loss.realize(*optimizer.schedule_step())


    began = time.monotonic()
    with Context(TRAINING=1):
        for step in range(1, 100_001):
            loss = learn(samples).item()
            if step % 10 == 0:
                print(f"step {step} after {time.monotonic() - began:.3f} s: loss {loss:.4f}")
---
apiVersion: v1
kind: Pod
metadata:
  name: small-share
  annotations:
    fairslice.io/time-share: "0.2"
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  volumes: [{name: trainer, configMap: {name: tinygrad-trainer}}]
  containers:
    - name: main
      image: python:3.13-slim
      command: [sh, /trainer/start.sh, "4"]
      volumeMounts: [{name: trainer, mountPath: /trainer}]
      resources:
        limits:
          fairslice.io/gpu-memory: 4Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: large-share
  annotations:
    fairslice.io/time-share: "0.6"
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  volumes: [{name: trainer, configMap: {name: tinygrad-trainer}}]
  containers:
    - name: main
      image: python:3.13-slim
      command: [sh, /trainer/start.sh, "4"]
      volumeMounts: [{name: trainer, mountPath: /trainer}]
      resources:
        limits:
          fairslice.io/gpu-memory: 4Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: too-large
  annotations:
    fairslice.io/time-share: "0.1"
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  volumes: [{name: trainer, configMap: {name: tinygrad-trainer}}]
  containers:
    - name: main
      image: python:3.13-slim
      command: [sh, /trainer/start.sh, "16"]
      volumeMounts: [{name: trainer, mountPath: /trainer}]
      resources:
        limits:
          fairslice.io/gpu-memory: 2Gi
