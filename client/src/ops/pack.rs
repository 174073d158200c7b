//! Packing the values of one chunk of a put.

use kvmesh_transfer::codec::{Codec, Packed, STAGING_BYTES, Site};

use super::call::Call;
use crate::Result;
use crate::buffer::Spans;

/// How a put's values are stored. A get returns the same bytes either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Encoding {
    /// As they are.
    #[default]
    Plain,
    /// As bf16 numbers, packed without loss into about 12 bits each. A value that this would not
    /// shrink by an eighth is stored plain.
    Bf16,
}

/// Gathers values that fit one staging buffer, and packs them together.
pub(super) struct Packer<'a> {
    codec: Codec<'a>,
    site: Option<Site>,
    /// `None` for one whose memory is at fault. It stays plain, and its transfer names the cause.
    values: Vec<Option<&'a Spans>>,
    bytes: u64,
}

/// The values of a chunk, as they are to be written.
#[derive(Default)]
pub(super) struct PackedChunk {
    /// Empty if all stay plain.
    spans: Vec<Option<Spans>>,
    _staging: Option<Packed>,
}

impl PackedChunk {
    /// The packed bytes of the value at this place in the chunk, unless it stays plain.
    pub fn get(&self, place: usize) -> Option<&Spans> {
        self.spans.get(place)?.as_ref()
    }

    pub fn is_plain(&self) -> bool {
        self.spans.is_empty()
    }
}

#[allow(unsafe_code)]
impl<'a> Packer<'a> {
    pub fn new(call: &Call<'a>) -> Self {
        Self { codec: call.codec(), site: None, values: Vec::new(), bytes: 0 }
    }

    /// Returns false if the value has to wait for the next chunk.
    pub fn add(&mut self, value: &'a Spans, size: u64) -> bool {
        // SAFETY: the handle's stream is valid, as whoever named it has promised.
        let site = unsafe { self.codec.locate(&value.runs, value.memory) }.ok();
        let bytes = self.bytes.saturating_add(Codec::room_to_pack(size));
        let is_elsewhere = self.site.zip(site).is_some_and(|(ours, its)| ours != its);
        if !self.values.is_empty() && (bytes > STAGING_BYTES || is_elsewhere) {
            return false;
        }
        (self.site, self.bytes) = (self.site.or(site), bytes);
        self.values.push(site.map(|_| value));
        true
    }

    /// Packs what was added, and starts the next chunk.
    pub fn pack(&mut self) -> Result<PackedChunk> {
        let values = self.values.drain(..).map(|it| it.map_or(&[][..], |it| &it.runs));
        let values: Vec<_> = values.collect();
        self.bytes = 0;
        let Some(site) = self.site.take() else { return Ok(PackedChunk::default()) };
        // SAFETY: the runs are those of sources that the put borrows, and were located at `site`.
        let Some(packed) = unsafe { self.codec.pack(site, &values) }? else {
            return Ok(PackedChunk::default());
        };
        let spans = packed.runs.iter().map(|run| Some(Spans::staged((*run)?, packed.memory)));
        Ok(PackedChunk { spans: spans.collect(), _staging: Some(packed) })
    }
}
