//! A folder through which containers on one host find each other's Unix sockets.
//!
//! Abstract sockets end at a network namespace. A socket in a folder is reached by whoever mounts
//! that folder, also read-only.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use kvmesh_wire::Incarnation;
use rustix::fs::{Mode, OFlags};
use socket2::{Domain, SockAddr, Socket, Type};

const VARIABLE: &str = "KVMESH_SOCKET_DIR";
const PREFIX: &str = "kvmesh-";
const SUFFIX: &str = ".sock";
/// Holds the name of the host, which a container's own host name does not tell.
const HOST_FILE: &str = "kvmesh-host";
const MAX_HOST_BYTES: u64 = 256;

/// The folder that `KVMESH_SOCKET_DIR` names. It is for kvmesh's own client and command.
#[derive(Debug)]
pub struct SocketDir {
    path: PathBuf,
}

/// A listening socket's file, which is removed when this is dropped.
pub(crate) struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

impl SocketDir {
    /// The folder, if the variable is set and not empty.
    pub fn from_env() -> Option<Self> {
        let path = std::path::absolute(std::env::var_os(VARIABLE)?).ok()?;
        Some(Self { path })
    }

    /// Makes the folder if need be, and tells all who mount it the name of their host.
    pub fn set_host(&self, host: &str) -> io::Result<()> {
        let draft = self.path.join(format!(".{}", Incarnation::mint()));
        let written = fs::create_dir_all(&self.path)
            .and_then(|()| fs::write(&draft, host))
            .and_then(|()| fs::set_permissions(&draft, Permissions::from_mode(0o644)));
        // In a sticky folder the file may be another user's, whose store then names the host.
        if written.is_err() || fs::rename(&draft, self.path.join(HOST_FILE)).is_err() {
            let _ = fs::remove_file(&draft);
        }
        written.map_err(|error| self.unwritable(error))
    }

    /// The name that a store has given this host.
    pub fn host(&self) -> Option<String> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOFOLLOW | OFlags::NONBLOCK;
        let file = rustix::fs::open(self.path.join(HOST_FILE), flags, Mode::empty()).ok()?;
        let host = io::read_to_string(File::from(file).take(MAX_HOST_BYTES)).ok()?;
        Some(host.trim().to_owned()).filter(|host| !host.is_empty())
    }

    /// Listens as `incarnation`, for every user: the token decides who is served.
    pub(crate) fn listen(
        &self,
        incarnation: Incarnation,
        listen: impl FnOnce(&SockAddr) -> io::Result<Socket>,
    ) -> Option<(Socket, SocketFile)> {
        let attempt = || {
            fs::create_dir_all(&self.path)?;
            self.remove_stale_sockets()?;
            // It gets its name only once it listens, or another engine could take it for stale.
            let draft = format!(".{incarnation}");
            let socket = self.with_address(&draft, listen)?;
            let mut file = SocketFile(self.path.join(draft));
            fs::set_permissions(&file.0, Permissions::from_mode(0o666))?;
            let path = self.path.join(socket_name(incarnation));
            fs::rename(&file.0, &path)?;
            file.0 = path;
            Ok((socket, file))
        };
        attempt().inspect_err(|error: &io::Error| self.warn("make a socket", error)).ok()
    }

    /// Connects to `incarnation`, if it listens here.
    pub(crate) fn dial<T>(
        &self,
        incarnation: Incarnation,
        connect: impl FnOnce(&SockAddr) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound, PermissionDenied};
        match self.with_address(&socket_name(incarnation), connect) {
            Ok(socket) => Ok(Some(socket)),
            Err(error) => match error.kind() {
                ConnectionRefused | NotFound if self.path.is_dir() => Ok(None),
                NotFound | NotADirectory | PermissionDenied => {
                    self.warn("look for sockets", &error);
                    Ok(None)
                }
                _ => Err(error),
            },
        }
    }

    /// Removes what killed engines have left.
    fn remove_stale_sockets(&self) -> io::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let Ok(name) = entry?.file_name().into_string() else { continue };
            let connect = |address: &SockAddr| {
                Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?.connect(address)
            };
            let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
            if name.starts_with(PREFIX)
                && name.ends_with(SUFFIX)
                && self.with_address(&name, connect).is_err_and(is_refused)
            {
                let _ = fs::remove_file(self.path.join(name));
            }
        }
        Ok(())
    }

    /// A socket's address holds 107 bytes, so a longer path goes through a descriptor of the folder.
    fn with_address<T>(
        &self,
        name: &str,
        call: impl FnOnce(&SockAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        if let Ok(address) = SockAddr::unix(self.path.join(name)) {
            return call(&address);
        }
        let folder = rustix::fs::open(&self.path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        call(&SockAddr::unix(
            Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name),
        )?)
    }

    fn unwritable(&self, cause: io::Error) -> io::Error {
        io::Error::other(format!(
            "cannot write in {}, which {VARIABLE} names: {cause}; mount it writable for user {}, \
             or unset the variable",
            self.path.display(),
            rustix::process::geteuid().as_raw()
        ))
    }

    fn warn(&self, action: &str, error: &io::Error) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            tracing::warn!(
                "cannot {action} in {}, which {VARIABLE} names: {error}; other containers on this \
                 host get no shared memory with this one until the mount is corrected",
                self.path.display()
            );
        });
    }
}

fn socket_name(incarnation: Incarnation) -> String {
    format!("{PREFIX}{incarnation}{SUFFIX}")
}
