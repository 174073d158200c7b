//! Looking up host names without waiting for the system's resolver.
//!
//! `getaddrinfo` cannot be interrupted, and takes 10 s or more when the name servers are silent. So
//! it runs on a few threads of its own, once for all who want the same name, and each of them waits
//! only as long as it likes.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use tokio::net::TcpStream;
use tokio::sync::Notify;

use crate::{Address, ForkGuard};

/// The most names that a process looks up at once. Others wait their turn.
const MAX_THREADS: usize = 16;
/// An answer is reused for this long, so that a caller that gave up on a slow resolver finds it at
/// its next attempt, and quick retries do not each reach a name server.
const KEPT_FOR: Duration = Duration::from_secs(1);

/// A name that has no IP address, or none yet.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot resolve {host}: {cause}")]
struct Unresolved {
    host: String,
    cause: String,
}

/// Whether `error` says that a name was not resolved.
pub fn is_unresolved(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Unresolved>())
}

/// The IP addresses of `address`, or an error if the resolver has not given them `within` this time.
pub async fn resolve(address: &Address, within: Duration) -> io::Result<Vec<SocketAddr>> {
    let lookup = Lookup::start(address);
    let answered = lookup.query.wake_tasks.notified();
    if lookup.query.answered_at().is_none() {
        _ = tokio::time::timeout(within, answered).await;
    }
    lookup.finish(Duration::ZERO)
}

/// Connects to the first of the address's IP addresses that accepts.
pub async fn connect(address: &Address, resolve_within: Duration) -> io::Result<TcpStream> {
    TcpStream::connect(&*resolve(address, resolve_within).await?).await
}

/// A lookup in progress, for a thread that blocks.
pub struct Lookup {
    query: Arc<Query>,
    port: u16,
}

impl Lookup {
    /// Starts looking up `address`. An IP address needs no lookup, and is ready at once.
    pub fn start(address: &Address) -> Self {
        let query = match address.host().parse() {
            Ok(ip) => Query::new(address).answer(Ok(vec![ip])),
            Err(_) => Resolver::of_this_process().ask(address),
        };
        Self { query, port: address.port() }
    }

    /// Waits for at most `timeout`, and returns whether the resolver has answered.
    pub fn wait(&self, timeout: Duration) -> bool {
        let Query { answer, wake_threads, .. } = &*self.query;
        let waited = wake_threads.wait_timeout_while(lock(answer), timeout, |it| it.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.is_some()
    }

    /// The IP addresses, of which there is at least one, if they come within `timeout`.
    pub fn finish(&self, timeout: Duration) -> io::Result<Vec<SocketAddr>> {
        self.wait(timeout);
        let cause = match &*lock(&self.query.answer) {
            Some((_, Ok(ips))) => {
                return Ok(ips.iter().map(|ip| (*ip, self.port).into()).collect());
            }
            Some((_, Err(cause))) => cause.clone(),
            None => "the resolver does not answer".to_owned(),
        };
        Err(io::Error::other(Unresolved { host: self.query.address.host().to_owned(), cause }))
    }
}

type Answer = Result<Vec<IpAddr>, String>;

/// One question to the system's resolver.
struct Query {
    address: Address,
    answer: Mutex<Option<(Instant, Answer)>>,
    wake_threads: Condvar,
    wake_tasks: Notify,
}

impl Query {
    fn new(address: &Address) -> Arc<Self> {
        let (answer, wake_threads, wake_tasks) = Default::default();
        Arc::new(Self { address: address.clone(), answer, wake_threads, wake_tasks })
    }

    fn answer(self: Arc<Self>, answer: Answer) -> Arc<Self> {
        *lock(&self.answer) = Some((Instant::now(), answer));
        self.wake_threads.notify_all();
        self.wake_tasks.notify_waiters();
        self
    }

    fn answered_at(&self) -> Option<Instant> {
        lock(&self.answer).as_ref().map(|(at, _)| *at)
    }

    fn is_current(&self) -> bool {
        self.answered_at().is_none_or(|at| at.elapsed() < KEPT_FOR)
    }
}

#[derive(Default)]
struct Queries {
    by_host: HashMap<String, Arc<Query>>,
    waiting: VecDeque<Arc<Query>>,
    threads: usize,
}

struct Resolver {
    queries: Mutex<Queries>,
    fork: ForkGuard,
    /// A forked child has none of the threads, and may have inherited the lock, so it starts anew.
    of_child: OnceLock<Box<Self>>,
}

impl Resolver {
    fn of_this_process() -> &'static Self {
        static FIRST: OnceLock<Box<Resolver>> = OnceLock::new();
        let new = || {
            let (queries, of_child) = Default::default();
            Box::new(Self { queries, fork: ForkGuard::new(), of_child })
        };
        let mut resolver = FIRST.get_or_init(new);
        while resolver.fork.is_inherited() {
            resolver = resolver.of_child.get_or_init(new);
        }
        resolver
    }

    fn ask(&'static self, address: &Address) -> Arc<Query> {
        let mut queries = lock(&self.queries);
        if let Some(query) = queries.by_host.get(address.host()).filter(|it| it.is_current()) {
            return query.clone();
        }
        let query = Query::new(address);
        if queries.threads < MAX_THREADS {
            let thread = std::thread::Builder::new().name("kvmesh-resolve".into());
            match thread.spawn(|| self.work()) {
                Ok(_) => queries.threads += 1,
                Err(error) => return query.answer(Err(format!("cannot start a thread: {error}"))),
            }
        }
        // Only when the table would grow, which keeps the cost for each query constant.
        if queries.by_host.len() == queries.by_host.capacity() {
            queries.by_host.retain(|_, query| query.is_current());
        }
        queries.by_host.insert(address.host().to_owned(), query.clone());
        queries.waiting.push_back(query.clone());
        query
    }

    fn work(&self) {
        loop {
            let mut queries = lock(&self.queries);
            let Some(query) = queries.waiting.pop_front() else { return queries.threads -= 1 };
            drop(queries);
            let found = query.address.resolve().map_err(|error| error.to_string());
            query.answer(found.map(|sockets| sockets.iter().map(SocketAddr::ip).collect()));
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_lookup_serves_every_port_of_a_name() {
        let [first, second] =
            ["localhost:1", "localhost:2"].map(|text| Lookup::start(&text.parse().unwrap()));
        assert!(Arc::ptr_eq(&first.query, &second.query) || !first.query.is_current());
        for (lookup, port) in [(first, 1), (second, 2)] {
            let found = lookup.finish(Duration::from_secs(60)).unwrap();
            assert!(found[0].ip().is_loopback() && found[0].port() == port, "{found:?}");
        }
    }
}
