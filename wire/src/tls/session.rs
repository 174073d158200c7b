//! One TLS connection, apart from its socket.
//!
//! Each call is lent the socket, which may be blocking, non-blocking or async behind an adapter.
//! After `WouldBlock`, the same call can be made again.

use std::io::{self, BufRead, Read, Write};

use rustls::{AlertDescription, CertificateError, Connection, Error};

/// The state of one TLS connection.
pub struct Session {
    connection: Box<Connection>,
    /// The bytes of an interrupted write that are encrypted and not all sent.
    accepted: usize,
    may_write_vectored: bool,
}

impl Session {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection: Box::new(connection), accepted: 0, may_write_vectored: false }
    }

    /// Sends several records in one call from now on. The standard library's sockets do that with
    /// `writev`, which raises SIGPIPE and so could end the host. Use it only with one that does not.
    pub fn allow_vectored_writes(&mut self) {
        self.may_write_vectored = true;
    }

    /// Takes the first byte of the connection, which was read to see whether it is TLS.
    pub fn feed(&mut self, first: u8) -> io::Result<()> {
        self.connection.read_tls(&mut &[first][..]).map(drop)
    }

    /// Runs the TLS handshake to its end.
    pub fn shake_hands(&mut self, socket: &mut (impl Read + Write)) -> io::Result<()> {
        loop {
            self.flush(socket)?;
            if !self.connection.is_handshaking() {
                return Ok(());
            }
            if self.receive(socket)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    /// A secret that both ends of this session have, and those of no other (RFC 9266).
    pub fn channel_binding(&self) -> io::Result<[u8; 32]> {
        let binding =
            self.connection.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None);
        binding.map_err(io::Error::other)
    }

    /// Whether there is something to read that the socket no longer shows.
    pub fn has_unread(&self) -> bool {
        !self.connection.wants_read()
    }

    /// Lends the next decrypted bytes to `take`, and returns how many it took: 0 at the end of the
    /// stream.
    pub fn read_with(
        &mut self,
        socket: &mut (impl Read + Write),
        take: impl FnOnce(&[u8]) -> usize,
    ) -> io::Result<usize> {
        while !self.has_unread() {
            if self.receive(socket)? == 0 {
                return Ok(0);
            }
        }
        let mut reader = self.connection.reader();
        let taken = take(reader.fill_buf()?);
        reader.consume(taken);
        Ok(taken)
    }

    /// Reads from the socket until something is decrypted, and gives out all of that which fits.
    pub fn read(
        &mut self,
        socket: &mut (impl Read + Write),
        bytes: &mut [u8],
    ) -> io::Result<usize> {
        while !self.has_unread() {
            if self.receive(socket)? == 0 {
                return Ok(0);
            }
        }
        self.connection.reader().read(bytes)
    }

    /// Returns how many of `bytes` have reached the socket, so that nothing is left to flush. After
    /// `WouldBlock`, the next call must begin with the same bytes.
    pub fn write(&mut self, socket: &mut impl Write, bytes: &[u8]) -> io::Result<usize> {
        if self.accepted == 0 {
            self.flush(socket)?;
            self.accepted = self.connection.writer().write(bytes)?;
        }
        self.flush(socket)?;
        Ok(std::mem::take(&mut self.accepted))
    }

    /// Tells the peer that the stream ends here on purpose.
    pub fn close(&mut self, socket: &mut impl Write) -> io::Result<()> {
        self.connection.send_close_notify();
        self.flush(socket)
    }

    fn flush(&mut self, socket: &mut impl Write) -> io::Result<()> {
        while self.connection.wants_write() {
            let written = match self.may_write_vectored {
                true => self.connection.write_tls(socket),
                false => self.connection.write_tls(&mut Unvectored(&mut *socket)),
            };
            if written? == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
        }
        Ok(())
    }

    fn receive(&mut self, socket: &mut (impl Read + Write)) -> io::Result<usize> {
        let bytes = self.connection.read_tls(socket)?;
        if let Err(error) = self.connection.process_new_packets() {
            // The alert tells the peer the cause.
            _ = self.flush(socket);
            return Err(io::Error::new(io::ErrorKind::InvalidData, error));
        }
        Ok(bytes)
    }
}

struct Unvectored<W>(W);

impl<W: Write> Write for Unvectored<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// The cause and the remedy of a failed TLS handshake.
pub fn describe_failure(error: &Error) -> String {
    use AlertDescription as Alert;
    use CertificateError as Bad;
    match error {
        Error::InvalidCertificate(Bad::UnknownIssuer | Bad::BadSignature) => {
            "the other end's certificate is not from an authority in KVMESH_TLS_CA (unknown \
             issuer); give both ends the same authority"
                .into()
        }
        Error::InvalidCertificate(Bad::Expired | Bad::ExpiredContext { .. }) => {
            "the other end's certificate has expired; renew it".into()
        }
        Error::InvalidCertificate(name @ Bad::NotValidForNameContext { .. }) => {
            format!("{name}; issue it for that name, or set --tls-name to one that it has")
        }
        Error::InvalidCertificate(other) => {
            format!("the other end's certificate is not valid ({other}); replace it")
        }
        Error::NoCertificatesPresented => {
            "the other end showed no certificate; set KVMESH_TLS_CERT there".into()
        }
        Error::AlertReceived(Alert::UnknownCA | Alert::DecryptError) => {
            "the other end does not trust the authority of this end's certificate (unknown \
             issuer); give both ends the same KVMESH_TLS_CA"
                .into()
        }
        Error::AlertReceived(Alert::CertificateExpired) => {
            "the other end finds this end's certificate expired or not yet valid; renew it, and \
             check both clocks"
                .into()
        }
        Error::AlertReceived(alert) => {
            format!(
                "the other end refused this end's certificate or settings ({alert:?}); see its log"
            )
        }
        other => other.to_string(),
    }
}
