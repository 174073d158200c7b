//! Logging why a master waits, without repeating itself at every attempt.

use std::time::{Duration, Instant};

/// Masters that are started together miss each other for a moment, which is not worth a warning.
const QUIET_START: Duration = Duration::from_secs(1);
const REPEAT_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Waiting {
    since: Option<Instant>,
    logged: Option<(String, Instant)>,
}

impl Waiting {
    pub fn report(&mut self, what: &str, problems: &[String]) {
        let text = match problems {
            [] => what.to_owned(),
            _ => format!("{what}: {}", problems.join("; ")),
        };
        let is_repeat =
            |(last, at): &(String, Instant)| *last == text && at.elapsed() < REPEAT_AFTER;
        if self.since.get_or_insert_with(Instant::now).elapsed() >= QUIET_START
            && !self.logged.as_ref().is_some_and(is_repeat)
        {
            tracing::warn!("{text}");
            self.logged = Some((text, Instant::now()));
        }
    }
}
