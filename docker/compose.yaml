# docker compose -f docker/compose.yaml up --build
# For your own model: MODELS=/folder/with/it BPLAT_MODEL=/models/x.onnx docker compose ...
x-common: &common
  ports: ["127.0.0.1:8000:8000"]
  environment:
    BPLAT_MODEL:
    BPLAT_API_KEY:
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 70s

services:
  gpu:
    <<: *common
    image: bplat:gpu
    build: {context: .., dockerfile: docker/gpu.Dockerfile, args: {TENSORRT: "${TENSORRT:-tensorrt}"}}
    volumes: ["${MODELS:-../bplat/pretrained}:/models:ro", "engines:/cache"]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  # Only when named: docker compose -f docker/compose.yaml up --build cpu
  cpu:
    <<: *common
    profiles: [cpu]
    image: bplat:cpu
    build: {context: .., dockerfile: docker/cpu.Dockerfile}
    volumes: ["${MODELS:-../bplat/pretrained}:/models:ro"]

volumes:
  engines:
