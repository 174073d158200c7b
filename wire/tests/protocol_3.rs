//! The bytes and keys of a handshake with a credential, which never change.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use hmac::{Hmac, Mac};
use kvmesh_wire::credential::SecretKey;
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::keyring::incarnation_of;
use kvmesh_wire::{Incarnation, Token, Trust};
use sha2::Sha256;

const ID: [u8; 8] = 0xa1u64.to_le_bytes();

fn mac(key: &[u8], parts: &[&[u8]]) -> Vec<u8> {
    let mac = Hmac::<Sha256>::new_from_slice(key).unwrap();
    mac.chain_update(parts.concat()).finalize().into_bytes().to_vec()
}

#[test]
fn a_credential_is_proved_to_a_master_with_its_key_and_to_an_engine_with_a_derived_one() {
    let (key, incarnation) = ([1; 32], [8; 16]);
    for (role, key) in [(1, key.to_vec()), (3, mac(&key, &[b"kvmesh engine", &incarnation]))] {
        let token = Token::new(&format!("kvmesh-credential-00000000000000a1-{}", "01".repeat(32)));
        let greeter =
            Greeter::new(Trust { token, insecure: false }, Role::Client, Incarnation::mint());
        let (mut listener, mut socket) = UnixStream::pair().unwrap();
        let caller = std::thread::spawn(move || greeter.call(&mut socket));

        let (mut hello, mut id_and_proof) = ([0; 46], [0; 40]);
        listener.read_exact(&mut hello).unwrap();
        let answer =
            [&b"kvmesh"[..], &[3, 0, 3, 0, 0, 0, role, 0], &incarnation, &[9; 16], &[0]].concat();
        listener.write_all(&answer).unwrap();
        listener.read_exact(&mut id_and_proof).unwrap();
        let proof = |side| mac(&key, &[&[side], &hello, &answer, &ID]);
        assert_eq!(id_and_proof[..], [&ID[..], &proof(0)].concat());
        listener.write_all(&[proof(1), vec![1]].concat()).unwrap();
        assert!(caller.join().unwrap().unwrap().read_only);
    }
}

#[test]
fn an_incarnation_is_the_hash_of_its_seed() {
    let incarnation = incarnation_of(&SecretKey([2; 32])).to_bits().to_le_bytes();
    assert_eq!(incarnation, mac(&[2; 32], &[b"kvmesh incarnation"])[..16]);
}
