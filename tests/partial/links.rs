//! One client's link to one store.

use std::time::Duration;

use kvmesh::{Client, PutOptions};

use crate::support::*;

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn a_client_that_was_cut_off_from_a_store_reads_from_it_again() {
    network::in_sandbox(|| {
        let hosts = network::hosts(3);
        let (masters, store, reader) = (&hosts[..1], &hosts[1], &hosts[2]);
        let _master = masters[0].start_master(masters, &[]);
        let _store = store.start_store(masters, &["--memory=16MiB"]);
        store.limit_rate(100);
        reader.enter(|| {
            let client = Client::connect(&network::client_options(masters)).unwrap();
            let keys = keys("block", 4);
            put_all(&client, &keys, MIB, &PutOptions::default());

            reader.cut_from(store);
            let hasty = client.with_timeout(Duration::from_millis(500));
            assert!(hasty.get_values(&keys).iter().all(Result::is_err));

            reader.reconnect_to(store);
            store.unlimit_rate();
            wait_until("the store to be used again", || client.get_values(&keys)[0].is_ok());
            assert_stored(&client, &keys, MIB);
        });
    });
}
