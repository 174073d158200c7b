//! Flags, variables and files.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use tempfile::TempDir;

use crate::run::{Commands, Server, assert_mentions, isolated, run, words};
use crate::support::{free_address, kvmesh};

/// The command, in a directory whose `settings.toml` has `text` and is named by the environment.
fn with_file(dir: &TempDir, mut command: Command, text: &str) -> Command {
    fs::write(dir.path().join("settings.toml"), text).unwrap();
    command.current_dir(dir).env("KVMESH_CONFIG", "settings.toml");
    command
}

#[test]
fn a_size_means_the_same_in_a_flag_a_variable_and_a_file() {
    let (up, dir) = (Server::up("--memory 1MiB"), TempDir::new().unwrap());
    let lent = |command: &mut Command| {
        let store = Server::start(command, "");
        let status = up.run("status --json").json();
        let mut stores = status["stores"].as_array().unwrap().iter();
        stores.find(|it| it["address"] == store.address()).unwrap()["capacity_bytes"].clone()
    };
    // All are whole pages, which the store lends to the byte.
    for (text, bytes) in
        [("8.192MB", 8_192_000), ("8MiB", 8 << 20), ("8192 kb", 8_192_000), ("8388608", 8 << 20)]
    {
        let toml = if text == "8388608" { text.to_owned() } else { format!("{text:?}") };
        let file = format!("\u{feff}# from Windows\r\n\r\nmemory = {toml}\r\n");
        assert_eq!(lent(up.command().args(["store", "--memory", text])), bytes);
        assert_eq!(lent(up.command().arg("store").env("KVMESH_MEMORY", text)), bytes);
        assert_eq!(lent(with_file(&dir, up.command(), &file).arg("store")), bytes);
    }
    for (text, bytes) in [
        ("4GB", 4_000_000_000u64),
        ("4GiB", 4 << 30),
        ("4 gb", 4_000_000_000),
        ("1.5G", 1_500_000_000),
        ("4294967296", 4 << 30),
    ] {
        let set = run(up.command().args(["namespace", "quota", "n", text]), "--json").json();
        assert_eq!(set["quota_bytes"], bytes);
    }
}

#[test]
fn a_bad_value_is_blamed_on_where_it_came_from() {
    let dir = TempDir::new().unwrap();
    let up = "up --listen 127.0.0.1:0";
    for (text, toml) in [("-1", "-1"), ("false", "\"false\""), ("false", "false")] {
        run(&mut kvmesh(), &format!("{up} --memory {text}")).fails(2, &["--memory", "not a size"]);
        run(kvmesh().env("KVMESH_MEMORY", text), up).fails(2, &["KVMESH_MEMORY", "not a size"]);
        run(&mut with_file(&dir, kvmesh(), &format!("memory = {toml}")), up)
            .fails(2, &["\"memory\" in settings.toml", "not a size"]);
    }
    run(kvmesh().env("KVMESH_INSECURE", "flase"), up).fails(2, &["KVMESH_INSECURE"]);
    for (text, words) in [
        ("memroy = \"1GiB\"", ["\"memroy\" in settings.toml", "did you mean \"memory\""]),
        ("[store]\nmemory = \"1GiB\"", ["\"store\"", "top level"]),
        ("\nmemory = 4GiB", ["line 2", "quotes"]),
        ("data-dir = \"a\"\ndata_dir = \"b\"", ["data_dir", "twice"]),
    ] {
        run(&mut with_file(&dir, kvmesh(), text), up).fails(2, &words);
    }
    run(&mut kvmesh(), "up --config absent.toml").fails(2, &["absent.toml"]);
}

#[test]
fn false_in_quotes_is_off() {
    let dir = TempDir::new().unwrap();
    run(&mut with_file(&dir, isolated(), "insecure = \"false\""), "master --listen 0.0.0.0:0")
        .fails(2, &["--insecure"]);
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let (up, dir) = (Server::up("--memory 8MiB"), TempDir::new().unwrap());
    for source in ["flag", "variable", "file"] {
        up.put(&format!("k -n {source}"), source.as_bytes()).text();
    }
    // Settings of other commands do no harm.
    let file = format!("master = [{:?}]\nnamespace = \"file\"\nmemory = \"1GiB\"", up.address());
    let get = |variable: &str, flags: &str| {
        let mut command = with_file(&dir, kvmesh(), &file);
        run(command.env("KVMESH_NAMESPACE", variable), &format!("get k {flags}")).text()
    };
    assert_eq!(get("", ""), "file");
    assert_eq!(get("variable", ""), "variable");
    assert_eq!(get("variable", "--namespace flag"), "flag");
    let nested = run(&mut with_file(&dir, kvmesh(), &file), "namespace list --json").json();
    assert_eq!(nested["namespaces"].as_array().unwrap().len(), 3);
}

#[test]
fn a_misspelt_variable_gets_a_warning() {
    let up = Server::up("--memory 1MiB");
    let listed = run(up.command().env("KVMESH_NAMESPCE", "a").env("KVMESH_UNRELATED", "b"), "ls");
    assert_mentions(&listed.stderr, &["KVMESH_NAMESPCE", "did you mean KVMESH_NAMESPACE"]);
    assert!(listed.code == Some(0) && !listed.stderr.contains("UNRELATED"));
}

/// An example from `config/`, with the lines that it offers as `#key = value` switched on.
fn example(name: &str) -> String {
    let text = fs::read_to_string(format!("{}/config/{name}.toml", env!("CARGO_MANIFEST_DIR")));
    let offered = |line: &str| {
        line.strip_prefix('#').is_some_and(|rest| rest.starts_with(char::is_alphabetic))
    };
    let lines = text.unwrap();
    lines.lines().map(|line| &line[usize::from(offered(line))..]).collect::<Vec<_>>().join("\n")
}

#[test]
fn the_example_for_one_machine_runs() {
    let dir = TempDir::new().unwrap();
    let mut command = with_file(&dir, kvmesh(), &example("one-machine"));
    let up =
        Server::start(&mut command, "up --listen 127.0.0.1:0 --http 127.0.0.1:0 --memory 8MiB");
    up.put("k", b"value").text();
    assert_eq!(up.run("status --json").json()["durable"], true);
}

#[test]
fn the_examples_for_a_cluster_run() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("token"), "secret").unwrap();
    let addresses = [(); 3].map(|()| free_address());
    // The same files, moved onto this machine.
    let command = |name: &str| {
        let mut text = example(name).replace("/etc/kvmesh/", "").replace("0.0.0.0:", "127.0.0.1:");
        text = text.replace("store-1.example:7470", "127.0.0.1:0");
        for (id, address) in (1..).zip(&addresses) {
            text = text.replace(&format!("master-{id}.example:7460"), address);
        }
        assert!(!text.contains(".example"), "{text}");
        with_file(&dir, kvmesh(), &text)
    };
    let _masters = [1, 2, 3].map(|id| {
        let own = format!("--id {id} --listen {} --data-dir {id}", addresses[id - 1]);
        Server::start(&mut command("master"), &format!("master {own} --http 127.0.0.1:0"))
    });
    let own = "--memory 8MiB --listen 127.0.0.1:0 --http 127.0.0.1:0";
    let _store = Server::start(&mut command("store"), &format!("store {own}"));
    let status = run(&mut command("client"), "status --json").json();
    assert_eq!(status["stores"][0]["labels"], serde_json::json!({"rack": "r1", "zone": "east"}));
    assert_eq!(run(&mut command("client"), "ls").text(), "");
    run(&mut command("client"), "ls --token-file settings.toml").fails(1, &["token"]);
}

#[test]
fn the_manual_has_every_command_flag_and_variable() {
    let manual = include_str!("../../docs/configuration.md");
    let (mut commands, mut missing) = (vec![String::new()], BTreeSet::new());
    while let Some(command) = commands.pop() {
        let help = run(&mut kvmesh(), &format!("{command} --help")).text();
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
        let listed =
            listed.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
        let names = listed.filter_map(|line| line.split_whitespace().next());
        commands
            .extend(names.filter(|name| *name != "help").map(|name| format!("{command} {name}")));
        missing.extend((!manual.contains(&format!("kvmesh{command}"))).then_some(command));
        for prefix in ["--", "KVMESH_"] {
            let unlisted = &words(&help, prefix) - &words(manual, prefix);
            missing.extend(unlisted.into_iter().map(str::to_owned));
        }
    }
    assert!(missing.is_empty(), "docs/configuration.md lacks {missing:?}");
}
