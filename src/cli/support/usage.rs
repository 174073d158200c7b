//! Mistakes in how the command was called.

/// A mistake in how the command was called, which ends it with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Usage(String);

pub fn usage(mistake: impl ToString) -> anyhow::Error {
    Usage(mistake.to_string()).into()
}
