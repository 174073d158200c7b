//! Accepting connections, and finding out who is on them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::wire::handshake::{Greeted, Greeter, HandshakeError, Role};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep, timeout};

use super::{Shared, callers, peers};

/// The most connections of clients and stores. Masters are let in beyond it.
const MAX_CALLERS: usize = 16_384;
/// The most lines, which come on top. They only make clients quicker, so they get few descriptors.
const MAX_LINES: usize = 256;
/// The most connections that have yet to prove the token. The oldest gives way.
const MAX_STRANGERS: usize = MAX_CALLERS / 2;
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(5);
/// The pause after a failed accept, which most likely found no free descriptor.
const ACCEPT_PAUSE: Duration = Duration::from_millis(1);
/// A silent connection is probed this often, so that one to a host that vanished ends.
const KEEPALIVE: Duration = Duration::from_secs(10);
const WARNING_PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Door {
    strangers: BTreeMap<u64, AbortHandle>,
    quiet_until: Option<Instant>,
}

impl Door {
    fn turn_away_oldest(&mut self) -> bool {
        self.strangers.pop_first().map(|(_, task)| task.abort()).is_some()
    }

    /// Whoever can reach the port could otherwise fill the log.
    fn warn(&mut self, text: std::fmt::Arguments<'_>) {
        if self.quiet_until.is_none_or(|until| Instant::now() >= until) {
            self.quiet_until = Some(Instant::now() + WARNING_PAUSE);
            tracing::warn!("{text}");
        }
    }
}

pub(super) async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let door = Rc::new(RefCell::new(Door::default()));
    let seats = Rc::new(Semaphore::new(MAX_CALLERS));
    let lines = Rc::new(Semaphore::new(MAX_LINES));
    for number in 0.. {
        let (mut stream, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                door.borrow_mut()
                    .warn(format_args!("cannot accept a connection: {error}; see `ulimit -n`"));
                let has_room = door.borrow_mut().turn_away_oldest();
                sleep(if has_room { ACCEPT_PAUSE } else { 50 * ACCEPT_PAUSE }).await;
                continue;
            }
        };
        let (own_door, shared) = (door.clone(), shared.clone());
        let (seats, lines) = (seats.clone(), lines.clone());
        let task = actix::spawn(async move {
            let greeting = async {
                tune(&stream)?;
                shared.greeter.answer_async(&mut stream).await
            };
            let greeted = timeout(HANDSHAKE_TIME, greeting).await;
            own_door.borrow_mut().strangers.remove(&number);
            let refuse = |cause: &dyn std::fmt::Display| {
                own_door.borrow_mut().warn(format_args!("refused {from}: {cause}"));
            };
            let served = match greeted.map(|greeted| greeted.map(|greeted| greeted.role)) {
                Ok(Ok(Role::Client)) => match seats.try_acquire() {
                    Ok(_seat) => callers::serve(stream, number, Role::Client, &shared).await,
                    Err(_) => return refuse(&format_args!("{MAX_CALLERS} callers are connected")),
                },
                Ok(Ok(Role::Line)) => match lines.try_acquire() {
                    Ok(_seat) => callers::serve(stream, number, Role::Line, &shared).await,
                    Err(_) => return,
                },
                Ok(Ok(Role::Master)) => peers::serve(stream, &shared).await,
                Ok(Ok(Role::Probe | Role::Engine) | Err(HandshakeError::Io(_))) | Err(_) => return,
                Ok(Err(error)) => return refuse(&error),
            };
            if let Err(error) = served {
                tracing::debug!(%from, %error, "a connection ended");
            }
        });
        let mut door = door.borrow_mut();
        door.strangers.insert(number, task.abort_handle());
        if door.strangers.len() > MAX_STRANGERS {
            door.turn_away_oldest();
        }
    }
}

/// Connects and shakes hands. The caller bounds the time.
pub(super) async fn dial(
    address: &Address,
    greeter: &Greeter,
) -> Result<(TcpStream, Greeted), HandshakeError> {
    let mut stream = TcpStream::connect((address.host(), address.port())).await?;
    tune(&stream)?;
    let greeted = greeter.call_async(&mut stream).await?;
    Ok((stream, greeted))
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, KEEPALIVE)?;
    sockopt::set_tcp_keepintvl(stream, KEEPALIVE)?;
    stream.set_nodelay(true)
}
