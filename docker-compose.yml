# docker compose up                      serves imagenet on a CPU
# docker compose --profile gpu up gpu    on an NVIDIA GPU
# docs/docker.md lists the variables.
name: alexserve

x-build: &build
  context: .
  args:
    BASE_IMAGE:
    MODEL: ${MODEL:-imagenet}

x-server: &server
  pull_policy: build # otherwise an image built with another MODEL would be reused
  ports:
    - ${PUBLISH:-127.0.0.1:8000}:8000
  environment:
    ALEXSERVE_API_KEY: # passed on only if it is set, because the server refuses an empty key
    ALEXSERVE_WATCH:
    ALEXSERVE_MODEL: ${ALEXSERVE_MODEL:-${MODEL:-imagenet}}
  volumes:
    - ${MODELS_FOLDER:-no-models}:/mnt:ro
  read_only: true
  tmpfs: [/tmp] # where the workers share a mounted model's weights
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  init: true # as PID 1, Python would ignore a SIGTERM that arrives while it is starting
  stop_grace_period: 1m # longer than --drain-timeout

services:
  cpu:
    <<: *server
    build:
      <<: *build
      target: cpu

  gpu:
    <<: *server
    build:
      <<: *build
      target: gpu
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

volumes:
  no-models: # a mount cannot be optional, so this empty volume is the default
