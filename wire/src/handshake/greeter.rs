//! Both sides of the exchange.

use std::io::{self, Read, Write};

use hmac::{Hmac, Mac};
use sha2::Sha256;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::error::HandshakeError;
use super::hello::{Hello, MAGIC, Role, VERSIONS, Versions};
use crate::credential::{CredentialId, Principal, id_bytes, keyed_mac};
use crate::keyring::{Keyring, Lapse, SharedKeyring, engine_key};
use crate::stream::{Blocking, Stream, TLS_FIRST_BYTE, run_blocking};
use crate::tls::{Session, Tls};
use crate::token::{Secret, Secrets};
use crate::{Address, Incarnation, SHARD, Trust};

const CREDENTIALS_VERSION: u16 = 3;

type Result<T, E = HandshakeError> = std::result::Result<T, E>;
type Proof = [u8; 32];

/// Our side of a handshake.
#[derive(Clone, Debug)]
pub struct Greeter {
    /// The secrets to prove and to accept.
    pub trust: Trust,
    /// What TCP connections are encrypted with.
    pub tls: Option<Tls>,
    /// The credentials that a listener admits.
    pub keyring: SharedKeyring,
    /// What we are.
    pub role: Role,
    /// Who we are.
    pub incarnation: Incarnation,
    /// What we speak.
    pub versions: Versions,
}

/// Whom a caller has dialled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Callee<'a> {
    /// Its address, if the socket is TCP. A Unix socket needs no TLS.
    pub address: Option<&'a Address>,
    /// The only incarnation to which the caller will prove its secret.
    pub incarnation: Option<Incarnation>,
}

impl<'a> Callee<'a> {
    /// Whoever listens at a TCP address.
    pub fn at(address: &'a Address) -> Self {
        Self { address: Some(address), incarnation: None }
    }
}

/// The other side, once both have proved a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeted {
    /// What it is.
    pub role: Role,
    /// Who it is.
    pub incarnation: Incarnation,
    /// The newest version that both speak.
    pub version: u16,
    /// What the caller has proved.
    pub caller: Principal,
    /// Whether the caller may only read.
    pub read_only: bool,
}

/// The listener's last byte.
mod verdict {
    pub const ADMITTED: u8 = 0;
    pub const READ_ONLY: u8 = 1;
    pub const WRONG_SECRET: u8 = 2;
    pub const UNKNOWN: u8 = 3;
    pub const REVOKED: u8 = 4;
    pub const EXPIRED: u8 = 5;
    pub const TLS_REQUIRED: u8 = 6;
}

#[derive(Clone, Copy)]
enum Side {
    Caller,
    Listener,
}

/// What proofs cover.
struct Transcript(Vec<u8>);

impl Transcript {
    fn new(caller: &Hello, listener: &Hello, tls: Option<&Session>) -> io::Result<Self> {
        let binding = tls.map(Session::channel_binding).transpose()?;
        Ok(Self([&caller.0[..], &listener.0, binding.as_slice().as_flattened()].concat()))
    }

    fn mac(&self, key: &[u8], side: Side) -> Hmac<Sha256> {
        keyed_mac(key).chain_update([side as u8]).chain_update(&self.0)
    }

    fn prove(&self, key: &[u8], side: Side) -> Proof {
        self.mac(key, side).finalize().into_bytes().into()
    }

    fn is_proved(&self, key: &[u8], side: Side, proof: &Proof) -> bool {
        self.mac(key, side).verify_slice(proof).is_ok()
    }
}

/// The key that proves `secret` to a listener with this role and realm.
fn proof_key(secret: &Secret, listener: Role, realm: Option<CredentialId>) -> Vec<u8> {
    match (listener, secret.credential.or(realm)) {
        (Role::Engine, Some(_)) => engine_key(&secret.key, realm).0.into(),
        _ => secret.key.clone(),
    }
}

impl Greeter {
    /// A greeter without TLS that speaks this release's versions.
    pub fn new(trust: Trust, role: Role, incarnation: Incarnation) -> Self {
        let keyring = SharedKeyring::default();
        Self { trust, tls: None, keyring, role, incarnation, versions: VERSIONS }
    }

    /// Greets without TLS, over a blocking socket that we opened.
    pub fn call(&self, socket: &mut (impl Read + Write)) -> Result<Greeted> {
        self.connect_blocking(socket, Callee::default()).map(|(_, greeted)| greeted)
    }

    /// Greets without TLS, over a blocking socket that we accepted.
    pub fn answer(&self, socket: &mut (impl Read + Write)) -> Result<Greeted> {
        run_blocking(self.accept_local(Blocking(socket))).map(|(_, greeted)| greeted)
    }

    /// The blocking form of [`Self::connect`].
    pub fn connect_blocking(
        &self,
        socket: &mut (impl Read + Write),
        callee: Callee<'_>,
    ) -> Result<(Option<Session>, Greeted)> {
        let (stream, greeted) = run_blocking(self.connect(Blocking(socket), callee))?;
        Ok((stream.tls, greeted))
    }

    /// Greets over a socket that we opened.
    pub async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
        callee: Callee<'_>,
    ) -> Result<(Stream<S>, Greeted)> {
        let (mut stream, tls) = (Stream::plain(socket), self.tls.as_ref().zip(callee.address));
        if let Some((tls, address)) = tls
            && let Some(session) = tls.connect(address)?
            && let Err(error) = stream.start_tls(session).await
        {
            return Err(explain_tls_failure(error, tls, address));
        }
        match (self.prove(&mut stream, callee.incarnation).await, tls) {
            (Err(HandshakeError::TlsRequired), Some((tls, address))) => {
                tls.forget_plain(address);
                Err(HandshakeError::Redial)
            }
            (greeted, _) => Ok((stream, greeted?)),
        }
    }

    /// Greets over a TCP socket that we accepted.
    pub async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
    ) -> Result<(Stream<S>, Greeted)> {
        self.accept_with(socket, self.tls.as_ref()).await
    }

    /// Greets over a Unix socket that we accepted.
    pub async fn accept_local<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
    ) -> Result<(Stream<S>, Greeted)> {
        self.accept_with(socket, None).await
    }

    async fn prove<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        stream: &mut Stream<S>,
        expected: Option<Incarnation>,
    ) -> Result<Greeted> {
        let ours = self.hello()?;
        // A listener that refuses our certificate hangs up, and its reason is still there to read.
        let sent = stream.write_all(&ours.0).await;
        let theirs = read_hello(stream, None).await?;
        sent?;
        let (role, version) = self.agree(&theirs)?;
        if role == Role::Engine && expected.is_some_and(|it| it != theirs.incarnation()) {
            return Err(HandshakeError::OtherProcess);
        }
        let mut transcript = Transcript::new(&ours, &theirs, stream.tls.as_ref())?;
        let (secrets, mut message) = (self.trust.secrets(), Vec::new());
        let (secret, realm) = if version >= CREDENTIALS_VERSION {
            let realm = read_id(stream).await?;
            message.extend(id_bytes(secrets.offered().credential));
            transcript.0.extend(id_bytes(realm).iter().chain(&message));
            (secrets.offered(), realm)
        } else if secrets.offered().credential.is_some() {
            return Err(HandshakeError::NoCredentials);
        } else {
            (secrets.whole(), None)
        };
        let key = proof_key(secret, role, realm);
        message.extend(transcript.prove(&key, Side::Caller));
        stream.write_all(&message).await?;

        let mut proof = Proof::default();
        stream.read_exact(&mut proof).await?;
        let verdict = match version {
            CREDENTIALS_VERSION.. => stream.read_u8().await?,
            _ => verdict::ADMITTED,
        };
        if !transcript.is_proved(&key, Side::Listener, &proof) {
            return Err(refusal_of(verdict, secret.credential));
        }
        let (incarnation, read_only) = (theirs.incarnation(), verdict == verdict::READ_ONLY);
        Ok(Greeted { role, incarnation, version, caller: secret.principal(), read_only })
    }

    async fn accept_with<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        socket: S,
        tls: Option<&Tls>,
    ) -> Result<(Stream<S>, Greeted)> {
        let (mut stream, ours) = (Stream::plain(socket), self.hello()?);
        let mut first = Some(stream.read_u8().await?);
        if first.take_if(|byte| *byte == TLS_FIRST_BYTE).is_some() {
            let Some(mut session) = tls.map(Tls::accept).transpose()? else {
                // This is no TLS record, which tells the caller what is wrong.
                stream.write_all(&ours.0).await?;
                return Err(HandshakeError::TlsRequired);
            };
            session.feed(TLS_FIRST_BYTE)?;
            stream.start_tls(session).await?;
        }
        let theirs = read_hello(&mut stream, first).await?;
        let (secrets, keyring) = (self.trust.secrets(), self.keyring.get());
        let realm = keyring.as_ref().map_or(secrets.offered().credential, |it| it.realm);
        let agreed = self.agree(&theirs);
        let has_ids = agreed.as_ref().is_ok_and(|(_, version)| *version >= CREDENTIALS_VERSION);
        // Sent even to a caller that we will refuse, so that it can name both versions.
        let realm_bytes = has_ids.then(|| id_bytes(realm));
        stream.write_all(&[&ours.0, realm_bytes.as_slice().as_flattened()].concat()).await?;
        let (role, version) = agreed?;

        let mut transcript = Transcript::new(&theirs, &ours, stream.tls.as_ref())?;
        let (mut credential, mut proof) = (None, Proof::default());
        if has_ids {
            credential = read_id(&mut stream).await?;
            transcript.0.extend([realm, credential].map(id_bytes).as_flattened());
        }
        stream.read_exact(&mut proof).await?;
        let checked = match tls {
            Some(tls) if stream.tls.is_none() && !tls.is_optional() => {
                Err(HandshakeError::TlsRequired)
            }
            _ => {
                self.candidates(credential, realm, &secrets, keyring.as_deref()).and_then(|keys| {
                    let is_proved =
                        |it: &Candidate| transcript.is_proved(&it.key, Side::Caller, &proof);
                    let wrong =
                        credential.map_or(HandshakeError::WrongToken, HandshakeError::WrongKey);
                    keys.into_iter().find(is_proved).ok_or(wrong)
                })
            }
        };
        let proved = checked.as_ref().map(|it| transcript.prove(&it.key, Side::Listener));
        let mut answer = proved.unwrap_or_default().to_vec();
        answer.extend(has_ids.then(|| verdict_on(&checked)));
        stream.write_all(&answer).await?;
        let Candidate { caller, read_only, .. } = checked?;
        Ok((
            stream,
            Greeted { role, incarnation: theirs.incarnation(), version, caller, read_only },
        ))
    }

    /// The keys that a caller who names `credential` may have proved.
    fn candidates(
        &self,
        credential: Option<CredentialId>,
        realm: Option<CredentialId>,
        secrets: &Secrets,
        keyring: Option<&Keyring>,
    ) -> Result<Vec<Candidate>> {
        let own = secrets.accepted.iter().filter(|secret| secret.credential == credential);
        let own = own.map(|secret| Candidate {
            key: proof_key(secret, self.role, realm),
            caller: secret.principal(),
            read_only: false,
        });
        match (credential, keyring) {
            (Some(id), Some(keyring)) => {
                let (key, read_only) =
                    keyring.find(id).map_err(|it| HandshakeError::Lapsed(id, it))?;
                Ok(vec![Candidate {
                    key: key.0.into(),
                    caller: Principal::Credential(id),
                    read_only,
                }])
            }
            (Some(id), None) => Some(own.collect::<Vec<_>>())
                .filter(|own| !own.is_empty())
                .ok_or(HandshakeError::Lapsed(id, Lapse::Unknown)),
            (None, _) => {
                let given = keyring.into_iter().flat_map(|it| &it.tokens).map(|&key| Candidate {
                    key: key.0.into(),
                    caller: Principal::Token(key),
                    read_only: false,
                });
                Ok(own.chain(given).collect())
            }
        }
    }

    fn hello(&self) -> io::Result<Hello> {
        Hello::new(self.versions, self.role, self.incarnation)
    }

    fn agree(&self, hello: &Hello) -> Result<(Role, u16)> {
        let (ours, theirs) = (self.versions, hello.versions());
        let version = ours.newest.min(theirs.newest);
        if version < ours.oldest.max(theirs.oldest) {
            return Err(HandshakeError::Incompatible { ours, theirs });
        }
        if hello.shard() != SHARD {
            return Err(HandshakeError::OtherShard(hello.shard()));
        }
        Ok((hello.role().ok_or(HandshakeError::NotKvmesh)?, version))
    }
}

/// A key that a listener accepts, and what a caller is who proves it.
struct Candidate {
    key: Vec<u8>,
    caller: Principal,
    read_only: bool,
}

fn verdict_on(checked: &Result<Candidate>) -> u8 {
    match checked {
        Ok(Candidate { read_only: false, .. }) => verdict::ADMITTED,
        Ok(_) => verdict::READ_ONLY,
        Err(HandshakeError::Lapsed(_, Lapse::Unknown)) => verdict::UNKNOWN,
        Err(HandshakeError::Lapsed(_, Lapse::Revoked)) => verdict::REVOKED,
        Err(HandshakeError::Lapsed(_, Lapse::Expired)) => verdict::EXPIRED,
        Err(HandshakeError::TlsRequired) => verdict::TLS_REQUIRED,
        Err(_) => verdict::WRONG_SECRET,
    }
}

fn refusal_of(verdict: u8, credential: Option<CredentialId>) -> HandshakeError {
    match (verdict, credential) {
        (verdict::TLS_REQUIRED, _) => HandshakeError::TlsRequired,
        (verdict::UNKNOWN, Some(id)) => HandshakeError::Lapsed(id, Lapse::Unknown),
        (verdict::REVOKED, Some(id)) => HandshakeError::Lapsed(id, Lapse::Revoked),
        (verdict::EXPIRED, Some(id)) => HandshakeError::Lapsed(id, Lapse::Expired),
        (_, Some(id)) => HandshakeError::WrongKey(id),
        (_, None) => HandshakeError::WrongToken,
    }
}

/// A listener without TLS answers with what is no TLS record, or just hangs up if it is of release
/// 0.1.0. So does one that is stopping, and that is no denial.
fn explain_tls_failure(error: io::Error, tls: &Tls, address: &Address) -> HandshakeError {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    let failure = error.get_ref().and_then(|inner| inner.downcast_ref());
    let is_plain = matches!(failure, Some(rustls::Error::InvalidMessage(_)));
    let has_hung_up = matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
    if (is_plain || has_hung_up) && tls.note_plain(address) {
        HandshakeError::Redial
    } else if is_plain {
        HandshakeError::TlsRequired
    } else if has_hung_up {
        let text = "it hung up in the TLS handshake, as a release without TLS does";
        HandshakeError::Io(io::Error::new(error.kind(), text))
    } else {
        error.into()
    }
}

/// `first` is its first byte, if that has been read.
async fn read_hello(stream: &mut (impl AsyncRead + Unpin), first: Option<u8>) -> Result<Hello> {
    let mut hello = [first.unwrap_or_default(); 46];
    stream.read_exact(&mut hello[usize::from(first.is_some())..MAGIC.len()]).await?;
    if !hello.starts_with(&MAGIC) {
        return Err(HandshakeError::NotKvmesh);
    }
    stream.read_exact(&mut hello[MAGIC.len()..]).await?;
    Ok(Hello(hello))
}

async fn read_id(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<CredentialId>> {
    Ok(Some(stream.read_u64_le().await?).filter(|id| *id != 0).map(CredentialId))
}
