# docker compose -f deploy/compose.yaml up --build
# Starts a server and Prometheus, and puts the server under load for a minute.
name: cuboid

x-cuboid: &cuboid
  image: cuboid
  pull_policy: never
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *cuboid
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      CUBOID_METRICS_LISTEN: 0.0.0.0:8002
    ports: ["127.0.0.1:8001:8001"]
    volumes: ["${MODELS:-../scripts/demo_model}:/models:ro"]
    mem_limit: 4g
    # Longer than the 25 s that the server gives to accepted work.
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus.yaml:/etc/prometheus/prometheus.yml:ro"]

  load:
    <<: *cuboid
    command: cuboid load conv3d --server server:8001 --concurrency 4 --duration 60
    healthcheck:
      disable: true
    depends_on:
      server:
        condition: service_healthy
