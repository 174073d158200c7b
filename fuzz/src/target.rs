//! What a fuzz target is, and helpers for its inputs.

pub struct Target {
    pub run: fn(&[u8]),
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Puts each body into a frame.
pub fn framed<B: AsRef<[u8]>>(bodies: impl IntoIterator<Item = B>) -> Vec<u8> {
    let frame = |body: B| [&(body.as_ref().len() as u32).to_le_bytes(), body.as_ref()].concat();
    bodies.into_iter().flat_map(frame).collect()
}

/// Replaces every `from` in `bytes`.
pub fn replaced(mut bytes: &[u8], from: &[u8], to: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    while let Some(at) = bytes.windows(from.len()).position(|window| window == from) {
        out.extend([&bytes[..at], to].concat());
        bytes = &bytes[at + from.len()..];
    }
    [&out, bytes].concat()
}
