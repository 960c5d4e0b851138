# Python with pip, for daemonset/examples/tinygrad.yaml. The test cluster has no route out, so pip finds the
# wheels that the example installs in a folder.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-pip \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
RUN pip download --no-cache-dir --dest /wheels tinygrad==0.14.0 nvidia-cuda-nvrtc-cu12==12.2.140 \
    && printf '[global]\nno-index = true\nfind-links = /wheels\n' >/etc/pip.conf
