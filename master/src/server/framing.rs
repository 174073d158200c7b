//! Reading and writing frames on a connection, with bounded memory in each direction.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use kvmesh_protocol::wire::frame::{self, Splitter};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

/// What any connection may have buffered. More is drawn from a [`Budget`].
const FREE_BYTES: usize = 64 << 10;
const BUDGET_BYTES: usize = 256 << 20;
/// The least room that a read is given.
const READ_BYTES: usize = 4 << 10;
/// A buffer that grew past this is not kept.
const KEPT_BYTES: usize = 1 << 20;
/// How long a peer may take to finish sending a large frame, or to accept any of our bytes.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);

/// The memory for large frames that many connections share.
#[derive(Default)]
pub(super) struct Budget(AtomicUsize);

/// Frames from a connection.
pub(super) struct Inbound<'a, R> {
    stream: R,
    buffer: BytesMut,
    budget: &'a Budget,
    /// Covers the buffer and the frames returned last.
    drawn_bytes: usize,
}

impl<'a, R: AsyncRead + Unpin> Inbound<'a, R> {
    pub fn new(stream: R, budget: &'a Budget) -> Self {
        Self { stream, buffer: BytesMut::new(), budget, drawn_bytes: 0 }
    }

    /// Waits for a frame, and adds all that have arrived. Drop the earlier ones first: they stop
    /// counting against the budget.
    pub async fn receive(&mut self, frames: &mut VecDeque<Bytes>) -> io::Result<()> {
        if self.drawn_bytes > KEPT_BYTES {
            self.buffer = self.buffer[..].into();
        }
        let mut deadline = None;
        loop {
            self.draw()?;
            while let Some(frame) = Splitter.decode(&mut self.buffer)? {
                frames.push_back(frame);
            }
            if !frames.is_empty() {
                return Ok(());
            }
            self.buffer.reserve(READ_BYTES);
            let read = self.stream.read_buf(&mut self.buffer);
            let count = match self.drawn_bytes {
                0 => read.await?,
                _ => {
                    let deadline = deadline.get_or_insert_with(|| Instant::now() + STALL_TIMEOUT);
                    timeout_at(*deadline, read).await??
                }
            };
            if count == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }

    fn draw(&mut self) -> io::Result<()> {
        let wanted = self.buffer.len().saturating_sub(FREE_BYTES);
        let before = std::mem::replace(&mut self.drawn_bytes, wanted);
        let others =
            self.budget.0.fetch_add(wanted.wrapping_sub(before), Ordering::Relaxed) - before;
        if wanted > before && others + wanted > BUDGET_BYTES {
            return Err(io::Error::other("too many large frames are arriving at once"));
        }
        Ok(())
    }
}

impl<R> Drop for Inbound<'_, R> {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.drawn_bytes, Ordering::Relaxed);
    }
}

/// Frames on their way to a connection. It has no limit itself: check [`Self::queued_bytes`].
#[derive(Default)]
pub(super) struct Outbox {
    queue: Mutex<Vec<u8>>,
    writing_bytes: AtomicUsize,
    /// The size of messages that are decided, and will be pushed later.
    promised_bytes: AtomicUsize,
    filled: Notify,
    drained: Notify,
}

impl Outbox {
    /// Queues `message` in protocol `version`. Fails only if it is too large for a frame.
    pub fn push(&self, version: u16, message: &impl Serialize) -> io::Result<()> {
        frame::append_for(version, message, &mut self.queue.lock())?;
        self.filled.notify_one();
        Ok(())
    }

    /// Counts `bytes` as queued, for a message that is not pushed yet.
    pub fn promise(&self, bytes: usize) {
        self.promised_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Undoes [`Self::promise`]. Push the message next, whose writing wakes [`Self::drained_to`].
    pub fn redeem(&self, bytes: usize) {
        self.promised_bytes.fetch_sub(bytes, Ordering::Relaxed);
    }

    pub fn queued_bytes(&self) -> usize {
        self.queue.lock().len()
            + self.writing_bytes.load(Ordering::Relaxed)
            + self.promised_bytes.load(Ordering::Relaxed)
    }

    /// Waits until at most `bytes` are queued.
    pub async fn drained_to(&self, bytes: usize) {
        while self.queued_bytes() > bytes {
            self.drained.notified().await;
        }
    }

    /// Forgets what was queued for a connection that is gone.
    pub fn clear(&self) {
        *self.queue.lock() = Vec::new();
        self.writing_bytes.store(0, Ordering::Relaxed);
    }

    /// Writes whatever is pushed, until the connection fails or takes nothing for too long.
    pub async fn write_loop(&self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut bytes = Vec::new();
        loop {
            self.filled.notified().await;
            std::mem::swap(&mut bytes, &mut self.queue.lock());
            self.writing_bytes.store(bytes.len(), Ordering::Relaxed);
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                timeout(STALL_TIMEOUT, stream.write_buf(&mut rest)).await??;
            }
            bytes.clear();
            bytes.shrink_to(KEPT_BYTES);
            self.writing_bytes.store(0, Ordering::Relaxed);
            self.drained.notify_one();
        }
    }
}

/// Reads one small frame, and nothing past it.
pub(super) async fn read_one<T: serde::de::DeserializeOwned>(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<T> {
    let length = stream.read_u32_le().await? as usize;
    if length > FREE_BYTES {
        return Err(io::Error::other("an introduction is too long"));
    }
    let mut body = vec![0; length];
    stream.read_exact(&mut body).await?;
    Ok(kvmesh_protocol::wire::codec::decode(&body)?)
}

pub(super) async fn write_one(
    stream: &mut (impl AsyncWrite + Unpin),
    version: u16,
    message: &impl Serialize,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::append_for(version, message, &mut bytes)?;
    stream.write_all(&bytes).await
}
