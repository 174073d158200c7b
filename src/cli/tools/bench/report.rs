//! Samples, their medians, and how they are shown.

use serde::Serialize;

use crate::cli::support::output::{count, table, word};
use crate::{Size, Transport};

#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum Unit {
    #[serde(rename = "GB/s")]
    GigabytesPerSecond,
    #[serde(rename = "keys/s")]
    KeysPerSecond,
    #[serde(rename = "µs")]
    Microseconds,
    #[serde(rename = "ms")]
    Milliseconds,
    #[serde(rename = "% of a core")]
    PercentOfACore,
}

/// The speed of a bare operation in GB/s, in the direction of a put and of a get.
#[derive(Clone, Copy)]
pub struct Limit {
    pub name: &'static str,
    pub speeds: [f64; 2],
}

struct Series {
    case: String,
    transport: Option<Transport>,
    unit: Unit,
    samples: Vec<([f64; 2], Option<Limit>)>,
}

/// Everything measured so far.
pub struct Report {
    summary: Summary,
    series: Vec<Series>,
}

#[derive(Serialize)]
pub struct Summary {
    cores: usize,
    working_set_bytes: u64,
    rounds: u32,
    results: Vec<Row>,
    observations: Vec<Observation>,
    skipped: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    case: String,
    transport: String,
    unit: Unit,
    put: f64,
    get: f64,
    limit: Option<RowLimit>,
}

#[derive(Serialize)]
struct RowLimit {
    name: &'static str,
    put: f64,
    get: f64,
}

#[derive(Serialize)]
struct Observation {
    case: String,
    unit: Unit,
    median: f64,
    worst: f64,
}

pub fn median(samples: impl Iterator<Item = f64>) -> f64 {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    (samples[samples.len() / 2] + samples[(samples.len() - 1) / 2]) / 2.0
}

impl Report {
    pub fn new(working_set_bytes: u64, rounds: u32) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (results, observations, skipped) = Default::default();
        let summary = Summary { cores, working_set_bytes, rounds, results, observations, skipped };
        Self { summary, series: Vec::new() }
    }

    /// Records one round's figures for the put and the get.
    pub fn add(
        &mut self,
        case: &str,
        transport: Option<Transport>,
        unit: Unit,
        figures: [f64; 2],
        limit: Option<Limit>,
    ) {
        let sample = (figures, limit.filter(|_| unit == Unit::GigabytesPerSecond));
        match self.series.iter_mut().find(|s| s.case == case && s.transport == transport) {
            Some(series) => series.samples.push(sample),
            None => {
                self.series.push(Series {
                    case: case.into(),
                    transport,
                    unit,
                    samples: vec![sample],
                });
            }
        }
    }

    /// Records a single figure, of which less is better.
    pub fn note(&mut self, case: &str, unit: Unit, figure: f64) {
        self.add(case, None, unit, [figure; 2], None);
    }

    pub fn skip(&mut self, what: &str, why: impl std::fmt::Display) {
        self.summary.skipped.push(format!("{what}: {why}"));
    }

    pub fn summary(self) -> Summary {
        let mut summary = self.summary;
        for Series { case, transport, unit, samples } in self.series {
            let figures = |side: usize| samples.iter().map(move |(figures, _)| figures[side]);
            let limits = samples.iter().filter_map(|(_, limit)| *limit);
            let bound = |side: usize| median(limits.clone().map(|limit| limit.speeds[side]));
            let (put, get) = (median(figures(0)), median(figures(1)));
            let limit =
                samples[0].1.map(|l| RowLimit { name: l.name, put: bound(0), get: bound(1) });
            match transport.map(|transport| transport.to_string()) {
                Some(transport) => {
                    summary.results.push(Row { case, transport, unit, put, get, limit })
                }
                None => {
                    let worst = figures(0).fold(0.0, f64::max);
                    summary.observations.push(Observation { case, unit, median: put, worst });
                }
            }
        }
        summary
    }
}

fn number(figure: f64) -> String {
    if figure < 100.0 { format!("{figure:.1}") } else { count(figure.round() as u64) }
}

impl Row {
    fn cells(&self) -> [String; 7] {
        let [share, limit] = self.limit.as_ref().map_or_else(Default::default, |limit| {
            let (put, get) = (100.0 * self.put / limit.put, 100.0 * self.get / limit.get);
            let mut speeds = vec![number(limit.put), number(limit.get)];
            speeds.dedup();
            [format!("{put:.0}% / {get:.0}%"), format!("{} ({})", limit.name, speeds.join(" / "))]
        });
        let (put, get, unit) = (number(self.put), number(self.get), word(self.unit));
        [self.case.clone(), self.transport.clone(), put, get, unit, share, limit]
    }
}

impl Summary {
    pub fn text(&self) -> String {
        let (cores, bytes, rounds) = (self.cores, Size(self.working_set_bytes), self.rounds);
        let mut parts = vec![format!(
            "{cores} cores, a working set of {bytes}, the median of {rounds} rounds, every byte checked"
        )];
        if !self.results.is_empty() {
            let headings = ["CASE", "TRANSPORT", ">PUT", ">GET", "UNIT", ">SHARE", "OF THE LIMIT"];
            parts.push(table(headings, self.results.iter().map(Row::cells)));
        }
        if !self.observations.is_empty() {
            let cells =
                |o: &Observation| [o.case.clone(), number(o.median), number(o.worst), word(o.unit)];
            let headings = ["CASE", ">MEDIAN", ">WORST", "UNIT"];
            parts.push(table(headings, self.observations.iter().map(cells)));
        }
        parts.extend(self.skipped.iter().map(|skipped| format!("skipped {skipped}")));
        parts.join("\n\n")
    }
}
