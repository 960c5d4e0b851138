# An image that preloads a library of its own, as some do with an allocator.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

RUN cp /usr/lib/*-linux-gnu/libanl.so.1 /opt/of-the-image.so && echo /opt/of-the-image.so >/etc/ld.so.preload
