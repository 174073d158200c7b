# Three masters and three stores on one host. See docs/docker.md.

x-masters:
  - &master1 ${KVMESH_NETWORK:-172.28.74}.11
  - &master2 ${KVMESH_NETWORK:-172.28.74}.12
  - &master3 ${KVMESH_NETWORK:-172.28.74}.13

x-server: &server
  image: ${KVMESH_IMAGE:-kvmesh:local}
  pull_policy: never
  depends_on:
    token: { condition: service_completed_successfully }
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, kvmesh, health, --ready]
    interval: 5s
    start_period: 30s

x-environment: &environment
  KVMESH_TOKEN_FILE: /etc/kvmesh/token
  KVMESH_LISTEN: 0.0.0.0:7460
  KVMESH_HTTP: 0.0.0.0:7461
  KVMESH_MASTER: "${KVMESH_NETWORK:-172.28.74}.11:7460,\
    ${KVMESH_NETWORK:-172.28.74}.12:7460,\
    ${KVMESH_NETWORK:-172.28.74}.13:7460"

x-master: &master
  <<: *server
  environment:
    <<: *environment
    KVMESH_DATA_DIR: /var/lib/kvmesh
    KVMESH_PEERS: "1=${KVMESH_NETWORK:-172.28.74}.11:7460,\
      2=${KVMESH_NETWORK:-172.28.74}.12:7460,\
      3=${KVMESH_NETWORK:-172.28.74}.13:7460"

x-store: &store
  <<: *server
  command: [store]
  environment:
    <<: *environment
    KVMESH_MEMORY: ${KVMESH_MEMORY:-1GiB}
    KVMESH_DISK: /var/lib/kvmesh=${KVMESH_DISK_SIZE:-4GiB}

services:
  # Builds the image, and makes the cluster's token on the first start.
  token:
    image: ${KVMESH_IMAGE:-kvmesh:local}
    build: .
    entrypoint: [sh, -ec]
    command: ["umask 077; test -s token || head -c 33 /dev/urandom | base64 >token"]
    working_dir: /etc/kvmesh
    network_mode: none
    volumes: ["token:/etc/kvmesh"]

  master1:
    <<: *master
    command: [master, --id, "1"]
    networks: { default: { ipv4_address: *master1 } }
    volumes: ["token:/etc/kvmesh:ro", "master1:/var/lib/kvmesh"]
  master2:
    <<: *master
    command: [master, --id, "2"]
    networks: { default: { ipv4_address: *master2 } }
    volumes: ["token:/etc/kvmesh:ro", "master2:/var/lib/kvmesh"]
  master3:
    <<: *master
    command: [master, --id, "3"]
    networks: { default: { ipv4_address: *master3 } }
    volumes: ["token:/etc/kvmesh:ro", "master3:/var/lib/kvmesh"]

  store1:
    <<: *store
    hostname: store1
    volumes: ["token:/etc/kvmesh:ro", "store1:/var/lib/kvmesh"]
  store2:
    <<: *store
    hostname: store2
    volumes: ["token:/etc/kvmesh:ro", "store2:/var/lib/kvmesh"]
  store3:
    <<: *store
    hostname: store3
    volumes: ["token:/etc/kvmesh:ro", "store3:/var/lib/kvmesh"]

# Addresses, unlike container names, also work for clients on the host.
networks:
  default:
    ipam:
      config:
        - subnet: ${KVMESH_NETWORK:-172.28.74}.0/24
          # Docker's own choices stay clear of the masters' addresses.
          ip_range: ${KVMESH_NETWORK:-172.28.74}.128/25

volumes:
  token:
  master1:
  master2:
  master3:
  store1:
  store2:
  store3:
