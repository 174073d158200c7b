//! Asking another master for the highest cluster version that it supports.
//!
//! The asker opens a connection with an [`Opening`] that is addressed to [`ANY_MASTER`]. The other
//! master answers with its introduction and then its version. The first release sends only the
//! introduction before it hangs up, which means version 1.

use std::io;
use std::time::Duration;

use kvmesh_protocol::wire::handshake::{Greeter, Role};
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
    let exchange = async {
        let (mut stream, greeted) = dial(&to.address, greeter).await.ok()?;
        (greeted.role == Role::Master).then_some(())?;
        let opening = Opening { to: ANY_MASTER, purpose: Purpose::Messages, from };
        write_one(&mut stream, greeted.version, &opening).await.ok()?;
        read_one(&mut stream).await.ok().filter(|theirs: &Introduction| theirs.id == to.id)?;
        match read_one(&mut stream).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Some(ClusterVersion::FIRST)
            }
            answer => answer.ok(),
        }
    };
    tokio::time::timeout(TIMEOUT, exchange).await.ok()?
}
