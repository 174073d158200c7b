# The kvmesh command, with RDMA built in. See docs/docker.md.
ARG RUST_IMAGE=rust:1.95-bookworm
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${RUST_IMAGE} AS build
# A binary in the build context, to be used in place of compiling one.
ARG PREBUILT=
RUN [ -n "$PREBUILT" ] || { \
        apt-get update && \
        apt-get install -y --no-install-recommends cmake g++ make python3 pkg-config \
            libclang-dev libibverbs-dev libnl-3-dev libnl-route-3-dev; }
WORKDIR /src
COPY . .
RUN [ -n "$PREBUILT" ] || cargo build --release --locked --features rdma --bin kvmesh
RUN install "${PREBUILT:-target/release/kvmesh}" /kvmesh

FROM ${BASE_IMAGE}
RUN apt-get update && \
    apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers libcap2-bin && \
    rm -rf /var/lib/apt/lists/* && \
    useradd --uid 7460 --user-group --no-create-home --home-dir /var/lib/kvmesh kvmesh && \
    install -d -o kvmesh -g kvmesh /var/lib/kvmesh /etc/kvmesh
COPY --from=build /kvmesh /usr/local/bin/kvmesh
# A user other than root keeps only the capabilities that the file permits. RDMA needs this one.
RUN setcap cap_ipc_lock=p /usr/local/bin/kvmesh
USER 7460:7460
WORKDIR /var/lib/kvmesh
EXPOSE 7460
ENTRYPOINT ["kvmesh"]
CMD ["--help"]
