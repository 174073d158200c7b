//! `kvmesh member`.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kvmesh_protocol::Member;
use serde_json::json;

use super::status;
use crate::cli::serve::master::parse_member;
use crate::cli::support::connect::{ClusterArgs, quoted};
use crate::cli::support::output::Format;
use crate::cli::support::usage::usage;
use crate::{Client, MasterId, MasterRole};

/// A new member that says nothing for this long has not been started yet.
const ANSWERS_WITHIN: Duration = Duration::from_secs(3);
const ROLE_CHECK: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a master that runs with --join; it gets its vote once it has caught up
    Add {
        /// An id that the group has never had, and its address, such as 4=10.0.0.4:7460
        #[arg(value_name = "ID=ADDR", value_parser = parse_member)]
        member: Member,
    },
    /// Remove a master from the group, for good
    Remove {
        /// Its id
        id: MasterId,
        /// Go ahead; its id and data directory can never be used again
        #[arg(short, long)]
        yes: bool,
    },
    /// Make a master the leader
    Transfer {
        /// Its id
        id: MasterId,
    },
}

pub fn run(args: Args) -> Result<()> {
    let client = args.cluster.connect()?;
    let admin = client.admin();
    let outcome = match args.action {
        Action::Add { member: Member { id, address } } => {
            admin.add_member(id, address.clone())?;
            match wait_for_vote(&client, id, args.cluster.timeout())? {
                MasterRole::Leader | MasterRole::Follower => {
                    format!("master {id} is added and votes")
                }
                MasterRole::Learner => {
                    format!("master {id} is added, and votes once it has caught up")
                }
                MasterRole::Unreachable => format!(
                    "master {id} is added, and votes once it runs: kvmesh master --id {id} --join \
                     --listen {} --data-dir DIR",
                    quoted(&address.to_string())
                ),
            }
        }
        Action::Remove { id, yes: false } => {
            return Err(usage(format!(
                "master {id} could never return with its id and data; pass --yes to remove it"
            )));
        }
        Action::Remove { id, .. } => {
            admin.remove_member(id)?;
            format!("master {id} is removed")
        }
        Action::Transfer { id } => {
            admin.transfer_leadership(id)?;
            format!("master {id} leads")
        }
    };
    let now = admin.status()?;
    let text = || format!("{outcome}\n\n{}", status::masters(&now));
    args.format.print(&json!({"masters": now.masters}), text)
}

/// The role that a new member has reached when waiting longer makes no sense.
fn wait_for_vote(client: &Client, id: MasterId, timeout: Duration) -> Result<MasterRole> {
    let started = Instant::now();
    loop {
        let masters = client.admin().status()?.masters;
        let member = masters.iter().find(|master| master.id == id);
        match member.with_context(|| format!("master {id} was removed again"))?.role {
            MasterRole::Learner if started.elapsed() < timeout => {}
            MasterRole::Unreachable if started.elapsed() < ANSWERS_WITHIN => {}
            role => return Ok(role),
        }
        thread::sleep(ROLE_CHECK);
    }
}
