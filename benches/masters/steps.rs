//! The measurements.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use kvmesh_protocol::{MasterRole, Request, Response, Status, StoreChange, StoreState};
use kvmesh_rpc::MasterClient;

use crate::callers::{Callers, PROMPT_KEYS, Writer, call, get, lookup};
use crate::shuffled;
use crate::support::{Cluster, Process, kvmesh, wait_until};

const STORES: usize = 8;
const WRITERS: usize = 4;
const ROUNDS: usize = 300;
const PROBE_PAUSE: Duration = Duration::from_millis(2);
const WATCH_TIME: Duration = Duration::from_secs(3);

const CROWD_STORES: usize = 1000;
const CROWD_CLIENTS: usize = 4000;
/// Each client of the crowd puts this many keys and gets them, once in each period.
const CROWD_KEYS: u64 = 16;
const CROWD_ROUNDS: u32 = 4;

pub struct Bench {
    client: Callers,
    stores: Vec<Callers>,
    next_key: Arc<AtomicU64>,
    cluster: Cluster,
}

fn summary(mut times: Vec<Duration>) -> String {
    times.sort_unstable();
    let at = |share: f64| times[((times.len() - 1) as f64 * share) as usize];
    format!("median {:.1?}, p99 {:.1?}, longest {:.1?}", at(0.5), at(0.99), at(1.0))
}

async fn timed<T>(work: impl Future<Output = T>) -> Duration {
    let began = Instant::now();
    work.await;
    began.elapsed()
}

/// The processor time of a process's living threads.
fn processor_time(process: &Process) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let stats =
        threads.flatten().flat_map(|it| std::fs::read_to_string(it.path().join("schedstat")));
    Duration::from_nanos(stats.flat_map(|text| text.split(' ').next()?.parse::<u64>().ok()).sum())
}

fn resident_bytes(process: &Process, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    1024 * line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
}

impl Bench {
    pub fn start(kind: &str) -> Self {
        let mut cluster = Cluster::start(if kind == "group" { 3 } else { 1 }, &[]);
        if kind == "lone" {
            cluster.masters.clear();
            let master = Process::spawn(kvmesh().args(["master", "--listen", &cluster.address()]));
            master.ready();
            cluster.masters.push(master);
        }
        let client = Callers::connect(&cluster.address(), 1);
        Self { client, stores: Vec::new(), next_key: Arc::default(), cluster }
    }

    pub fn run(&mut self, step: &str, number: u64) -> String {
        match step {
            "stores" => self.add_stores(STORES, number),
            "fill" => self.fill(number),
            "memory" => self.memory(),
            "times" => self.times(),
            "lookup" => self.long_lookup(number),
            "shuffled" => self.shuffled(),
            "write" => self.write(),
            "snapshot" => self.snapshot(),
            "lose-store" => self.lose_store(),
            "kill-leader" => self.fail_over(Process::kill),
            "pause-leader" => self.fail_over(|leader| leader.pause()),
            "heal" => self.heal(),
            "idle" => self.idle(),
            "crowd" => self.crowd(Duration::from_secs(number.max(1))),
            _ => panic!("there is no step {step}"),
        }
    }

    fn call(&self, request: Request) -> Response {
        self.client.block_on(call(&self.client.clients[0], request))
    }

    fn status(&self) -> Status {
        let Response::Status(status) = self.call(Request::Status) else { unreachable!() };
        *status
    }

    fn leader(&self) -> usize {
        self.status().masters.iter().position(|it| it.role == MasterRole::Leader).unwrap()
    }

    fn keys(&self) -> u64 {
        self.next_key.load(Ordering::Relaxed)
    }

    fn add_stores(&mut self, count: usize, objects: u64) -> String {
        let stores = Callers::connect(&self.cluster.address(), count);
        stores.become_stores(objects / count as u64);
        self.stores.push(stores);
        format!("{count} joined")
    }

    /// Repeats a timed call on each of `count` connections, on their own thread, while `work` runs.
    fn meanwhile<F>(
        &self,
        count: usize,
        repeat: impl Fn(MasterClient, Arc<AtomicBool>) -> F,
        work: impl FnOnce(),
    ) -> Vec<Duration>
    where
        F: Future<Output = Vec<Duration>> + Send + 'static,
    {
        let (callers, is_over) = (Callers::connect(&self.cluster.address(), count), Arc::default());
        let tasks = callers.spawn(|client| repeat(client, Arc::clone(&is_over)));
        work();
        is_over.store(true, Ordering::Relaxed);
        callers.finish(tasks).concat()
    }

    fn puts_during(&self, writers: usize, work: impl FnOnce()) -> Vec<Duration> {
        let repeat = |client, is_over: Arc<AtomicBool>| {
            let writer = Writer::open(client, self.next_key.clone());
            async move {
                let (mut writer, mut times) = (writer.await, Vec::new());
                while !is_over.load(Ordering::Relaxed) {
                    times.push(timed(writer.put(PROMPT_KEYS)).await);
                }
                writer.close().await;
                times
            }
        };
        self.meanwhile(writers, repeat, work)
    }

    fn lookups_during(&self, work: impl FnOnce()) -> String {
        let keys = self.keys().max(1);
        let repeat = |client, is_over: Arc<AtomicBool>| async move {
            let mut times = Vec::new();
            while !is_over.load(Ordering::Relaxed) {
                let key = fastrand::u64(..keys);
                times.push(timed(lookup(&client, key..key + 1)).await);
                tokio::time::sleep(PROBE_PAUSE).await;
            }
            times
        };
        format!("lookups meanwhile: {}", summary(self.meanwhile(1, repeat, work)))
    }

    /// Puts as fast as it can while `work` runs.
    fn load(&self, work: impl FnOnce()) -> String {
        let (before, began) = (self.keys(), Instant::now());
        let lookups = self.lookups_during(|| drop(self.puts_during(WRITERS, work)));
        let rate = (self.keys() - before) as f64 / began.elapsed().as_secs_f64();
        format!("{rate:.0} keys/s in batches of {PROMPT_KEYS}; {lookups}")
    }

    fn fill(&self, objects: u64) -> String {
        self.load(|| {
            while self.keys() < objects {
                sleep(PROBE_PAUSE);
            }
        })
    }

    fn write(&self) -> String {
        let evictions = || self.status().counters["evictions"];
        let (before, load) = (evictions(), self.load(|| sleep(WATCH_TIME)));
        format!("{} evictions; {load}", evictions() - before)
    }

    /// Writes until the leader has begun a snapshot and finished it.
    fn snapshot(&self) -> String {
        let unfinished = self.cluster.data_dir(self.leader()).join("snapshot-saving");
        let mut result = String::new();
        self.puts_during(WRITERS, || {
            wait_until("a snapshot begins", || unfinished.exists());
            let began = Instant::now();
            let lookups = self.lookups_during(|| wait_until("it ends", || !unfinished.exists()));
            result = format!("written in {:.1?} under puts; {lookups}", began.elapsed());
        });
        format!("{} objects {result}", self.status().objects)
    }

    fn lose_store(&self) -> String {
        let (before, began) = (self.status(), Instant::now());
        let lookups = self.lookups_during(|| {
            self.call(Request::ChangeStore(StoreChange::Remove(before.stores[0].id)));
            let left = before.objects - before.stores[0].replicas;
            wait_until("its objects are swept", || self.status().objects == left);
        });
        format!("{} objects swept in {:.1?}; {lookups}", before.stores[0].replicas, began.elapsed())
    }

    fn memory(&self) -> String {
        let (leader, objects) = (&self.cluster.masters[self.leader()], self.status().objects);
        let [now, peak] = ["VmRSS", "VmHWM"].map(|field| resident_bytes(leader, field) / objects);
        format!("{now} resident bytes for each of {objects} objects, and {peak} at the peak")
    }

    fn times(&self) -> String {
        let leader = &self.cluster.masters[self.leader()];
        let mut lines = String::new();
        for (keys, name) in [PROMPT_KEYS, 1]
            .into_iter()
            .flat_map(|keys| ["put", "lookup", "get"].map(|name| (keys, name)))
        {
            let (prompts, before) = ((self.keys() / PROMPT_KEYS).max(1), processor_time(leader));
            let measure = |client: MasterClient| {
                let writer = Writer::open(client.clone(), self.next_key.clone());
                async move {
                    let (mut writer, mut times) = (writer.await, Vec::new());
                    for _ in 0..ROUNDS {
                        let first = fastrand::u64(..prompts) * PROMPT_KEYS;
                        times.push(match name {
                            "put" => timed(writer.put(keys)).await,
                            "lookup" => timed(lookup(&client, first..first + keys)).await,
                            _ => timed(get(&client, first..first + keys)).await,
                        });
                    }
                    writer.close().await;
                    times
                }
            };
            let times = summary(self.client.finish(self.client.spawn(measure)).concat());
            let spent = processor_time(leader).saturating_sub(before) / ROUNDS as u32;
            lines += &format!("\n  {name} of {keys}: {times}; the leader's processor {spent:.1?}");
        }
        lines
    }

    fn long_lookup(&self, keys: u64) -> String {
        let last = self.keys() - keys;
        let measure = |client| async move {
            let mut times = Vec::new();
            for _ in 0..15 {
                let (first, began) = (fastrand::u64(..=last), Instant::now());
                assert_eq!(lookup(&client, first..first + keys).await as u64, keys);
                times.push(began.elapsed());
            }
            times
        };
        summary(self.client.finish(self.client.spawn(measure)).concat())
    }

    fn shuffled(&self) -> String {
        let leader = &self.cluster.masters[self.leader()];
        shuffled::compare(&self.client, self.keys(), || processor_time(leader))
    }

    fn fail_over(&mut self, harm: fn(&mut Process)) -> String {
        let leader = self.leader();
        let mut process = self.cluster.masters.remove(leader);
        let puts = self.puts_during(1, || {
            sleep(WATCH_TIME / 6);
            harm(&mut process);
            sleep(WATCH_TIME / 2);
        });
        self.cluster.masters.insert(leader, process);
        let objects = self.status().objects;
        assert_eq!(objects, self.keys(), "every acknowledged key is kept");
        format!("at {objects} objects, puts meanwhile: {}", summary(puts))
    }

    fn heal(&mut self) -> String {
        let began = Instant::now();
        for master in 0..self.cluster.masters.len() {
            match self.cluster.masters[master].exited() {
                Some(_) => self.cluster.restart_master(master),
                None => self.cluster.masters[master].resume(),
            }
        }
        wait_until("all masters have the whole log", || {
            let Status { healthy, masters, .. } = self.status();
            healthy && masters.iter().all(|it| it.log_index == masters[0].log_index)
        });
        format!("healthy after {:.1?}", began.elapsed())
    }

    /// The share of a core that each master uses while `work` runs.
    fn shares_during(&self, work: impl FnOnce()) -> String {
        let before: Vec<_> = self.cluster.masters.iter().map(processor_time).collect();
        let began = Instant::now();
        work();
        let shares = self.cluster.masters.iter().zip(before).map(|(master, before)| {
            let spent = processor_time(master).saturating_sub(before);
            format!("{:.2}%", 100.0 * spent.div_duration_f64(began.elapsed()))
        });
        format!("masters use {} of a core", shares.collect::<Vec<_>>().join(", "))
    }

    fn idle(&self) -> String {
        self.shares_during(|| sleep(WATCH_TIME))
    }

    fn crowd(&mut self, period: Duration) -> String {
        self.add_stores(CROWD_STORES, 10_000_000);
        let (term, clients) =
            (self.status().term, Callers::connect(&self.cluster.address(), CROWD_CLIENTS));
        let work = |client: MasterClient| {
            let writer = Writer::open(client.clone(), self.next_key.clone());
            async move {
                let start = Instant::now() + period.mul_f64(fastrand::f64());
                tokio::time::sleep_until(start.into()).await;
                let (mut writer, mut times) = (writer.await, Vec::new());
                for round in 0..CROWD_ROUNDS {
                    writer.rest_until(start + period * round).await;
                    times.push(
                        timed(async { get(&client, writer.put(CROWD_KEYS).await).await }).await,
                    );
                }
                writer.close().await;
                times
            }
        };
        let mut times = Vec::new();
        let shares = self.shares_during(|| times = clients.finish(clients.spawn(work)).concat());
        let status = self.status();
        format!(
            "{} stores up and {CROWD_CLIENTS} clients, each with a put and get of {CROWD_KEYS} keys \
             every {period:?}: {}; {shares}; {} MiB resident; {} elections; {} writers given up",
            status.stores.iter().filter(|store| store.state == StoreState::Up).count(),
            summary(times),
            resident_bytes(&self.cluster.masters[self.leader()], "VmRSS") >> 20,
            status.term - term,
            status.counters["writers_given_up"],
        )
    }
}
