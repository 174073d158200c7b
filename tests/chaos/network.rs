//! Hosts as network namespaces on one bridge. It is built inside the test's own namespace.

use std::process::Command;

/// One namespace, with an address from the range set aside for examples.
pub struct Host {
    name: String,
    pub ip: String,
}

fn run(line: &str) {
    let mut words = line.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status();
    assert!(status.as_ref().is_ok_and(|status| status.success()), "{line}: {status:?}");
}

pub fn hosts(count: usize) -> Vec<Host> {
    run("mount -t tmpfs names /run");
    run("ip link set lo up");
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

impl Host {
    /// The command that runs another on this host.
    pub fn wrapper(&self) -> [&str; 4] {
        ["ip", "netns", "exec", &self.name]
    }

    /// Packets vanish, and the host's link stays up, so nobody is told.
    pub fn unplug(&self) {
        run(&format!("ip link set {} nomaster", self.name));
    }

    pub fn plug_in(&self) {
        run(&format!("ip link set {} master switch", self.name));
    }
}
