//! The two directions of a connection, each with a bound on its memory.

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
use tokio_util::codec::Decoder;

/// What any connection may have buffered. More is drawn from a [`Budget`].
const FREE_BYTES: usize = 64 << 10;
const BUDGET_BYTES: usize = 256 << 20;
/// The least room that a read is given.
const READ_BYTES: usize = 4 << 10;
/// A buffer that grew past this is not kept.
const KEPT_BYTES: usize = 1 << 20;
/// The time for sending the rest of a large frame, or for taking anything of ours.
const PATIENCE: Duration = Duration::from_secs(10);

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

    /// Adds every frame that has arrived, and at least one. The earlier ones must be gone.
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
                    let deadline = deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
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

/// Frames on their way to a connection. Those who push bound it, by [`Self::queued_bytes`].
#[derive(Default)]
pub(super) struct Outbox {
    queue: Mutex<Vec<u8>>,
    writing_bytes: AtomicUsize,
    filled: Notify,
    drained: Notify,
}

impl Outbox {
    /// Fails only for a message that no frame can hold.
    pub fn push(&self, message: &impl Serialize) -> io::Result<()> {
        frame::append(message, &mut self.queue.lock())?;
        self.filled.notify_one();
        Ok(())
    }

    pub fn queued_bytes(&self) -> usize {
        self.queue.lock().len() + self.writing_bytes.load(Ordering::Relaxed)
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
    pub async fn pour_into(&self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut bytes = Vec::new();
        loop {
            self.filled.notified().await;
            std::mem::swap(&mut bytes, &mut self.queue.lock());
            self.writing_bytes.store(bytes.len(), Ordering::Relaxed);
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                timeout(PATIENCE, stream.write_buf(&mut rest)).await??;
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
    message: &impl Serialize,
) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame::append(message, &mut bytes)?;
    stream.write_all(&bytes).await
}
