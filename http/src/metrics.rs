//! Building the answer to `/metrics`.

use std::collections::BTreeSet;

use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const PROMETHEUS_TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The labels of one sample.
pub type Labels = Vec<(&'static str, String)>;

/// The library writes label values as they are, and hosts, namespaces and disks are named by users.
pub fn label(name: &'static str, value: impl ToString) -> (&'static str, String) {
    (name, value.to_string().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

/// Adds values that are already known to a registry.
pub struct Metrics<'a>(pub &'a mut Registry);

impl Metrics<'_> {
    /// A gauge without labels.
    pub fn gauge(&mut self, name: &str, help: &str, value: u64) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value as i64);
        self.0.register(name, help, gauge);
    }

    /// Samples with the same labels add up.
    pub fn gauges(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let family = Family::<Labels, Gauge>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value as i64);
        }
        self.0.register(name, help, family);
    }

    /// Samples with the same labels add up.
    pub fn counters(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, u64)>,
    ) {
        let family = Family::<Labels, Counter>::default();
        for (labels, value) in samples {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}

/// Answers in OpenMetrics, unless the request says what it accepts and does not name that. Such a
/// caller, `curl` for one, gets the older text format, which is the one that `promtool` reads.
pub fn respond(request: &HeaderMap, registry: &Registry) -> Response {
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, registry).expect("a string takes all");
    let accepted = request.get(header::ACCEPT).and_then(|value| value.to_str().ok());
    match accepted.is_none_or(|kinds| kinds.contains("application/openmetrics-text")) {
        true => ([(header::CONTENT_TYPE, OPEN_METRICS)], text).into_response(),
        false => ([(header::CONTENT_TYPE, PROMETHEUS_TEXT)], older_format(&text)).into_response(),
    }
}

/// The samples are the same. A counter is declared under its samples' name, with `_total`.
fn older_format(open_metrics: &str) -> String {
    let declared = open_metrics.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let counters: BTreeSet<_> = declared.filter_map(|it| it.strip_suffix(" counter")).collect();
    let convert = |line: &str| match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
        ["#", "EOF"] => String::new(),
        ["#", kind, name, rest] if counters.contains(name) => {
            format!("# {kind} {name}_total {rest}\n")
        }
        _ => format!("{line}\n"),
    };
    open_metrics.split_terminator('\n').map(convert).collect()
}
