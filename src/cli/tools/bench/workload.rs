//! One timed round: fresh keys and bytes are put, read into zeroed memory, and compared.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;

use super::pages::Pages;
use super::report::Unit;
use crate::{Client, Get, Put, PutOptions};

/// The objects of a case, and how many go into one call.
pub struct Shape {
    piece_bytes: usize,
    pieces: usize,
    batch: usize,
    most_keys: usize,
    pub unit: Unit,
}

impl Shape {
    /// Objects that are one piece each, in address order.
    pub const fn whole(bytes: usize, batch: usize) -> Self {
        Self::paged(bytes, 1, batch)
    }

    /// Objects whose pieces lie all over memory, as in a paged KV cache.
    pub const fn paged(piece_bytes: usize, pieces: usize, batch: usize) -> Self {
        Self { piece_bytes, pieces, batch, most_keys: usize::MAX, unit: Unit::GigabytesPerSecond }
    }

    pub const fn at_most(self, most_keys: usize) -> Self {
        Self { most_keys, ..self }
    }

    pub const fn measured_in(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }

    fn figure(&self, keys: usize, mut calls: Vec<Duration>) -> f64 {
        let seconds = calls.iter().sum::<Duration>().as_secs_f64();
        calls.sort();
        match self.unit {
            Unit::KeysPerSecond => keys as f64 / seconds,
            Unit::Microseconds => calls[calls.len() / 2].as_secs_f64() * 1e6,
            _ => (keys * self.pieces * self.piece_bytes) as f64 / seconds / 1e9,
        }
    }
}

pub struct Workload {
    pub from: Pages,
    pub to: Pages,
    random: Rng,
}

impl Workload {
    pub fn new(mut from: Pages, to: Pages) -> Self {
        let mut random = Rng::new();
        random.fill(&mut from.host);
        Self { from, to, random }
    }

    pub fn describe(&self, shape: &Shape) -> String {
        let piece = match shape.piece_bytes {
            bytes @ 0x10_0000.. => format!("{} MiB", bytes >> 20),
            bytes => format!("{} KiB", bytes >> 10),
        };
        let memory = if self.from.gpu.is_some() { "GPU, " } else { "" };
        match shape.pieces {
            1 => format!("{memory}{piece} x {}", shape.batch),
            pieces => format!("{memory}{} keys x {pieces} pieces x {piece}", shape.batch),
        }
    }

    /// Fails if the client cannot store anything.
    pub fn probe(&self, client: &Client) -> crate::Result<()> {
        client.put("probe", b"probe")?;
        client.remove(&["probe"]).remove(0).map(drop)
    }

    /// Shifts the random source, so that nothing left from the last round matches it, and zeroes the destination.
    pub fn refresh(&mut self) -> Result<()> {
        self.from.write(|bytes| bytes.rotate_left(1))?;
        self.to.write(|bytes| bytes.fill(0))
    }

    /// Checks that the first `bytes` have arrived.
    pub fn verify(&mut self, bytes: usize) -> Result<()> {
        ensure!(self.to.read()?[..bytes] == self.from.host[..bytes], "wrong bytes came back");
        Ok(())
    }

    /// The pieces of the first `count`, shuffled if asked.
    pub fn pieces(&mut self, count: usize, bytes: usize, shuffle: bool) -> Vec<Range<usize>> {
        let mut pieces: Vec<_> = (0..count).map(|n| n * bytes..(n + 1) * bytes).collect();
        if shuffle {
            self.random.shuffle(&mut pieces);
        }
        pieces
    }

    /// Returns the figures of the puts and of the gets. One thread makes one call at a time.
    pub fn round(&mut self, client: &Client, shape: &Shape) -> Result<[f64; 2]> {
        let object_bytes = shape.pieces * shape.piece_bytes;
        let count = (self.from.host.len() / object_bytes).min(shape.most_keys);
        let pieces = self.pieces(count * shape.pieces, shape.piece_bytes, shape.pieces > 1);
        let keys: Vec<_> = (0..count).map(|_| format!("{:064x}", self.random.u128(..))).collect();
        self.refresh()?;

        let sources = keys.iter().zip(self.from.sources(&pieces, shape.pieces));
        let puts: Vec<_> = sources.map(|(key, source)| Put::new(key, source)).collect();
        let options = PutOptions::default();
        let put_times =
            time_each(puts.chunks(shape.batch), |puts| client.put_batch(puts, &options));
        let targets = keys.iter().zip(self.to.targets(&pieces, shape.pieces));
        let mut gets: Vec<_> = targets.map(|(key, target)| Get::new(key, target)).collect();
        let get_times = time_each(gets.chunks_mut(shape.batch), |gets| client.get_batch(gets));

        client.remove(&keys).into_iter().try_for_each(|removed| removed.map(drop))?;
        let figures = [shape.figure(count, put_times?), shape.figure(count, get_times?)];
        self.verify(count * object_bytes).map(|()| figures)
    }
}

fn time_each<B, T>(
    batches: impl Iterator<Item = B>,
    call: impl Fn(B) -> Vec<crate::Result<T>>,
) -> Result<Vec<Duration>> {
    let time = |batch| {
        let started = Instant::now();
        let results = call(batch);
        let time = started.elapsed();
        results.into_iter().try_for_each(|result| result.map(drop))?;
        Ok(time)
    };
    batches.map(time).collect()
}
