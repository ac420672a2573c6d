# rankrun sends itself into the containers, so their glibc must be no older than it was built for.
FROM debian:stable-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev libmpich-dev make mpich \
    && rm -rf /var/lib/apt/lists/*
