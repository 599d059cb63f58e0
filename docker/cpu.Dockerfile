# docker build -f docker/cpu.Dockerfile -t bplat:cpu .
ARG BASE=python:3.12.11-slim-bookworm

FROM ${BASE} AS build
COPY . /src
RUN sh /src/docker/install.sh cpu /src /opt/bplat

FROM ${BASE}
COPY --from=build /opt/bplat /opt/bplat
ENV PATH=/opt/bplat/bin:$PATH \
    PYTHONDONTWRITEBYTECODE=1 \
    BPLAT_HOST=0.0.0.0 \
    BPLAT_DEVICE=cpu
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=1m CMD ["python", "-m", "bplat.serve.probe"]
ENTRYPOINT ["bplat"]
CMD ["serve"]
