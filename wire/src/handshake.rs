//! The first exchange on every connection: agree on a version, prove the token, learn who is there.
//!
//! ```text
//! caller   -> hello
//! listener -> hello
//! caller   -> proof
//! listener -> proof, or zeros if the caller's was wrong
//! ```
//!
//! A proof is an HMAC over the side's name and both hellos, so it is no use on another connection
//! or in the other direction. The listener proves second, so a caller without the token gets no
//! HMAC to attack offline. A hello's layout is fixed for all releases, so that any two can name each
//! other's versions. Callers bound the time that a handshake may take.

use std::fmt;
use std::io::{self, Read, Write};

use hmac::{Hmac, Mac};
use sha2::Sha256;
#[cfg(feature = "tokio")]
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{Incarnation, SHARD, Trust};

/// The protocol versions that this release speaks. Version 2 is version 1 with
/// [`Added`](crate::Added) fields.
pub const VERSIONS: Versions = Versions { oldest: 1, newest: 2 };

const MAGIC: [u8; 6] = *b"kvmesh";
const HELLO_BYTES: usize = 46;
const PROOF_BYTES: usize = 32;

/// A range of protocol versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    /// The oldest one spoken.
    pub oldest: u16,
    /// The newest one spoken.
    pub newest: u16,
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.oldest == self.newest {
            write!(f, "version {}", self.newest)
        } else {
            write!(f, "versions {} to {}", self.oldest, self.newest)
        }
    }
}

/// What a process is to the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A master.
    Master = 1,
    /// A client or store, calling a master.
    Client = 2,
    /// A transfer engine.
    Engine = 3,
    /// A caller that only wants to see who answers, and then hangs up.
    Probe = 4,
    /// An extra connection that clients of release 0.1.0 open for their blocking calls.
    Line = 5,
    /// A caller that wants a master to reach another process for it. Protocol 1 does not have it.
    Relay = 6,
}

/// Our side of a handshake.
#[derive(Clone, Debug)]
pub struct Greeter {
    /// The token to prove and to demand.
    pub trust: Trust,
    /// What we are.
    pub role: Role,
    /// Who we are.
    pub incarnation: Incarnation,
    /// What we speak.
    pub versions: Versions,
}

/// The other side, once it has proved the token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeted {
    /// What it is.
    pub role: Role,
    /// Who it is.
    pub incarnation: Incarnation,
    /// The newest version that both speak.
    pub version: u16,
}

/// Why two processes will not talk.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// The connection failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Something else listens there.
    #[error("the other end is not kvmesh; check the address and port")]
    NotKvmesh,
    /// No version is common to both.
    #[error("this end speaks protocol {ours} and the other end {theirs}; upgrade the older one")]
    Incompatible {
        /// What we speak.
        ours: Versions,
        /// What the other side speaks.
        theirs: Versions,
    },
    /// It belongs to a shard that we do not know.
    #[error("the other end serves shard {0} and this release only shard {SHARD}; upgrade it")]
    OtherShard(u16),
    /// The tokens differ, or only one side has one.
    #[error("the cluster tokens differ; give both ends the same KVMESH_TOKEN or --token-file")]
    WrongToken,
}

#[derive(Clone, Copy, PartialEq)]
enum Side {
    Caller,
    Listener,
}

type Hello = [u8; HELLO_BYTES];

/// Both hellos, the caller's first.
struct Transcript<'a>(&'a Trust, Hello, Hello);

impl Transcript<'_> {
    fn mac(&self, side: Side) -> Hmac<Sha256> {
        self.0.mac().chain_update([side as u8]).chain_update(self.1).chain_update(self.2)
    }

    fn prove(&self, side: Side) -> [u8; PROOF_BYTES] {
        self.mac(side).finalize().into_bytes().into()
    }

    fn check(&self, side: Side, proof: &[u8]) -> Result<(), HandshakeError> {
        self.mac(side).verify_slice(proof).map_err(|_| HandshakeError::WrongToken)
    }
}

/// The exchange, written once for blocking and async streams.
macro_rules! exchange {
    ($greeter:ident, $stream:ident, $side:expr $(, $wait:tt)?) => {{
        let ours = $greeter.hello()?;
        let (mut theirs, mut proof) = ([0; HELLO_BYTES], [0; PROOF_BYTES]);
        if $side == Side::Caller {
            $stream.write_all(&ours)$(.$wait)??;
        }
        $stream.read_exact(&mut theirs[..MAGIC.len()])$(.$wait)??;
        if !theirs.starts_with(&MAGIC) {
            return Err(HandshakeError::NotKvmesh);
        }
        $stream.read_exact(&mut theirs[MAGIC.len()..])$(.$wait)??;
        if $side == Side::Caller {
            let greeted = $greeter.agree(&theirs)?;
            let transcript = Transcript(&$greeter.trust, ours, theirs);
            $stream.write_all(&transcript.prove(Side::Caller))$(.$wait)??;
            $stream.read_exact(&mut proof)$(.$wait)??;
            transcript.check(Side::Listener, &proof).map(|()| greeted)
        } else {
            // Sent even to a caller that we will refuse, so that it can name both versions.
            $stream.write_all(&ours)$(.$wait)??;
            let greeted = $greeter.agree(&theirs)?;
            let transcript = Transcript(&$greeter.trust, theirs, ours);
            $stream.read_exact(&mut proof)$(.$wait)??;
            let verdict = transcript.check(Side::Caller, &proof);
            let answer =
                if verdict.is_ok() { transcript.prove(Side::Listener) } else { [0; PROOF_BYTES] };
            $stream.write_all(&answer)$(.$wait)??;
            verdict.map(|()| greeted)
        }
    }};
}

impl Greeter {
    /// A greeter that speaks this release's versions.
    pub fn new(trust: Trust, role: Role, incarnation: Incarnation) -> Self {
        Self { trust, role, incarnation, versions: VERSIONS }
    }

    /// Greets over a connection that we opened.
    pub fn call(&self, stream: &mut (impl Read + Write)) -> Result<Greeted, HandshakeError> {
        exchange!(self, stream, Side::Caller)
    }

    /// Greets over a connection that we accepted.
    pub fn answer(&self, stream: &mut (impl Read + Write)) -> Result<Greeted, HandshakeError> {
        exchange!(self, stream, Side::Listener)
    }

    /// The async form of [`Self::call`].
    #[cfg(feature = "tokio")]
    pub async fn call_async(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<Greeted, HandshakeError> {
        exchange!(self, stream, Side::Caller, await)
    }

    /// The async form of [`Self::answer`].
    #[cfg(feature = "tokio")]
    pub async fn answer_async(
        &self,
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    ) -> Result<Greeted, HandshakeError> {
        exchange!(self, stream, Side::Listener, await)
    }

    fn hello(&self) -> io::Result<Hello> {
        let mut hello = [0; HELLO_BYTES];
        hello[..6].copy_from_slice(&MAGIC);
        let numbers = [self.versions.oldest, self.versions.newest, SHARD, self.role as u16];
        hello[6..14].copy_from_slice(numbers.map(u16::to_le_bytes).as_flattened());
        hello[14..30].copy_from_slice(&self.incarnation.to_bits().to_le_bytes());
        getrandom::fill(&mut hello[30..]).map_err(|error| io::Error::other(error.to_string()))?;
        Ok(hello)
    }

    fn agree(&self, hello: &Hello) -> Result<Greeted, HandshakeError> {
        let [oldest, newest, shard, role] =
            [6, 8, 10, 12].map(|at| u16::from_le_bytes([hello[at], hello[at + 1]]));
        let (ours, theirs) = (self.versions, Versions { oldest, newest });
        let version = ours.newest.min(theirs.newest);
        if version < ours.oldest.max(theirs.oldest) {
            return Err(HandshakeError::Incompatible { ours, theirs });
        }
        if shard != SHARD {
            return Err(HandshakeError::OtherShard(shard));
        }
        let role = [Role::Master, Role::Client, Role::Engine, Role::Probe, Role::Line, Role::Relay]
            .into_iter()
            .find(|known| *known as u16 == role)
            .ok_or(HandshakeError::NotKvmesh)?;
        let bits = u128::from_le_bytes(std::array::from_fn(|at| hello[14 + at]));
        Ok(Greeted { role, incarnation: Incarnation::from_bits(bits), version })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::Token;

    fn greeter(token: &str, oldest: u16, newest: u16) -> Greeter {
        let trust = Trust { token: Token::new(token), insecure: false };
        let versions = Versions { oldest, newest };
        Greeter { trust, role: Role::Engine, incarnation: Incarnation::mint(), versions }
    }

    fn meet(caller: &Greeter, listener: &Greeter) -> [Result<Greeted, HandshakeError>; 2] {
        let (mut near, mut far) = UnixStream::pair().unwrap();
        std::thread::scope(|scope| {
            let answered = scope.spawn(move || listener.answer(&mut far));
            [caller.call(&mut near), answered.join().unwrap()]
        })
    }

    #[test]
    fn both_sides_learn_the_other_and_the_newest_common_version() {
        let (caller, listener) = (greeter("t", 1, 3), greeter("t", 2, 5));
        let [called, answered] = meet(&caller, &listener).map(Result::unwrap);
        assert_eq!((called.incarnation, called.version), (listener.incarnation, 3));
        assert_eq!((answered.incarnation, answered.version), (caller.incarnation, 3));
    }

    #[test]
    fn both_sides_refuse_a_wrong_or_missing_token() {
        for (ours, theirs) in [("a", "b"), ("", "b"), ("a", "")] {
            for result in meet(&greeter(ours, 1, 1), &greeter(theirs, 1, 1)) {
                assert!(matches!(result, Err(HandshakeError::WrongToken)), "{result:?}");
            }
        }
    }

    #[test]
    fn both_sides_name_both_versions() {
        for result in meet(&greeter("", 1, 1), &greeter("", 7, 9)) {
            let error = result.unwrap_err().to_string();
            assert!(error.contains("version 1") && error.contains("versions 7 to 9"), "{error}");
        }
    }
}
