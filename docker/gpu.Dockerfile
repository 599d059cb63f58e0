# docker build -f docker/gpu.Dockerfile -t bplat:gpu .
# CUDA, cuDNN and TensorRT come from their wheels. The NVIDIA Container Toolkit mounts the host's driver (r580 or later).
ARG BASE=python:3.12.11-slim-bookworm

FROM ${BASE} AS build
# For our resizer and CPU kernels. The compiler stays in this stage, and Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# tensorrt, whose libraries come from NVIDIA's own package index, or tensorrt-rtx, for RTX cards.
ARG TENSORRT=tensorrt
COPY . /src
RUN python3 /src/docker/requirements.py "$TENSORRT" > /src/requirements.txt \
    && python3 -m venv /opt/bplat \
    && /opt/bplat/bin/pip install --no-cache-dir --no-deps /src \
    && /opt/bplat/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /src/requirements.txt /src/
RUN python3 -m venv /opt/bplat \
    && /opt/bplat/bin/pip install --no-cache-dir --requirement /src/requirements.txt \
    && /opt/bplat/bin/pip uninstall --yes pip setuptools
COPY --from=build /opt/bplat /opt/bplat
RUN install -d -o 10001 -g 10001 /cache
# With BPLAT_DEVICE=cuda, a container without a GPU stops instead of serving from the CPU.
# GKE mounts the driver under /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/bplat/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONDONTWRITEBYTECODE=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUDA_CACHE_PATH=/cache/cuda \
    BPLAT_CACHE=/cache \
    BPLAT_CONTAINER_ROOT=/ \
    BPLAT_HOST=:: \
    BPLAT_WORKERS=auto \
    BPLAT_DEVICE=cuda
VOLUME /cache
# SageMaker expects root: --build-arg RUN_AS=0
ARG RUN_AS=10001:10001
USER $RUN_AS
EXPOSE 8000
# The first start builds a TensorRT engine.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m CMD ["python", "-m", "bplat.serve.probe"]
ENTRYPOINT ["bplat"]
CMD ["serve"]
