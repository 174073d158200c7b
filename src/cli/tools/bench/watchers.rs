//! Watchers that read every event while a round of the benchmark runs.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::{Client, Event, Watch, WatchOptions};

const PATIENCE: Duration = Duration::from_secs(30);

/// Runs `round`, which stores and removes `keys` keys, while each of `clients` watches. Fails unless
/// all of them get every event.
pub fn watched<T>(clients: &[Client], keys: usize, round: impl FnOnce() -> Result<T>) -> Result<T> {
    let watches = clients.iter().map(|client| client.watch(&WatchOptions::default()));
    let watches = watches.collect::<Result<Vec<_>, _>>()?;
    thread::scope(|scope| {
        let spawn = |watch| scope.spawn(move || read(watch, keys));
        let readers: Vec<_> = watches.into_iter().map(spawn).collect();
        let figures = round()?;
        readers.into_iter().try_for_each(|it| it.join().expect("watching does not panic"))?;
        Ok(figures)
    })
}

fn read(mut watch: Watch, keys: usize) -> Result<()> {
    let (mut stored, mut removed) = (0, 0);
    while removed < keys {
        let events = watch.poll(PATIENCE)?;
        ensure!(!events.is_empty(), "a watcher got only {removed} of {keys} removals");
        stored += events.iter().filter(|event| matches!(event, Event::Stored(_))).count();
        removed += events.iter().filter(|event| matches!(event, Event::Removed(_))).count();
    }
    ensure!(stored == keys, "a watcher saw {stored} of {keys} keys stored");
    Ok(())
}
