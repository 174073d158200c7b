//! Where a process listens, as users write it.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_HOST_BYTES: usize = 253;

/// A host name or IP address with a port. It is not an identity: the handshake says who answers.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    host: String,
    port: u16,
}

/// Text that is not an address.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an address; write HOST:PORT, such as 127.0.0.1:7460 or [::1]:7460")]
pub struct AddressError(String);

impl Address {
    /// The host, without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port; 0 asks a listener to take a free one.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether it is written so that it leads to the caller's own host. No name is looked up.
    #[doc(hidden)]
    pub fn is_loopback(&self) -> bool {
        let ip = self.host.parse::<std::net::IpAddr>();
        ip.map_or(self.host.eq_ignore_ascii_case("localhost"), |ip| ip.to_canonical().is_loopback())
    }

    /// The same host with another port.
    pub fn with_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port }
    }

    /// Looks the host up, which may block. The list is never empty.
    pub fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let found: Vec<_> = (self.host(), self.port).to_socket_addrs()?.collect();
        if found.is_empty() {
            return Err(io::Error::other(format!("{} has no IP address", self.host)));
        }
        Ok(found)
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        Self { host: socket.ip().to_string(), port: socket.port() }
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = text.trim();
        if let Ok(socket) = text.parse::<SocketAddr>() {
            return Ok(socket.into());
        }
        let is_name = |host: &str| {
            (1..=MAX_HOST_BYTES).contains(&host.len())
                && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"-._".contains(&b))
        };
        text.rsplit_once(':')
            .filter(|(host, _)| is_name(host))
            .and_then(|(host, port)| {
                Some(Self { host: host.to_ascii_lowercase(), port: port.parse().ok()? })
            })
            .ok_or_else(|| AddressError(text.to_owned()))
    }
}

impl TryFrom<String> for Address {
    type Error = AddressError;

    fn try_from(text: String) -> Result<Self, AddressError> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.parse::<IpAddr>() {
            Ok(ip) => SocketAddr::new(ip, self.port).fmt(f),
            Err(_) => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// One or more addresses, written with commas between them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addresses(Vec<Address>);

impl Addresses {
    /// The addresses, in the order given.
    pub fn as_slice(&self) -> &[Address] {
        &self.0
    }
}

impl From<Address> for Addresses {
    fn from(address: Address) -> Self {
        Self(vec![address])
    }
}

impl FromStr for Addresses {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let parts = text.trim().trim_end_matches(',').split(',');
        parts.map(str::parse).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Address::to_string).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_both_ip_families_round_trip() {
        for text in ["127.0.0.1:7460", "[::1]:7460", "gpu-a.example:1"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        let list: Addresses = " A:1, [::1]:2,".parse().unwrap();
        assert_eq!(list.to_string(), "a:1,[::1]:2");
    }

    #[test]
    fn malformed_addresses_are_named() {
        for text in ["", "host", ":1", "a:65536", "::1:7460", "a b:1", "http://a:1"] {
            let error = text.parse::<Addresses>().unwrap_err().to_string();
            assert!(error.contains(text) && error.contains("HOST:PORT"), "{error}");
        }
    }
}
