//! Settings as text, through the parsers that the command line and the environment use.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use kvmesh::transfer::EngineConfig;
use kvmesh::{Address, ClientOptions, Size, StoreConfig, Token};
use kvmesh_wire::{parse_duration, parse_switch};
use pyo3::prelude::*;

use crate::error::{from_store, invalid};
use crate::logs;

/// Longer times are cut to this, which no clock overflows on.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// Python's keyword arguments, with the `KVMESH_*` variables as defaults.
pub struct Settings {
    pub client: ClientOptions,
    pub memory: u64,
    memory_dir: Option<PathBuf>,
    team: Option<String>,
    numa: Option<bool>,
    listen: Option<Address>,
    advertise: Option<Address>,
}

impl Settings {
    pub fn parse(given: HashMap<String, String>) -> PyResult<Self> {
        logs::start();
        let client = ClientOptions::from_env().map_err(from_store)?;
        let team = std::env::var("KVMESH_TEAM").ok().filter(|team| !team.is_empty());
        let mut settings = Self {
            client,
            memory: 0,
            memory_dir: None,
            numa: None,
            team,
            listen: None,
            advertise: None,
        };
        // The connectors and Mooncake's API have no other way to set it.
        if let Some(text) = std::env::var("KVMESH_NUMA").ok().filter(|text| !text.is_empty()) {
            settings.numa = Some(switch("KVMESH_NUMA", &text)?);
        }
        for (field, text) in given {
            settings.set(&field, &text)?;
        }
        Ok(settings)
    }

    fn set(&mut self, field: &str, text: &str) -> PyResult<()> {
        let client = &mut self.client;
        match field {
            "master" => client.masters = named(field, text.parse())?,
            "namespace" => client.namespace = text.to_owned(),
            "token" => client.trust.token = Token::new(text),
            "token_file" => client.trust.token = Some(named(field, Token::read(text.as_ref()))?),
            "insecure" => client.trust.insecure = switch(field, text)?,
            "tls_cert" => client.tls.cert = Some(text.into()),
            "tls_key" => client.tls.key = Some(text.into()),
            "tls_ca" => client.tls.ca = Some(text.into()),
            "tls_name" => client.tls.name = Some(text.to_owned()),
            "tls_optional" => client.tls.optional = switch(field, text)?,
            "team" => self.team = Some(text.to_owned()),
            "transport" => client.transports = named(field, text.parse())?,
            "host" => client.host = text.to_owned(),
            "timeout" => client.timeout = duration(field, text)?,
            "hold" => client.hold = duration(field, text)?,
            "memory" => self.memory = size(field, text)?,
            "memory_dir" => self.memory_dir = Some(text.into()),
            "numa" => self.numa = Some(switch(field, text)?),
            "listen" => self.listen = Some(named(field, text.parse())?),
            "advertise" => self.advertise = Some(named(field, text.parse())?),
            _ => return Err(invalid(format_args!("{field:?} is not a setting"))),
        }
        Ok(())
    }

    pub fn timeout(&self) -> Duration {
        self.client.timeout.min(FOREVER)
    }

    pub fn store(&self) -> StoreConfig {
        let client = self.client.clone();
        let mut store = StoreConfig::new(client.masters, self.memory);
        (store.trust, store.transports, store.host) =
            (client.trust, client.transports, client.host);
        (store.tls, store.team) = (client.tls, self.team.clone());
        (store.memory_dir, store.numa) = (self.memory_dir.clone(), self.numa);
        store.listen = self.listen.clone().unwrap_or(store.listen);
        store.advertise = self.advertise.clone();
        store
    }

    pub fn engine(self) -> EngineConfig {
        let mut engine = EngineConfig::default();
        (engine.listen, engine.advertise) = (self.listen, self.advertise);
        (engine.trust, engine.transports) = (self.client.trust, self.client.transports);
        engine.tls = self.client.tls;
        engine
    }
}

pub fn named<T>(field: &str, parsed: Result<T, impl Display>) -> PyResult<T> {
    parsed.map_err(|error| invalid(format_args!("{field}: {error}")))
}

#[pyfunction]
pub fn size(field: &str, text: &str) -> PyResult<u64> {
    named(field, text.parse()).map(|Size(bytes)| bytes)
}

#[pyfunction]
pub fn switch(field: &str, text: &str) -> PyResult<bool> {
    named(field, parse_switch(text))
}

#[pyfunction]
pub fn duration(field: &str, text: &str) -> PyResult<Duration> {
    named(field, parse_duration(text)).map(|duration| duration.min(FOREVER))
}
