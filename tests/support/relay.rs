//! A stretch of network that can be made to lose everything, in either direction.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

const MAX_CONNECTIONS: usize = 1000;

/// Forwards connections from its own address to another.
pub struct Relay {
    pub address: String,
    drops_requests: Arc<AtomicBool>,
    drops_answers: Arc<AtomicBool>,
    /// For each connection so far, whether it alone loses its answers.
    muted: Arc<Mutex<Vec<Arc<AtomicBool>>>>,
    lost_text: Arc<OnceLock<String>>,
}

fn is_set(flag: &AtomicBool) -> bool {
    flag.load(Ordering::Relaxed)
}

fn pump(mut from: TcpStream, mut to: TcpStream, is_lost: impl Fn(&[u8]) -> bool + Send + 'static) {
    std::thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut bytes) {
            if !is_lost(&bytes[..count]) && to.write_all(&bytes[..count]).is_err() {
                break;
            }
        }
        to.shutdown(Shutdown::Both)
    });
}

impl Relay {
    pub fn to(target: &str) -> Self {
        let (listener, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), target.to_owned());
        let address = listener.local_addr().unwrap().to_string();
        let (drops_requests, drops_answers, muted, lost_text) = Default::default();
        let relay = Self { address, drops_requests, drops_answers, muted, lost_text };
        let (muted, lost_text) = (relay.muted.clone(), relay.lost_text.clone());
        let (requests, answers) = (relay.drops_requests.clone(), relay.drops_answers.clone());
        std::thread::spawn(move || {
            for near in listener.incoming().flatten().take(MAX_CONNECTIONS) {
                let Ok(far) = TcpStream::connect(&target) else { return };
                let (requests, answers, text) =
                    (requests.clone(), answers.clone(), lost_text.clone());
                pump(near.try_clone().unwrap(), far.try_clone().unwrap(), move |bytes| {
                    is_set(&requests)
                        || text.get().is_some_and(|it| String::from_utf8_lossy(bytes).contains(it))
                });
                let own = Arc::<AtomicBool>::default();
                muted.lock().unwrap().push(own.clone());
                pump(far, near, move |_| is_set(&answers) || is_set(&own));
            }
        });
        relay
    }

    pub fn connections(&self) -> usize {
        self.muted.lock().unwrap().len()
    }

    /// Loses the answers on one connection, numbered in the order in which they were made.
    pub fn mute(&self, connection: usize) {
        self.muted.lock().unwrap()[connection].store(true, Ordering::Relaxed);
    }

    pub fn drop_requests(&self) {
        self.drops_requests.store(true, Ordering::Relaxed);
    }

    pub fn drop_requests_with(&self, text: &str) {
        self.lost_text.set(text.into()).unwrap();
    }

    pub fn drop_answers(&self) {
        self.drops_answers.store(true, Ordering::Relaxed);
    }
}
