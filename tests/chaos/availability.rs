//! Counts the calls that failed although everything they needed was healthy.

use std::collections::BTreeSet;
use std::fmt;
use std::ops::Range;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// How long after a fault's repair a client may still avoid the store.
const SETTLING: Duration = Duration::from_secs(2);

/// A client and a store, by node number.
pub type Path = (usize, usize);

/// A clock that all processes of the run share.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().unwrap()
}

/// What a call needs, beside a majority of the masters and its own process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Needs {
    /// Its keys are the client's own and have two replicas, so it can do without any one store.
    AllStoresButOne,
    /// Its keys may have one replica, or be in the middle of any other client's put.
    Everything,
}

struct Fault {
    time: Range<Duration>,
    impaired: Vec<Path>,
}

struct Call {
    client: usize,
    time: Range<Duration>,
    needs: Needs,
    error: Option<String>,
}

#[derive(Default)]
pub struct Availability {
    faults: Vec<Fault>,
    calls: Vec<Call>,
}

/// Tells the conductor of a call that has just ended.
pub fn report_call(began: Duration, needs: Needs, error: Option<impl fmt::Display>) {
    let error = error.map(|error| error.to_string()).unwrap_or_default();
    println!("call {} {} {needs:?} {error}", began.as_micros(), now().as_micros());
}

impl Availability {
    /// Takes what [`report_call`] printed, after its first word.
    pub fn record_call(&mut self, client: usize, report: &str) {
        let words: Vec<_> = report.splitn(4, ' ').collect();
        let time = |at: usize| Duration::from_micros(words[at].parse().unwrap());
        let needs =
            if words[2] == "Everything" { Needs::Everything } else { Needs::AllStoresButOne };
        let error = Some(words[3].to_owned()).filter(|error| !error.is_empty());
        self.calls.push(Call { client, time: time(0)..time(1), needs, error });
    }

    /// Notes a fault that has just been repaired.
    pub fn record_fault(&mut self, began: Duration, impaired: Vec<Path>) {
        self.faults.push(Fault { time: began..now() + SETTLING, impaired });
    }

    fn had_all_it_needed(&self, call: &Call) -> bool {
        let overlaps = |it: &&Fault| it.time.start < call.time.end && call.time.start < it.time.end;
        let mut impaired = self.faults.iter().filter(overlaps).flat_map(|fault| &fault.impaired);
        match call.needs {
            Needs::Everything => impaired.next().is_none(),
            Needs::AllStoresButOne => {
                impaired.filter(|path| path.0 == call.client).collect::<BTreeSet<_>>().len() <= 1
            }
        }
    }

    fn judged(&self) -> impl Iterator<Item = &Call> {
        self.calls.iter().filter(|call| self.had_all_it_needed(call))
    }

    pub fn assert_clean(&self) {
        let describe = |Call { client, time, needs, error }: &Call| {
            let fault = self.faults.iter().rposition(|fault| fault.time.start < time.end);
            let took = time.end - time.start;
            Some(format!(
                "fault {fault:?}, node {client}, {needs:?}, {took:?}: {}",
                error.as_ref()?
            ))
        };
        let failed: Vec<_> = self.judged().filter_map(describe).collect();
        assert!(failed.is_empty(), "calls failed that had all they needed: {failed:#?}");
        assert!(self.judged().count() > 100, "{self}");
    }
}

impl fmt::Display for Availability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let failed = self.judged().filter(|call| call.error.is_some()).count();
        write!(f, "{} calls had all they needed and {failed} of them failed", self.judged().count())
    }
}
