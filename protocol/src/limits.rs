//! The stated limits. Clients check them before sending, and masters again on receipt.

use crate::Refusal;

/// The longest key.
pub const MAX_KEY_BYTES: usize = 1024;
/// The longest name of a namespace, group or host.
pub const MAX_NAME_BYTES: usize = 1024;
/// The most keys in one call.
pub const MAX_KEYS_PER_CALL: usize = 131_072;
/// The most pieces of memory in one call.
pub const MAX_PIECES_PER_CALL: usize = 1_048_576;
/// The most keys in one request to a master. Clients split longer calls, so that a request fits a
/// frame and never keeps the master from others for long.
pub const MAX_KEYS_PER_REQUEST: usize = 4096;
/// The most replicas of one object.
pub const MAX_REPLICAS: u8 = 16;

/// Refuses an empty or oversized key.
pub fn check_key(key: &str) -> Result<(), Refusal> {
    if key.is_empty() {
        return Err(Refusal::Invalid(format!("the key is empty; use 1 to {MAX_KEY_BYTES} bytes")));
    }
    check_length("key", key, MAX_KEY_BYTES)
}

/// Refuses an oversized name; `what` says what it names.
pub fn check_name(what: &str, name: &str) -> Result<(), Refusal> {
    check_length(what, name, MAX_NAME_BYTES)
}

/// Refuses a replica count that no cluster can serve.
pub fn check_replicas(replicas: u8) -> Result<(), Refusal> {
    if (1..=MAX_REPLICAS).contains(&replicas) {
        return Ok(());
    }
    Err(Refusal::Invalid(format!("{replicas} replicas were asked for; use 1 to {MAX_REPLICAS}")))
}

/// Refuses more than `limit` of `what` at once.
pub fn check_count(what: &str, count: usize, limit: usize) -> Result<(), Refusal> {
    if count <= limit {
        return Ok(());
    }
    Err(Refusal::Invalid(format!("{count} {what} exceed the limit of {limit}; split the batch")))
}

fn check_length(what: &str, text: &str, limit: usize) -> Result<(), Refusal> {
    match text.len() {
        length if length <= limit => Ok(()),
        length => Err(Refusal::Invalid(format!(
            "the {what} has {length} bytes and the limit is {limit}; shorten or hash it"
        ))),
    }
}
