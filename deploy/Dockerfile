# Build it from the repository's root:  docker build -f deploy/Dockerfile -t outrider .
# The default torch wheel brings its own CUDA libraries, so one image serves GPUs and CPUs. They are CUDA 13's, which
# need driver 580 or later on the node.
FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM python:3.11-slim
# KubeRay's probes run bash, wget and grep. Triton builds its bindings with a C compiler when it first runs.
RUN apt-get update && apt-get install --yes --no-install-recommends wget gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY constraints.txt /tmp/
COPY --from=build /wheels /tmp/wheels
RUN pip install --no-cache-dir --constraint /tmp/constraints.txt "$(ls /tmp/wheels/*.whl)[data,s3]"

RUN useradd --create-home --uid 1000 ray && install --directory --owner ray /models
USER 1000
WORKDIR /home/ray
ENV HF_HOME=/models RAY_USAGE_STATS_ENABLED=0
# Triton's compiled kernels go on the same volume as the models, so that a restart need not compile them again.
ENV TRITON_CACHE_DIR=/models/triton
# GKE mounts NVIDIA's driver here, and expects the image to name the place.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
CMD ["outrider", "--help"]
