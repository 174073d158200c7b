//! Handshakes between two threads.

use std::os::unix::net::UnixStream;

use super::*;
use crate::credential::{CredentialId, Principal, SecretKey, format_credential};
use crate::keyring::{Keyring, KeyringEntry, Lapse};
use crate::{Incarnation, Token, Trust};

fn greeter(token: &str, oldest: u16, newest: u16) -> Greeter {
    let trust = Trust { token: Token::new(token), insecure: false };
    let versions = Versions { oldest, newest };
    Greeter { versions, ..Greeter::new(trust, Role::Engine, Incarnation::mint()) }
}

fn meet(caller: &Greeter, listener: &Greeter) -> [Result<Greeted, HandshakeError>; 2] {
    let (mut near, mut far) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        let answered = scope.spawn(move || listener.answer(&mut far));
        [caller.call(&mut near), answered.join().unwrap()]
    })
}

#[test]
fn both_sides_learn_the_other_and_the_newest_common_version() {
    let (caller, listener) = (greeter("t", 1, 3), greeter("t", 2, 5));
    let [called, answered] = meet(&caller, &listener).map(Result::unwrap);
    assert_eq!((called.incarnation, called.version), (listener.incarnation, 3));
    assert_eq!((answered.incarnation, answered.version), (caller.incarnation, 3));
}

#[test]
fn both_sides_refuse_a_wrong_or_missing_token() {
    for (ours, theirs) in [("a", "b"), ("", "b"), ("a", "")] {
        for result in meet(&greeter(ours, 1, 1), &greeter(theirs, 1, 1)) {
            assert!(matches!(result, Err(HandshakeError::WrongToken)), "{result:?}");
        }
    }
}

#[test]
fn both_sides_name_both_versions() {
    for result in meet(&greeter("", 1, 1), &greeter("", 7, 9)) {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("version 1") && error.contains("versions 7 to 9"), "{error}");
    }
}

#[test]
fn the_first_token_is_offered_and_all_are_accepted() {
    let agree =
        |ours, theirs| meet(&greeter(ours, 1, 3), &greeter(theirs, 1, 3)).map(|it| it.is_ok());
    assert_eq!(agree("old\nnew", "new\nold"), [true; 2]);
    assert_eq!(agree("old\nnew", "old"), [true; 2]);
    assert_eq!(agree("new\nold", "old"), [false; 2]);
}

#[test]
fn a_token_of_several_lines_is_one_token_to_the_first_release() {
    let (new, mut old) = (greeter("one\ntwo", 1, 3), greeter("", 1, 1));
    old.trust = new.trust.clone();
    assert!(meet(&new, &old).iter().chain(&meet(&old, &new)).all(Result::is_ok));
    assert!(meet(&greeter("one", 1, 3), &greeter("one\ntwo", 1, 1)).iter().all(Result::is_ok));
    assert!(meet(&new, &greeter("one", 1, 1)).iter().all(Result::is_err));
}

fn credential(id: u8) -> String {
    format_credential(CredentialId(id.into()), &SecretKey([id; 32]))
}

/// A master that has credentials 1 and 2, and 3 and 4 that are revoked and expired.
fn master() -> (Greeter, Keyring) {
    let entry = |id: u8| KeyringEntry {
        key: (id != 3).then_some(SecretKey([id; 32])),
        read_only: id == 2,
        expires_ms: (id == 4).then_some(1),
    };
    let credentials = (1..=4).map(|id| (CredentialId(id.into()), entry(id))).collect();
    let keyring = Keyring { credentials, ..Keyring::default() };
    let master = Greeter { role: Role::Master, ..greeter("root", 1, 3) };
    master.keyring.set(keyring.clone());
    (master, keyring)
}

#[test]
fn both_sides_learn_what_a_credential_allows_or_why_it_is_denied() {
    let (master, _) = master();
    let outcomes = |text: &str| meet(&greeter(text, 1, 3), &master);
    for greeted in outcomes(&credential(2)).map(Result::unwrap) {
        assert_eq!(
            (greeted.caller, greeted.read_only),
            (Principal::Credential(CredentialId(2)), true)
        );
    }
    for (id, lapse) in [(3, Lapse::Revoked), (4, Lapse::Expired), (5, Lapse::Unknown)] {
        for result in outcomes(&credential(id)) {
            assert!(
                matches!(result, Err(HandshakeError::Lapsed(_, it)) if it == lapse),
                "{result:?}"
            );
        }
    }
    for result in outcomes(&format_credential(CredentialId(1), &SecretKey([9; 32]))) {
        assert!(matches!(result, Err(HandshakeError::WrongKey(_))), "{result:?}");
    }
}

#[test]
fn a_teams_store_admits_the_token_and_can_pose_as_no_other_store() {
    let ((master, all), admitted) = (master(), [CredentialId(2)]);
    let (teams_store, shared_store) = (greeter(&credential(1), 1, 3), greeter("root", 1, 3));
    teams_store.keyring.set(all.for_store(teams_store.incarnation, Some(&master.trust), admitted));
    shared_store.keyring.set(all.for_store(shared_store.incarnation, None, admitted));
    let poses = [
        Greeter { incarnation: shared_store.incarnation, ..teams_store.clone() },
        Greeter { role: Role::Master, ..teams_store.clone() },
    ];
    for caller in [greeter("root", 1, 3), greeter(&credential(2), 1, 3)] {
        assert!(
            [&teams_store, &shared_store]
                .iter()
                .flat_map(|it| meet(&caller, it))
                .all(|it| it.is_ok())
        );
        assert!(poses.iter().flat_map(|it| meet(&caller, it)).all(|it| it.is_err()));
    }
    assert!(meet(&greeter("other", 1, 3), &teams_store).iter().all(Result::is_err));
}

#[test]
fn engines_that_share_a_credential_need_no_master() {
    let engine = |id| greeter(&credential(id), 1, 3);
    assert!(meet(&engine(1), &engine(1)).iter().all(Result::is_ok));
    assert!(meet(&engine(2), &engine(1)).iter().all(Result::is_err));
}
