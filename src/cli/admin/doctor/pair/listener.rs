//! The side that waits. It serves the first doctor that calls, and no other.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::buffer;
use super::facts::Host;
use super::mailbox::{Mailbox, Request};
use crate::cli::support::output::say;
use crate::cli::support::signals::Stop;
use crate::cli::support::usage::usage;
use crate::transfer::{Engine, EngineConfig, Region};
use crate::{Address, ClientOptions, Transport};

const SIGNAL_CHECK: Duration = Duration::from_millis(100);

pub fn serve(address: &Address, options: &ClientOptions, wait: Duration) -> Result<()> {
    for socket in address.resolve().unwrap_or_default() {
        options.trust.check_listen(socket).map_err(usage)?;
    }
    let stop = Stop::listen()?;
    let mut config = EngineConfig::default();
    (config.listen, config.trust) = (Some(address.clone()), options.trust.clone());
    config.tls = options.tls.clone();
    // The mailbox is read over tcp, so that a broken transport can still be diagnosed.
    config.transports = options.transports.iter().chain([Transport::Tcp]).collect();
    let engine = Engine::start(config)?;
    let (host, mailbox) = (Host::gather(&engine, options), Mailbox::new(&engine)?);
    let (shown, at) =
        (humantime::format_duration(wait), engine.address().unwrap_or(address.clone()));
    // A closed standard output must not stop a server.
    let _ = say!("kvmesh doctor waits {shown}; on the other host, run: kvmesh doctor --peer {at}");

    let (mut caller, mut buffer, mut idle_since) = (None, None, Instant::now());
    while !stop.within(Duration::ZERO) {
        let notice = engine.next_notice(Instant::now() + SIGNAL_CHECK)?;
        let request = notice.and_then(|notice| {
            let request: (u64, Request) = serde_json::from_slice(&notice.body).ok()?;
            (*caller.get_or_insert(notice.from) == notice.from).then_some(request)
        });
        match request {
            Some((_, Request::Finish)) => break,
            Some((number, request)) => {
                mailbox.answer(number, handle(&engine, &host, &mut buffer, request))?;
                idle_since = Instant::now();
            }
            None => ensure!(
                idle_since.elapsed() < wait,
                "no request came for {shown}; check that the other host reaches {at} and has the \
                 same token, or raise --wait"
            ),
        }
    }
    Ok(())
}

fn handle(
    engine: &Engine,
    host: &Host,
    buffer: &mut Option<Region>,
    request: Request,
) -> Result<Value> {
    let missing = "no buffer has been allocated";
    Ok(match request {
        Request::Describe => json!(host),
        Request::Allocate(place, bytes) => {
            *buffer = None;
            json!(buffer.insert(buffer::allocate(engine, place, bytes)?).id())
        }
        Request::Scramble => json!(buffer::scramble(buffer.as_ref().context(missing)?)?),
        Request::Checksum => json!(buffer::checksum(buffer.as_ref().context(missing)?)?),
        Request::Traffic => json!(host.traffic()),
        Request::Finish => Value::Null,
    })
}
