//! Peers converge under every rule, whatever the order of delivery.
//!
//! The model stands in for the triggers and the links. Resolving and purging are the product's own code.

use super::position;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::collections::{BTreeMap, VecDeque};
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::peers::{Effect, Held, Policy, Positions, Purge, Rank, Rule, Versioned, Write};
use trailgate_protocol::position::{Checkpoint, History};
use trailgate_protocol::record::Change;
use trailgate_protocol::row::{Cell, Row, RowBuf};

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const KEYS: i64 = 3;

/// A row is its key, its value and its balance.
type Values = (i64, i64);

#[derive(Clone, Debug, Default)]
struct Entry {
    rank: Option<i64>,
    micros: i64,
    origin: &'static str,
    seen: String,
    totals: String,
    /// 1 for a tombstone, and 2 once a purge has chosen it.
    deleted: u8,
}

impl Entry {
    fn text(&self) -> String {
        format!(
            "{} {} {} {} {}",
            self.rank.map(|rank| rank.to_string()).unwrap_or_default(),
            self.micros,
            self.origin,
            self.seen,
            self.totals
        )
    }
}

#[derive(Clone)]
struct Sent {
    old: Option<(i64, Values)>,
    new: Option<(i64, Values)>,
    versions: String,
}

#[derive(Default)]
struct Peer {
    rows: BTreeMap<i64, Values>,
    versions: BTreeMap<i64, Entry>,
    floor: i64,
    /// How many changes of each peer it has, its own too.
    has: [u64; 4],
    inbox: [VecDeque<Sent>; 4],
    purge: Option<Purge>,
}

/// Ways to get it wrong, each of which the test must notice.
#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    PurgesAtOnce,
    HasNoFloor,
    TrustsTheClock,
}

struct World {
    peers: Vec<Peer>,
    policy: Policy,
    flaw: Flaw,
    added: BTreeMap<i64, i64>,
    conflicts: usize,
    purged: usize,
}

fn row((key, (value, balance)): (i64, Values)) -> RowBuf<'static> {
    [key, value, balance].into_iter().map(Cell::Integer).collect()
}

fn number(row: Row<'_>, column: usize) -> Option<i64> {
    row.cells().nth(column)?.to_text().map(|text| text.parse().expect("it is a number"))
}

fn checkpoint(count: u64) -> Checkpoint {
    Checkpoint { history: History("h".into()), bookmark: position(count).into() }
}

impl World {
    fn new(count: usize, policy: Policy, flaw: Flaw) -> Self {
        // One row is there from before the flow, with no version.
        let peer = |_| Peer { rows: [(0, (0, 0))].into(), ..Peer::default() };
        Self { peers: (0..count).map(peer).collect(), policy, flaw, added: BTreeMap::new(), conflicts: 0, purged: 0 }
    }

    /// What a trigger does. `values` are the new row's, or the deleted one's.
    fn stamp(&mut self, at: usize, key: i64, values: Values, is_gone: bool, clock: i64) -> String {
        let (peer, flaw) = (&mut self.peers[at], self.flaw);
        let below =
            peer.versions.get(&key).map_or(if flaw == Flaw::HasNoFloor { 0 } else { peer.floor }, |entry| entry.micros);
        let entry = peer.versions.entry(key).or_default();
        entry.rank = match &self.policy.rule {
            Rule::Prefer(preferred) if preferred == NAMES[at] => Some(entry.rank.unwrap_or(0) + 1),
            Rule::Max(_) if !is_gone => entry.rank.max(Some(values.0)),
            Rule::Min(_) if !is_gone => entry.rank.max(Some(-values.0)),
            _ => entry.rank,
        };
        entry.micros = if flaw == Flaw::TrustsTheClock { clock } else { clock.max(below + 1) };
        (entry.origin, entry.deleted) = (NAMES[at], is_gone.into());
        if is_gone && !self.policy.delta.is_empty() {
            entry.totals = values.1.to_string();
        }
        entry.text()
    }

    /// Inserts, updates, deletes or moves a row, whichever `to` and the rows allow.
    fn write(&mut self, at: usize, key: i64, to: Option<i64>, (value, addition): Values, clock: i64) {
        let rows = &self.peers[at].rows;
        let old = rows.get(&key).map(|values| (key, *values));
        let to = if old.is_none() { Some(key) } else { to.map(|to| if rows.contains_key(&to) { key } else { to }) };
        let new = to.map(|to| (to, (value, old.map_or(0, |(_, (_, balance))| balance) + addition)));
        let mut versions = Vec::new();
        if let Some((key, values)) = old.filter(|_| to != Some(key)) {
            self.peers[at].rows.remove(&key);
            versions.push(self.stamp(at, key, values, true, clock));
        }
        if let Some((to, values)) = new {
            let buried = self.peers[at].versions.get(&to).and_then(|entry| entry.totals.parse().ok()).unwrap_or(0);
            let before = self.peers[at].rows.insert(to, values).map_or(buried, |(_, balance)| balance);
            *self.added.entry(to).or_default() += values.1 - before;
            versions.push(self.stamp(at, to, values, false, clock));
        }
        let sent = Sent { old, new, versions: versions.join(";") };
        self.peers[at].has[at] += 1;
        self.peers
            .iter_mut()
            .enumerate()
            .filter(|(other, _)| *other != at)
            .for_each(|(_, peer)| peer.inbox[at].push_back(sent.clone()));
    }

    fn deliver(&mut self, from: usize, to: usize) {
        let (peer, delta): (_, &[usize]) = (&mut self.peers[to], if self.policy.delta.is_empty() { &[] } else { &[2] });
        let Some(sent) = peer.inbox[from].pop_front() else { return };
        peer.has[from] += 1;
        let (old, new) = (sent.old.map(row), sent.new.map(row));
        let change = match (old.as_ref().map(RowBuf::row), new.as_ref().map(RowBuf::row)) {
            (None, Some(new)) => Change::Insert { new },
            (old, Some(new)) => Change::Update { old, new },
            (old, None) => Change::Delete { old: old.expect("a delete has a row") },
        };
        let (gone, write) = Write::split(change, &sent.versions).expect("the versions are well formed");
        for write in gone.into_iter().chain([write]) {
            let key = number(write.row.row(), 0).expect("the row has its key");
            let (entry, values) = (peer.versions.get(&key).cloned(), peer.rows.get(&key).copied());
            let text = entry.as_ref().map(Entry::text).unwrap_or_default();
            let totals = values.map_or(entry.unwrap_or_default().totals, |(_, balance)| balance.to_string());
            let mut held =
                Held { versioned: Versioned::parse(&text), exists: values.is_some(), totals, is_dirty: false };
            let resolution = held.receive(&write, &[0], delta).expect("the numbers are exact");
            self.conflicts += usize::from(resolution.conflict.is_some());
            if let Effect::Write(action, row) = resolution.effect {
                assert_eq!(values.is_some(), action != SetAction::Insert, "a write must fit the row that is there");
                let cell =
                    |column: usize, kept: Option<i64>| number(row.row(), column).or(kept).expect("an insert is whole");
                let written = (cell(1, values.map(|v| v.0)), cell(2, values.map(|v| v.1)));
                if action == SetAction::Delete {
                    peer.rows.remove(&key)
                } else {
                    peer.rows.insert(key, written)
                };
            }
            if let (true, Some(versioned)) = (held.is_dirty, held.versioned) {
                let version = versioned.version;
                let entry = Entry {
                    rank: if let Rank::Integer(rank) = version.rank { Some(rank) } else { None },
                    micros: version.unix_micros,
                    origin: NAMES.into_iter().find(|name| *name == version.origin).expect("it is a peer"),
                    seen: versioned.lineage(),
                    totals: if held.exists || delta.is_empty() { String::new() } else { held.totals },
                    deleted: (!held.exists).into(),
                };
                peer.versions.insert(key, entry);
            }
        }
    }

    fn positions(&self, at: usize) -> Positions {
        (0..self.peers.len()).map(|origin| (NAMES[origin].to_owned(), checkpoint(self.peers[at].has[origin]))).collect()
    }

    /// One step of a purge on `at`, in which it hears from `other`.
    fn tend(&mut self, at: usize, other: usize) {
        if !self.policy.purges_tombstones() {
            return;
        }
        let (own, theirs, now) = (self.positions(at), self.positions(other), checkpoint(self.peers[other].has[other]));
        let others: Vec<&str> = NAMES[..self.peers.len()].iter().copied().filter(|name| *name != NAMES[at]).collect();
        let peer = &mut self.peers[at];
        let Some(purge) = &mut peer.purge else {
            for entry in peer.versions.values_mut().filter(|entry| entry.deleted == 1) {
                (entry.deleted, peer.floor) = (2, peer.floor.max(entry.micros));
            }
            peer.purge = Some(Purge::new(own));
            return;
        };
        purge.hear(NAMES[other], &theirs, now);
        if self.flaw == Flaw::PurgesAtOnce || purge.is_ready(others, &own) {
            self.purged += peer.versions.extract_if(.., |_, entry| entry.deleted == 2).count();
            peer.purge = None;
        }
    }

    fn heal(&mut self, random: &mut fastrand::Rng) {
        while self.peers.iter().any(|peer| peer.inbox.iter().any(|inbox| !inbox.is_empty())) {
            self.deliver(random.usize(..self.peers.len()), random.usize(..self.peers.len()));
        }
    }

    fn has_converged(&self) -> bool {
        let is_exact = |(key, (_, balance)): (&i64, &Values)| {
            self.policy.delta.is_empty() || self.added.get(key).unwrap_or(&0) == balance
        };
        self.peers.iter().all(|peer| peer.rows == self.peers[0].rows) && self.peers[0].rows.iter().all(is_exact)
    }
}

/// With `takes_turns`, a peer writes only when it has all that the others wrote, in whatever order that came.
fn play(count: usize, policy: Policy, flaw: Flaw, takes_turns: bool, seed: u64) -> World {
    let (mut world, mut random) = (World::new(count, policy, flaw), fastrand::Rng::with_seed(seed));
    // Few ticks and wide skews, so that clocks tie, lag and jump back.
    let (skews, busy) = ([(); 4].map(|()| [0, 0, 3, 1000][random.usize(..4)]), random.u8(2..40));
    for step in 0..random.i64(1..300) {
        let (at, other) = (random.usize(..count), random.usize(..count));
        match random.u8(..busy) {
            0 => {
                while takes_turns && (0..count).any(|from| !world.peers[at].inbox[from].is_empty()) {
                    world.deliver(random.usize(..count), at);
                }
                let (key, clock) = (random.i64(0..KEYS), 1 + skews[at] + step / 50 + random.i64(0..2));
                let to = [None, Some(key), Some(key), Some(random.i64(0..KEYS))][random.usize(..4)];
                world.write(at, key, to, (random.i64(-3..4), random.i64(-9..10)), clock);
            }
            turn if turn % 2 == 0 && at != other => world.tend(at, other),
            _ => world.deliver(other, at),
        }
    }
    world.heal(&mut random);
    world
}

fn policies() -> impl Strategy<Value = Policy> {
    let rules = [Rule::Latest, Rule::Latest, Rule::Prefer("b".into()), Rule::Max("v".into()), Rule::Min("v".into())];
    let delta = |has_delta: bool| has_delta.then(|| "balance".to_owned()).into_iter().collect();
    (proptest::sample::select(rules.to_vec()), any::<bool>())
        .prop_map(move |(rule, has_delta)| Policy { rule, delta: delta(has_delta) })
}

proptest! {
    #![proptest_config(Config { cases: 6000, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Config::default() })]

    #[test]
    fn peers_end_with_the_same_rows_and_exact_sums(count in 2..=4usize, policy in policies(), seed: u64) {
        prop_assert!(play(count, policy, Flaw::None, false, seed).has_converged());
    }

    #[test]
    fn peers_that_take_turns_have_no_conflicts(count in 2..=4usize, policy in policies(), seed: u64) {
        let world = play(count, policy, Flaw::None, true, seed);
        // A write to a key whose tombstone has been purged no longer says what it descends from.
        prop_assert!(world.has_converged() && (world.conflicts == 0 || world.purged > 0));
    }
}

#[test]
fn the_schedules_meet_conflicts_and_purges_and_expose_each_flaw() {
    let worlds =
        |flaw: Flaw| (0..3000).map(move |seed| play(2 + seed as usize % 3, Policy::default(), flaw, false, seed));
    assert!(worlds(Flaw::None).filter(|world| world.conflicts > 0 && world.purged > 0).count() > 100);
    for flaw in [Flaw::PurgesAtOnce, Flaw::HasNoFloor, Flaw::TrustsTheClock] {
        assert!(worlds(flaw).any(|world| !world.has_converged()));
    }
}

#[test]
fn ranks_compare_exactly_across_number_types() {
    let ascending = [
        "",
        "-Infinity",
        "-1e19",
        "-9223372036854775808",
        "-0.5",
        "0",
        "0.5",
        "9007199254740992.0",
        "9007199254740993",
        "9223372036854775807",
        "9223372036854775808",
        "9.0e+999",
    ];
    let ranks = ascending.map(|text| Rank::parse(text).expect("it is a rank"));
    for (a, b) in (0..ranks.len()).flat_map(|a| (0..ranks.len()).map(move |b| (a, b))) {
        assert_eq!(ranks[a].cmp(&ranks[b]), a.cmp(&b), "{} and {}", ascending[a], ascending[b]);
    }
}
