//! Calls and replies against the bytes of the first release.

use kvmesh_fixtures::Fixtures;
use kvmesh_protocol::*;

#[test]
fn messages_keep_the_bytes_of_protocol_1() {
    Fixtures::read("protocol-1/control.txt")
        .check::<Call>("Call")
        .check::<Reply>("Reply")
        .check::<Request>("Request")
        .check::<Response>("Response")
        .check::<Absence>("Absence")
        .check::<Copied>("Copied")
        .check::<CopyPath>("CopyPath")
        .check::<Earlier>("Earlier")
        .check::<Edit>("Edit")
        .check::<Edited>("Edited")
        .check::<Found>("Found")
        .check::<Grant>("Grant")
        .check::<Landing>("Landing")
        .check::<LinkFault>("LinkFault")
        .check::<MasterRole>("MasterRole")
        .check::<MemberChange>("MemberChange")
        .check::<NamespaceChange>("NamespaceChange")
        .check::<Order>("Order")
        .check::<OrderId>("OrderId")
        .check::<Parent>("Parent")
        .check::<Pin>("Pin")
        .check::<Purpose>("Purpose")
        .check::<Refusal>("Refusal")
        .check::<Report>("Report")
        .check::<Shortage>("Shortage")
        .check::<PrefixChange>("PrefixChange")
        .check::<StoreChange>("StoreChange")
        .check::<StoreState>("StoreState")
        .check::<Tier>("Tier")
        .finish();
}
