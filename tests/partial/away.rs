//! Stores that are cut off from the masters, while nothing dies.

use kvmesh::{Client, Pin, PutOptions};

use crate::support::*;

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn stores_that_were_cut_off_from_the_masters_lose_nothing() {
    network::in_sandbox(|| {
        let hosts = network::hosts(3);
        let (masters, stores) = hosts.split_at(1);
        let _master = masters[0].start_master(masters, &["--lost-after=2s"]);
        let _stores: Vec<_> =
            stores.iter().map(|host| host.start_store(masters, &["--memory=16MiB"])).collect();
        let client = Client::connect(&network::client_options(masters)).unwrap();
        let (plain, pinned) = (keys("plain", 60), keys("pinned", 30));
        let mut options = PutOptions::default();
        put_all(&client, &plain, 100 * KIB, &options);
        (options.pin, options.replicas) = (Pin::Hard, 2);
        put_all(&client, &pinned, 100 * KIB, &options);

        let status = || client.admin().status().unwrap();
        stores.iter().for_each(|host| host.cut_from(&masters[0]));
        wait_until("the stores to be away", || status().stores.is_empty() && status().objects == 0);
        stores.iter().for_each(|host| host.reconnect_to(&masters[0]));
        wait_until("their return", || status().stores.len() == 2 && status().healthy);
        assert_stored(&client, &[plain, pinned].concat(), 100 * KIB);
        assert_eq!(status().under_replicated, 0);
    });
}
