//! Child processes that can be paused and killed, and never outlive their test.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};

use kvmesh::TlsOptions;
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

use super::{PATIENCE, wait_for, wait_until};

const ROLE_VARIABLE: &str = "TEST_CHILD_ROLE";

/// The `kvmesh` command, free of the settings of whoever runs the tests.
pub fn kvmesh() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kvmesh"));
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"KVMESH_") {
            command.env_remove(name);
        }
    }
    command
}

/// The flags that give a command these certificates.
pub fn tls_flags(tls: &TlsOptions) -> Vec<String> {
    let files = [("cert", &tls.cert), ("key", &tls.key), ("ca", &tls.ca)].into_iter();
    let files =
        files.filter_map(|(flag, path)| Some(format!("--tls-{flag}={}", path.as_ref()?.display())));
    let name = tls.name.iter().map(|name| format!("--tls-name={name}"));
    files.chain(name).chain(tls.optional.then(|| "--tls-optional".into())).collect()
}

/// Runs the current test again in a child process, where [`child_role`] returns `role`. `wrapper`
/// is a command that runs it, or empty.
pub fn spawn_child(wrapper: &[&str], role: &str) -> Process {
    let test = std::thread::current().name().expect("called on a test's thread").to_owned();
    let mut command = Command::new("env");
    command.args(wrapper).arg(std::env::current_exe().unwrap());
    command.args(["--exact", &test, "--include-ignored", "--nocapture", "--quiet"]);
    Process::spawn(command.env(ROLE_VARIABLE, role))
}

/// The words of this process's role, if it is a test's child.
pub fn child_role() -> Option<Vec<String>> {
    let role = std::env::var(ROLE_VARIABLE).ok()?;
    Some(role.split(' ').map(str::to_owned).collect())
}

/// A running child. If its test fails, what it logged is shown.
pub struct Process {
    child: Child,
    command: String,
    lines: Mutex<Receiver<String>>,
    log: Arc<Mutex<String>>,
}

impl Process {
    /// The child is killed when the calling thread ends.
    #[allow(unsafe_code)]
    pub fn spawn(command: &mut Command) -> Self {
        // SAFETY: the closure makes one system call and touches no memory.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
        let (line, lines) = mpsc::channel();
        std::thread::spawn(move || {
            BufReader::new(stdout)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|text| line.send(text))
        });
        let log = Arc::new(Mutex::new(String::new()));
        let logged = log.clone();
        std::thread::spawn(move || {
            for text in BufReader::new(stderr).lines().map_while(Result::ok) {
                logged.lock().unwrap().push_str(&(text + "\n"));
            }
        });
        Self { child, command: format!("{command:?}"), lines: Mutex::new(lines), log }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// The next line of standard output that starts with `prefix`, without it.
    #[track_caller]
    pub fn line(&self, prefix: &str) -> String {
        loop {
            let line = self.lines.lock().unwrap().recv_timeout(PATIENCE);
            let line = line.unwrap_or_else(|why| panic!("no line starts with {prefix:?}: {why}"));
            if let Some(rest) = line.strip_prefix(prefix) {
                return rest.to_owned();
            }
        }
    }

    /// The lines of standard output that have arrived and not been read.
    pub fn new_lines(&self) -> Vec<String> {
        self.lines.lock().unwrap().try_iter().collect()
    }

    /// Waits for a server's first line, and returns the address at its end.
    #[track_caller]
    pub fn ready(&self) -> String {
        self.line("").rsplit(' ').next().unwrap().to_owned()
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once every thread has stopped.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
        self.wait_until_paused();
    }

    pub fn wait_until_paused(&self) {
        wait_until("the process to stop", || self.is_paused());
    }

    pub fn is_paused(&self) -> bool {
        let mut threads = std::fs::read_dir(format!("/proc/{}/task", self.id())).unwrap();
        threads.all(|thread| {
            let status = std::fs::read_to_string(thread.unwrap().path().join("status"));
            status.is_ok_and(|status| status.contains("T (stopped)"))
        })
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Asks it to shut down, and waits until it has.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    /// Waits until it has exited and all its log is in.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        let status = wait_for("the process to exit", || self.exited());
        wait_until("the end of its log", || Arc::strong_count(&self.log) == 1);
        status
    }

    /// The memory that it has resident, in bytes, not counting what it shares.
    pub fn private_memory(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.command, self.log());
        }
    }
}
