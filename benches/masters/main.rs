//! Real masters at scale, under simulated stores and clients that speak the protocol and move no
//! bytes. Keys have 64 bytes, and come in prompts of 128.
//!
//! `cargo bench --bench masters` runs every measurement, and needs 12 GB of memory. Steps can be
//! given instead, as arguments or, after `-`, one per line on standard input:
//!
//! | Step | What it does |
//! |---|---|
//! | `lone`, `lone-on-disk`, `group` | Starts a cluster in place of the last |
//! | `stores=N` | Joins 8 stores that hold N objects together |
//! | `fill=N` | Puts objects until N have been put |
//! | `memory` | The leader's resident memory |
//! | `times` | Time for each kind of call |
//! | `lookup=N` | Time for one lookup of N keys |
//! | `shuffled` | What lookups cost in put order, and shuffled |
//! | `write`, `snapshot`, `lose-store` | How long lookups stall meanwhile |
//! | `kill-leader`, `pause-leader`, `heal` | How long puts stall, and the recovery |
//! | `idle` | The masters' processor time with nothing to do |
//! | `crowd=N` | 1,000 stores, and 4,000 clients that each put and get every N seconds |

mod callers;
mod shuffled;
mod steps;
#[path = "../../tests/support/mod.rs"]
mod support;

use rustix::process::{Resource, getrlimit, setrlimit};

use crate::steps::Bench;

const EVERYTHING: &str = "\
    lone stores=10100000 idle fill=1000000 memory times lookup=50000 \
    fill=10000000 memory times lookup=50000 shuffled fill=10500000 write lose-store \
    lone-on-disk stores=20000000 fill=1000000 memory fill=10000000 snapshot \
    group stores=12000000 idle fill=1000000 times fill=10000000 kill-leader heal pause-leader heal \
    lone crowd=5 lone crowd=1 group crowd=5 group crowd=1";

fn main() {
    let mut descriptors = getrlimit(Resource::Nofile);
    descriptors.current = descriptors.maximum;
    setrlimit(Resource::Nofile, descriptors).expect("a soft limit may be raised");

    let given: Vec<_> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let steps: Box<dyn Iterator<Item = String>> = match given.first().map(String::as_str) {
        None => Box::new(EVERYTHING.split(' ').map(str::to_owned)),
        Some("-") => Box::new(std::io::stdin().lines().map_while(Result::ok)),
        Some(_) => Box::new(given.into_iter()),
    };
    let mut bench = None;
    for step in steps {
        let (name, number) = step.split_once('=').unwrap_or((&step, "0"));
        let number = number.parse().unwrap_or_else(|_| panic!("{step} needs a whole number"));
        let result = if let "lone" | "lone-on-disk" | "group" = name {
            drop(bench.take());
            bench = Some(Bench::start(name));
            "started".into()
        } else {
            bench.as_mut().expect("begin with lone, lone-on-disk or group").run(name, number)
        };
        println!("{step:<16} {result}");
    }
}
