//! Hosts as network namespaces on one bridge, with links that can be slowed and cut.

use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};

use kvmesh::{ClientOptions, Token};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Cluster, PATIENCE, Process, child_role, kvmesh, spawn_child};

/// The token of every cluster on these hosts.
pub const TOKEN: &str = "test-network";

const SANDBOX_ROLE: &str = "sandbox";

/// Runs `test` as root of new user, network and mount namespaces, which vanish with it. Returns at
/// once in any other child of the test. What `test` prints is printed here.
#[track_caller]
pub fn in_sandbox(test: impl FnOnce()) {
    in_sandbox_for(Duration::ZERO, test);
}

/// As [`in_sandbox`], for a test that is meant to last `duration`.
#[track_caller]
pub fn in_sandbox_for(duration: Duration, test: impl FnOnce()) {
    match child_role().as_deref() {
        Some([role]) if role == SANDBOX_ROLE => {
            run("mount -t tmpfs sandbox /run");
            run("ip link set lo up");
            test();
        }
        Some(_) => {}
        None => {
            let unshare = ["unshare", "--map-root-user", "--net", "--mount"];
            let mut child = spawn_child(&unshare, SANDBOX_ROLE);
            let end = Instant::now() + duration + 5 * PATIENCE;
            while child.exited().is_none() && Instant::now() < end {
                std::thread::sleep(Duration::from_millis(50));
            }
            let status = child.wait();
            child.new_lines().iter().for_each(|line| println!("{line}"));
            assert!(status.success());
        }
    }
}

/// One namespace, with an address from the range set aside for examples.
pub struct Host {
    pub name: String,
    pub ip: String,
}

fn run(line: &str) {
    let mut words = line.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "{line}: {status:?}");
}

/// Makes the hosts. Call it once, in a sandbox, whose own threads then reach every host.
pub fn hosts(count: usize) -> Vec<Host> {
    // Named, so that a thread which has entered a host can still change the bridge's ports.
    run(&format!("ip netns attach sandbox {}", std::process::id()));
    run("ip link add switch up type bridge");
    run("ip address add 192.0.2.254/24 dev switch");
    let host = |n| {
        let (name, ip) = (format!("host{n}"), format!("192.0.2.{n}"));
        run(&format!("ip netns add {name}"));
        run(&format!("ip link add {name} up type veth peer name uplink netns {name}"));
        run(&format!("ip -n {name} address add {ip}/24 dev uplink"));
        run(&format!("ip -n {name} link set uplink up"));
        run(&format!("ip -n {name} link set lo up"));
        let host = Host { name, ip };
        host.plug_in();
        host
    };
    (1..=count).map(host).collect()
}

/// The value for `--master`.
pub fn master_addresses(masters: &[Host]) -> String {
    masters.iter().map(Host::master_address).collect::<Vec<_>>().join(",")
}

/// Patient options, for a client of the masters on these hosts.
pub fn client_options(masters: &[Host]) -> ClientOptions {
    let mut options = Cluster::options_for(&master_addresses(masters), "shm,tcp");
    options.trust.token = Token::new(TOKEN);
    options
}

impl Host {
    /// The command that runs another on this host.
    pub fn wrapper(&self) -> [&str; 4] {
        ["ip", "netns", "exec", &self.name]
    }

    /// Runs `work` on this host. Threads that it starts, such as a client's, stay there.
    pub fn enter<T>(&self, work: impl FnOnce() -> T) -> T {
        let switch_to = |namespace: File| {
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        };
        let previous = File::open("/proc/thread-self/ns/net").unwrap();
        switch_to(File::open(format!("/run/netns/{}", self.name)).unwrap());
        let result = work();
        switch_to(previous);
        result
    }

    /// The `kvmesh` command on this host, pointed at the masters on `masters`.
    pub fn kvmesh(&self, masters: &[Host]) -> Command {
        let mut command = Command::new("env");
        command.args(self.wrapper()).arg(kvmesh().get_program());
        command.env("KVMESH_TOKEN", TOKEN).env("KVMESH_HOST", &self.name);
        command.env("KVMESH_MASTER", master_addresses(masters));
        command
    }

    pub fn master_address(&self) -> String {
        format!("{}:7460", self.ip)
    }

    /// Starts this host's member of `masters`. Its data directory outlives the process.
    pub fn start_master(&self, masters: &[Host], flags: &[&str]) -> Process {
        let id = masters.iter().position(|host| host.ip == self.ip).unwrap() + 1;
        let peers = masters.iter().zip(1..).map(|(at, id)| format!("{id}={}", at.master_address()));
        let mut command = self.kvmesh(masters);
        command.args(["master", "--listen", &self.master_address(), "--id", &id.to_string()]);
        command.args(["--peers", &peers.collect::<Vec<_>>().join(",")]);
        command.args(["--data-dir", &format!("/run/master-{id}")]).args(flags);
        let master = Process::spawn(&mut command);
        master.ready();
        master
    }

    /// Starts a store on port 7470, and waits until it has joined.
    pub fn start_store(&self, masters: &[Host], flags: &[&str]) -> Process {
        let mut command = self.kvmesh(masters);
        let store = Process::spawn(command.args(["store", "--listen", "0.0.0.0:7470"]).args(flags));
        store.ready();
        store
    }

    /// Packets vanish, and the host's link stays up, so nobody is told.
    pub fn unplug(&self) {
        run(&format!("ip -n sandbox link set {} nomaster", self.name));
    }

    pub fn plug_in(&self) {
        run(&format!("ip -n sandbox link set {} master switch", self.name));
    }

    /// Packets between the two vanish, as behind a firewall: each sends them to a hardware address
    /// that nobody has.
    pub fn cut_from(&self, other: &Host) {
        for (Host { name, .. }, Host { ip, .. }) in [(self, other), (other, self)] {
            run(&format!("ip -n {name} neighbour replace {ip} dev uplink lladdr 2:0:0:0:0:1"));
        }
    }

    pub fn reconnect_to(&self, other: &Host) {
        for (Host { name, .. }, Host { ip, .. }) in [(self, other), (other, self)] {
            run(&format!("ip -n {name} neighbour delete {ip} dev uplink"));
        }
    }

    /// Limits the host's link, in each direction.
    pub fn limit_rate(&self, megabits_per_second: u64) {
        // The bucket must hold one of the 64 KiB packets that a veth carries, and a timer tick's worth.
        let burst = (megabits_per_second * 1000).max(128 << 10);
        let filter = format!("root tbf rate {megabits_per_second}mbit burst {burst} latency 50ms");
        run(&format!("tc -n sandbox qdisc replace dev {} {filter}", self.name));
        run(&format!("tc -n {} qdisc replace dev uplink {filter}", self.name));
    }

    pub fn unlimit_rate(&self) {
        run(&format!("tc -n sandbox qdisc delete dev {} root", self.name));
        run(&format!("tc -n {} qdisc delete dev uplink root", self.name));
    }
}
