//! When a mock NIC's requests complete.

use std::collections::VecDeque;
use std::time::Instant;

use ibverbs_sys::ibv_wc_status::{IBV_WC_SUCCESS, Type as Status};

const ROUND_TRIP_PICOS: u64 = 5_000_000;
/// 400 Gb/s, with nothing taken off for headers.
const PICOS_PER_BYTE: u64 = 20;

#[derive(Clone, Copy, Default)]
pub enum Timing {
    /// Requests are checked and carried out as they are posted. The others move no byte.
    #[default]
    Copy,
    /// They complete as they are posted.
    AtOnce,
    /// They take a round trip and their turn on the link, by the clock that began then.
    RealTime(Instant),
    /// The same, by a clock that moves only while the caller waits, as if its CPU took no time.
    Simulated,
}

#[derive(Clone, Copy)]
struct Request {
    bytes: u64,
    is_signalled: bool,
}

#[derive(Default)]
pub(super) struct SendQueue {
    /// How many requests may be on the link at once.
    pub depth: u8,
    outstanding: u8,
    waiting: VecDeque<Request>,
    pub completions: VecDeque<Status>,
}

#[derive(Default)]
pub struct Link {
    pub timing: Timing,
    pub now_picos: u64,
    free_at_picos: u64,
    pub(super) queues: Vec<SendQueue>,
    /// When each ends, its queue, and whether it is signalled. They end in this order.
    on_link: VecDeque<(u64, usize, bool)>,
}

impl Link {
    pub(super) fn submit(&mut self, queue: usize, bytes: u64, is_signalled: bool) {
        self.queues[queue].waiting.push_back(Request { bytes, is_signalled });
        self.issue(queue);
    }

    pub(super) fn catch_up(&mut self) {
        let Timing::RealTime(start) = self.timing else { return };
        let now = start.elapsed().as_nanos() as u64 * 1000;
        while self.on_link.front().is_some_and(|(end, ..)| *end <= now) {
            self.finish_next();
        }
        self.now_picos = now;
    }

    pub(super) fn poll(&mut self, queue: usize) -> Option<Status> {
        self.catch_up();
        if let Timing::Simulated = self.timing {
            while self.queues.iter().all(|it| it.completions.is_empty()) && !self.on_link.is_empty()
            {
                self.finish_next();
            }
        }
        self.queues[queue].completions.pop_front()
    }

    fn issue(&mut self, index: usize) {
        let queue = &mut self.queues[index];
        if queue.outstanding < queue.depth
            && let Some(Request { bytes, is_signalled }) = queue.waiting.pop_front()
        {
            queue.outstanding += 1;
            let start = self.free_at_picos.max(self.now_picos + ROUND_TRIP_PICOS);
            self.free_at_picos = start + bytes * PICOS_PER_BYTE;
            self.on_link.push_back((self.free_at_picos, index, is_signalled));
        }
    }

    fn finish_next(&mut self) {
        let Some((end, index, is_signalled)) = self.on_link.pop_front() else { return };
        self.now_picos = end;
        self.queues[index].outstanding -= 1;
        self.queues[index].completions.extend(is_signalled.then_some(IBV_WC_SUCCESS));
        self.issue(index);
    }
}
