//! Capture, link and applier as state machines, with crashes and broken streams at random.

use crate::{cutter, position, put, start, table};
use std::collections::VecDeque;
use trailgate_protocol::batch::Batch;
use trailgate_protocol::custody::{Ack, CustodyError, Standing, Window};
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::gate::{Break, Gate};
use trailgate_protocol::position::{Bookmark, Stamp};
use trailgate_protocol::record::{Action, Path, Record};
use trailgate_protocol::row::Cell;

const TRANSACTIONS: u64 = 25;

/// Transaction `n` lies at `10 n - 1` and ends at `10 n`. Its rows are numbered from `100 n`.
fn rows_of(transaction: u64) -> std::ops::Range<i64> {
    let first = 100 * transaction as i64;
    first..first + [1, 3, 40, 2, 0][transaction as usize % 5]
}

fn standing(trail: &[Batch]) -> Standing {
    let mut standing = Standing::at(start());
    trail.iter().for_each(|batch| standing.accept(batch.header()).expect("a trail has no gaps"));
    standing
}

/// Where a reader that stands at `at` goes on in `trail`.
fn resume(trail: &[Batch], at: &Standing) -> usize {
    let inside = at
        .last
        .filter(|(_, part)| part.is_some())
        .and_then(|(id, _)| trail.iter().position(|batch| batch.header().id == id));
    let ends =
        trail.iter().enumerate().filter_map(|(index, batch)| Some((index, &batch.header().end.as_ref()?.position)));
    inside
        .or(ends.take_while(|(_, end)| *end <= at.reached.position()).last().map(|(index, _)| index))
        .map_or(0, |index| index + 1)
}

struct World {
    random: fastrand::Rng,
    cutter: Cutter,
    /// The transaction being read, and how many of its rows have been.
    reading: (u64, usize),
    source_trail: Vec<Batch>,
    next_to_send: usize,
    window: Window,
    in_flight: VecDeque<Batch>,
    received: u64,
    target_trail: Vec<Batch>,
    next_to_apply: usize,
    gate: Gate,
    uncommitted: Vec<i64>,
    committed: (Bookmark, Vec<i64>),
}

impl World {
    fn new(seed: u64) -> Self {
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            cutter: cutter(start(), 0, 0, 1),
            reading: (1, 0),
            source_trail: Vec::new(),
            next_to_send: 0,
            window: Window::new(1),
            in_flight: VecDeque::new(),
            received: 0,
            target_trail: Vec::new(),
            next_to_apply: 0,
            gate: Gate::new(start().bookmark),
            uncommitted: Vec::new(),
            committed: (start().bookmark, Vec::new()),
        };
        world.crash_source();
        world
    }

    /// The end of the trail is lost, and capture reads from further back and cuts differently.
    fn crash_source(&mut self) {
        self.source_trail.truncate(self.source_trail.len().saturating_sub(self.random.usize(..6)));
        let head = standing(&self.source_trail).reached;
        let from = (head.position().as_str().parse::<u64>().expect("it is a number") / 10)
            .saturating_sub(self.random.u64(..3));
        self.cutter = cutter(head, self.random.u64(..), self.source_trail.len() as u64, self.random.usize(60..400));
        self.cutter.start(position(10 * from)).expect("it is not ahead");
        self.reading = (from + 1, 0);
        self.reconnect();
    }

    fn crash_target(&mut self) {
        self.target_trail
            .truncate(self.target_trail.len().saturating_sub(self.random.usize(..6)).max(self.next_to_apply));
        let at =
            Standing::at(trailgate_protocol::position::Checkpoint { bookmark: self.committed.0.clone(), ..start() });
        self.next_to_apply = resume(&self.target_trail, &at);
        self.reconnect();
    }

    fn reconnect(&mut self) {
        self.next_to_send = resume(&self.source_trail, &standing(&self.target_trail));
        (self.window, self.received) = (Window::new(self.random.usize(1..1000)), 0);
        self.in_flight.clear();
    }

    fn capture(&mut self) {
        let ((transaction, done), table) = (self.reading, self.cutter.describe(table("t", 1)));
        if transaction <= TRANSACTIONS {
            if done == 0 {
                self.cutter
                    .at(position(10 * transaction - 1).as_str(), transaction as i64, Path::default())
                    .expect("the log continues");
            }
            self.reading.1 += 1;
            match rows_of(transaction).nth(done) {
                Some(row) => put(&mut self.cutter, table, Action::Insert, &[&[Cell::Integer(row)]]),
                None => {
                    self.cutter.commit(position(10 * transaction).as_str()).expect("the log continues");
                    self.reading = (transaction + 1, 0);
                }
            }
        }
        if self.random.u8(..8) == 0 {
            self.cutter.cut_progress().expect("the batch is small");
        }
        self.source_trail.extend(self.cutter.take_ready());
    }

    fn send(&mut self) {
        if let Some(batch) = self.source_trail.get(self.next_to_send).filter(|_| self.window.is_open()) {
            self.window.sent(batch.bytes().len(), None);
            self.in_flight.push_back(batch.clone());
            self.next_to_send += 1;
        }
    }

    fn collect(&mut self) {
        self.target_trail.extend(self.in_flight.pop_front().inspect(|_| self.received += 1));
        standing(&self.target_trail);
        self.window
            .handle(&Ack { durable: self.received, applied: self.committed.0.position.clone() })
            .expect("it was sent");
    }

    fn apply(&mut self) {
        let Some(batch) = self.target_trail.get(self.next_to_apply) else { return };
        self.next_to_apply += 1;
        if batch.header().part == 0 {
            (self.gate, self.uncommitted) = (Gate::new(self.committed.0.clone()), Vec::new());
            self.gate.enter(&batch.header().after).expect("there is no gap");
        }
        let (contents, mut is_new) = (batch.unpack(&mut Decompressor::default()).expect("it is whole"), false);
        for record in contents.records().flatten() {
            match record {
                Record::At { position, unix_micros, .. } => {
                    is_new = self.gate.admit(position, unix_micros).expect("the log continues")
                }
                Record::Commit { position } => drop(self.gate.commit(position).expect("the log continues")),
                Record::Row { change, .. } if is_new => {
                    self.uncommitted.extend(
                        change.subject().cells().map(|cell| if let Cell::Integer(row) = cell { row } else { -1 }),
                    );
                }
                _ => {}
            }
        }
        if let Some(end) = &batch.header().end {
            self.gate.commit(end.position.as_str()).expect("the log continues");
            self.committed.0 = self.gate.passed().clone();
            self.committed.1.append(&mut self.uncommitted);
        }
    }
}

#[test]
fn every_transaction_is_applied_once_whole_and_in_order() {
    for seed in 0..150 {
        let mut world = World::new(seed);
        for step in 0.. {
            match world.random.u8(if step < 1500 { 0 } else { 3 }..200) {
                0 => world.crash_source(),
                1 => world.crash_target(),
                2 => world.reconnect(),
                3..140 => world.capture(),
                140..160 => world.send(),
                160..180 => world.collect(),
                _ => world.apply(),
            }
            let reached = world.committed.0.position.as_str().parse::<u64>().unwrap() / 10;
            assert!(world.committed.1.iter().copied().eq((1..=reached).flat_map(rows_of)), "seed {seed}, step {step}");
            assert!(step < 20_000, "seed {seed} never catches up");
            if reached == TRANSACTIONS {
                break;
            }
        }
    }
}

#[test]
fn a_log_that_arrives_by_other_changes_is_refused() {
    let passed = Bookmark { position: position(20), last: Some(Stamp { at: position(19), unix_micros: 5 }) };
    let replay = |stamps: &[(u64, i64)]| {
        let mut gate = Gate::new(passed.clone());
        gate.enter(&position(10).into())?;
        stamps.iter().try_for_each(|(at, time)| gate.admit(position(*at).as_str(), *time).map(drop))?;
        gate.admit(position(29).as_str(), 9)
    };
    assert_eq!(replay(&[(12, 1), (19, 5)]), Ok(true));
    for other in [&[(19, 6)][..], &[(18, 5)], &[], &[(19, 5), (20, 5)]] {
        assert_eq!(replay(other), Err(Break::Diverged { at: position(20) }), "{other:?}");
    }
    assert!(matches!(Gate::new(passed.clone()).enter(&position(21).into()), Err(Break::Gap { .. })));
}

#[test]
fn a_collector_refuses_a_gap_a_stray_part_and_another_history() {
    let mut world = World::new(0);
    (0..200).for_each(|_| world.capture());
    let find = |wanted: fn(&Batch) -> bool| world.source_trail.iter().position(wanted).unwrap();
    let offer =
        |index: usize, held: usize| standing(&world.source_trail[..held]).accept(world.source_trail[index].header());
    assert!(matches!(
        offer(find(|batch| batch.header().after.position > position(0)), 0),
        Err(CustodyError::Break(Break::Gap { .. }))
    ));
    let second_part = find(|batch| batch.header().part == 1);
    assert_eq!(offer(second_part, second_part - 1), Err(CustodyError::StrayPart(1)));

    let mut elsewhere = Standing::at(start());
    elsewhere.reached.history.0 += "2";
    assert_eq!(elsewhere.accept(world.source_trail[0].header()), Err(CustodyError::OtherHistory));
}

#[test]
fn the_window_closes_until_batches_are_acknowledged() {
    let (mut window, ack) = (Window::new(100), |durable| Ack { durable, applied: position(0) });
    [60, 500].into_iter().for_each(|bytes| window.sent(bytes, None));
    window.handle(&ack(1)).unwrap();
    assert!(!window.is_open());
    window.handle(&ack(2)).unwrap();
    assert!(window.is_open() && window.handle(&ack(3)).is_err());
}
