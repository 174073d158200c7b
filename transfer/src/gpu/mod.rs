//! GPU memory. This build has no GPU support, and says so.
#![allow(missing_docs)]

use crate::region::{Place, Sharing};
use crate::seam::Job;
use crate::span::Span;
use crate::{Error, ErrorKind, Memory, Piece, Result};

fn none<T>() -> Result<T> {
    Err(Error::new(ErrorKind::Device, "this build has no GPU support"))
}
pub struct Buffer(u64);
impl Buffer {
    pub fn new(_: u32, _: u64) -> Result<Self> {
        none()
    }
    pub fn shareable(_: u32, _: u64) -> Result<Self> {
        none()
    }
    pub fn address(&self) -> u64 {
        self.0
    }
}
pub(crate) struct Marker;
impl Marker {
    pub unsafe fn on(_: u32, _: u64) -> Result<Option<Self>> {
        none()
    }
    pub fn wait(&self, _: &crate::patience::Patience) -> Result<()> {
        none()
    }
}
pub(crate) struct Pins;
impl Pins {
    pub fn new(_: u64, _: u64) -> Self {
        Self
    }
    pub fn pin_all(&self, _: u32, _: impl Fn() -> Result<()>) -> Result<()> {
        none()
    }
    pub fn pin_for(&self, _: u32, _: &Job) -> Result<()> {
        none()
    }
    pub unsafe fn copy(&self, _: u32, _: &Job, _: impl Fn() -> Result<()>) -> Result<()> {
        none()
    }
}
pub(crate) fn has_vmm(_: u32) -> Result<bool> {
    none()
}
pub(crate) fn device_in_use() -> Option<u32> {
    None
}
pub(crate) fn describe(_: u64, _: u64) -> Result<(Place, Sharing)> {
    Ok((Place::Host, Sharing::None))
}
pub(crate) fn sort(_: &[Piece], memory: Memory) -> Result<[(Place, Option<Vec<Piece>>); 1]> {
    if memory == Memory::Gpu { none() } else { Ok([(Place::Host, None)]) }
}
pub(crate) unsafe fn copy(_: u32, _: u64, _: u64, _: u64) -> Result<()> {
    none()
}
pub(crate) unsafe fn stage_out(
    _: u32,
    _: Span,
    _: impl FnMut((u64, u64)) -> Result<()>,
) -> Result<()> {
    none()
}
pub(crate) unsafe fn stage_in(
    _: u32,
    _: Span,
    _: impl FnMut((u64, u64)) -> Result<()>,
) -> Result<()> {
    none()
}
