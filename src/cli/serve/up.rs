//! `kvmesh up`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use anyhow::Result;
use kvmesh_master::Master;
use kvmesh_wire::host_name;

use super::master;
use super::store;
use crate::cli::support::connect::TrustArgs;
use crate::cli::support::output::say;
use crate::cli::support::signals::Stop;
use crate::{Address, DEFAULT_MASTER, Size, StoreConfig};

#[derive(clap::Args)]
pub struct Args {
    /// Where the master listens; the store takes a free port on the same host
    #[arg(long, env = "KVMESH_LISTEN", value_name = "ADDR", default_value = DEFAULT_MASTER)]
    listen: Address,
    /// The host memory to lend
    #[arg(long, env = "KVMESH_MEMORY", value_name = "SIZE", default_value = "1GiB")]
    memory: Size,
    #[command(flatten)]
    catalog: master::CatalogArgs,
    #[command(flatten)]
    lending: store::LendingArgs,
    #[command(flatten)]
    trust: TrustArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut config = args.lending.config(args.listen.clone().into(), args.memory, &args.trust)?;
    config.listen = args.listen.with_port(0);

    let stop = Stop::listen()?;
    let (master, description) = master::start(args.catalog.config(args.listen, &args.trust)?)?;
    let dialable = dialable(&master.address());
    if dialable != master.address() && config.advertise.is_none() {
        // The route to its own master is loopback, which would be useless to other hosts.
        config.advertise = own_name();
        if config.advertise.is_none() {
            tracing::warn!("the host name does not lead here; for other hosts, set --advertise");
        }
    }
    config.masters = dialable.into();
    let served = serve(&master, &description, config, &stop);
    master.stop();
    served
}

/// This host's name, if it stands for one of its addresses.
fn own_name() -> Option<Address> {
    let name: Address = format!("{}:0", host_name()).parse().ok()?;
    UdpSocket::bind((name.host(), 0)).is_ok().then_some(name)
}

/// Runs the store. It stops before the master, so that it can tell the master that it leaves.
fn serve(master: &Master, description: &str, config: StoreConfig, stop: &Stop) -> Result<()> {
    let lent = store::describe(&config);
    let store = store::start(config)?;
    if store::join(&store, stop, || master::check(master))?.is_some() {
        // A closed standard output must not stop a server.
        let _ = say!("kvmesh lends {lent}, {description}");
    }
    stop.wait(|| master::check(master).and_then(|()| store::check(&store)))
}

/// Where this host reaches a server that listens on `address`.
pub fn dialable(address: &Address) -> Address {
    let loopback: IpAddr = match address.host().parse() {
        Ok(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => Ipv4Addr::LOCALHOST.into(),
        Ok(IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => Ipv6Addr::LOCALHOST.into(),
        _ => return address.clone(),
    };
    SocketAddr::new(loopback, address.port()).into()
}
