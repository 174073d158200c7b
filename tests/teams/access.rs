//! Every request of the control and data planes, with every kind of credential.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant, SystemTime};

use kvmesh::{CredentialOptions, Token, Trust};
use kvmesh_fixtures::{Fixtures, variants};
use kvmesh_protocol::*;
use kvmesh_wire::credential::{CredentialId, SecretKey, format_credential};
use kvmesh_wire::handshake::{Greeter, HandshakeError, Role};
use kvmesh_wire::relay::{Relay, Relayed};
use kvmesh_wire::{Added, Epoch, Incarnation, RegionId, codec, frame};

use self::Kind::*;
use crate::rig::{ROOT, Rig};
use crate::support::*;

/// `Writer` and `Reader` are for the prefix `a`, and `Neighbour` writes within `ab`.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Neighbour,
    Reader,
    Writer,
    Root,
}

type Allowed = &'static [Kind];

const ALL: Allowed = &[Neighbour, Reader, Writer, Root];
const ALL_WRITERS: Allowed = &[Neighbour, Writer, Root];
const TEAM: Allowed = &[Reader, Writer, Root];
const TEAMS_WRITERS: Allowed = &[Writer, Root];
const ROOT_ALONE: Allowed = &[Root];

/// What requests refer to.
struct Names {
    /// Opened by the caller, or for one that may not, by `Writer`.
    own: WriteId,
    roots: WriteId,
    shared_store: Joined,
    teams_store: Joined,
}

/// Allowed requests may fail for other reasons. None harms the cluster for long.
fn control_plane(names: &Names) -> Vec<(Request, Allowed)> {
    let Names { own, roots, shared_store, teams_store } = *names;
    let (namespace, keys) = (|| "a/model".to_owned(), || ["key"].into_iter().collect::<Keys>());
    let (cluster, client) = (own.epoch.cluster, Incarnation::mint());
    let hold = HoldFor { id: HoldId { client, serial: 1 }, duration: Duration::ZERO };
    let keep = |id: WriteId| KeepEpoch { epoch: id.epoch, settled_below: 0 };
    let reserve = |id| Reserve { id, terms: PutTerms::plain(namespace()), objects: Vec::new() };
    let watch = |namespace| Watch { namespace, host: None, existing: false, cursor: None };
    let edit = |id| EditKeys { id, namespace: namespace(), keys: keys(), edit: Edit::Remove };
    let policy = |team: Option<&str>| AskPolicy {
        team: team.map(Into::into),
        seed: SecretKey([1; 32]),
        known: None,
    };
    let join = |team: Option<&str>| Join {
        address: "127.0.0.1:0".parse().unwrap(),
        incarnation: client,
        host: "nowhere".into(),
        labels: team.map(|team| (TEAM_LABEL.into(), team.into())).into_iter().collect(),
        segments: Vec::new(),
        disks: Vec::new(),
    };
    let come_back = |team| Return { join: join(team), from: Earlier::Runs(Vec::new()) };
    let poll = |member| Poll { member, working: vec![], reports: vec![], disk_faults: Added(None) };
    let check = |member| CheckDisk { member, disk: DiskId(1), replicas: Vec::new() };
    let (id, name, prefix) = (CredentialId(1), String::new(), "a".to_owned());
    let credential = Credential {
        id,
        name,
        prefix,
        read_only: false,
        expires_ms: None,
        revoked: true,
        key: None,
    };
    let locate = Locate {
        namespace: namespace(),
        keys: keys(),
        purpose: Purpose::Get,
        hold: None,
        unpacks: Added(None),
    };
    let list =
        List { namespace: namespace(), prefix: String::new(), cursor: 0, with_away: Added(None) };
    let links =
        LinkReport { cluster, client, host: "h".into(), pid: 1, is_in_use: false, faults: vec![] };
    vec![
        (Request::View, ALL),
        (Request::Status, ALL),
        (Request::Namespaces, ALL),
        (Request::Prefixes, ALL),
        (Request::Confirm(Confirm { cluster, replicas: Vec::new() }), ALL),
        (Request::Release(vec![hold.id]), ALL),
        (Request::Unreachable(cluster, StoreId(99)), ALL),
        (Request::Links(links), ALL),
        (Request::Moved(Vec::new()), ALL),
        (Request::Watch(watch(None)), ALL),
        (Request::Watch(watch(Some(namespace()))), TEAM),
        (Request::Locate(locate), TEAM),
        (Request::Rehold(Rehold { namespace: namespace(), keys: keys(), hold }), TEAM),
        (Request::List(list), TEAM),
        (Request::Stat { namespace: namespace(), keys: keys() }, TEAM),
        (Request::OpenEpoch, ALL_WRITERS),
        (Request::KeepEpoch(keep(own)), ALL_WRITERS),
        (Request::KeepEpoch(keep(roots)), ROOT_ALONE),
        (Request::KeepEpochs(vec![keep(own)]), ALL_WRITERS),
        (Request::KeepEpochs(vec![keep(own), keep(roots)]), ROOT_ALONE),
        (Request::EndEpoch(keep(own)), ALL_WRITERS),
        (Request::EndEpoch(keep(roots)), ROOT_ALONE),
        (Request::Reserve(reserve(own)), TEAMS_WRITERS),
        (Request::Reserve(reserve(roots)), ROOT_ALONE),
        (Request::ReservePacked(reserve(own), Vec::new()), TEAMS_WRITERS),
        (Request::Commit(Commit { id: own, landings: Vec::new() }), ALL_WRITERS),
        (Request::Commit(Commit { id: roots, landings: Vec::new() }), ROOT_ALONE),
        (Request::Edit(edit(own)), TEAMS_WRITERS),
        (Request::Edit(edit(roots)), ROOT_ALONE),
        (Request::ChangeNamespace(namespace(), NamespaceChange::Clear(own)), TEAMS_WRITERS),
        (Request::ChangeNamespace(namespace(), NamespaceChange::Quota(None)), ROOT_ALONE),
        (Request::ChangePrefix("a".into(), PrefixChange::Clear(own)), TEAMS_WRITERS),
        (Request::ChangePrefix("a".into(), PrefixChange::Quota(None)), ROOT_ALONE),
        (Request::ChangePrefix("a".into(), PrefixChange::Dedicated(true)), ROOT_ALONE),
        (Request::ChangeStore(StoreChange::Remove(StoreId(99))), ROOT_ALONE),
        (Request::ChangeMember(MemberChange::Remove(9)), ROOT_ALONE),
        (Request::SetCredential(credential), ROOT_ALONE),
        (Request::RevokeCredential(id), ROOT_ALONE),
        (Request::Credentials { with_keys: false }, ROOT_ALONE),
        (Request::Policy(policy(Some("a"))), TEAMS_WRITERS),
        (Request::Policy(policy(None)), ROOT_ALONE),
        (Request::Join(join(Some("a"))), TEAMS_WRITERS),
        (Request::Join(join(None)), ROOT_ALONE),
        (Request::Return(come_back(Some("a"))), TEAMS_WRITERS),
        (Request::Return(come_back(None)), ROOT_ALONE),
        (Request::Poll(poll(teams_store)), TEAMS_WRITERS),
        (Request::Poll(poll(shared_store)), ROOT_ALONE),
        (Request::CheckDisk(check(teams_store)), TEAMS_WRITERS),
        (Request::CheckDisk(check(shared_store)), ROOT_ALONE),
        (Request::Suspend(teams_store), TEAMS_WRITERS),
        (Request::Suspend(shared_store), ROOT_ALONE),
        (Request::Leave(teams_store), TEAMS_WRITERS),
        (Request::Leave(shared_store), ROOT_ALONE),
    ]
}

const CONTROL: u8 = 0;
const STREAM: u8 = 1;

/// Each is how a connection to a store is opened, and one request on it. The types are private to
/// the transfer engine, so these are tuples with their bytes.
fn data_plane(epoch: Epoch) -> Vec<(u8, Vec<u8>, Allowed)> {
    let (region, reading, writing) = (RegionId(1), (None::<Epoch>, 0u64), (Some(epoch), 0u64));
    let header = |direction: u8| {
        codec::encode(&(direction, region, reading, false, [(0u64, 0u64); 0].to_vec()))
    };
    vec![
        (CONTROL, codec::encode(&(0u8, region)), ALL),
        (CONTROL, codec::encode(&1u8), ALL),
        (CONTROL, codec::encode(&(2u8, Some(region), reading)), ALL),
        (CONTROL, codec::encode(&(2u8, Some(region), writing)), ALL_WRITERS),
        (CONTROL, codec::encode(&(3u8, region, reading)), ALL),
        (CONTROL, codec::encode(&(3u8, region, writing)), ALL_WRITERS),
        (CONTROL, codec::encode(&(4u8, reading, "a notice")), ALL_WRITERS),
        (CONTROL, codec::encode(&(5u8, 0u8, "")), ALL),
        (STREAM, header(0), ALL),
        (STREAM, header(1), ALL_WRITERS),
    ]
}

fn connect(address: &str, secret: &str, role: Role) -> Result<TcpStream, HandshakeError> {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.set_nodelay(true).unwrap();
    let trust = Trust { token: Token::new(secret), insecure: false };
    Greeter::new(trust, role, Incarnation::mint()).call(&mut stream).map(|_| stream)
}

fn call(stream: &mut TcpStream, request: Request) -> Response {
    frame::write(stream, &Call { id: 1, request: request.into() }).unwrap();
    frame::read::<Reply>(stream).unwrap().response
}

fn new_write(stream: &mut TcpStream) -> Option<WriteId> {
    let Response::Epoch(epoch) = call(stream, Request::OpenEpoch) else { return None };
    Some(WriteId { epoch, sequence: 0, settled_below: 0 })
}

/// Whether a store denies `request`, or does not admit the caller at all.
fn store_denies(address: &str, secret: &str, opening: u8, request: &[u8]) -> bool {
    use std::io::Read;
    let mut stream = match connect(address, secret, Role::Engine) {
        Err(
            HandshakeError::Lapsed(..) | HandshakeError::WrongKey(_) | HandshakeError::WrongToken,
        ) => return true,
        stream => stream.unwrap(),
    };
    frame::write(&mut stream, &opening).unwrap();
    stream.write_all(&[&(request.len() as u32).to_le_bytes(), request].concat()).unwrap();
    let mut next_frame = || {
        let mut length = [0; 4];
        stream.read_exact(&mut length).unwrap();
        let mut body = vec![0; u32::from_le_bytes(length) as usize];
        stream.read_exact(&mut body).unwrap();
        body
    };
    if opening == CONTROL {
        next_frame();
    }
    String::from_utf8_lossy(&next_frame()).contains("denied: ")
}

#[test]
fn every_request_is_allowed_to_exactly_the_credentials_that_its_rule_names() {
    let mut rig = Rig::plain(1, &["--writer-timeout=10m"]);
    let secrets = [
        (Neighbour, rig.writer("ab")),
        (Reader, rig.reader("a")),
        (Writer, rig.writer("a")),
        (Root, ROOT.into()),
    ];
    let mut expiring = CredentialOptions::new("a");
    expiring.expires = Some(SystemTime::now());
    let (revoked_id, revoked) = rig.issue(&CredentialOptions::new("a"));
    rig.root().admin().revoke_credential(&revoked_id).unwrap();
    let forged = |id| format_credential(id, &SecretKey([1; 32]));
    let writers_id = kvmesh_wire::credential::parse_credential(&secrets[2].1).unwrap().0;
    let lapsed = [
        rig.issue(&expiring).1,
        revoked,
        forged(CredentialId(7)),
        forged(writers_id),
        "wrong".into(),
        String::new(),
    ];
    let stores = [
        rig.add_store(&[]),
        rig.add_store(&["--team=a/b"]),
        rig.add_teams_store(&secrets[2].1, "a"),
    ];
    let master = rig.cluster.address();

    let mut root = connect(&master, ROOT, Role::Client).unwrap();
    let mut writer = connect(&master, &secrets[2].1, Role::Client).unwrap();
    let mut names_for = |caller: &mut TcpStream| {
        let [shared_store, teams_store] = [None, Some("a")].map(|team| {
            wait_for("the store to be back", || {
                let Response::Status(status) = call(&mut root, Request::Status) else { panic!() };
                let store = status.stores.iter().find(|it| team_of(&it.labels) == team)?;
                Some(Joined { cluster: status.cluster, store: store.id })
            })
        });
        let own = new_write(caller).or_else(|| new_write(&mut writer)).unwrap();
        Names { own, roots: new_write(&mut root).unwrap(), shared_store, teams_store }
    };
    let names = names_for(&mut connect(&master, ROOT, Role::Client).unwrap());
    let (control, data) = (control_plane(&names), data_plane(names.own.epoch));

    let tried: BTreeSet<_> = control.iter().map(|(request, _)| codec::encode(request)[0]).collect();
    assert_eq!(tried.len(), variants::<Request>().len(), "a request to the masters has no row");
    let fixtures = Fixtures::read("protocol-1/data.txt");
    for (label, opening) in [("Request", CONTROL), ("Direction", STREAM)] {
        for variant in fixtures.all(label).map(|bytes| bytes[0]) {
            assert!(
                data.iter().any(|row| (row.0, row.1[0]) == (opening, variant)),
                "{label} {variant} has no row"
            );
        }
    }
    assert!(fixtures.all("Opening").all(|bytes| [CONTROL, STREAM].contains(&bytes[0])));
    assert_eq!(variants::<Relay>(), ["ToLeader", "Probe"]);

    for (kind, secret) in &secrets {
        for (store, address) in stores.iter().enumerate() {
            for (opening, request, allowed) in &data {
                let is_allowed = allowed.contains(kind) && (store == 0 || TEAM.contains(kind));
                assert_eq!(
                    store_denies(address, secret, *opening, request),
                    !is_allowed,
                    "{kind:?} at store {store}: {request:?}"
                );
            }
        }
        let probe = Relay::Probe(stores[0].parse().unwrap(), Incarnation::mint());
        for (request, allowed) in [(Relay::ToLeader, ALL), (probe, ROOT_ALONE)] {
            let mut relay = connect(&master, secret, Role::Relay).unwrap();
            frame::write(&mut relay, &request).unwrap();
            let why = frame::read::<Relayed>(&mut relay).unwrap().unwrap_err();
            assert_eq!(why.starts_with("denied"), !allowed.contains(kind), "{kind:?}: {why}");
        }
        if *kind != Root {
            let mut peer = connect(&master, secret, Role::Master).unwrap();
            assert_eq!(
                std::io::Read::read(&mut peer, &mut [0]).unwrap(),
                0,
                "{kind:?} stays as a master"
            );
        }
    }
    for secret in &lapsed {
        assert!(connect(&master, secret, Role::Client).is_err(), "{secret}");
        assert!(
            stores.iter().all(|store| store_denies(store, secret, CONTROL, &data[1].1)),
            "{secret}"
        );
    }
    for (kind, secret) in &secrets {
        let mut caller = connect(&master, secret, Role::Client).unwrap();
        for row in 0..control.len() {
            let (request, allowed) = control_plane(&names_for(&mut caller)).swap_remove(row);
            let response = call(&mut caller, request.clone());
            let is_denied =
                matches!(response, Response::Refused(Refusal::Denied(_) | Refusal::EpochEnded));
            assert_eq!(is_denied, !allowed.contains(kind), "{kind:?}: {request:?}: {response:?}");
        }
    }
}

#[test]
fn a_team_joins_under_no_other_stores_incarnation_and_parks_no_large_request() {
    let mut rig = Rig::plain(1, &[]);
    let (secret, address) = (rig.writer("a"), rig.add_store(&[]).parse().unwrap());
    let root = rig.root();
    let peer = root.engine().unwrap().peer(&address, None).incarnation(Instant::now() + PATIENCE);
    let mut team = connect(&rig.cluster.address(), &secret, Role::Client).unwrap();
    let mut ask = |team_name| {
        call(
            &mut team,
            Request::Policy(AskPolicy {
                team: Some(team_name),
                seed: SecretKey([1; 32]),
                known: None,
            }),
        )
    };
    assert!(matches!(
        ask(format!("a/{}", "x".repeat(MIB))),
        Response::Refused(Refusal::Invalid(_))
    ));
    assert!(matches!(ask("a".into()), Response::Policy(_)));
    let join = Join {
        address,
        incarnation: peer.unwrap(),
        host: "host-0".into(),
        labels: [(TEAM_LABEL.into(), "a".into())].into(),
        segments: vec![SegmentOffer { region: RegionId(1), tier: Tier::Dram, bytes: 1 << 20 }],
        disks: Vec::new(),
    };
    let answer = call(&mut team, Request::Join(join));
    assert!(
        matches!(&answer, Response::Refused(why) if why.to_string().contains("its own")),
        "{answer:?}"
    );
}

#[test]
fn what_a_store_learns_of_a_client_releases_none_of_its_holds() {
    let mut rig = Rig::plain(1, &[]);
    rig.add_store(&[]);
    let client = rig.client(ROOT, "b");
    client.put("key", b"value").unwrap();
    let _hold = client.lookup(&["key"]).unwrap();
    let seen = client.engine().unwrap().incarnation();
    let guesses = (0..8).map(|serial| HoldId { client: seen, serial }).collect();
    let mut team = connect(&rig.cluster.address(), &rig.writer("a"), Role::Client).unwrap();
    assert!(matches!(call(&mut team, Request::Release(guesses)), Response::Done));
    assert!(client.stat(&["key"]).remove(0).unwrap().unwrap().held);
}
