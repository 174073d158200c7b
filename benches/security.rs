//! What TLS costs large transfers, and what credentials cost the master.
//!
//! `cargo bench --bench security`. The two sides of each comparison take turns, so that both meet
//! the same load from the rest of the machine.

#[path = "../tests/teams/rig.rs"]
#[allow(dead_code)]
mod rig;
#[path = "../tests/command/run.rs"]
#[allow(dead_code)]
mod run;
#[path = "../tests/support/mod.rs"]
mod support;

use std::io::{BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use kvmesh::{Client, Get, Put, PutOptions, TlsOptions, Token, Trust};
use kvmesh_fixtures::Authority;
use kvmesh_protocol::{Call, Found, Locate, Purpose, Reply, Request, Response};
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Incarnation, frame};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
};

use crate::rig::{ROOT, Rig};
use crate::support::*;

const ROUNDS: usize = 15;
const OBJECTS: usize = 16;
const OBJECT_BYTES: usize = 16 * MIB;
const BYTES: usize = OBJECTS * OBJECT_BYTES;

fn main() {
    transfers();
    credentials();
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn gigabytes_per_second(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    BYTES as f64 / started.elapsed().as_secs_f64() / 1e9
}

fn transfers() {
    let mut rig = Rig::encrypted(1, &[]);
    let flags = [rig.flags(), vec![format!("--memory={}", 2 * BYTES)]].concat();
    rig.cluster.add_store(&flags.iter().map(String::as_str).collect::<Vec<_>>());
    let client = Client::connect(&rig.options(ROOT, "default", "tcp")).unwrap();
    let (keys, source, mut target) =
        (keys("block", OBJECTS), value("all", 0, BYTES), vec![1; BYTES]);
    let cores = std::thread::available_parallelism().unwrap().get().min(8);
    let mut rates: [Vec<f64>; 4] = Default::default();
    for _ in 0..ROUNDS {
        for (at, streams) in [1, cores].into_iter().enumerate() {
            rates[at].push(gigabytes_per_second(|| {
                bare_rustls(&rig.tls, streams, &source, &mut target)
            }));
        }
        client.clear().unwrap();
        let puts: Vec<_> = keys
            .iter()
            .zip(source.chunks(OBJECT_BYTES))
            .map(|(key, bytes)| Put::new(key, bytes))
            .collect();
        rates[2].push(gigabytes_per_second(|| {
            assert!(client.put_batch(&puts, &PutOptions::default()).iter().all(Result::is_ok))
        }));
        target.fill(0);
        let mut gets: Vec<_> = keys
            .iter()
            .zip(target.chunks_mut(OBJECT_BYTES))
            .map(|(key, bytes)| Get::new(key, bytes))
            .collect();
        rates[3].push(gigabytes_per_second(|| {
            assert!(client.get_batch(&mut gets).iter().all(Result::is_ok))
        }));
        drop(gets);
        assert!(target == source);
    }
    let [one, several, put, get] = rates.map(median);
    println!("bare rustls: {one:.2} GB/s on one stream, {several:.2} GB/s on {cores}");
    for (name, rate) in [("put", put), ("get", get)] {
        println!(
            "{name} over TLS: {rate:.2} GB/s, {:.0}% of the faster of those",
            100.0 * rate / one.max(several)
        );
    }
}

/// Copies `source` to `target` over loopback, with kvmesh's cipher.
fn bare_rustls(tls: &TlsOptions, streams: usize, source: &[u8], target: &mut [u8]) {
    let cipher_suites = vec![ring::cipher_suite::TLS13_AES_128_GCM_SHA256];
    #[allow(deprecated, reason = "it is kvmesh's provider too")]
    let provider = Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() });
    let [own, authority] =
        [&tls.cert, &tls.ca].map(|it| CertificateDer::from_pem_file(it.as_ref().unwrap()).unwrap());
    let key = PrivateKeyDer::from_pem_file(tls.key.as_ref().unwrap()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(authority).unwrap();
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap();
    let server = Arc::new(server.with_no_client_auth().with_single_cert(vec![own], key).unwrap());
    let client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap();
    let client = Arc::new(client.with_root_certificates(roots).with_no_client_auth());
    let (listener, share) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), source.len().div_ceil(streams));
    std::thread::scope(|scope| {
        for (from, to) in source.chunks(share).zip(target.chunks_mut(share)) {
            let (near, (far, _)) = (
                TcpStream::connect(listener.local_addr().unwrap()).unwrap(),
                listener.accept().unwrap(),
            );
            far.set_nodelay(true).unwrap();
            let mut sender = StreamOwned::new(ServerConnection::new(server.clone()).unwrap(), far);
            let connection =
                ClientConnection::new(client.clone(), Authority::HOST.try_into().unwrap());
            let mut receiver = StreamOwned::new(connection.unwrap(), near);
            scope.spawn(move || sender.write_all(from).and_then(|()| sender.flush()).unwrap());
            scope.spawn(move || receiver.read_exact(to).unwrap());
        }
    });
}

fn credentials() {
    let mut rig = Rig::plain(1, &["--busy-poll=false"]);
    rig.add_store(&[]);
    let secrets: Vec<_> = (0..100).map(|team| rig.writer(&format!("team-{team}"))).collect();
    let (namespace, keys) = ("team-50/vllm/model/0123456789abcdef", keys(&"k".repeat(60), 128));
    put_all(&rig.client(ROOT, namespace), &keys, 64, &PutOptions::default());
    let master = rig.cluster.masters[0].id();
    for (count, depth, batches) in [(1, 1, 2000), (128, 16, 100), (1, 64, 300)] {
        let keys = keys[..count].iter().map(String::as_str).collect();
        let purpose = Purpose::Lookup { prefix: true, placements: false };
        let locate = Locate {
            namespace: namespace.into(),
            keys,
            purpose,
            hold: None,
            unpacks: Default::default(),
        };
        let (call, mut calls) =
            (Call { id: 1, request: Request::Locate(locate).into() }, Vec::new());
        (0..depth).for_each(|_| frame::append(&call, &mut calls).unwrap());
        let mut streams = [ROOT, &secrets[50]].map(|secret| connect(&rig, secret));
        let mut cost = |who: usize| {
            let (stream, before) = (&mut streams[who], processor_seconds(master));
            for _ in 0..batches {
                stream.get_mut().write_all(&calls).unwrap();
                for _ in 0..depth {
                    let Response::Located(located) = frame::read::<Reply>(stream).unwrap().response
                    else {
                        panic!()
                    };
                    assert_eq!(located.found.last(), Some(&Found::Present(64)));
                }
            }
            (processor_seconds(master) - before) / (batches * depth) as f64
        };
        let rounds = (0..4 * ROUNDS).map(|_| [0, 1, 1, 0].map(&mut cost));
        let (token, ratio): (Vec<_>, Vec<_>) =
            rounds.map(|[a, b, c, d]| ((a + d) / 2.0, (b + c) / (a + d))).unzip();
        println!(
            "lookups of {count} key(s), {depth} at a time: {:.2} us of the master with the token, {:+.1}% with a credential",
            median(token) * 1e6,
            100.0 * (median(ratio) - 1.0)
        );
    }
}

fn connect(rig: &Rig, secret: &str) -> BufReader<TcpStream> {
    let mut stream = TcpStream::connect(rig.cluster.address()).unwrap();
    stream.set_nodelay(true).unwrap();
    let trust = Trust { token: Token::new(secret), insecure: false };
    Greeter::new(trust, Role::Client, Incarnation::mint()).call(&mut stream).unwrap();
    BufReader::new(stream)
}

/// What all threads of a process have run for.
fn processor_seconds(process: u32) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap().flatten();
    let stats =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    stats.map(|line| line.split(' ').next().unwrap().parse::<f64>().unwrap()).sum::<f64>() / 1e9
}
