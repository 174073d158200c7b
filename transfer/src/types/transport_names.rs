//! The transports' names.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A way to move bytes between two processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory, within a host.
    Shm = 0,
    /// TCP, anywhere.
    Tcp = 1,
    /// One-sided RDMA reads and writes.
    Rdma = 2,
    /// CUDA IPC between the GPUs of a host.
    Nvlink = 3,
    /// CUDA VMM memory shared within an NVLink domain.
    Mnnvl = 4,
}

impl Transport {
    /// Every transport.
    pub const ALL: &'static [Self] = &[Self::Shm, Self::Tcp, Self::Rdma, Self::Nvlink, Self::Mnnvl];

    /// The order in which they are tried.
    pub(crate) const PREFERRED: [Self; 5] =
        [Self::Shm, Self::Mnnvl, Self::Nvlink, Self::Rdma, Self::Tcp];

    /// Its name in flags, variables and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::Nvlink => "nvlink",
            Self::Mnnvl => "mnnvl",
        }
    }

    /// Of two transports that shared a batch, the one to report.
    pub(crate) fn slower(self, other: Self) -> Self {
        let rank = |transport| Self::PREFERRED.iter().position(|known| *known == transport);
        if rank(other) > rank(self) { other } else { self }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|known| known.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            let all = Transports::default();
            Error::invalid(format_args!("{text:?} is not a transport; choose from {all}"))
        })
    }
}

/// A set of transports, written with commas between them. The default holds them all.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Transports(u16);

impl Transports {
    /// Whether `transport` is in the set.
    pub fn contains(self, transport: Transport) -> bool {
        self.0 & Self::from(transport).0 != 0
    }

    /// The members, in the order of [`Transport::ALL`].
    pub fn iter(self) -> impl Iterator<Item = Transport> {
        Transport::ALL.iter().copied().filter(move |transport| self.contains(*transport))
    }

    /// Whether any member maps a peer's memory, and so needs the same-host socket.
    pub(crate) fn any_mapped(self) -> bool {
        self.iter().any(|transport| !matches!(transport, Transport::Tcp | Transport::Rdma))
    }
}

impl Default for Transports {
    fn default() -> Self {
        Transport::ALL.iter().copied().collect()
    }
}

impl From<Transport> for Transports {
    fn from(transport: Transport) -> Self {
        Self(1 << transport as u16)
    }
}

impl FromIterator<Transport> for Transports {
    fn from_iter<I: IntoIterator<Item = Transport>>(transports: I) -> Self {
        Self(transports.into_iter().fold(0, |bits, transport| bits | Self::from(transport).0))
    }
}

impl FromStr for Transports {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.trim().trim_end_matches(',').split(',').map(str::parse::<Transport>).collect()
    }
}

impl fmt::Display for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.iter().map(Transport::name).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Transports {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_ignore_case_spacing_and_order() {
        assert_eq!(" TCP , Shm,\r\n".parse::<Transports>().unwrap().to_string(), "shm,tcp");
    }

    #[test]
    fn an_unknown_name_lists_the_known_ones() {
        for text in ["", "shm,,tcp", "roce"] {
            let error = text.parse::<Transports>().unwrap_err().to_string();
            assert!(error.contains("shm,tcp,rdma,nvlink,mnnvl"), "{error}");
        }
    }
}
