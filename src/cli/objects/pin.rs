//! `kvmesh pin` and `kvmesh expire`.

use std::time::Duration;

use anyhow::Result;

use super::rm;
use crate::Pin;
use crate::cli::support::settings::positive_duration;

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum PinLevel {
    None,
    Soft,
    Hard,
}

impl From<PinLevel> for Pin {
    fn from(level: PinLevel) -> Self {
        match level {
            PinLevel::None => Self::None,
            PinLevel::Soft => Self::Soft,
            PinLevel::Hard => Self::Hard,
        }
    }
}

#[derive(clap::Args)]
pub struct PinArgs {
    /// A soft pin is evicted last, and a hard one never
    #[arg(ignore_case = true)]
    level: PinLevel,
    #[command(flatten)]
    keys: rm::Args,
}

#[derive(clap::Args)]
pub struct ExpireArgs {
    /// The time from now, such as 90s or 2h, or never
    #[arg(value_name = "TIME", value_parser = parse_lifetime)]
    after: Lifetime,
    #[command(flatten)]
    keys: rm::Args,
}

#[derive(Clone)]
struct Lifetime(Option<Duration>);

fn parse_lifetime(text: &str) -> Result<Lifetime> {
    let limited = !text.eq_ignore_ascii_case("never");
    limited.then(|| positive_duration(text)).transpose().map(Lifetime)
}

pub fn pin(args: PinArgs) -> Result<()> {
    args.keys.edit("changed", |client, keys| client.pin(keys, args.level.into()))
}

pub fn expire(args: ExpireArgs) -> Result<()> {
    args.keys.edit("changed", |client, keys| client.expire(keys, args.after.0))
}
