//! What commands print: results on standard output, everything else on standard error.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

/// Nobody reads the output any more, as after `kvmesh ls | head`. The command ends quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

/// Prints a line on standard output, and returns an error where `println!` would panic.
macro_rules! say {
    ($($line:tt)*) => {
        $crate::cli::support::output::write((format!($($line)*) + "\n").as_bytes())
    };
}

/// Prints a line on standard error, if that is open.
macro_rules! note {
    ($($line:tt)*) => {{
        use std::io::Write as _;
        let _ = writeln!(std::io::stderr(), $($line)*);
    }};
}

pub(crate) use {note, say};

/// Writes raw bytes to standard output.
pub fn write(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        written => written.context("cannot write to standard output"),
    }
}

/// The `--json` flag of a reporting command.
#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

impl Format {
    /// Prints `report` as JSON if that was asked for, and otherwise the lines of `text`.
    pub fn print(self, report: &impl Serialize, text: impl FnOnce() -> String) -> Result<()> {
        let text = if self.json { serde_json::to_string_pretty(report)? } else { text() };
        if text.is_empty() { Ok(()) } else { say!("{}", text.trim_end_matches('\n')) }
    }
}

/// Aligned columns with no borders. A heading that starts with `>` aligns its column right.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(headings.map(|heading| heading.trim_start_matches('>')));
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// Users' text with its control characters spelled out, so that it cannot steer a terminal.
pub fn printable(text: &str) -> String {
    let spell = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

/// A count with its thousands set apart: `18,220`.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// A count with its noun: `1 object`, `2 objects`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// `part` as a percentage of `whole`, or a dash if there is no whole.
pub fn percent(part: u64, whole: u64) -> String {
    if whole == 0 { "-".into() } else { format!("{:.1}%", 100.0 * part as f64 / whole as f64) }
}

/// A duration to the second: `1h 5m 3s`.
pub fn seconds(duration: Duration) -> String {
    humantime::format_duration(Duration::from_secs(duration.as_secs())).to_string()
}

/// A bar of `steps` on standard error. It shows only on a terminal, and vanishes when dropped.
pub fn progress(label: &str, steps: u64) -> ProgressBar {
    bar(label, Some(steps), "{prefix} {bar:30} {human_pos}/{human_len} {eta} {msg}")
}

/// Like [`progress`], for bytes whose total may be unknown.
pub fn byte_progress(label: &str, total: Option<u64>) -> ProgressBar {
    match total {
        Some(_) => bar(label, total, "{prefix} {bar:30} {bytes}/{total_bytes} {eta}"),
        None => bar(label, total, "{prefix} {bytes}"),
    }
}

fn bar(label: &str, length: Option<u64>, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    let bar = length.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.with_style(style).with_prefix(label.to_owned()).with_finish(ProgressFinish::AndClear)
}

/// A role, state or pin, spelled as in JSON.
pub fn word(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().to_owned()
}

/// The speed of moving `bytes` in `time`: `4.2 GB/s`.
pub fn speed(bytes: u64, time: Duration) -> String {
    match bytes as f64 / time.as_secs_f64().max(1e-9) {
        rate @ 1e9.. => format!("{:.1} GB/s", rate / 1e9),
        rate @ 1e6.. => format!("{:.1} MB/s", rate / 1e6),
        rate => format!("{:.1} kB/s", rate / 1e3),
    }
}
