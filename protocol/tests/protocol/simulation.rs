//! The cutter, the window, the standing and the gate, from a source's log to a target's commit, in
//! virtual time. Disks lose what was not synced, streams break, and every stage forgets all that the
//! chain of custody lets it.
//!
//! `SIMULATION_SEED` is the first seed, and `SIMULATION_SCHEDULES` says how many to play.

use crate::{cutter, position, put, start, table};
use std::collections::BTreeMap;
use trailgate_protocol::batch::Batch;
use trailgate_protocol::custody::{Ack, Standing, Window};
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::encoding::Decompressor;
use trailgate_protocol::gate::Gate;
use trailgate_protocol::position::{Checkpoint, Position};
use trailgate_protocol::record::{Action, Path, Record};
use trailgate_protocol::row::Cell;

const TRANSACTIONS: u64 = 8;
/// No fault comes after this, and the target must have caught up by the deadline.
const CALM: u64 = 300;
const DEADLINE: u64 = 3000;

/// Transaction `n` lies at `10 n - 1` and ends at `10 n`. Its rows are numbered from `100 n`.
fn rows_of(transaction: u64) -> std::ops::Range<i64> {
    let first = 100 * transaction as i64;
    first..first + [1, 3, 14, 2, 0][transaction as usize % 5]
}

fn transactions_before(position: &Position) -> u64 {
    position.as_str().parse::<u64>().expect("it is a number") / 10
}

struct Trail {
    start: Checkpoint,
    batches: Vec<Batch>,
    purged: usize,
    /// This many survive a power cut.
    durable: usize,
}

impl Trail {
    fn at(start: Checkpoint) -> Self {
        Self { start, batches: Vec::new(), purged: 0, durable: 0 }
    }

    fn standing(&self, length: usize) -> Standing {
        let mut standing = Standing::at(self.start.clone());
        self.batches[..length].iter().for_each(|batch| standing.accept(batch.header()).expect("a trail has no gaps"));
        standing
    }

    fn end(&self) -> Standing {
        self.standing(self.batches.len())
    }

    fn resume(&self, at: &Standing) -> usize {
        let is_last = |batch: &Batch| at.last.is_some_and(|(id, part)| part.is_some() && id == batch.header().id);
        let ends = self
            .batches
            .iter()
            .enumerate()
            .filter_map(|(index, batch)| Some((index, &batch.header().end.as_ref()?.position)));
        let last_held = ends.take_while(|(_, end)| *end <= at.reached.position()).last().map(|(index, _)| index);
        self.batches
            .iter()
            .position(is_last)
            .filter(|index| *index >= self.purged)
            .or(last_held)
            .map_or(0, |index| index + 1)
    }

    fn cut_power(&mut self, random: &mut fastrand::Rng) {
        self.batches.truncate(random.usize(self.durable..=self.batches.len()));
    }
}

enum Event {
    Capture,
    Seal,
    Send,
    Sync,
    Apply,
    Fault,
    /// Each belongs to a stream, and is lost with it.
    Batch(u64, Batch),
    Ack(u64, Ack),
}

struct World<'d> {
    random: fastrand::Rng,
    now: u64,
    /// By when they are due, and then by when they were planned.
    events: BTreeMap<(u64, u64), Event>,
    planned: u64,
    decompressor: &'d mut Decompressor,

    cutter: Cutter,
    /// The transaction being read, and how many of its rows have been.
    reading: (u64, usize),
    source: Trail,

    stream: u64,
    latency: u64,
    window: Window,
    next_to_send: usize,
    received: u64,

    target: Trail,
    next_to_apply: usize,
    gate: Gate,
    uncommitted: Vec<i64>,
    checkpoint: Checkpoint,
    rows: Vec<i64>,
}

impl<'d> World<'d> {
    fn new(seed: u64, decompressor: &'d mut Decompressor) -> Self {
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            now: 0,
            events: BTreeMap::new(),
            planned: 0,
            decompressor,
            cutter: cutter(start(), 0, 0, 1),
            reading: (1, 0),
            source: Trail::at(start()),
            stream: 0,
            latency: 0,
            window: Window::new(1),
            next_to_send: 0,
            received: 0,
            target: Trail::at(start()),
            next_to_apply: 0,
            gate: Gate::new(start().bookmark),
            uncommitted: Vec::new(),
            checkpoint: start(),
            rows: Vec::new(),
        };
        world.crash_source();
        [Event::Capture, Event::Seal, Event::Send, Event::Sync, Event::Apply, Event::Fault]
            .into_iter()
            .for_each(|event| world.plan(1, event));
        world
    }

    fn plan(&mut self, delay: u64, event: Event) {
        self.planned += 1;
        self.events.insert((self.now + delay, self.planned), event);
    }

    fn step(&mut self) {
        let ((now, _), event) = self.events.pop_first().expect("every stage plans its next turn");
        self.now = now;
        let (act, longest_rest): (fn(&mut Self), u64) = match event {
            Event::Capture => (Self::capture, 6),
            Event::Seal => (|world| world.source.durable = world.source.batches.len(), 150),
            Event::Send => (Self::send, 12),
            Event::Sync => (Self::sync, 40),
            Event::Apply => (Self::apply, 16),
            Event::Fault => (Self::fault, 90),
            Event::Batch(stream, batch) if stream == self.stream => return self.collect(batch),
            Event::Ack(stream, ack) if stream == self.stream => return self.acknowledged(&ack),
            Event::Batch(..) | Event::Ack(..) => return,
        };
        act(self);
        let rest = self.random.u64(1..longest_rest);
        self.plan(rest, event);
    }

    fn fault(&mut self) {
        match self.random.u8(..4) {
            _ if self.now > CALM => {}
            0 => self.crash_source(),
            1 => self.crash_target(false),
            2 => self.crash_target(true),
            _ => self.reconnect(),
        }
    }

    /// Capture reads again from as far back as the source may have kept, and cuts differently.
    fn crash_source(&mut self) {
        self.source.cut_power(&mut self.random);
        let (head, released) = (self.source.end().reached, self.source.standing(self.source.durable).reached);
        let from = self.random.u64(transactions_before(released.position())..=transactions_before(head.position()));
        self.cutter = cutter(head, self.random.u64(..), self.source.batches.len() as u64, self.random.usize(50..250));
        self.cutter.start(position(10 * from)).expect("it is not ahead");
        self.reading = (from + 1, 0);
        self.reconnect();
    }

    fn crash_target(&mut self, loses_disk: bool) {
        self.target.cut_power(&mut self.random);
        if loses_disk || self.target.end().reached.position() < self.checkpoint.position() {
            self.target = Trail::at(self.checkpoint.clone());
        }
        self.next_to_apply = self.target.resume(&Standing::at(self.checkpoint.clone()));
        self.reconnect();
    }

    fn reconnect(&mut self) {
        self.target.durable = self.target.batches.len();
        self.next_to_send = self.source.resume(&self.target.end());
        assert!(self.next_to_send >= self.source.purged, "the source purged what the target lacks");
        (self.stream, self.received) = (self.stream + 1, 0);
        (self.window, self.latency) = (Window::new(self.random.usize(1..1000)), self.random.u64(1..25));
    }

    fn capture(&mut self) {
        let (transaction, done) = self.reading;
        if transaction <= TRANSACTIONS {
            if done == 0 {
                self.cutter
                    .at(position(10 * transaction - 1).as_str(), transaction as i64, Path::default())
                    .expect("the log continues");
            }
            self.reading.1 += 1;
            if let Some(row) = rows_of(transaction).nth(done) {
                let table = self.cutter.describe(table("t", 1));
                put(&mut self.cutter, table, Action::Insert, &[&[Cell::Integer(row)]]);
            } else {
                self.cutter.commit(position(10 * transaction).as_str()).expect("the log continues");
                self.reading = (transaction + 1, 0);
            }
        }
        if self.random.u8(..8) == 0 {
            self.cutter.cut_progress().expect("the batch is small");
        }
        self.source.batches.extend(self.cutter.take_ready());
    }

    fn send(&mut self) {
        if let Some(batch) = self.source.batches.get(self.next_to_send).filter(|_| self.window.is_open()).cloned() {
            self.window.sent(batch.bytes().len(), batch.header().end.clone());
            self.next_to_send += 1;
            self.plan(self.latency, Event::Batch(self.stream, batch));
        }
    }

    fn collect(&mut self, batch: Batch) {
        self.target.end().accept(batch.header()).expect("the pump leaves no gap");
        self.target.batches.push(batch);
        self.received += 1;
    }

    fn sync(&mut self) {
        self.target.durable = self.target.batches.len();
        self.plan(
            self.latency,
            Event::Ack(self.stream, Ack { durable: self.received, applied: self.checkpoint.position().clone() }),
        );
    }

    fn acknowledged(&mut self, ack: &Ack) {
        if let Some(durable) = self.window.handle(ack).expect("it was sent") {
            assert!(
                durable.position <= *self.target.standing(self.target.durable).reached.position(),
                "acknowledged too soon"
            );
        }
        // A purge stops at a boundary that is both applied and sealed.
        let sealed = self.source.standing(self.source.durable).reached;
        let spent = Checkpoint { bookmark: sealed.position().min(&ack.applied).clone().into(), ..start() };
        self.source.purged = self.source.purged.max(self.source.resume(&Standing::at(spent)));
    }

    fn apply(&mut self) {
        let Some(batch) = self.target.batches.get(self.next_to_apply) else { return };
        self.next_to_apply += 1;
        if batch.header().part == 0 {
            (self.gate, self.uncommitted) = (Gate::new(self.checkpoint.bookmark.clone()), Vec::new());
            self.gate.enter(&batch.header().after).expect("there is no gap");
        }
        let (contents, mut is_new) = (batch.unpack(self.decompressor).expect("it is whole"), false);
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
            self.checkpoint.bookmark = self.gate.passed().clone();
            self.rows.append(&mut self.uncommitted);
            let expected = (1..=transactions_before(self.checkpoint.position())).flat_map(rows_of);
            assert!(
                self.rows.iter().copied().eq(expected),
                "the target has {:?} at {}",
                self.rows,
                self.checkpoint.position()
            );
        }
    }
}

#[test]
fn every_transaction_is_applied_once_whole_and_in_order() {
    let setting = |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, schedules) = (setting("SIMULATION_SEED", 0), setting("SIMULATION_SCHEDULES", 2000));
    let (started, mut decompressor) = (std::time::Instant::now(), Decompressor::default());
    for seed in first..first + schedules {
        let play = std::panic::AssertUnwindSafe(|| {
            let mut world = World::new(seed, &mut decompressor);
            while transactions_before(world.checkpoint.position()) < TRANSACTIONS {
                assert!(world.now < DEADLINE, "the target never catches up");
                world.step();
            }
        });
        assert!(std::panic::catch_unwind(play).is_ok(), "to play this schedule again, set SIMULATION_SEED={seed}");
    }
    println!("{:.0} schedules a second", schedules as f64 / started.elapsed().as_secs_f64());
}
