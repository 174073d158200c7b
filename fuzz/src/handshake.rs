//! Both sides of the handshake, against a peer whose hello is the input. The first byte chooses the
//! side, and whether the peer knows the token and so can compute its proof.

use std::collections::VecDeque;
use std::io::{self, Read, Write};

use hmac::{Hmac, Mac};
use kvmesh_fixtures::Fixtures;
use kvmesh_wire::handshake::{Greeter, Role, VERSIONS};
use kvmesh_wire::{Incarnation, Token, Trust};
use sha2::Sha256;

use crate::target::Target;

pub const TARGET: Target = Target { run, seeds };

const TOKEN: &str = "secret";
const HELLO_BYTES: usize = 46;

struct Peer<'a> {
    hello: &'a [u8],
    is_caller: bool,
    has_token: bool,
    unsent: VecDeque<u8>,
    received: Vec<u8>,
}

impl Read for Peer<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // One byte at a time, as a slow network may deliver them.
        (&mut self.unsent).take(1).read(buffer)
    }
}

impl Write for Peer<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.received.extend(bytes);
        if self.has_token && self.received.len() == HELLO_BYTES {
            let (side, hellos) = match self.is_caller {
                true => (0, [self.hello, &self.received]),
                false => (1, [&self.received, self.hello]),
            };
            let mac = Hmac::<Sha256>::new_from_slice(TOKEN.as_bytes()).unwrap();
            let mac = mac.chain_update([side]).chain_update(hellos.concat());
            self.unsent.extend(mac.finalize().into_bytes());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn run(input: &[u8]) {
    let [choice, sent @ ..] = input else { return };
    let (is_caller, has_token) = (choice & 1 != 0, choice & 2 != 0);
    let hello = &sent[..sent.len().min(HELLO_BYTES)];
    let unsent = if has_token { hello } else { sent }.to_vec().into();
    let mut peer = Peer { hello, is_caller, has_token, unsent, received: Vec::new() };
    let trust = Trust { token: Token::new(TOKEN), insecure: false };
    let greeter = Greeter::new(trust, Role::Master, Incarnation::from_bits(1));
    match if is_caller { greeter.answer(&mut peer) } else { greeter.call(&mut peer) } {
        Ok(greeted) => {
            assert!(has_token, "a peer without the token was accepted");
            let [oldest, newest] = [6, 8].map(|at| u16::from_le_bytes([hello[at], hello[at + 1]]));
            assert!((oldest..=newest).contains(&greeted.version));
            assert!((VERSIONS.oldest..=VERSIONS.newest).contains(&greeted.version));
        }
        Err(error) => assert!(!error.to_string().is_empty()),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let recorded = Fixtures::read("protocol-1/handshake.txt");
    let seed = |choice: u8| {
        let parts = recorded.all(if choice & 1 != 0 { "Caller" } else { "Listener" });
        [choice].into_iter().chain(parts.flatten().copied()).collect()
    };
    (0..4).map(seed).collect()
}
