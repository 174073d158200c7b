//! The calls that tell a router where objects are.

use std::collections::BTreeMap;

use kvmesh_protocol::Request;
use kvmesh_protocol::limits::{self, MAX_KEYS_PER_REQUEST};

use super::asynchronous::AsyncClient;
use super::blocking::Client;
use super::watch::{Watch, WatchOptions};
use crate::Result;
use crate::ops::call::{Call, one_each, payload};

impl Client {
    /// The name of this client's host, as stores on it would report it.
    pub fn host(&self) -> &str {
        &self.handle.session.host
    }

    /// Starts following changes. Every change that commits after this returns is reported.
    pub fn watch(&self, options: &WatchOptions) -> Result<Watch> {
        Watch::start(&self.handle, options)
    }

    /// How many keys, from the first, each host has in any tier. Hosts that lack the first are left
    /// out. This neither holds the objects nor counts as using them.
    pub fn prefix_by_host(&self, keys: &[impl AsRef<str>]) -> Result<BTreeMap<String, usize>> {
        let call = Call::begin(&self.handle, keys.len(), 0)?;
        keys.iter().try_for_each(|key| limits::check_key(key.as_ref()))?;
        let (mut prefixes, mut position) = (BTreeMap::new(), 0);
        for chunk in keys.chunks(MAX_KEYS_PER_REQUEST) {
            let stat = Request::Stat { namespace: call.namespace(), keys: chunk.iter().collect() };
            for object in one_each(payload!(call.ask(stat)?, Stats)?, chunk.len())? {
                let mut any_longer = false;
                for replica in object.into_iter().flat_map(|object| object.replicas) {
                    let prefix = match position {
                        0 => Some(prefixes.entry(replica.host).or_insert(0)),
                        _ => prefixes.get_mut(&replica.host),
                    };
                    if let Some(prefix) = prefix.filter(|prefix| **prefix == position) {
                        (*prefix, any_longer) = (position + 1, true);
                    }
                }
                if !any_longer {
                    return Ok(prefixes);
                }
                position += 1;
            }
        }
        Ok(prefixes)
    }
}

impl AsyncClient {
    /// See [`Client::prefix_by_host`].
    pub async fn prefix_by_host(&self, keys: Vec<String>) -> Result<BTreeMap<String, usize>> {
        self.run(move |client| client.prefix_by_host(&keys)).await?
    }
}
