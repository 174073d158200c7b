//! The side that calls: it moves and checks bytes on each path, and times them.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use serde::de::DeserializeOwned;

use super::buffer;
use super::facts::{Host, Traffic};
use super::mailbox::{Listener, Request};
use super::path::{self, Measured, Survey};
use crate::cli::support::output::{printable, progress};
use crate::transfer::{Batch, Engine, EngineConfig, Peer, Piece};
use crate::{Address, ClientOptions, Transport, Transports};

/// How long each direction of a path is timed.
const TIMED_FOR: Duration = Duration::from_millis(500);

/// A port counts as a carrier if it moved at least 1/4 of an even share.
const CARRIER_DIVISOR: u64 = 4;

/// The listener has stopped answering, so no further path can be measured.
#[derive(Debug, thiserror::Error)]
#[error("lost the doctor on the other host: {0}")]
struct Lost(String);

struct Caller<'a> {
    options: &'a ClientOptions,
    listener: &'a Listener,
    hosts: &'a [Host; 2],
    buffer_bytes: u64,
}

pub fn survey(address: &Address, options: &ClientOptions, buffer_bytes: u64) -> Result<Survey> {
    let control = start_engine(options, Transport::Tcp.into())?;
    let listener = &Listener::find(&control, address, options.timeout)?;
    let there: Host = ask(listener, Request::Describe)?;
    let hosts = [Host::gather(&control, options), there.bounded()];
    let caller = Caller { options, listener, hosts: &hosts, buffer_bytes };

    let (planned, mut paths) = (path::plan(&hosts), Vec::new());
    for places in progress("measuring", planned.len() as u64).wrap_iter(planned.into_iter()) {
        // An engine for each path, so that what one has given up on does not decide the next.
        let engine = start_engine(options, options.transports)?;
        let peer = engine.peer(address, Some(listener.incarnation));
        let mut path = Measured::new(places);
        let error = caller.measure(&engine, &peer, &mut path).err();
        path.passed_over.extend(peer.passed_over().into_iter().map(|(it, why)| (it.name(), why)));
        path.failure = error.as_ref().map(|error| format!("{error:#}"));
        paths.push(path);
        if error.is_some_and(|error| error.is::<Lost>()) {
            return Ok(Survey { hosts, buffer_bytes, paths });
        }
    }
    // It may stop before it has acknowledged this.
    let _ = listener.send(Request::Finish);
    Ok(Survey { hosts, buffer_bytes, paths })
}

fn start_engine(options: &ClientOptions, transports: Transports) -> Result<Engine> {
    let mut config = EngineConfig::default();
    (config.trust, config.transports) = (options.trust.clone(), transports);
    config.tls = options.tls.clone();
    Ok(Engine::start(config)?)
}

fn ask<T: DeserializeOwned>(listener: &Listener, request: Request) -> Result<T> {
    let answer = listener.ask(request).map_err(|error| Lost(printable(&error.to_string())))?;
    answer.map_err(|error| anyhow!("on the other host: {}", printable(&error)))
}

impl Caller<'_> {
    fn measure(&self, engine: &Engine, peer: &Peer, path: &mut Measured) -> Result<()> {
        let ([here, there], length) = (path.places, self.buffer_bytes);
        let local = buffer::allocate(engine, here, length)?;
        let remote = ask(self.listener, Request::Allocate(there, length))?;
        let pieces = [Piece { local: 0, remote: 0, length }];
        let (mut moved, before) = (0, self.traffic()?);
        for is_write in [true, false] {
            let mut transfer = || -> Result<()> {
                let batch = if is_write { Batch::write } else { Batch::read };
                let batch = batch(remote, &pieces, Instant::now() + self.options.timeout);
                path.transport = Some(peer.transfer_region(&local, &batch)?.name());
                moved += length;
                Ok(())
            };
            let sent = match is_write {
                true => buffer::scramble(&local)?,
                false => ask(self.listener, Request::Scramble)?,
            };
            // Each host sums its own memory, so a fault of one direction cannot hide the other's.
            let check = || -> Result<()> {
                let (way, landed) = match is_write {
                    true => ("written", ask(self.listener, Request::Checksum)?),
                    false => ("read", buffer::checksum(&local)?),
                };
                ensure!(landed == sent, "wrong bytes were {way}; do not use this path");
                Ok(())
            };
            // The first transfer connects and registers. Later ones would cover up what it missed.
            transfer()?;
            check()?;
            let (started, mut bytes) = (Instant::now(), 0);
            while bytes == 0 || started.elapsed() < TIMED_FOR {
                transfer()?;
                bytes += length;
            }
            let rate = (bytes as f64 / started.elapsed().as_secs_f64()) as u64;
            check()?;
            match is_write {
                true => path.write_bytes_per_second = rate,
                false => path.read_bytes_per_second = rate,
            }
        }
        let after = self.traffic()?;
        path.ports = [0, 1].map(|side| {
            carriers(&self.hosts[side], path.transport, [&before[side], &after[side]], moved)
        });
        Ok(())
    }

    fn traffic(&self) -> Result<[Traffic; 2]> {
        Ok([self.hosts[0].traffic(), ask(self.listener, Request::Traffic)?])
    }
}

/// The ports whose counters rose by their part of `moved` bytes.
fn carriers(
    host: &Host,
    transport: Option<&str>,
    [before, after]: [&Traffic; 2],
    moved: u64,
) -> Vec<String> {
    let ports = host.ports.iter().filter(|port| {
        transport == Some(if port.is_rdma { Transport::Rdma } else { Transport::Tcp }.name())
    });
    let least = moved / CARRIER_DIVISOR / ports.clone().count().max(1) as u64;
    let rise = |name: &String| after.get(name)?.checked_sub(*before.get(name)?);
    ports.map(|port| port.name.clone()).filter(|name| rise(name) >= Some(least)).collect()
}
