# A user's image, as the tests imagine it: Python and the usual ways to log in, and nothing of fairslice.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client openssh-server sudo \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* /etc/ssh/ssh_host_* \
    && useradd --create-home --password '*' guest \
    && echo 'guest ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/guest
