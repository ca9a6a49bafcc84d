# A controller and a worker for each GPU of this machine. In the unpacked archive's deploy/docker:
#   ../make-secrets.sh secrets controller && mkdir shared state
#   export LOCKSTEP_USER=$(id -u):$(id -g)
#   docker compose --profile gpu up --build --detach     # or --profile cpu
#   docker compose run --rm cli submit job.yaml --wait   # shared/job.yaml
name: lockstep

x-common: &common
  image: lockstep
  # The owner of the secrets and of the shared folder.
  user: ${LOCKSTEP_USER:-1000:1000}
  volumes: [./shared:/srv/lockstep]

x-client-environment: &client-environment
  LOCKSTEP_CONTROLLER: controller:7470
  LOCKSTEP_TLS_CA: /run/secrets/ca.pem
  XDG_CACHE_HOME: /srv/lockstep/.cache

x-workers: &workers
  <<: *common
  environment:
    <<: *client-environment
    LOCKSTEP_TOKEN_FILE: /run/secrets/worker.token
  secrets: [ca.pem, worker.token]
  # So that they stop, and save, before the controller does.
  depends_on: [controller]
  stop_grace_period: 120s
  restart: on-failure
  shm_size: 8gb

services:
  controller:
    <<: *common
    build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
    command: >
      lockstep-controller --listen 0.0.0.0:7470 --http-listen 0.0.0.0:9470
      --state-dir /var/lib/lockstep --allow-write /srv/lockstep
      --tls-cert /run/secrets/tls.crt --tls-key /run/secrets/tls.key
      --token-file /run/secrets/admin.token --read-token-file /run/secrets/reader.token
      --worker-token-file /run/secrets/worker.token
    environment: {XDG_CACHE_HOME: /srv/lockstep/.cache}
    secrets: [tls.crt, tls.key, admin.token, reader.token, worker.token]
    volumes: [./shared:/srv/lockstep, ./state:/var/lib/lockstep]
    ports: ["127.0.0.1:7470:7470", "127.0.0.1:9470:9470"]
    restart: on-failure

  gpu-workers:
    <<: *workers
    profiles: [gpu]
    command: lockstep-worker --workers gpus --grace-period 110s --allow-write /srv/lockstep
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  cpu-workers:
    <<: *workers
    profiles: [cpu]
    command: >
      lockstep-worker --workers 2 --device cpu --grace-period 110s --allow-write /srv/lockstep

  cli:
    <<: *common
    profiles: [cli]
    entrypoint: [lockstep]
    environment:
      <<: *client-environment
      LOCKSTEP_TOKEN_FILE: /run/secrets/admin.token
    secrets: [ca.pem, admin.token]

secrets:
  ca.pem: {file: secrets/ca.pem}
  tls.crt: {file: secrets/tls.crt}
  tls.key: {file: secrets/tls.key}
  admin.token: {file: secrets/admin.token}
  reader.token: {file: secrets/reader.token}
  worker.token: {file: secrets/worker.token}
