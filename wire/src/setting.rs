//! Durations and switches as users write them, so that flags, variables, files and Python agree.

use std::time::Duration;

/// Text that is not the kind of value that a setting takes.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct SettingError {
    text: String,
    expected: &'static str,
}

/// A duration with a unit, such as `250ms` or `10s`, or a bare number of seconds.
pub fn parse_duration(text: &str) -> Result<Duration, SettingError> {
    let seconds = text.trim().parse().ok().and_then(|n| Duration::try_from_secs_f64(n).ok());
    seconds.or_else(|| humantime::parse_duration(&text.trim().to_lowercase()).ok()).ok_or_else(
        || {
            let expected = "a duration; write a number with a unit, such as 250ms, 10s or 2h";
            SettingError { text: text.to_owned(), expected }
        },
    )
}

/// On or off.
pub fn parse_switch(text: &str) -> Result<bool, SettingError> {
    match text.trim().to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err(SettingError { text: text.to_owned(), expected: "a switch; write true or false" }),
    }
}

/// This machine's name: the failure domain of a process that is not told another.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_take_units_in_any_case_or_plain_seconds() {
        for (text, millis) in [("250ms", 250), ("10 S", 10_000), ("1.5", 1500), ("0", 0)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        assert!(["-1", "soon", "", "inf"].iter().all(|text| parse_duration(text).is_err()));
    }

    #[test]
    fn the_word_false_is_off() {
        assert_eq!((parse_switch("False"), parse_switch("1")), (Ok(false), Ok(true)));
        assert!(parse_switch("flase").is_err());
    }
}
