//! A value that follows the files that it was read from.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// How long replacing all the files may take.
const CHANGE_TAKES: Duration = Duration::from_secs(1);
const RETRY_EVERY: Duration = Duration::from_millis(20);

type Parse<T> = fn(&[PathBuf], &[String]) -> io::Result<T>;

/// The files are checked when the value is used, so it needs no thread. While they are missing or
/// wrong, as in the middle of a change, the last good value stays.
pub(crate) struct Reloading<T> {
    paths: Vec<PathBuf>,
    parse: Parse<T>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    /// What `value` was made from. Modification times would miss a swapped symbolic link.
    texts: Vec<String>,
    /// `None` if a path is a pipe, which can be read only once.
    check_at: Option<Instant>,
    last_problem: Option<String>,
}

impl<T> Reloading<T> {
    /// At first there is no good value to stay with, so this waits for the end of a change.
    pub fn read(paths: &[&Path], parse: Parse<T>) -> io::Result<Self> {
        // The program may change its working directory later.
        let absolute = |path: &&Path| std::path::absolute(path).unwrap_or_else(|_| path.into());
        let paths: Vec<_> = paths.iter().map(absolute).collect();
        let deadline = Instant::now() + CHANGE_TAKES;
        let (value, texts) = loop {
            match read_all(&paths).and_then(|texts| Ok((Arc::new(parse(&paths, &texts)?), texts))) {
                Err(_) if Instant::now() < deadline && may_be_changing(&paths) => {
                    std::thread::sleep(RETRY_EVERY);
                }
                read => break read?,
            }
        };
        let check_at = paths.iter().all(|it| it.is_file()).then(|| Instant::now() + CHECK_EVERY);
        Ok(Self {
            paths,
            parse,
            state: Mutex::new(State { value, texts, check_at, last_problem: None }),
        })
    }

    pub fn current(&self) -> Arc<T> {
        let (mut state, now) = (self.lock(), Instant::now());
        if state.check_at.is_none_or(|at| now < at) {
            return state.value.clone();
        }
        state.check_at = Some(now + CHECK_EVERY);
        let known = state.texts.clone();
        drop(state);
        let reread = read_all(&self.paths).and_then(|texts| {
            let value = (texts != known).then(|| (self.parse)(&self.paths, &texts)).transpose()?;
            Ok(value.map(|value| (Arc::new(value), texts)))
        });
        let mut state = self.lock();
        let problem = reread.as_ref().err().map(io::Error::to_string);
        if let Some(problem) = problem.as_ref().filter(|it| state.last_problem.as_ref() != Some(it))
        {
            tracing::warn!("{problem}; what was read before stays in use");
        }
        state.last_problem = problem;
        if let Ok(Some(changed)) = reread {
            tracing::info!(files = ?self.paths, "read again after a change");
            (state.value, state.texts) = changed;
        }
        state.value.clone()
    }

    fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Whether one of the files was just written or renamed, and all can be read again.
fn may_be_changing(paths: &[PathBuf]) -> bool {
    let files: Vec<_> = paths.iter().filter_map(|path| path.metadata().ok()).collect();
    let is_fresh = |file: &std::fs::Metadata| {
        let changed = Duration::new(file.ctime().unsigned_abs(), file.ctime_nsec() as u32);
        SystemTime::now() < SystemTime::UNIX_EPOCH + changed + CHANGE_TAKES
    };
    files.iter().all(std::fs::Metadata::is_file) && files.iter().any(is_fresh)
}

fn read_all(paths: &[PathBuf]) -> io::Result<Vec<String>> {
    let read = |path: &PathBuf| match std::fs::read_to_string(path) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => Err(io::Error::new(error.kind(), format!("cannot read {path:?}: {error}"))),
    };
    paths.iter().map(read).collect()
}
