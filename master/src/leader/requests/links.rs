//! Clients' reports of their links to stores.

use kvmesh_protocol::limits::{check_count, check_name};
use kvmesh_protocol::{LinkReport, Response, StoreId};

use crate::leader::context::{Context, Handled};

pub fn report(cx: &mut Context, report: &LinkReport) -> Handled {
    check_name("host", &report.host)?;
    check_count("faults", report.faults.len(), LinkReport::MAX_FAULTS)?;
    let is_member = |store: StoreId| {
        report.cluster == cx.cluster && cx.catalog.stores().contains_key(&store.into())
    };
    let flags = report.faults.iter().map(|&(store, _)| is_member(store)).collect();
    let mut kept = report.clone();
    kept.faults.retain(|&(store, _)| is_member(store));
    cx.liveness.on_link_report(kept, cx.now);
    Ok(Response::Flags(flags))
}
