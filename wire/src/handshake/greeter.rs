//! Both sides of the exchange.

use std::io::{self, Read, Write};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::error::HandshakeError;
use super::hello::{Hello, MAGIC, Role, VERSIONS, Versions};
use super::proof::{
    Candidate, Proof, Side, Transcript, candidates, proof_key, refusal_of, verdict, verdict_on,
};
use crate::credential::{CredentialId, Principal};
use crate::keyring::SharedKeyring;
use crate::stream::{Blocking, Stream, TLS_FIRST_BYTE, run_blocking};
use crate::tls::{Session, Tls};
use crate::{Address, Incarnation, SHARD, Trust};

const CREDENTIALS_VERSION: u16 = 3;

type Result<T, E = HandshakeError> = std::result::Result<T, E>;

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
        let (secret, has_token) = if version >= CREDENTIALS_VERSION {
            let has_credential = stream.read_u8().await?;
            message.extend(id_bytes(secrets.offered().credential));
            transcript.0.extend([has_credential].iter().chain(&message));
            (secrets.offered(), has_credential == 0)
        } else if secrets.offered().credential.is_some() {
            return Err(HandshakeError::NoCredentials);
        } else {
            (secrets.whole(), true)
        };
        let key = proof_key(secret, &theirs, has_token);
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
        let has_token = secrets.offered().credential.is_none();
        let agreed = self.agree(&theirs);
        let has_ids = agreed.as_ref().is_ok_and(|(_, version)| *version >= CREDENTIALS_VERSION);
        // Sent even to a caller that we will refuse, so that it can name both versions.
        let has_credential = has_ids.then_some(u8::from(!has_token));
        stream.write_all(&[&ours.0, has_credential.as_slice()].concat()).await?;
        let (role, version) = agreed?;

        let mut transcript = Transcript::new(&theirs, &ours, stream.tls.as_ref())?;
        let (mut credential, mut proof) = (None, Proof::default());
        if has_ids {
            credential = read_id(&mut stream).await?;
            transcript.0.extend(has_credential.into_iter().chain(id_bytes(credential)));
        }
        stream.read_exact(&mut proof).await?;
        let checked = match tls {
            Some(tls) if stream.tls.is_none() && !tls.is_optional() => {
                Err(HandshakeError::TlsRequired)
            }
            _ => candidates(credential, &ours, &secrets, keyring.as_deref()).and_then(|keys| {
                let is_proved =
                    |it: &Candidate| transcript.is_proved(&it.key, Side::Caller, &proof);
                let wrong = credential.map_or(HandshakeError::WrongToken, HandshakeError::WrongKey);
                keys.into_iter().find(is_proved).ok_or(wrong)
            }),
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

/// Zeros stand for no credential.
fn id_bytes(id: Option<CredentialId>) -> [u8; 8] {
    id.map_or(0, |id| id.0).to_le_bytes()
}

async fn read_id(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<CredentialId>> {
    Ok(Some(stream.read_u64_le().await?).filter(|id| *id != 0).map(CredentialId))
}
