//! The secrets that a process proves and accepts.

use std::fmt;
use std::io;
use std::path::Path;
use std::sync::Arc;

use crate::credential::{CredentialId, Principal, SecretKey, parse_credential};
use crate::reload::Reloading;

/// The secret that a cluster's servers and administrators share, or a team's credential. It never
/// crosses the wire.
///
/// It may be several, one a line: the first is offered to peers, and all are accepted from them.
#[derive(Clone)]
pub struct Token(Source);

#[derive(Clone)]
enum Source {
    Text(Arc<Secrets>),
    File(Arc<Reloading<Secrets>>),
}

impl Token {
    /// The tokens in `text`, less the white space and byte-order mark that editors add. Blank text
    /// holds no token.
    pub fn new(text: &str) -> Option<Self> {
        Secrets::parse(text).map(|secrets| Self(Source::Text(Arc::new(secrets))))
    }

    /// The tokens in a file. A change to the file takes effect within a second.
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = Reloading::read(&[path], |paths, texts| {
            let blank = || io::Error::other(format!("cannot use {:?}: it is blank", paths[0]));
            Secrets::parse(&texts[0]).ok_or_else(blank)
        });
        let named = |error: io::Error| io::Error::new(error.kind(), format!("no token: {error}"));
        Ok(Self(Source::File(Arc::new(file.map_err(named)?))))
    }

    /// Whether `candidate` is one of these tokens, in a time that does not tell how close it came.
    pub fn matches(&self, candidate: &str) -> bool {
        let offered = Secret::parse(candidate);
        self.secrets().accepted.iter().any(|secret| secret.is(&offered))
    }

    pub(crate) fn secrets(&self) -> Arc<Secrets> {
        match &self.0 {
            Source::Text(secrets) => secrets.clone(),
            Source::File(file) => file.current(),
        }
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}

/// One token or credential.
pub(crate) struct Secret {
    /// `None` for a cluster token.
    pub credential: Option<CredentialId>,
    pub key: Vec<u8>,
}

impl Secret {
    pub fn parse(text: &str) -> Self {
        match parse_credential(text) {
            Some((id, SecretKey(key))) => Self { credential: Some(id), key: key.into() },
            None => Self { credential: None, key: text.into() },
        }
    }

    /// Compares digests, so that the time tells nothing of the keys.
    pub fn is(&self, other: &Self) -> bool {
        self.credential == other.credential && self.fingerprint() == other.fingerprint()
    }

    /// What a peer is who proves it.
    pub fn principal(&self) -> Principal {
        self.credential.map_or_else(|| Principal::Token(self.fingerprint()), Principal::Credential)
    }

    fn fingerprint(&self) -> SecretKey {
        SecretKey::derive(&self.key, "fingerprint", &[])
    }
}

/// What a token holds at one moment.
pub(crate) struct Secrets {
    /// Each line, and then the whole text if that differs.
    pub accepted: Vec<Secret>,
}

impl Secrets {
    fn parse(text: &str) -> Option<Self> {
        let whole = Some(text.trim_start_matches('\u{feff}').trim()).filter(|it| !it.is_empty())?;
        // A comment must not become a token that anyone can guess.
        let lines = whole
            .split(['\n', '\r'])
            .map(str::trim)
            .filter(|it| !it.is_empty() && !it.starts_with('#'));
        let mut accepted: Vec<_> = lines.chain([whole]).collect();
        accepted.dedup();
        Some(Self { accepted: accepted.into_iter().map(Secret::parse).collect() })
    }

    /// What a process without a token proves.
    pub fn none() -> Self {
        Self { accepted: vec![Secret::parse("")] }
    }

    pub fn offered(&self) -> &Secret {
        &self.accepted[0]
    }

    /// The one token that release 0.1.0 reads in the same text.
    #[cfg(feature = "tokio")]
    pub fn whole(&self) -> &Secret {
        self.accepted.last().expect("there is at least one")
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_token_file_may_come_from_any_editor() {
        let token = Token::new("\u{feff}secret\r\n\r\n").unwrap();
        assert!(token.matches("secret") && !token.matches("secreT"));
        assert!(Token::new(" \n").is_none());
    }

    #[test]
    fn each_line_is_a_token_unless_it_is_a_comment() {
        let token = Token::new("# rotated in May\r\n new \rold\r\n\r\n").unwrap();
        assert!(token.matches("new") && token.matches("old"));
        assert!(!token.matches("# rotated in May") && !token.matches(""));
        assert_eq!(token.secrets().offered().key, b"new");
        assert!(Token::new("#alone").unwrap().matches("#alone"));
    }

    #[test]
    fn a_changed_file_is_read_again_and_a_blank_one_changes_nothing() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "old").unwrap();
        let token = Token::read(file.path()).unwrap();
        std::fs::write(&file, "").unwrap();
        std::thread::sleep(Duration::from_millis(1100));
        assert!(token.matches("old"));
        std::fs::write(&file, "new").unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while !token.matches("new") {
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(20));
        }
        assert!(!token.matches("old"));
    }
}
