# docker build -f docker/cpu.Dockerfile -t bplat:cpu .
ARG BASE=python:3.12.11-slim-bookworm

FROM ${BASE} AS build
# For our resizer and CPU kernels. The compiler stays in this stage, and Debian keeps no old versions to pin.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
COPY . /src
RUN python3 /src/docker/requirements.py cpu > /src/requirements.txt \
    && python3 -m venv /opt/bplat \
    && /opt/bplat/bin/pip install --no-cache-dir --no-deps /src \
    && /opt/bplat/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /src/requirements.txt /src/
RUN python3 -m venv /opt/bplat \
    && /opt/bplat/bin/pip install --no-cache-dir --requirement /src/requirements.txt \
    && /opt/bplat/bin/pip uninstall --yes pip setuptools
COPY --from=build /opt/bplat /opt/bplat
ENV PATH=/opt/bplat/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    BPLAT_CONTAINER_ROOT=/ \
    BPLAT_HOST=:: \
    BPLAT_WORKERS=auto \
    BPLAT_DEVICE=cpu
# SageMaker expects root: --build-arg RUN_AS=0
ARG RUN_AS=10001:10001
USER $RUN_AS
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=1m CMD ["python", "-m", "bplat.serve.probe"]
ENTRYPOINT ["bplat"]
CMD ["serve"]
