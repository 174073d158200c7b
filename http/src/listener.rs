//! Accepting HTTP and HTTPS connections on one port.

use std::io;

use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use kvmesh_wire::admission::{Listener, PendingStream, Policy};
use kvmesh_wire::stream::{Stream, TLS_FIRST_BYTE};
use kvmesh_wire::tls::Tls;
use tokio::net::TcpListener;
use tokio::sync::mpsc;

use crate::guard::Peer;

/// Yields connections once their TLS handshake, if any, is over. They stay pending for good, which
/// keeps idle ones from using up the descriptors that clients need.
pub(crate) struct HttpListener {
    ready: mpsc::UnboundedReceiver<(Stream<PendingStream>, Peer)>,
    own: Peer,
}

impl HttpListener {
    pub fn start(listener: TcpListener, tls: Option<Tls>) -> io::Result<Self> {
        let own = Peer { address: listener.local_addr()?, has_tls: tls.is_some() };
        let (mut listener, (hand_over, ready)) =
            (Listener::new(listener, Policy::HTTP), mpsc::unbounded_channel());
        tokio::spawn(async move {
            loop {
                let ((socket, address), tls, hand_over) =
                    (listener.accept().await, tls.clone(), hand_over.clone());
                tokio::spawn(async move {
                    let stream = open(socket, tls).await.ok()?;
                    let peer = Peer { address, has_tls: stream.tls.is_some() };
                    hand_over.send((stream, peer)).ok()
                });
            }
        });
        Ok(Self { ready, own })
    }
}

async fn open(socket: PendingStream, tls: Option<Tls>) -> io::Result<Stream<PendingStream>> {
    let (mut stream, mut first) = (Stream::plain(socket), [0]);
    if let Some(tls) = tls {
        stream.socket.socket().set_nodelay(true)?;
        stream.socket.socket().peek(&mut first).await?;
        if first == [TLS_FIRST_BYTE] {
            stream.start_tls(tls.accept_http()?).await?;
        }
    }
    Ok(stream)
}

impl axum::serve::Listener for HttpListener {
    type Io = Stream<PendingStream>;
    type Addr = Peer;

    async fn accept(&mut self) -> (Self::Io, Peer) {
        match self.ready.recv().await {
            Some(connection) => connection,
            // The runtime is stopping.
            None => std::future::pending().await,
        }
    }

    fn local_addr(&self) -> io::Result<Peer> {
        Ok(self.own)
    }
}

impl Connected<IncomingStream<'_, HttpListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, HttpListener>) -> Self {
        *stream.remote_addr()
    }
}
