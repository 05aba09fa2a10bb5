# The same system on a Redis Cluster of three primaries with replicas:
#   docker compose -f deploy/compose.yaml -f deploy/compose.cluster.yaml up --build
x-role: &role
  environment:
    SWINGSTREAM_REDIS: redis+cluster://redis1:6379,redis2:6379,redis3:6379
  depends_on: !override
    kafka:
      condition: service_healthy
    join:
      condition: service_completed_successfully

x-node: &node
  image: redis:8
  restart: unless-stopped
  command: [redis-server, --cluster-enabled, "yes", --cluster-node-timeout, "5000", --save, "900", "1"]
  healthcheck:
    test: [CMD-SHELL, redis-cli ping | grep PONG]
    interval: 5s
    start_period: 60s

services:
  ingest: *role
  refresh: *role
  score: *role
  train: *role
  serve: *role
  redis: !reset null

  # Nodes know each other by address, so theirs are fixed.
  redis1: {<<: *node, volumes: ["redis1:/data"], networks: {default: {ipv4_address: 172.29.0.11}}}
  redis2: {<<: *node, volumes: ["redis2:/data"], networks: {default: {ipv4_address: 172.29.0.12}}}
  redis3: {<<: *node, volumes: ["redis3:/data"], networks: {default: {ipv4_address: 172.29.0.13}}}
  redis4: {<<: *node, volumes: ["redis4:/data"], networks: {default: {ipv4_address: 172.29.0.14}}}
  redis5: {<<: *node, volumes: ["redis5:/data"], networks: {default: {ipv4_address: 172.29.0.15}}}
  redis6: {<<: *node, volumes: ["redis6:/data"], networks: {default: {ipv4_address: 172.29.0.16}}}

  join:
    image: redis:8
    command:
      - sh
      - -c
      - |
        redis-cli -h redis1 cluster info | grep -q cluster_slots_assigned:16384 ||
          redis-cli --cluster create $$(seq -f 172.29.0.%g:6379 11 16) --cluster-replicas 1 --cluster-yes
    depends_on:
      redis1: {condition: service_healthy}
      redis2: {condition: service_healthy}
      redis3: {condition: service_healthy}
      redis4: {condition: service_healthy}
      redis5: {condition: service_healthy}
      redis6: {condition: service_healthy}

networks:
  default:
    ipam:
      config:
        - {subnet: 172.29.0.0/24, ip_range: 172.29.0.128/25}

volumes:
  redis1:
  redis2:
  redis3:
  redis4:
  redis5:
  redis6:
