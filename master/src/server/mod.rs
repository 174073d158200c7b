//! Runs a [`Node`] on real sockets, a real disk and the real clock.
//!
//! The actor and every connection share one thread. Only disk writes and snapshots use others.

mod actor;
mod acts;
mod answer_size;
mod bootstrap;
mod busy_poll;
mod caller;
mod callers;
mod framing;
mod introduction;
mod listener;
mod mailbox;
mod peers;
mod policy;
mod probe;
#[cfg(test)]
mod protocol_1_tests;
mod rejoin;
mod relay;
pub(crate) mod report;
mod snapshots;
mod socket;
mod version;
mod waiting;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Instant;

use actix::{Addr, AsyncContext, Context};
use kvmesh_protocol::Member;
use kvmesh_protocol::wire::Incarnation;
use kvmesh_protocol::wire::handshake::{Greeter, Role};
use kvmesh_protocol::wire::tls::Tls;
use tokio::sync::oneshot;
use tokio::time::MissedTickBehavior;

pub(crate) use self::actor::{Server, Stop};
use self::callers::Callers;
use self::framing::Budget;
use self::mailbox::{Event, Shared};
use self::peers::Peers;
pub(crate) use self::report::Report;
use crate::metrics::Timings;
use crate::raft::{LoadedSnapshot, Node, Recovered, TICK};
use crate::storage::{DataDir, DiskWriter, Identity};
use crate::{MasterConfig, MasterError};

/// The master's side of every handshake.
pub(crate) fn greeter(config: &MasterConfig) -> Result<Greeter, MasterError> {
    let tls = Tls::load(&config.tls).map_err(|error| MasterError::Config(error.to_string()))?;
    Ok(Greeter { tls, ..Greeter::new(config.trust.clone(), Role::Master, Incarnation::mint()) })
}

/// Runs a master on this thread until it is stopped or fails.
pub(crate) fn run(
    mut config: MasterConfig,
    greeter: Greeter,
    listener: TcpListener,
    on_start: impl FnOnce(Addr<Server>) -> Result<(), MasterError>,
) -> Result<(), MasterError> {
    let configured_id = config.id;
    let (dir, identity, node) = recover(&mut config)?;
    let awaits_group = !config.join && node.group().len() == 0;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(MasterError::internal)?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let listener = listener.try_into().map_err(MasterError::internal)?;
        let context = Context::<Server>::new();
        let shared = Arc::new(Shared {
            mailbox: context.address().recipient(),
            greeter,
            caller_budget: Budget::default(),
            peer_budget: Budget::default(),
            supported_version: node.supported_version(),
            started: Instant::now(),
        });
        let timings = Timings::default();
        let mailbox = shared.mailbox.clone();
        let report = move |outcome| match outcome {
            Ok(input) => mailbox.do_send(Event::Input(input)),
            Err(error) => mailbox.do_send(Event::Fail(error)),
        };
        let disk = dir.map(|dir| DiskWriter::start(dir, timings.sync_seconds.clone(), report));
        let (ended, end) = oneshot::channel();
        let callers = Callers::new(shared.clone(), timings.clone(), &config);
        let peers = Peers::new(shared.clone(), identity, config.listen.clone());
        let mut server =
            Server::new(node, disk.transpose()?, callers, peers, timings, shared.clone(), ended);
        if awaits_group && config.id == configured_id {
            server.bootstrap(config);
        } else if let Some(own) = config.own_entry().filter(|_| awaits_group) {
            actix::spawn(rejoin::run(own.clone(), config.peers.clone(), shared.clone()));
        }
        on_start(context.run(server))?;
        actix::spawn(tick(shared.clone()));
        actix::spawn(listener::accept(listener, shared));
        end.await.unwrap_or_else(|_| Err(MasterError::internal("it panicked")))
    })
}

fn recover(config: &mut MasterConfig) -> Result<(Option<DataDir>, Identity, Node), MasterError> {
    let is_alone = config.peers.is_empty() && !config.join;
    if is_alone {
        config.peers = vec![Member { id: config.id, address: config.listen.clone() }];
    }
    let (dir, identity, recovered) = match &config.data_dir {
        Some(path) => DataDir::open(path, config).map(|(dir, id, rest)| (Some(dir), id, rest))?,
        None => (None, Identity::mint(config.id), Recovered::new(LoadedSnapshot::initial(config))),
    };
    config.take_id(identity.id);
    if is_alone && recovered.snapshot.meta.group.len() > 1 {
        // The stored group has our real address, which may differ from the one that we listen on.
        config.peers.clear();
    }
    let node = Node::new(config, recovered, fastrand::u64(..))?;
    let is_unknown = |peer: &Member| {
        node.group().address(peer.id).is_none() && !node.group().retired().contains(&peer.id)
    };
    if node.group().len() == 1 && config.peers.iter().any(is_unknown) {
        return Err(MasterError::Config(
            "the data directory belongs to a lone master of another cluster than --peers names; \
             pass an empty --data-dir, or drop --peers and grow it with `kvmesh member add`"
                .into(),
        ));
    }
    for Member { id, address } in &config.peers {
        let group = node.group();
        if group.retired().contains(id) && group.members().all(|it| it.address != *address) {
            tracing::warn!(
                "--peers puts master {id} at {address}, but that id was removed; if its \
                 replacement has moved there, name that one's id, which `kvmesh status` shows"
            );
        }
    }
    Ok((dir, identity, node))
}

async fn tick(shared: Arc<Shared>) {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        shared.mailbox.do_send(Event::Tick);
    }
}
