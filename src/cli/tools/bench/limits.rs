//! What the machine can do with the same memory and no kvmesh in the way.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::report::Limit;
use super::workload::Workload;
use crate::Transport;
use crate::transfer::machine;

const STREAM_COUNTS: [usize; 4] = [1, 2, 4, 8];

/// The bare operation that bounds `transport`, if this machine alone can show it.
pub fn measure(transport: Transport, workload: &mut Workload) -> Result<Option<Limit>> {
    let (from, to) = (&workload.from.host, &mut workload.to.host);
    let speed = |time: Duration| from.len() as f64 / time.as_secs_f64() / 1e9;
    let (name, times) = match transport {
        Transport::Shm if workload.from.gpu.is_some() => {
            let copy = machine::pinned_copy(0, from.len() as u64)?;
            ("one pinned copy", [copy.from_gpu, copy.to_gpu])
        }
        Transport::Shm => {
            let started = Instant::now();
            machine::streaming_copy(from, to);
            ("non-temporal copy on all cores", [started.elapsed(); 2])
        }
        Transport::Tcp => {
            let (cores, mut best) = (thread::available_parallelism()?.get(), Duration::MAX);
            for streams in STREAM_COUNTS.into_iter().filter(|streams| *streams <= cores) {
                best = best.min(loopback(from, to, streams)?);
            }
            ("raw loopback TCP", [best; 2])
        }
        _ => return Ok(None),
    };
    Ok(Some(Limit { name, speeds: times.map(speed) }))
}

/// The time that `streams` connections, each with a thread at either end, take to carry `from`.
fn loopback(from: &[u8], to: &mut [u8], streams: usize) -> io::Result<Duration> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let pair = |_| Ok((TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0));
    let pairs: Vec<_> = (0..streams).map(pair).collect::<io::Result<_>>()?;
    let (share, started) = (from.len().div_ceil(streams), Instant::now());
    thread::scope(|scope| {
        let mut ends = Vec::new();
        for ((mut sender, mut receiver), (from, to)) in
            pairs.into_iter().zip(from.chunks(share).zip(to.chunks_mut(share)))
        {
            ends.push(scope.spawn(move || sender.write_all(from)));
            ends.push(scope.spawn(move || receiver.read_exact(to)));
        }
        ends.into_iter().try_for_each(|end| end.join().expect("sockets do not panic"))
    })?;
    Ok(started.elapsed())
}
