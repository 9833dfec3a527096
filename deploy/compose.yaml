# docker compose -f deploy/compose.yaml up --build cpu
# docker compose -f deploy/compose.yaml up --build gpu
# docker compose -f deploy/compose.yaml up --build four-gpus
# On a driver older than 580, set TENSORRT_EXTRA=tensorrt-cu12 first.
name: enginebox

x-server: &server
  command: ["serve", "--config", "/etc/enginebox.yaml"]
  # Only this machine can connect. Set ENGINEBOX_API_KEY before you widen that.
  ports: ["127.0.0.1:8000:8000"]
  environment:
    ENGINEBOX_API_KEY:
    HF_TOKEN:
  restart: unless-stopped
  # Above the default drain-timeout of 60 seconds.
  stop_grace_period: 75s
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  cpu:
    <<: *server
    build: {context: .., target: cpu}
    image: enginebox:cpu
    volumes:
      - ../configs/cpu.yaml:/etc/enginebox.yaml:ro
      - cache:/cache

  gpu:
    <<: *server
    profiles: [gpu]
    build: &tensorrt-image
      context: ..
      target: tensorrt
      args: {TENSORRT_EXTRA: "${TENSORRT_EXTRA:-tensorrt}"}
    image: enginebox:tensorrt
    volumes:
      - ../configs/gpu.yaml:/etc/enginebox.yaml:ro
      - cache:/cache
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  four-gpus:
    <<: *server
    profiles: [four-gpus]
    build: *tensorrt-image
    image: enginebox:tensorrt
    volumes:
      - ../configs/four-gpus.yaml:/etc/enginebox.yaml:ro
      - cache:/cache
    # NCCL links the ranks through /dev/shm, and Docker's default of 64 MB is too small.
    shm_size: 1gb
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 4, capabilities: [gpu]}

volumes:
  cache:
