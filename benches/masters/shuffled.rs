//! Lookups of keys in put order, beside lookups of keys drawn at random from the whole catalog.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use kvmesh_protocol::limits::MAX_KEYS_PER_REQUEST;
use kvmesh_protocol::{Found, Request, Response};
use kvmesh_rpc::MasterClient;

use crate::callers::{Callers, PROMPT_KEYS, TIMEOUT, lookup_request};

const ROUNDS: usize = 7;
const ROUND_KEYS: u64 = 1 << 16;
/// Enough to keep the leader busy, so that its processor time includes no busy-polling.
const PIPELINED: usize = 8;
/// The catalog is cut into stripes of one longest request. One stripe in this many is looked up in
/// put order and the others shuffled, because shuffled uses scatter the eviction order, which would
/// slow the lookups in put order.
const STRIPES: u64 = 4;
const STRIPE_KEYS: u64 = MAX_KEYS_PER_REQUEST as u64;

/// The first `objects` keys must all be stored. `leader_time` reads the leader's processor time.
pub fn compare(callers: &Callers, objects: u64, leader_time: impl Fn() -> Duration) -> String {
    let periods = objects / (STRIPES * STRIPE_KEYS);
    assert!(periods > 0, "fill the catalog first");
    let period = || fastrand::u64(..periods) * STRIPES * STRIPE_KEYS;
    let request = |keys: u64, is_shuffled: bool| {
        if is_shuffled {
            let number = |_| period() + fastrand::u64(STRIPE_KEYS..STRIPES * STRIPE_KEYS);
            return lookup_request((0..keys).map(number));
        }
        let first = period() + fastrand::u64(..STRIPE_KEYS / keys) * keys;
        lookup_request(first..first + keys)
    };
    // Requests are made beforehand, so that formatting keys hides none of the difference.
    let run = |keys: u64, is_shuffled: bool, depth: usize| {
        let requests: Vec<_> = (0..ROUND_KEYS / keys).map(|_| request(keys, is_shuffled)).collect();
        let before = leader_time();
        let elapsed = callers.run(send(callers.clients[0].clone(), requests, depth));
        (leader_time().saturating_sub(before), elapsed)
    };
    let mut lines = String::new();
    for keys in [PROMPT_KEYS, STRIPE_KEYS] {
        let cost = medians(|is_shuffled| run(keys, is_shuffled, PIPELINED).0 / ROUND_KEYS as u32);
        let calls = (ROUND_KEYS / keys) as u32;
        let time = medians(|is_shuffled| run(keys, is_shuffled, 1).1 / calls);
        lines += &format!("\n  {keys} keys, the leader's processor for each key: {cost}");
        lines += &format!("\n  {keys} keys, one call at a time: {time}");
    }
    lines
}

/// Measures both orders in turns.
fn medians(measure: impl Fn(bool) -> Duration) -> String {
    let rounds: Vec<_> = (0..ROUNDS).map(|_| [false, true].map(&measure)).collect();
    let [ordered, shuffled] = [0, 1].map(|order| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[order]).collect();
        times.sort_unstable();
        times[ROUNDS / 2]
    });
    let ratio = shuffled.div_duration_f64(ordered);
    format!("{ordered:.1?} in put order, {shuffled:.1?} shuffled, {ratio:.2} times")
}

/// Keeps `depth` lookups in flight, and returns how long all took.
async fn send(client: MasterClient, requests: Vec<Request>, depth: usize) -> Duration {
    let (began, mut requests, mut calls) = (Instant::now(), requests.into_iter(), VecDeque::new());
    loop {
        let more = requests.by_ref().take(depth - calls.len());
        calls.extend(more.map(|request| client.call(request, began + TIMEOUT)));
        let Some(call) = calls.pop_front() else { return began.elapsed() };
        let Response::Located(located) = call.await.unwrap() else { unreachable!() };
        assert!(!located.found.contains(&Found::Missing), "every key is stored");
    }
}
