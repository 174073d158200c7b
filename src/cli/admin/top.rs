//! `kvmesh top`.

use std::collections::VecDeque;
use std::io::{self, IsTerminal, Read};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Signal, getpid, kill_process};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde::Serialize;
use serde_json::json;

use super::status;
use crate::cli::support::connect::ClusterArgs;
use crate::cli::support::output::{self, Format, count, percent, say, speed, table};
use crate::cli::support::settings::positive_duration;
use crate::cli::support::signals::Stop;
use crate::{ClusterStatus, Status};

const HISTORY_SAMPLES: usize = 40;
/// A screen that waited longer for a leader would seem frozen.
const ANSWER_WITHIN: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// The time between samples
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = positive_duration)]
    interval: Duration,
    /// Print this many samples and end [default: no end on a terminal, otherwise 1]
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// What happened per second between two samples.
#[derive(Clone, Copy, Default, Serialize)]
struct Rates {
    get_bytes: u64,
    put_bytes: u64,
    puts: u64,
    hits: u64,
    misses: u64,
    evictions: u64,
}

impl Rates {
    fn between(before: &Status, now: &Status, time: Duration) -> Self {
        let total = |status: &Status, name| status.counters.get(name).copied().unwrap_or(0);
        // Each leader counts from its own takeover.
        let same_leader = (before.cluster, before.term) == (now.cluster, now.term);
        let rate = |name| {
            let earlier = if same_leader { total(before, name) } else { 0 };
            (total(now, name).saturating_sub(earlier) as f64 / time.as_secs_f64()).ceil() as u64
        };
        Self {
            get_bytes: rate("get_bytes"),
            put_bytes: rate("put_bytes"),
            puts: rate("puts"),
            hits: rate("hits"),
            misses: rate("misses"),
            evictions: rate("evictions"),
        }
    }

    fn hit_rate(&self) -> Option<f64> {
        let asked = self.hits + self.misses;
        (asked > 0).then(|| self.hits as f64 / asked as f64)
    }
}

pub fn run(args: Args) -> Result<()> {
    let client = args.cluster.connect()?;
    let mut last = (client.admin().cluster_status()?, Instant::now());
    let stop = Stop::listen()?;
    let live = io::stdout().is_terminal() && args.count.is_none() && !args.format.json;
    let screen = live.then(Screen::open).transpose()?;
    let client = if live { client.with_timeout(ANSWER_WITHIN) } else { client };
    let mut history = VecDeque::new();
    if let Some(screen) = &screen {
        screen.draw(&frame(&last.0, &history, screen.rows()))?;
    }
    for _ in 0..args.count.unwrap_or(if io::stdout().is_terminal() { u64::MAX } else { 1 }) {
        if stop.within(args.interval) {
            break;
        }
        let now = match (client.admin().cluster_status(), &screen) {
            (Err(error), Some(screen)) => {
                screen.draw(&format!("cluster unreachable; still trying\n{error}"))?;
                continue;
            }
            (now, _) => now?,
        };
        let rates = Rates::between(&last.0.status, &now.status, last.1.elapsed());
        last = (now, Instant::now());
        history.truncate(HISTORY_SAMPLES - 1);
        history.push_front(rates);
        match &screen {
            Some(screen) => screen.draw(&frame(&last.0, &history, screen.rows()))?,
            None if args.format.json => {
                let hit_rate = rates.hit_rate();
                say!("{}", json!({"per_second": rates, "hit_rate": hit_rate, "status": last.0}))?;
            }
            None => say!("{}\n", frame(&last.0, &history, usize::MAX))?,
        }
    }
    Ok(())
}

/// One screen of at most `rows` lines. `history` has the latest sample first.
fn frame(cluster: &ClusterStatus, history: &VecDeque<Rates>, rows: usize) -> String {
    let status = &cluster.status;
    let now = history.front().copied().unwrap_or_default();
    let row = |name: &str, value: String, height: fn(&Rates) -> f64| {
        [name.to_owned(), format!("{value:>12}"), sparkline(history.iter().rev().map(height))]
    };
    let second = Duration::from_secs(1);
    let activity = [
        row("read", speed(now.get_bytes, second), |then| then.get_bytes as f64),
        row("written", speed(now.put_bytes, second), |then| then.put_bytes as f64),
        row("keys asked/s", count(now.hits + now.misses), |then| (then.hits + then.misses) as f64),
        row("hit rate", percent(now.hits, now.hits + now.misses), |then| {
            then.hit_rate().unwrap_or(0.0)
        }),
        row("puts/s", count(now.puts), |then| then.puts as f64),
        row("evictions/s", count(now.evictions), |then| then.evictions as f64),
    ];
    let activity = table(["ACTIVITY", ">NOW", "RECENTLY"], activity);
    let above = [status::summary(cluster), activity, status::masters(status)].join("\n\n");
    // The rest is a blank line, the headings, the line for those left out and the last line.
    let room = rows.saturating_sub(above.lines().count() + 4).max(1);
    format!("{above}\n\n{}", status::stores(status, room))
}

/// Bars that are scaled to the tallest.
fn sparkline(heights: impl Iterator<Item = f64> + Clone) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let tallest = heights.clone().fold(f64::MIN_POSITIVE, f64::max);
    heights.map(|height| BARS[(height / tallest * 7.0).ceil() as usize]).collect()
}

/// The terminal's alternate screen, with `q` to leave. Dropping it puts the terminal back.
struct Screen {
    keyboard: Option<Termios>,
}

impl Screen {
    fn open() -> Result<Self> {
        let screen = Self { keyboard: termios::tcgetattr(io::stdin()).ok() };
        if let Some(mut single_keys) = screen.keyboard.clone() {
            single_keys.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
            termios::tcsetattr(io::stdin(), OptionalActions::Now, &single_keys)?;
            thread::spawn(|| {
                if io::stdin().lock().bytes().map_while(Result::ok).any(|key| key == b'q') {
                    let _ = kill_process(getpid(), Signal::INT);
                }
            });
        }
        // The alternate screen, with no cursor and no wrapping.
        output::write(b"\x1b[?1049h\x1b[?25l\x1b[?7l")?;
        Ok(screen)
    }

    fn rows(&self) -> usize {
        let rows = termios::tcgetwinsize(io::stdout()).map(|size| usize::from(size.ws_row));
        rows.ok().filter(|rows| *rows > 0).unwrap_or(24)
    }

    /// Writes over the last frame, since clearing it first would flicker.
    fn draw(&self, frame: &str) -> Result<()> {
        let lines = frame.lines().take(self.rows() - 1).map(|line| format!("{line}\x1b[K\n"));
        output::write(format!("\x1b[H{}q quits\x1b[J", lines.collect::<String>()).as_bytes())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = output::write(b"\x1b[?7h\x1b[?25h\x1b[?1049l");
        if let Some(keyboard) = &self.keyboard {
            let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, keyboard);
        }
    }
}
