//! The memory at each end of a path, and the bytes that are checked in it.

use anyhow::{Result, ensure};
use twox_hash::XxHash3_64;

use super::path::Place;
use crate::Size;
use crate::transfer::{Engine, Region, numa};

const MAX_BYTES: u64 = 4 << 30;
const STEP_BYTES: u64 = 1 << 20;

pub fn parse_size(text: &str) -> Result<Size> {
    let size: Size = text.parse()?;
    check_size(size.0).map(|()| size)
}

fn check_size(bytes: u64) -> Result<()> {
    let (least, most) = (Size(STEP_BYTES), Size(MAX_BYTES));
    ensure!((STEP_BYTES..=MAX_BYTES).contains(&bytes), "a buffer must have {least} to {most}");
    Ok(())
}

pub fn allocate(engine: &Engine, place: Place, bytes: u64) -> Result<Region> {
    check_size(bytes)?;
    Ok(match place {
        Place::Memory => engine.allocate(bytes)?,
        Place::Gpu(device) => engine.allocate_gpu(device, bytes)?,
        Place::Node(id) => {
            let has_room = |node: &numa::Node| node.id == id && node.available_bytes >= bytes;
            let text = "available; free some memory there, or lower --buffer";
            ensure!(
                numa::nodes(None).iter().any(has_room),
                "{place} has no {} {text}",
                Size(bytes)
            );
            engine.allocate_on(Some(id), bytes)?
        }
    })
}

/// Fills it with new random bytes, and returns their [`checksum`].
pub fn scramble(region: &Region) -> Result<u64> {
    in_steps(region, |offset, bytes| {
        fastrand::fill(bytes);
        region.write(offset, bytes)
    })
}

pub fn checksum(region: &Region) -> Result<u64> {
    in_steps(region, |offset, bytes| region.read(offset, bytes))
}

/// The checksum of what `step` leaves in each part.
fn in_steps(
    region: &Region,
    step: impl Fn(u64, &mut [u8]) -> crate::transfer::Result<()>,
) -> Result<u64> {
    let mut bytes = vec![0; STEP_BYTES as usize];
    (0..region.length()).step_by(bytes.len()).try_fold(0, |checksum, offset| {
        let bytes = &mut bytes[..STEP_BYTES.min(region.length() - offset) as usize];
        step(offset, bytes)?;
        Ok(XxHash3_64::oneshot_with_seed(checksum, bytes))
    })
}
