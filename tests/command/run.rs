//! Running a command to its end, and looking at what it did.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::thread;

use serde_json::Value;

use crate::support::{Cluster, Process, kvmesh};

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

/// Adds the space-separated `words` to `command`, and runs it with `input` on a pipe.
pub fn feed(command: &mut Command, words: &str, input: &[u8]) -> Ran {
    command.args(words.split_whitespace());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let output = thread::scope(|scope| {
        // A command that refuses its input may stop reading it.
        scope.spawn(move || stdin.write_all(input).ok());
        child.wait_with_output().unwrap()
    });
    let stderr = String::from_utf8(output.stderr).unwrap();
    Ran { code: output.status.code(), stdout: output.stdout, stderr }
}

pub fn run(command: &mut Command, words: &str) -> Ran {
    feed(command, words, b"")
}

/// The command in a network of its own, where it may listen anywhere and reaches nothing.
pub fn isolated() -> Command {
    isolated_as("localhost")
}

/// The same, on a host with this name.
pub fn isolated_as(host: &str) -> Command {
    let (mut command, inner) = (Command::new("unshare"), kvmesh());
    inner.get_envs().for_each(|(name, _)| _ = command.env_remove(name));
    let set_up = format!("ip link set lo up && hostname {host} && exec \"$@\"");
    command.args(["--map-root-user", "--net", "--uts", "sh", "-c", &set_up, "sh"]);
    command.arg(inner.get_program());
    command
}

impl Ran {
    /// Its output, if it succeeded.
    #[track_caller]
    pub fn bytes(self) -> Vec<u8> {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_slice(&self.bytes()).unwrap()
    }

    /// Checks that it ended with `code` and an error that has all of `words`, and returns whatever
    /// JSON it printed.
    #[track_caller]
    pub fn fails(self, code: i32, words: &[&str]) -> Value {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        assert_mentions(&self.stderr, words);
        serde_json::from_slice(&self.stdout).unwrap_or_default()
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is missing from:\n{text}");
    }
}

/// The words of `text` that start with `prefix`.
pub fn words<'a>(text: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
    words.filter(|word| word.len() > prefix.len() && word.starts_with(prefix)).collect()
}

/// Something that commands can be pointed at.
pub trait Commands {
    fn command(&self) -> Command;

    fn run(&self, words: &str) -> Ran {
        run(&mut self.command(), words)
    }

    /// Stores `value`; `words` are the key and any flags.
    fn put(&self, words: &str, value: &[u8]) -> Ran {
        feed(&mut self.command(), &format!("put {words} -"), value)
    }
}

impl Commands for Cluster {
    fn command(&self) -> Command {
        self.command()
    }
}

/// A server that has printed its first line.
pub struct Server {
    pub process: Process,
    pub line: String,
}

impl Server {
    pub fn start(command: &mut Command, words: &str) -> Self {
        let process = Process::spawn(command.args(words.split_whitespace()));
        Self { line: process.line(""), process }
    }

    /// `kvmesh up` on a free port.
    pub fn up(flags: &str) -> Self {
        Self::start(&mut kvmesh(), &format!("up --listen 127.0.0.1:0 {flags}"))
    }

    pub fn address(&self) -> &str {
        self.line.rsplit(' ').next().unwrap()
    }

    pub fn http_address(&self) -> &str {
        self.line.split_once("http://").unwrap().1.split(' ').next().unwrap()
    }

    /// The whole answer to an HTTP request for `path`.
    pub fn fetch(&self, path: &str) -> String {
        let mut stream = TcpStream::connect(self.http_address()).unwrap();
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        answer
    }
}

impl Commands for Server {
    fn command(&self) -> Command {
        let mut command = kvmesh();
        command.env("KVMESH_MASTER", self.address());
        command
    }
}
