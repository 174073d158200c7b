//! The store's client. `kvmesh.Client` gives these calls their defaults and their types.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use kvmesh::{Cancel, Encoding, Get, Put, PutOptions, Source, Target, WatchOptions};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyBytes;

use crate::error::{from_store, from_transfer, invalid};
use crate::gil::{PyCancel, blocking, on_thread};
use crate::handles::{Lookup, Prepared};
use crate::pieces::Pieces;
use crate::report::{self, Outcome, Stat, Totals, outcome, parse_pin};
use crate::settings::Settings;
use crate::view::Value;
use crate::watch::Watch;

type Keys = Vec<PyBackedStr>;
/// Replicas, replace, pin, time to live, and where the first copy goes.
type PutArguments = (i64, bool, PyBackedStr, Option<Duration>, Option<String>, PyBackedStr);

#[derive(Clone)]
#[pyclass(frozen, skip_from_py_object, module = "kvmesh._native")]
pub struct Client {
    inner: kvmesh::Client,
    caller_cancel: Option<Cancel>,
    wait_for_stores: bool,
    /// Where its own store listens, if it lends memory.
    #[pyo3(get)]
    store_address: Option<String>,
}

impl Client {
    fn call<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(kvmesh::Client) -> T + Send,
    ) -> PyResult<T> {
        blocking(py, self.caller_cancel.clone(), |cancel| work(self.inner.with_cancel(cancel)))
    }

    fn flags<'py>(
        &self,
        py: Python<'py>,
        work: impl FnOnce(kvmesh::Client) -> Vec<kvmesh::Result<bool>> + Send,
    ) -> PyResult<Outcome<'py, bool>> {
        outcome(py, self.call(py, work)?, |flag| (flag, None))
    }
}

fn check_one_each(keys: &Keys, count: usize, what: &str) -> PyResult<()> {
    let mismatch = || invalid(format_args!("there are {} keys and {count} {what}", keys.len()));
    (keys.len() == count).then_some(()).ok_or_else(mismatch)
}

fn put_options(terms: PutArguments) -> PyResult<PutOptions> {
    let (replicas, replace, pin, time_to_live, near, encoding) = terms;
    let encoding = match &*encoding.to_ascii_lowercase() {
        "plain" => Encoding::Plain,
        "bf16" => Encoding::Bf16,
        other => return Err(invalid(format_args!("encoding: {other:?} is not plain or bf16"))),
    };
    let replicas = u8::try_from(replicas)
        .map_err(|_| invalid(format_args!("replicas: {replicas} is not a number of copies")))?;
    let mut options = PutOptions::default().replicas(replicas).encoding(encoding);
    (options.replace, options.pin) = (replace, parse_pin(&pin)?);
    (options.time_to_live, options.near) = (time_to_live, near);
    Ok(options)
}

#[pymethods]
impl Client {
    #[new]
    fn new(py: Python<'_>, settings: HashMap<String, String>, wait: bool) -> PyResult<Self> {
        let settings = Settings::parse(settings)?;
        let connected = on_thread(py, move || match settings.memory {
            0 if wait => Ok((kvmesh::Client::connect(&settings.client)?, None)),
            0 => Ok((kvmesh::Client::unconnected(&settings.client)?, None)),
            _ => kvmesh::connect_lending(&settings.client, settings.store())
                .map(|(client, address)| (client, Some(address.to_string()))),
        });
        let (inner, store_address) = connected?.map_err(from_store)?;
        Ok(Self { inner, caller_cancel: None, wait_for_stores: true, store_address })
    }

    #[pyo3(signature = (*, namespace = None, timeout = None, hold = None, cancel = None))]
    fn derive(
        &self,
        namespace: Option<&str>,
        timeout: Option<Duration>,
        hold: Option<Duration>,
        cancel: Option<PyRef<'_, PyCancel>>,
    ) -> Self {
        let inner =
            namespace.map_or_else(|| self.inner.clone(), |it| self.inner.with_namespace(it));
        let inner = timeout.map(|it| inner.with_timeout(it)).unwrap_or(inner);
        let inner = hold.map(|it| inner.with_hold(it)).unwrap_or(inner);
        let caller_cancel = cancel
            .map(|caller_cancel| caller_cancel.0.clone())
            .or_else(|| self.caller_cancel.clone());
        Self { inner, caller_cancel, ..self.clone() }
    }

    /// A handle whose puts fail at once if there are too few stores.
    fn without_waiting_for_stores(&self) -> Self {
        Self { wait_for_stores: false, ..self.clone() }
    }

    #[getter]
    fn namespace(&self) -> &str {
        self.inner.namespace()
    }

    #[getter]
    fn host(&self) -> &str {
        self.inner.host()
    }

    fn put<'py>(
        &self,
        keys: Keys,
        sources: &Bound<'py, Pieces>,
        stream: u64,
        parent: Option<&str>,
        groups: Option<Keys>,
        terms: PutArguments,
    ) -> PyResult<Outcome<'py, bool>> {
        let (py, sources, mut options) = (sources.py(), sources.get(), put_options(terms)?);
        options.wait_for_stores = self.wait_for_stores;
        check_one_each(&keys, sources.rows().count(), "values")?;
        groups.iter().try_for_each(|groups| check_one_each(&keys, groups.len(), "groups"))?;
        let results = self.call(py, |client| {
            let puts = keys.iter().zip(sources.rows()).enumerate().map(|(at, (key, row))| {
                // SAFETY: `sources` outlives the call, and keeps buffers in place and tensors
                // alive. Whoever made it from raw addresses has vouched for them.
                let source = unsafe { Source::from_raw(sources.runs(row), sources.memory) };
                let put = Put::new(key.as_str(), source);
                let put = if at == 0 { put.parent(parent) } else { put };
                match groups.as_ref().map(|groups| groups[at].as_str()) {
                    None | Some("") => put,
                    Some(group) => put.group(group),
                }
            });
            // SAFETY: the stream is torch's current one, or Python's caller has vouched for it.
            unsafe { client.with_raw_stream(stream) }.put_batch(&puts.collect::<Vec<_>>(), &options)
        })?;
        outcome(py, results, |stored| (stored.written, stored.transport))
    }

    fn get_into<'py>(
        &self,
        keys: Keys,
        targets: &Bound<'py, Pieces>,
        stream: u64,
        offsets: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Outcome<'py, u64>> {
        let (py, targets) = (targets.py(), targets.get());
        check_one_each(&keys, targets.rows().count(), "targets")?;
        targets.check_writable()?;
        let offsets = offsets.map(|offsets| targets.offsets("offsets", offsets)).transpose()?;
        let results = self.call(py, |client| {
            let gets = keys.iter().zip(targets.rows()).map(|(key, row)| {
                // SAFETY: as for a put, and the buffers were checked to be writable.
                let target = unsafe { Target::from_raw(targets.runs(row.clone()), targets.memory) };
                let get = Get::new(key.as_str(), target);
                let Some(offsets) = &offsets else { return get };
                let ranges = offsets[row.clone()].iter().zip(targets.lengths(row));
                get.ranges(ranges.map(|(&start, &length)| start..start.saturating_add(length)))
            });
            // SAFETY: the stream is torch's current one, or Python's caller has vouched for it.
            unsafe { client.with_raw_stream(stream) }.get_batch(&mut gets.collect::<Vec<_>>())
        })?;
        outcome(py, results, |fetched| (fetched.bytes, fetched.transport))
    }

    fn get<'py>(
        &self,
        py: Python<'py>,
        keys: Keys,
    ) -> PyResult<Outcome<'py, Option<Bound<'py, PyBytes>>>> {
        let values = self.call(py, |client| fetch(&client, &keys))?;
        outcome(py, values, |(bytes, by)| (Some(PyBytes::new(py, &bytes)), by))
    }

    fn get_buffers<'py>(
        &self,
        py: Python<'py>,
        keys: Keys,
    ) -> PyResult<Outcome<'py, Option<Value>>> {
        let values = self.call(py, |client| fetch(&client, &keys))?;
        outcome(py, values, |(bytes, by)| (Some(Value(bytes)), by))
    }

    fn exists<'py>(&self, py: Python<'py>, keys: Keys) -> PyResult<Outcome<'py, bool>> {
        self.flags(py, |client| client.exists(&keys))
    }

    fn lookup(&self, py: Python<'_>, keys: Keys, prefix: bool) -> PyResult<Lookup> {
        let ask = |it: kvmesh::Client| if prefix { it.lookup(&keys) } else { it.lookup_all(&keys) };
        self.call(py, ask)?.map(Lookup::from).map_err(from_store)
    }

    fn stat<'py>(&self, py: Python<'py>, keys: Keys) -> PyResult<Outcome<'py, Option<Stat>>> {
        let answers = self.call(py, |client| client.object_status(&keys))?;
        outcome(py, answers, |answer| (Some(report::stat(answer)), None))
    }

    fn keys(&self, py: Python<'_>, prefix: &str, away: bool) -> PyResult<Vec<String>> {
        let list = |client: kvmesh::Client| match away {
            false => client.list(prefix).map(|it| Ok(it?.key)).collect(),
            true => client.list_with_away(prefix).map(|it| Ok(it?.key)).collect(),
        };
        self.call::<kvmesh::Result<_>>(py, list)?.map_err(from_store)
    }

    fn prefix_by_host(&self, py: Python<'_>, keys: Keys) -> PyResult<BTreeMap<String, usize>> {
        self.call(py, |client| client.prefix_by_host(&keys))?.map_err(from_store)
    }

    fn watch(
        &self,
        py: Python<'_>,
        host: Option<String>,
        all_namespaces: bool,
        existing: bool,
    ) -> PyResult<Watch> {
        let mut options = WatchOptions::default();
        (options.host, options.all_namespaces, options.existing) = (host, all_namespaces, existing);
        // Not through `call`: the watch would keep that call's `Cancel`, which swallows Ctrl-C.
        let client = self.inner.clone();
        on_thread(py, move || client.watch(&options))?.map(Watch::from).map_err(from_store)
    }

    fn remove<'py>(&self, py: Python<'py>, keys: Keys, held: bool) -> PyResult<Outcome<'py, bool>> {
        self.flags(py, |it| if held { it.remove(&keys) } else { it.remove_unheld(&keys) })
    }

    fn pin<'py>(&self, py: Python<'py>, keys: Keys, pin: &str) -> PyResult<Outcome<'py, bool>> {
        let pin = parse_pin(pin)?;
        self.flags(py, |client| client.pin(&keys, pin))
    }

    fn expire<'py>(
        &self,
        py: Python<'py>,
        keys: Keys,
        after: Option<Duration>,
    ) -> PyResult<Outcome<'py, bool>> {
        self.flags(py, |client| client.expire(&keys, after))
    }

    fn clear(&self, py: Python<'_>) -> PyResult<u64> {
        self.call(py, |client| client.clear())?.map_err(from_store)
    }

    fn ping(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |client| client.ping())?.map_err(from_store)
    }

    /// The cluster's status, as JSON.
    fn status(&self, py: Python<'_>) -> PyResult<String> {
        let status =
            self.call(py, |client| client.admin().cluster_status())?.map_err(from_store)?;
        serde_json::to_string(&status).map_err(invalid)
    }

    fn warm(&self, py: Python<'_>) -> PyResult<usize> {
        self.call(py, |client| client.warm())?.map_err(from_store)
    }

    fn metrics(&self) -> Totals {
        report::metrics(self.inner.metrics())
    }

    fn prepare(&self, py: Python<'_>, memory: Py<Pieces>) -> PyResult<Prepared> {
        let (address, length) = memory.get().only_run()?;
        let engine = self.inner.engine().map_err(from_store)?;
        // SAFETY: the handle keeps `memory` for as long as the preparation.
        let prepared = self.call(py, |_| unsafe { engine.prepare(address, length) })?;
        Ok(Prepared::new(prepared.map_err(from_transfer)?, memory))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.call(py, |client| client.close())
    }
}

fn fetch(
    client: &kvmesh::Client,
    keys: &Keys,
) -> Vec<kvmesh::Result<(Vec<u8>, Option<kvmesh::Transport>)>> {
    let mut gets: Vec<_> = keys.iter().map(|key| Get::new(key.as_str(), Target::vec())).collect();
    let results = client.get_batch(&mut gets).into_iter().zip(gets);
    let bytes = |get: Get| get.into_target().into_vec().unwrap_or_default();
    results.map(|(result, get)| result.map(|fetched| (bytes(get), fetched.transport))).collect()
}
