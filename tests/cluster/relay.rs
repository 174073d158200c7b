//! A stretch of network that can be made to lose everything, in either direction.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const MAX_CONNECTIONS: usize = 1000;

/// Forwards connections from its own address to another.
pub struct Relay {
    pub address: String,
    drops_requests: Arc<AtomicBool>,
    drops_answers: Arc<AtomicBool>,
}

fn pump(mut from: TcpStream, mut to: TcpStream, drops: Arc<AtomicBool>) {
    std::thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut bytes) {
            if !drops.load(Ordering::Relaxed) && to.write_all(&bytes[..count]).is_err() {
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
        let relay = Self { address, drops_requests: Arc::default(), drops_answers: Arc::default() };
        let (requests, answers) = (relay.drops_requests.clone(), relay.drops_answers.clone());
        std::thread::spawn(move || {
            for near in listener.incoming().flatten().take(MAX_CONNECTIONS) {
                let Ok(far) = TcpStream::connect(&target) else { return };
                pump(near.try_clone().unwrap(), far.try_clone().unwrap(), requests.clone());
                pump(far, near, answers.clone());
            }
        });
        relay
    }

    pub fn drop_requests(&self) {
        self.drops_requests.store(true, Ordering::Relaxed);
    }

    pub fn drop_answers(&self) {
        self.drops_answers.store(true, Ordering::Relaxed);
    }
}
