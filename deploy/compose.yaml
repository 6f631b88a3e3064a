# Three ZooKeeper members, two routers and three nodes on one machine. See docs/compose.md.
# Nothing here is encrypted or authenticated: routers and nodes run with --insecure (as its variable)
# on a private network, and ports are published on 127.0.0.1 only. compose.secure.yaml secures it.

x-build: &build
  context: ..
  dockerfile: deploy/Dockerfile
  args:
    BASE_IMAGE: ${SHARDKV_BASE_IMAGE:-debian:bookworm-slim}
    OFFLINE: ${SHARDKV_OFFLINE:-}

x-service: &service
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

x-zookeeper: &zookeeper
  <<: *service
  build: {<<: *build, target: zookeeper}

x-router: &router
  <<: *service
  build: *build
  environment:
    SHARDKV_INSECURE: "true"
    SHARDKV_ZOOKEEPER: zookeeper1:2181,zookeeper2:2181,zookeeper3:2181
    SHARDKV_START_COMMAND: docker compose start {node}
  depends_on:
    zookeeper1: {condition: service_healthy}
    zookeeper2: {condition: service_healthy}
    zookeeper3: {condition: service_healthy}

x-node: &node
  <<: *service
  build: *build
  environment:
    SHARDKV_INSECURE: "true"
  # A retired node exits with 0, and stays down. So that any other comes back with the engine after
  # a reboot, one that is told to stop ends with the signal's status.
  restart: on-failure
  entrypoint:
    - sh
    - -c
    - trap 'kill $$!; wait $$!; exit 143' TERM INT; shardkv "$$@" & wait $$!
    - shardkv
  stop_grace_period: 30s
  depends_on:
    router1: {condition: service_healthy}
    router2: {condition: service_healthy}

# Processes advertise their service's name, since a container's address changes.
services:
  zookeeper1:
    <<: *zookeeper
    command: ["1"]
    volumes: ["zookeeper1:/data"]

  zookeeper2:
    <<: *zookeeper
    command: ["2"]
    volumes: ["zookeeper2:/data"]

  zookeeper3:
    <<: *zookeeper
    command: ["3"]
    volumes: ["zookeeper3:/data"]

  router1:
    <<: *router
    command: >-
      router --listen 0.0.0.0:7400 --advertise router1:7400
      --peer-listen 0.0.0.0:7500 --peer-advertise router1:7500
      --http 0.0.0.0:7480 --http-advertise localhost:${SHARDKV_DASHBOARD1_PORT:-7480}
      --dynamodb 0.0.0.0:8000 --dynamodb-advertise localhost:${SHARDKV_DYNAMODB1_PORT:-8000}
    ports:
      - 127.0.0.1:${SHARDKV_ROUTER1_PORT:-7400}:7400
      - 127.0.0.1:${SHARDKV_DASHBOARD1_PORT:-7480}:7480
      - 127.0.0.1:${SHARDKV_DYNAMODB1_PORT:-8000}:8000

  router2:
    <<: *router
    command: >-
      router --listen 0.0.0.0:7400 --advertise router2:7400
      --peer-listen 0.0.0.0:7500 --peer-advertise router2:7500
      --http 0.0.0.0:7480 --http-advertise localhost:${SHARDKV_DASHBOARD2_PORT:-7481}
      --dynamodb 0.0.0.0:8000 --dynamodb-advertise localhost:${SHARDKV_DYNAMODB2_PORT:-8001}
    ports:
      - 127.0.0.1:${SHARDKV_ROUTER2_PORT:-7401}:7400
      - 127.0.0.1:${SHARDKV_DASHBOARD2_PORT:-7481}:7480
      - 127.0.0.1:${SHARDKV_DYNAMODB2_PORT:-8001}:8000

  node1:
    <<: *node
    command: >-
      node --name node1 --zone a --data /data --routers router1:7400,router2:7400
      --listen 0.0.0.0:7400 --advertise node1:7400
      --peer-listen 0.0.0.0:7500 --peer-advertise node1:7500 --http 0.0.0.0:7480
    volumes: ["node1:/data"]

  node2:
    <<: *node
    command: >-
      node --name node2 --zone b --data /data --routers router1:7400,router2:7400
      --listen 0.0.0.0:7400 --advertise node2:7400
      --peer-listen 0.0.0.0:7500 --peer-advertise node2:7500 --http 0.0.0.0:7480
    volumes: ["node2:/data"]

  node3:
    <<: *node
    command: >-
      node --name node3 --zone c --data /data --routers router1:7400,router2:7400
      --listen 0.0.0.0:7400 --advertise node3:7400
      --peer-listen 0.0.0.0:7500 --peer-advertise node3:7500 --http 0.0.0.0:7480
    volumes: ["node3:/data"]

  node4:
    <<: *node
    profiles: [grow]
    command: >-
      node --name node4 --zone d --data /data --routers router1:7400,router2:7400
      --listen 0.0.0.0:7400 --advertise node4:7400
      --peer-listen 0.0.0.0:7500 --peer-advertise node4:7500 --http 0.0.0.0:7480
    volumes: ["node4:/data"]

volumes:
  zookeeper1:
  zookeeper2:
  zookeeper3:
  node1:
  node2:
  node3:
  node4:
