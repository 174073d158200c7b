//! Serving more TCP streams than the process can have threads.
//!
//! A thread for each stream is the fastest, but thousands of clients open several streams each, and
//! Linux's default `vm.max_map_count` ends a process at about 16,000 threads. A stream in this pool
//! has a thread only while one of its requests is being served.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::accepted::Accepted;
use crate::Result;
use crate::sys::threads::Threads;
use crate::transport::Service;

/// The most requests in progress. Threads are added on demand, since each blocks for as long as its
/// peer takes to send or receive.
const MAX_THREADS: usize = 1024;
/// A spare thread ends after this long without work.
const IDLE_TIMEOUT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };
const ONE_REQUEST: EventFlags = EventFlags::IN.union(EventFlags::ONESHOT);
/// The event of the server's stop, which is no descriptor's number.
const STOP: u64 = u64::MAX;

type Stream = (Accepted, Box<dyn Service>);

#[derive(Default)]
struct State {
    /// The streams between two requests, by descriptor.
    idle: HashMap<u64, Stream>,
    threads: usize,
    busy_threads: usize,
}

pub(super) struct StreamPool {
    epoll: OwnedFd,
    state: Mutex<State>,
    threads: Threads,
}

impl StreamPool {
    /// The pool's threads end once `stop` is readable.
    pub fn new(stop: &OwnedFd, threads: Threads) -> io::Result<Arc<Self>> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        epoll::add(&epoll, stop, EventData::new_u64(STOP), EventFlags::IN)?;
        Ok(Arc::new(Self { epoll, state: Mutex::default(), threads }))
    }

    /// Serves a stream until it closes, and returns at once.
    pub fn add(self: &Arc<Self>, accepted: Accepted, service: Box<dyn Service>) -> Result<()> {
        let unarmed = EventFlags::ONESHOT;
        epoll::add(
            &self.epoll,
            &accepted.socket.socket,
            EventData::new_u64(key(&accepted)),
            unarmed,
        )
        .map_err(io::Error::from)?;
        self.keep_a_thread_free(&mut self.state.lock())?;
        self.await_request((accepted, service))
    }

    /// Closes the streams that no thread is serving.
    pub fn clear(&self) {
        drop(std::mem::take(&mut self.state.lock().idle));
    }

    fn await_request(&self, (mut accepted, mut service): Stream) -> Result<()> {
        // The kernel knows nothing of bytes that were read ahead.
        while accepted.socket.has_unread() {
            service.serve_request(&mut accepted.socket)?;
        }
        let (key, mut state) = (key(&accepted), self.state.lock());
        epoll::modify(&self.epoll, &accepted.socket.socket, EventData::new_u64(key), ONE_REQUEST)
            .map_err(io::Error::from)?;
        state.idle.insert(key, (accepted, service));
        Ok(())
    }

    fn keep_a_thread_free(self: &Arc<Self>, state: &mut State) -> Result<()> {
        if state.busy_threads == state.threads && state.threads < MAX_THREADS {
            let pool = self.clone();
            self.threads.spawn("serve", move || pool.work())?;
            state.threads += 1;
        }
        Ok(())
    }

    fn work(self: Arc<Self>) {
        let mut events = Vec::with_capacity(1);
        loop {
            let room = rustix::buffer::spare_capacity(&mut events);
            let _ = epoll::wait(&self.epoll, room, Some(&IDLE_TIMEOUT));
            let mut state = self.state.lock();
            let stream = match events.pop().map(|event| event.data.u64()) {
                Some(STOP) => return,
                Some(key) => state.idle.remove(&key),
                None if state.threads > state.busy_threads + 1 => return state.threads -= 1,
                None => None,
            };
            let Some((mut accepted, mut service)) = stream else { continue };
            state.busy_threads += 1;
            // Without another thread, requests only wait longer.
            let _ = self.keep_a_thread_free(&mut state);
            drop(state);
            let served = service.serve_request(&mut accepted.socket);
            if let Err(error) = served.and_then(|()| self.await_request((accepted, service))) {
                super::accepted::log_end(&error);
            }
            self.state.lock().busy_threads -= 1;
        }
    }
}

fn key(accepted: &Accepted) -> u64 {
    accepted.socket.socket.as_raw_fd() as u64
}
