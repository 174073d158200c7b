//! Framing, codec, handshake and addresses of kvmesh.
