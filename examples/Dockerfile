# An image for `rankrun --image`. Its glibc must be no older than the one that rankrun was built for.
FROM debian:stable-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libmpich-dev make mpich \
    && rm -rf /var/lib/apt/lists/*
