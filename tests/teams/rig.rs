//! A cluster with a token file, and perhaps certificates.

use std::fmt::Debug;
use std::path::PathBuf;
use std::process::Command;

use kvmesh::{Client, ClientOptions, CredentialOptions, ErrorKind, TlsOptions, Token};
use kvmesh_fixtures::Authority;
use serde_json::Value;
use tempfile::TempDir;

use crate::run::{Commands, Ran, assert_mentions, run};
use crate::support::{Cluster, Process, tls_flags};

pub const ROOT: &str = "the-root-token";

pub struct Rig {
    pub cluster: Cluster,
    pub authority: Authority,
    pub tls: TlsOptions,
    pub files: TempDir,
}

impl Rig {
    pub fn plain(masters: usize, flags: &[&str]) -> Self {
        Self::start(masters, false, flags)
    }

    pub fn encrypted(masters: usize, flags: &[&str]) -> Self {
        Self::start(masters, true, flags)
    }

    fn start(masters: usize, has_tls: bool, flags: &[&str]) -> Self {
        let (files, authority) = (TempDir::new().unwrap(), Authority::new("first"));
        std::fs::write(files.path().join("token"), ROOT).unwrap();
        let tls = if has_tls {
            authority.issue(files.path(), &[&authority])
        } else {
            TlsOptions::default()
        };
        let mut rig = Self { cluster: Cluster::start(0, &[]), authority, tls, files };
        let own = rig.flags();
        let all: Vec<_> = own.iter().map(String::as_str).chain(flags.iter().copied()).collect();
        rig.cluster = Cluster::start_with(masters, &[], &all);
        rig
    }

    pub fn token_file(&self) -> PathBuf {
        self.files.path().join("token")
    }

    pub fn flags(&self) -> Vec<String> {
        let token = format!("--token-file={}", self.token_file().display());
        [vec![token, "--log-format=json".into()], tls_flags(&self.tls)].concat()
    }

    /// Starts a store of 32 MiB with the token, and returns its address.
    pub fn add_store(&mut self, flags: &[&str]) -> String {
        let own = self.flags();
        let all: Vec<_> = own
            .iter()
            .map(String::as_str)
            .chain(["--memory=32MiB"])
            .chain(flags.iter().copied())
            .collect();
        let index = self.cluster.add_store(&all);
        self.cluster.store_addresses[index].clone()
    }

    /// Starts a store that has only a team's credential, and returns its address.
    pub fn add_teams_store(&mut self, secret: &str, team: &str) -> String {
        let store = Process::spawn(self.command_as(secret).args([
            "store",
            "--memory=32MiB",
            "--team",
            team,
        ]));
        let address = store.ready();
        self.cluster.stores.push(store);
        self.cluster.store_addresses.push(address.clone());
        address
    }

    pub fn options(&self, secret: &str, namespace: &str, transports: &str) -> ClientOptions {
        let mut options = Cluster::options_for(&self.cluster.address(), transports);
        (options.trust.token, options.tls) = (Token::new(secret), self.tls.clone());
        options.namespace = namespace.into();
        options
    }

    pub fn client(&self, secret: &str, namespace: &str) -> Client {
        Client::connect(&self.options(secret, namespace, "shm,tcp")).unwrap()
    }

    pub fn root(&self) -> Client {
        self.client(ROOT, "default")
    }

    /// Issues a credential, and returns its id and its secret.
    pub fn issue(&self, options: &CredentialOptions) -> (String, String) {
        let credential = self.root().admin().create_credential(options).unwrap();
        (credential.id, credential.secret.unwrap())
    }

    pub fn writer(&self, prefix: &str) -> String {
        self.issue(&CredentialOptions::new(prefix)).1
    }

    pub fn reader(&self, prefix: &str) -> String {
        let mut options = CredentialOptions::new(prefix);
        options.read_only = true;
        self.issue(&options).1
    }

    pub fn command_as(&self, secret: &str) -> Command {
        let mut command = self.cluster.command();
        command.env("KVMESH_TOKEN", secret);
        for flag in tls_flags(&self.tls) {
            let (name, value) = flag.split_once('=').unwrap_or((&flag, "true"));
            command.env(name.replace("--", "KVMESH_").replace('-', "_").to_uppercase(), value);
        }
        command
    }

    pub fn run_as(&self, secret: &str, words: &str) -> Ran {
        run(&mut self.command_as(secret), words)
    }

    /// The masters' audit lines so far.
    pub fn audit(&self) -> Vec<Value> {
        let logs: String = self.cluster.masters.iter().map(Process::log).collect();
        let lines = logs.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["target"] == "kvmesh_audit").collect()
    }
}

impl Commands for Rig {
    fn command(&self) -> Command {
        self.command_as(ROOT)
    }
}

#[track_caller]
pub fn assert_denied<T: Debug>(result: kvmesh::Result<T>, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error}");
    assert_mentions(&error.to_string(), words);
}
