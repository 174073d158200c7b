//! `kvmesh health`, so that an image needs no HTTP client for its health check.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::Address;
use crate::cli::serve::up::dialable;
use crate::cli::support::output::{printable, say};
use crate::cli::support::usage::usage;

const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const MAX_ANSWER_BYTES: u64 = 4096;

#[derive(clap::Args)]
pub struct Args {
    /// The server's --http address
    #[arg(value_name = "ADDR")]
    address: Option<Address>,
    /// The same, so that the server's own settings serve its check
    #[arg(long, env = "KVMESH_HTTP", value_name = "ADDR")]
    http: Option<Address>,
    /// Also require that a master knows a leader, or that a store has joined
    #[arg(long)]
    ready: bool,
}

pub fn run(args: Args) -> Result<()> {
    let address = args.address.or(args.http);
    let address = dialable(&address.ok_or_else(|| usage("name the server's --http address"))?);
    let path = if args.ready { "/readyz" } else { "/healthz" };
    let answer = fetch(&address, path).with_context(|| {
        format!("{address} does not answer; is that a server's --http address?")
    })?;
    let (head, body) = answer.split_once("\r\n\r\n").unwrap_or_default();
    ensure!(head.starts_with("HTTP/"), "{address} does not speak HTTP; name the --http address");
    let healthy = head.split(' ').nth(1) == Some("200");
    ensure!(healthy, "{address} is not serving: {}", printable(body.trim()));
    say!("ok")
}

fn fetch(address: &Address, path: &str) -> io::Result<String> {
    let sockets = kvmesh_wire::resolver::Lookup::start(address).finish(ANSWER_WITHIN)?;
    let attempts = sockets.iter().map(|socket| TcpStream::connect_timeout(socket, ANSWER_WITHIN));
    let mut stream = attempts.reduce(Result::or).expect("an address resolves to at least one")?;
    stream.set_read_timeout(Some(ANSWER_WITHIN))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n").as_bytes())?;
    let mut answer = Vec::new();
    stream.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
    Ok(String::from_utf8_lossy(&answer).into_owned())
}
