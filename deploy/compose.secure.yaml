# Adds TLS, tokens and ZooKeeper's credentials to compose.yaml. See docs/compose.md.
#   docker compose -f deploy/compose.yaml -f deploy/compose.secure.yaml up -d

x-after-secrets: &after-secrets
  secrets: {condition: service_completed_successfully}

x-zookeeper: &zookeeper
  depends_on: *after-secrets
  environment:
    ZOOKEEPER_TLS: /tls
  volumes: ["tls-zookeeper-server:/tls:ro"]

x-router: &router
  environment:
    SHARDKV_INSECURE: "false"
    SHARDKV_TLS: /tls
    SHARDKV_CA: /tls/ca.pem
    SHARDKV_ZOOKEEPER: zookeeper1:2281,zookeeper2:2281,zookeeper3:2281
    SHARDKV_ZOOKEEPER_CA: /zookeeper/ca.pem
    SHARDKV_ZOOKEEPER_CREDENTIALS: /zookeeper/credentials
  volumes: ["tls-routers:/tls:ro", "tls-zookeeper-client:/zookeeper:ro"]

x-node: &node
  environment:
    SHARDKV_INSECURE: "false"
    SHARDKV_TLS: /tls
    SHARDKV_CA: /tls/ca.pem
  volumes: ["tls-nodes:/tls:ro"]

services:
  # Runs once and exits. Only this container sees the authority's key and the admin token. It is
  # root, since new volumes belong to root. Secrets with no aws.key are from 0.1.0, and get renewed.
  secrets:
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BASE_IMAGE: ${SHARDKV_BASE_IMAGE:-debian:bookworm-slim}
        OFFLINE: ${SHARDKV_OFFLINE:-}
    user: "0:0"
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE]
    security_opt: ["no-new-privileges:true"]
    network_mode: none
    healthcheck: {disable: true}
    entrypoint: []
    command:
      - sh
      - -ec
      - >-
        test -e /secrets/ca.key || shardkv security init /secrets routers nodes
        --host router1 --host router2
        --zookeeper zookeeper1 --zookeeper zookeeper2 --zookeeper zookeeper3;
        test -e /secrets/aws.key || { shardkv security allow /secrets router1 router2;
        shardkv security issue /secrets routers nodes --host router1 --host router2; };
        chown -R 10001:10001 /secrets/members /secrets/zookeeper-*
    volumes:
      - authority:/secrets
      - tls-routers:/secrets/members/routers
      - tls-nodes:/secrets/members/nodes
      - tls-zookeeper-server:/secrets/zookeeper-server
      - tls-zookeeper-client:/secrets/zookeeper-client

  zookeeper1: *zookeeper
  zookeeper2: *zookeeper
  zookeeper3: *zookeeper
  router1: *router
  router2: *router
  node1: *node
  node2: *node
  node3: *node
  node4: *node

volumes:
  authority:
  tls-routers:
  tls-nodes:
  tls-zookeeper-server:
  tls-zookeeper-client:
