//! Generated traffic of several shapes, for pools of about a thousand blocks.

use std::collections::VecDeque;

use fastrand::Rng;

pub type Prompts = Vec<Vec<u64>>;

/// The block references in each workload.
const REFERENCES: usize = 60_000;

/// Every workload, by name.
pub fn all(seed: u64) -> Vec<(&'static str, Prompts)> {
    let source = || Source { random: Rng::with_seed(seed), next_block: 1 << 40 };
    vec![
        ("conversations", source().conversations()),
        ("shared documents", source().documents(0)),
        ("scans", source().scans()),
        ("a loop", source().looping()),
        ("pure recency", source().recency(12)),
        ("pure recency of single keys", source().recency(1)),
        ("a shifting working set", source().shifting()),
        ("drifting popularity", source().documents(40)),
        ("read once", source().read_once()),
        ("agents", source().agents()),
        ("unrelated keys in batches", source().batches()),
        ("one shape after another", source().changing()),
    ]
}

struct Source {
    random: Rng,
    next_block: u64,
}

/// The blocks of a numbered document.
fn document(number: u64) -> Vec<u64> {
    (0..4 + number * 7 % 17).map(|block| number << 8 | block).collect()
}

impl Source {
    fn generate(&mut self, mut prompt: impl FnMut(&mut Self, u64) -> Vec<u64>) -> Prompts {
        let (mut prompts, mut references) = (Prompts::new(), 0);
        while references < REFERENCES {
            let next = prompt(self, prompts.len() as u64);
            references += next.len();
            prompts.push(next);
        }
        prompts
    }

    /// From 1 to `most` blocks that were never seen.
    fn fresh(&mut self, most: u64) -> Vec<u64> {
        let first = self.next_block;
        self.next_block += self.random.u64(1..=most);
        (first..self.next_block).collect()
    }

    /// A rank below `count`, with a chance inverse to the rank.
    fn zipf(&mut self, count: u64) -> u64 {
        (count as f64).powf(self.random.f64()) as u64 - 1
    }

    fn exponential(&mut self, mean: f64) -> usize {
        (-mean * (1.0 - self.random.f64()).ln()) as usize
    }

    /// Chats behind one system prompt. The longer one has lasted, the likelier it goes on.
    fn conversations(&mut self) -> Prompts {
        let mut rank = std::collections::BTreeMap::new();
        self.generate(|source, now| {
            let (turn, mut prompt) = match rank.first_entry() {
                Some(entry) if *entry.key() <= (now, u64::MAX) => entry.remove(),
                _ => (0, [vec![0], source.fresh(20)].concat()),
            };
            prompt.extend(source.fresh(2));
            if source.random.f64() < (0.25 + 0.2 * f64::from(turn)).min(0.85) {
                let at = now + 20 + source.exponential(150.0) as u64;
                rank.insert((at, now), (turn + 1, prompt.clone()));
            }
            [prompt, source.fresh(1)].concat()
        })
    }

    /// Questions on popular documents, whose ranks move by one every `drift` requests.
    fn documents(&mut self, drift: u64) -> Prompts {
        self.generate(|source, now| {
            let newest = 2000 + now.checked_div(drift).unwrap_or(0);
            [document(newest - source.zipf(2000)), source.fresh(3)].concat()
        })
    }

    /// A working set, broken into by long runs of blocks that never return.
    fn scans(&mut self) -> Prompts {
        self.generate(|source, now| match now % 600 {
            0..400 => document(source.random.u64(..60)),
            _ => source.fresh(24),
        })
    }

    fn looping(&mut self) -> Prompts {
        self.generate(|_, now| document(now % 120))
    }

    /// The more recent a prompt, the likelier it returns, whatever its past. LRU is the best here.
    fn recency(&mut self, longest: u64) -> Prompts {
        let mut stack = VecDeque::new();
        self.generate(|source, _| {
            let depth = source.exponential(1500.0 / (longest + 1) as f64);
            let again = (source.random.f64() < 0.8).then(|| stack.remove(depth)).flatten();
            stack.push_front(again.unwrap_or_else(|| source.fresh(longest)));
            stack[0].clone()
        })
    }

    /// A working set that is replaced all at once, again and again.
    fn shifting(&mut self) -> Prompts {
        self.generate(|source, now| document(now / 1000 * 1000 + source.random.u64(..70)))
    }

    /// Prefill to decode: each prompt returns once, soon, and never again.
    fn read_once(&mut self) -> Prompts {
        let mut unread = Vec::new();
        self.generate(|source, _| {
            if source.random.usize(..100) < unread.len() {
                return unread.swap_remove(source.random.usize(..unread.len()));
            }
            unread.push(source.fresh(24));
            unread[unread.len() - 1].clone()
        })
    }

    /// Sessions that call back quickly with a growing prompt, and end without warning.
    fn agents(&mut self) -> Prompts {
        let mut sessions = vec![Vec::new(); 30];
        self.generate(|source, _| {
            let session = &mut sessions[source.random.usize(..30)];
            if session.is_empty() || source.random.u8(..10) == 0 {
                *session = document(source.zipf(6));
            }
            session.extend(source.fresh(4));
            session.clone()
        })
    }

    /// Batches whose order means nothing.
    fn batches(&mut self) -> Prompts {
        self.generate(|source, _| (0..4).map(|_| source.zipf(5000)).collect())
    }

    /// What was learnt in each third is wrong for the next.
    fn changing(&mut self) -> Prompts {
        let thirds = [self.documents(0), self.read_once(), self.shifting()];
        thirds.into_iter().flat_map(|prompts| prompts[..prompts.len() / 3].to_vec()).collect()
    }
}
