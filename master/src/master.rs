//! A running master.

use std::net::TcpListener;
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};

use actix::Addr;
use kvmesh_protocol::wire::{Address, Trust};
use parking_lot::Mutex;

use crate::server::{self, Server, Stop};
use crate::{MasterConfig, MasterError};

/// Every client and store connects at once to a new leader.
const LISTEN_BACKLOG: i32 = 8192;

/// A master on threads of its own. Dropping it stops it.
pub struct Master {
    address: Address,
    http_address: Option<Address>,
    server: Addr<Server>,
    failure: Arc<OnceLock<MasterError>>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Master {
    /// Opens the ports, reads the data directory, and starts serving. It blocks until then, but
    /// does not wait for other masters. It needs no async runtime and installs no signal handler.
    pub fn start(mut config: MasterConfig) -> Result<Self, MasterError> {
        config.check()?;
        let greeter = server::greeter(&config)?;
        let guard =
            crate::http::guard(&config, &greeter).map_err(|it| MasterError::Config(it.into()))?;
        let (listener, address) = listen(&config.listen, &config.trust)?;
        config.listen = address.clone();
        let http = config.http.as_ref().map(|http| listen(http, &config.trust)).transpose()?;
        let (http_listener, http_address) = http.unzip();
        let failure = Arc::new(OnceLock::new());
        let (started, outcome) = mpsc::channel();
        let serve = {
            let failure = failure.clone();
            move || {
                let (mut http, own) = (None, greeter.clone());
                let on_start = |server: Addr<Server>| {
                    let start = |listener| crate::http::serve(listener, server.clone(), own, guard);
                    http = http_listener.map(start).transpose()?;
                    _ = started.send(server);
                    Ok(())
                };
                if let Err(error) = server::run(config, greeter, listener, on_start) {
                    failure.get_or_init(|| error);
                }
            }
        };
        let thread = thread::Builder::new().name("kvmesh-master".into()).spawn(serve);
        let thread = thread.map_err(MasterError::internal)?;
        let Ok(server) = outcome.recv() else {
            _ = thread.join();
            let panicked = || MasterError::internal("it panicked while starting");
            return Err(failure.get().cloned().unwrap_or_else(panicked));
        };
        Ok(Self { address, http_address, server, failure, thread: Mutex::new(Some(thread)) })
    }

    /// Where it listens, with the port that it took if it was asked for port 0.
    pub fn address(&self) -> Address {
        self.address.clone()
    }

    /// Where it serves HTTP, if it does.
    pub fn http_address(&self) -> Option<Address> {
        self.http_address.clone()
    }

    /// The fault that has stopped it, if any. This does not block.
    pub fn failure(&self) -> Option<MasterError> {
        self.failure.get().cloned()
    }

    /// Stops it, and returns once its ports and data directory are free. A leader first hands over
    /// to another voter, which takes at most a second.
    pub fn stop(&self) {
        let mut thread = self.thread.lock();
        self.server.do_send(Stop);
        _ = thread.take().map(JoinHandle::join);
    }
}

impl Drop for Master {
    fn drop(&mut self) {
        self.stop();
    }
}

impl std::fmt::Debug for Master {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Master").field("address", &self.address).finish_non_exhaustive()
    }
}

fn listen(address: &Address, trust: &Trust) -> Result<(TcpListener, Address), MasterError> {
    let failed = |cause: std::io::Error| MasterError::Listen {
        address: address.clone(),
        cause: cause.to_string(),
    };
    let candidates = address.resolve().map_err(failed)?;
    candidates.iter().try_for_each(|candidate| trust.check_listen(*candidate))?;
    // Only the first that this host has: falling back past a port in use would hide the clash.
    let mut attempts = candidates.iter().map(TcpListener::bind);
    let is_ours = |attempt: &std::io::Result<_>| {
        !attempt.as_ref().is_err_and(|error| error.kind() == std::io::ErrorKind::AddrNotAvailable)
    };
    let listener = attempts.find(is_ours);
    let listener = listener.unwrap_or_else(|| Err(std::io::ErrorKind::AddrNotAvailable.into()));
    let listener = listener.map_err(failed)?;
    rustix::net::listen(&listener, LISTEN_BACKLOG).map_err(|cause| failed(cause.into()))?;
    listener.set_nonblocking(true).map_err(failed)?;
    let port = listener.local_addr().map_err(failed)?.port();
    Ok((listener, address.with_port(port)))
}
