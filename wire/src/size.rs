//! Byte counts as users write them.

use std::fmt;
use std::str::FromStr;

use bytesize::ByteSize;

/// A number of bytes. `4GB` and `4G` are powers of 1000 and `4GiB` a power of 1024, in any letter
/// case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

/// Text that is not a size.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a size; write a number of bytes, or one with a unit such as 512MiB or 4GB")]
pub struct SizeError(String);

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        match text.trim().parse::<ByteSize>() {
            // The parser saturates where it overflows.
            Ok(ByteSize(bytes)) if bytes < u64::MAX => Ok(Self(bytes)),
            _ => Err(SizeError(text.to_owned())),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        ByteSize(self.0).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_ignore_case_and_spacing() {
        for (text, bytes) in [
            ("4GB", 4_000_000_000),
            ("4 gb", 4_000_000_000),
            ("4GiB", 4 << 30),
            (" 4gib\r", 4 << 30),
            ("1.5G", 1_500_000_000),
            ("4294967296", 4 << 30),
        ] {
            assert_eq!(text.parse(), Ok(Size(bytes)), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "-1", "false", "4 parsecs", "1,5G", "99999999999999PB"] {
            assert_eq!(text.parse::<Size>(), Err(SizeError(text.to_owned())));
        }
    }
}
