//! Frames and the handshake against the bytes of the first release.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use hmac::{Hmac, Mac};
use kvmesh_wire::handshake::{Greeted, Greeter, Role};
use kvmesh_wire::{Incarnation, Token, Trust, frame};
use sha2::Sha256;

const TOKEN: &str = "secret";
const CALLER: Incarnation = Incarnation::from_bits(0x00112233_4455_6677_8899_aabbccddeeff);
const LISTENER: Incarnation = Incarnation::from_bits(0xffeeddcc_bbaa_9988_7766_554433221100);
const ROLES: [(u8, Role); 5] =
    [(1, Role::Master), (2, Role::Client), (3, Role::Engine), (4, Role::Probe), (5, Role::Line)];
const ROLE_AT: usize = 12;

/// A recorded handshake: the caller's hello, the listener's, then their proofs.
fn recorded() -> [Vec<u8>; 4] {
    let lines = include_str!("../../fixtures/protocol-1/handshake.txt").lines();
    let parts = lines.filter_map(|line| line.strip_prefix("= ")).map(|it| hex::decode(it).unwrap());
    parts.collect::<Vec<_>>().try_into().unwrap()
}

/// Each hello ends in a fresh nonce, so recorded proofs cannot be replayed. This makes them anew.
fn proofs(caller: &[u8], listener: &[u8]) -> [Vec<u8>; 2] {
    [0, 1].map(|side| {
        let mac = Hmac::<Sha256>::new_from_slice(TOKEN.as_bytes()).unwrap();
        let mac = mac.chain_update([side]).chain_update(caller).chain_update(listener);
        mac.finalize().into_bytes().to_vec()
    })
}

fn greeter(role: Role, incarnation: Incarnation) -> Greeter {
    Greeter::new(Trust { token: Token::new(TOKEN), insecure: false }, role, incarnation)
}

/// Reads as many bytes as `like` has.
fn receive(stream: &mut UnixStream, like: &[u8]) -> Vec<u8> {
    stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let mut bytes = vec![0; like.len()];
    stream.read_exact(&mut bytes).unwrap();
    bytes
}

/// All but the newest version that its sender speaks, and the nonce.
fn fixed_part(hello: &[u8]) -> Vec<u8> {
    [&hello[..8], &hello[10..30]].concat()
}

#[test]
fn these_tests_prove_as_the_release_did() {
    let [caller, listener, caller_proof, listener_proof] = recorded();
    assert_eq!(proofs(&caller, &listener), [caller_proof, listener_proof]);
}

#[test]
fn a_caller_of_the_release_is_answered_in_protocol_1() {
    for (number, role) in ROLES {
        let [mut hello, expected, ..] = recorded();
        hello[ROLE_AT] = number;
        let (mut old, mut new) = UnixStream::pair().unwrap();
        let listener = std::thread::spawn(move || greeter(Role::Master, LISTENER).answer(&mut new));
        old.write_all(&hello).unwrap();
        let answer = receive(&mut old, &expected);
        assert_eq!(fixed_part(&answer), fixed_part(&expected));
        let [ours, theirs] = proofs(&hello, &answer);
        old.write_all(&ours).unwrap();
        assert_eq!(receive(&mut old, &theirs), theirs);
        let Greeted { role: seen, incarnation, version, .. } = listener.join().unwrap().unwrap();
        assert_eq!((seen, incarnation, version), (role, CALLER, 1));
    }
}

#[test]
fn a_listener_of_the_release_is_called_in_protocol_1() {
    let [expected, answer, ..] = recorded();
    let (mut old, mut new) = UnixStream::pair().unwrap();
    let caller = std::thread::spawn(move || greeter(Role::Client, CALLER).call(&mut new));
    let hello = receive(&mut old, &expected);
    assert_eq!(fixed_part(&hello), fixed_part(&expected));
    old.write_all(&answer).unwrap();
    let [theirs, ours] = proofs(&hello, &answer);
    assert_eq!(receive(&mut old, &theirs), theirs);
    old.write_all(&ours).unwrap();
    let Greeted { role, incarnation, version, .. } = caller.join().unwrap().unwrap();
    assert_eq!((role, incarnation, version), (Role::Master, LISTENER, 1));
}

#[test]
fn a_frame_is_its_length_and_its_value() {
    let (value, bytes) = ((300u64, "ab".to_owned()), [6, 0, 0, 0, 251, 44, 1, 2, b'a', b'b']);
    let mut written = Vec::new();
    frame::write(&mut written, &value).unwrap();
    assert_eq!(written, bytes);
    assert_eq!(frame::read::<(u64, String)>(&mut &bytes[..]).unwrap(), value);
}
