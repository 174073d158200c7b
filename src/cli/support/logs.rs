//! Logs on standard error, which stay quiet while all is well.

use std::io::{self, IsTerminal};
use std::time::SystemTime;

use anyhow::{Context, Result};
use kvmesh_wire::audit;
use serde_json::json;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::output::note;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// What to log: off, error, warn, info, debug or trace, or a list such as warn,kvmesh_master=info
    #[arg(long, env = "KVMESH_LOG", value_name = "LEVEL", default_value = "warn")]
    #[arg(value_parser = parse_filter, global = true, help_heading = "General")]
    log: Targets,
    /// How to write logs
    #[arg(long, env = "KVMESH_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    #[arg(ignore_case = true, global = true, help_heading = "General")]
    log_format: LogFormat,
}

#[derive(clap::ValueEnum, Clone, Copy)]
pub enum LogFormat {
    Text,
    Json,
}

impl LogFormat {
    /// Writes the error that ends the command, which no filter may hide.
    pub fn report(self, error: &anyhow::Error) {
        let message = format!("{error:#}");
        match self {
            Self::Text => note!("error: {message}"),
            Self::Json => {
                let now = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
                note!("{}", json!({"timestamp": now, "level": "ERROR", "message": message}));
            }
        }
    }
}

/// On its own, `Targets` would take a misspelt level for a module's name, and log nothing.
fn parse_filter(text: &str) -> Result<Targets> {
    for directive in text.split(',').filter(|directive| !directive.contains('=')) {
        let level = directive.parse::<LevelFilter>().ok();
        level.context("write off, error, warn, info, debug, trace or MODULE=LEVEL")?;
    }
    Ok(text.parse()?)
}

impl Args {
    pub fn install(self) -> LogFormat {
        let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr);
        let lines = lines.log_internal_errors(false);
        let lines = match self.log_format {
            LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        // The audit trail goes wherever warnings go, unless the filter names it.
        let is_named = self.log.iter().any(|(target, _)| target == audit::TARGET);
        let filter = match !is_named && self.log.would_enable(audit::TARGET, &tracing::Level::WARN)
        {
            true => self.log.with_target(audit::TARGET, LevelFilter::INFO),
            false => self.log,
        };
        // A host that already collects logs keeps doing so.
        let _ = tracing_subscriber::registry().with(lines).with(filter).try_init();
        self.log_format
    }
}
