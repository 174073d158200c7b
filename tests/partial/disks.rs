//! A disk whose file system fills up.

use std::fs;
use std::process::Command;

use kvmesh::{Client, Tier};

use crate::support::network::in_sandbox;
use crate::support::*;

const OBJECT: usize = 50_000;

fn is_on_disk(client: &Client, key: &str) -> bool {
    let object = client.stat(&[key]).remove(0).unwrap();
    object.is_ok_and(|object| object.replicas.iter().any(|replica| replica.tier == Tier::Disk))
}

/// Puts new objects until one of them is on disk, and returns its key.
fn put_until_demoted(client: &Client, prefix: &str) -> String {
    let mut keys = Vec::new();
    wait_for("a demotion", || {
        let key = format!("{prefix}/{}", keys.len());
        client.put(&key, value(&key, 0, OBJECT)).unwrap();
        keys.push(key);
        keys.iter().find(|key| is_on_disk(client, key)).cloned()
    })
}

#[test]
#[ignore = "needs user and mount namespaces"]
fn a_full_file_system_is_reported_and_demotion_resumes_once_it_has_room() {
    in_sandbox(|| {
        fs::create_dir("/run/small").unwrap();
        let mount = ["-t", "tmpfs", "-o", "size=48m", "small", "/run/small"];
        assert!(Command::new("mount").args(mount).status().unwrap().success());
        let (mut cluster, http) = (Cluster::start(1, &[]), free_address());
        let flags = ["--memory=1MiB", "--disk=/run/small/disk=32MiB", "--http", &http];
        cluster.add_store(&flags);
        let client = cluster.client();
        let mut kept = vec![put_until_demoted(&client, "first")];
        let output = |arguments: &[&str]| {
            let output = cluster.command().args(arguments).output().unwrap();
            let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            (output.status.success(), text)
        };

        fs::write("/run/small/filler", vec![1; 48 * MIB]).unwrap_err();
        let mut serial = 0;
        wait_until("the leader to know", || {
            serial += 1;
            put_all(&client, &keys(&serial.to_string(), 4), OBJECT, &Default::default());
            !client.admin().status().unwrap().healthy
        });
        for command in [&["status", "--check"][..], &["doctor"], &["health", "--ready", &http]] {
            let (passes, text) = output(command);
            assert!(!passes && text.contains("/run/small/disk"), "{command:?}: {text}");
            assert!(text.contains("No space left"), "{command:?}: {text}");
        }
        assert!(output(&["health", &http]).0, "a restart would lose its memory");
        assert_stored(&client, &kept, OBJECT);

        fs::remove_file("/run/small/filler").unwrap();
        cluster.wait_for_status("the disk to recover", |status| status.healthy);
        assert!(output(&["health", "--ready", &http]).0);
        kept.push(put_until_demoted(&client, "after"));
        assert!(cluster.stores[0].log().contains("a disk writes again"));
        cluster.stores[0].terminate();
        cluster.add_store(&flags);
        assert_stored(&client, &kept, OBJECT);
    });
}
