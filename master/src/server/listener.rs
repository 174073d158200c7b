//! Accepting connections, and finding out who is on them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::wire::handshake::{HandshakeError, Role};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use super::mailbox::Shared;
use super::socket::{HANDSHAKE_TIMEOUT, set_options};
use super::{callers, peers};

/// The most connections of clients and stores. Other masters do not count against it.
const MAX_CALLERS: usize = 16_384;
/// The most connections with [`Role::Line`]. A client that is refused one works without it.
const MAX_EXTRA_CONNECTIONS: usize = 256;
/// The most connections that have yet to prove the token. Beyond it, the oldest is closed.
const MAX_PENDING_HANDSHAKES: usize = MAX_CALLERS / 2;
/// The pause after a failed accept, which most likely found no free descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);
const WARNING_PAUSE: Duration = Duration::from_secs(10);

/// The connections that have yet to prove the token, by order of arrival.
#[derive(Default)]
struct PendingHandshakes {
    tasks: BTreeMap<u64, AbortHandle>,
    quiet_until: Option<Instant>,
}

impl PendingHandshakes {
    fn close_oldest(&mut self) -> bool {
        self.tasks.pop_first().map(|(_, task)| task.abort()).is_some()
    }

    /// Logs at a limited rate, because anyone who can reach the port could otherwise fill the log.
    fn warn(&mut self, text: std::fmt::Arguments<'_>) {
        if self.quiet_until.is_none_or(|until| Instant::now() >= until) {
            self.quiet_until = Some(Instant::now() + WARNING_PAUSE);
            tracing::warn!("{text}");
        }
    }
}

pub(super) async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let pending = Rc::new(RefCell::new(PendingHandshakes::default()));
    let caller_permits = Rc::new(Semaphore::new(MAX_CALLERS));
    let extra_permits = Rc::new(Semaphore::new(MAX_EXTRA_CONNECTIONS));
    for number in 0.. {
        let (mut stream, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                pending
                    .borrow_mut()
                    .warn(format_args!("cannot accept a connection: {error}; see `ulimit -n`"));
                let has_room = pending.borrow_mut().close_oldest();
                sleep(if has_room { ACCEPT_PAUSE } else { 50 * ACCEPT_PAUSE }).await;
                continue;
            }
        };
        let (own_pending, shared) = (pending.clone(), shared.clone());
        let (caller_permits, extra_permits) = (caller_permits.clone(), extra_permits.clone());
        let task = actix::spawn(async move {
            let greeting = async {
                set_options(&stream)?;
                shared.greeter.answer_async(&mut stream).await
            };
            let greeted = timeout(HANDSHAKE_TIMEOUT, greeting).await;
            own_pending.borrow_mut().tasks.remove(&number);
            let refuse = |cause: &dyn std::fmt::Display| {
                own_pending.borrow_mut().warn(format_args!("refused {from}: {cause}"));
            };
            let greeted = match greeted {
                Ok(Ok(greeted)) => greeted,
                Ok(Err(HandshakeError::Io(_))) | Err(_) => return,
                Ok(Err(error)) => return refuse(&error),
            };
            let served = match greeted.role {
                Role::Client => match caller_permits.try_acquire() {
                    Ok(_permit) => callers::serve(stream, number, greeted, &shared).await,
                    Err(_) => return refuse(&format_args!("{MAX_CALLERS} callers are connected")),
                },
                Role::Line => match extra_permits.try_acquire() {
                    Ok(_permit) => callers::serve(stream, number, greeted, &shared).await,
                    Err(_) => return,
                },
                Role::Master => peers::serve(stream, greeted.version, &shared).await,
                Role::Probe | Role::Engine | Role::Relay => return,
            };
            if let Err(error) = served {
                tracing::debug!(%from, %error, "a connection ended");
            }
        });
        let mut pending = pending.borrow_mut();
        pending.tasks.insert(number, task.abort_handle());
        if pending.tasks.len() > MAX_PENDING_HANDSHAKES {
            pending.close_oldest();
        }
    }
}
