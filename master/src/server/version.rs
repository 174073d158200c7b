//! Asking another master who it is, and the highest cluster version that it supports.
//!
//! The asker opens a connection with an [`Opening`] that is addressed to [`ANY_MASTER`]. The other
//! master answers with its introduction and then its version. The first release sends only the
//! introduction before it hangs up, which means version 1.

use std::io;
use std::time::Duration;

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::wire::handshake::{Greeter, HandshakeError, Role};
use kvmesh_protocol::{MasterId, Member};

use super::framing::{read_one, write_one};
use super::introduction::{Introduction, Opening, Purpose};
use super::socket::dial;
use crate::catalog::ClusterVersion;

/// No master has this id.
pub(super) const ANY_MASTER: MasterId = 0;

const TIMEOUT: Duration = Duration::from_secs(2);

/// `None` if that master does not answer at its address.
pub(super) async fn ask(
    to: &Member,
    from: Introduction,
    greeter: &Greeter,
) -> Option<ClusterVersion> {
    let (theirs, version) = introduce(&to.address, from, greeter).await.ok()?;
    (theirs.id == to.id).then_some(version)
}

/// Who answers at `address`, or why nobody does. That master remembers nothing of the asker.
pub(super) async fn introduce(
    address: &Address,
    from: Introduction,
    greeter: &Greeter,
) -> Result<(Introduction, ClusterVersion), String> {
    let exchange = async {
        let (mut stream, greeted) = dial(address, greeter).await?;
        if greeted.role != Role::Master {
            return Err(io::Error::other("what listens there is not a master").into());
        }
        let opening = Opening { to: ANY_MASTER, purpose: Purpose::Messages, from };
        write_one(&mut stream, greeted.version, &opening).await?;
        let theirs = read_one(&mut stream).await?;
        match read_one(&mut stream).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Ok((theirs, ClusterVersion::FIRST))
            }
            version => Ok((theirs, version?)),
        }
    };
    match tokio::time::timeout(TIMEOUT, exchange).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(HandshakeError::Io(error))) => Err(error.to_string()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err("no answer".into()),
    }
}
