//! Converting results to Python values.

use std::collections::BTreeMap;
use std::time::Duration;

use kvmesh::{Absence, CallMetrics, Metrics, ObjectInfo, ObjectStatus, Pin, Transport};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::error::{from_store, invalid};

/// A value for each key, the errors by position, and the transports that carried bytes.
pub type Outcome<'py, T> = (Vec<T>, Bound<'py, PyDict>, Vec<&'static str>);

/// A key that failed gets the default value. Runs of equal failures share one exception, which
/// keeps misses cheap.
pub fn outcome<R, T: Default>(
    py: Python<'_>,
    results: Vec<kvmesh::Result<R>>,
    split: impl Fn(R) -> (T, Option<Transport>),
) -> PyResult<Outcome<'_, T>> {
    let (mut values, errors) = (Vec::with_capacity(results.len()), PyDict::new(py));
    let (mut transports, mut last) = (Vec::new(), None);
    for result in results {
        match result.map(&split) {
            Ok((value, transport)) => {
                transports.extend(transport.filter(|used| !transports.contains(used)));
                values.push(value);
            }
            Err(error) => {
                let same = last.take().filter(|(last, _)| *last == error);
                let (_, exception) = last.insert(
                    same.unwrap_or_else(|| (error.clone(), from_store(error).into_value(py))),
                );
                errors.set_item(values.len(), &*exception)?;
                values.push(T::default());
            }
        }
    }
    Ok((values, errors, transports.into_iter().map(Transport::name).collect()))
}

const PINS: [(&str, Pin); 3] = [("none", Pin::None), ("soft", Pin::Soft), ("hard", Pin::Hard)];

pub fn parse_pin(name: &str) -> PyResult<Pin> {
    let known = PINS.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
    let unknown = || invalid(format_args!("pin: {name:?} is not none, soft or hard"));
    known.map(|(_, pin)| *pin).ok_or_else(unknown)
}

/// The fields of `kvmesh.ObjectInfo`, or the reason for a miss.
#[derive(IntoPyObject)]
pub enum Stat {
    Found(u64, Vec<(String, String, String)>, u8, &'static str, bool, Option<Duration>, u64),
    Missing(String),
}

pub fn stat(answer: Result<ObjectStatus, Absence>) -> Stat {
    match answer {
        Ok(ObjectStatus { info, stored_bytes, .. }) => {
            let ObjectInfo { size, replicas, replicas_wanted, pin, held, expires_in } = info;
            let copies = replicas.into_iter();
            let copies = copies.map(|it| (it.host, it.address.to_string(), it.tier.to_string()));
            let pin = PINS.iter().find(|(_, known)| *known == pin).map_or("none", |known| known.0);
            Stat::Found(
                size,
                copies.collect(),
                replicas_wanted,
                pin,
                held,
                expires_in,
                stored_bytes,
            )
        }
        Err(absence) => {
            Stat::Missing(serde_json::json!(absence).as_str().unwrap_or("unknown").to_owned())
        }
    }
}

/// The fields of `kvmesh.CallMetrics`.
type Calls = (u64, u64, u64, u64, f64, Vec<(f64, u64)>);
/// Puts, gets and lookups, and the bytes read and written by transport.
pub type Totals = ([Calls; 3], BTreeMap<&'static str, (u64, u64)>);

pub fn metrics(metrics: Metrics) -> Totals {
    let calls = |it: CallMetrics| {
        let latency = it.latency.iter().map(|(bound, calls)| (bound.as_secs_f64(), *calls));
        (it.calls, it.succeeded, it.missed, it.failed, it.time.as_secs_f64(), latency.collect())
    };
    let moved = metrics.transports.iter().map(|(by, it)| (by.name(), (it.read, it.written)));
    ([metrics.puts, metrics.gets, metrics.lookups].map(calls), moved.collect())
}
