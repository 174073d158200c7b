//! What a caller sends to a transfer engine after the handshake. The engine runs in this process
//! and listens on loopback.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::LazyLock;

use kvmesh_fixtures::Fixtures;
use kvmesh_transfer::{Engine, EngineConfig, Region};
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Incarnation, Trust, codec};

use crate::target::{Target, framed, replaced};

pub const TARGET: Target = Target { run, seeds };

/// Region ids are random, so inputs name the engine's region by this, which is as long as its id.
const REGION: &[u8] = b"\xfdREGIONID";
const MAX_ANSWER_BYTES: u64 = 1 << 20;

static ENGINE: LazyLock<(Engine, Region)> = LazyLock::new(|| {
    let mut config = EngineConfig::default();
    config.listen = Some("127.0.0.1:0".parse().unwrap());
    config.transports = "shm,tcp".parse().unwrap();
    let engine = Engine::start(config).unwrap();
    let region = engine.allocate(128 << 10).unwrap();
    (engine, region)
});

fn run(input: &[u8]) {
    let (engine, region) = &*ENGINE;
    let mut socket = TcpStream::connect(engine.address().unwrap().to_string()).unwrap();
    Greeter::new(Trust::default(), Role::Engine, Incarnation::mint()).call(&mut socket).unwrap();
    // The engine may hang up at any point. It must neither panic nor stay silent.
    let _ = socket.write_all(&replaced(input, REGION, &codec::encode(&region.id())));
    let _ = socket.shutdown(Shutdown::Write);
    let _ = io::copy(&mut socket.take(MAX_ANSWER_BYTES), &mut io::sink());
}

fn seeds() -> Vec<Vec<u8>> {
    let fixtures = Fixtures::read("protocol-1/data.txt");
    // The fixtures' region is 4, and no other byte of theirs is.
    let live = |body: &[u8]| replaced(body, &[4], REGION);
    let [control, stream] = [[0], [1]].map(|opening| framed([opening]));
    let requests =
        fixtures.all("Request").map(|body| [control.clone(), framed([live(body)])].concat());
    let shm = [control.clone(), framed([[&[5, 0, 9], REGION].concat()])].concat();
    let read = live(fixtures.bytes("Header"));
    let write = [&[1], &read[1..]].concat();
    let batches = [stream, framed([read, write]), vec![7; 128]].concat();
    requests.chain([shm, batches]).collect()
}
