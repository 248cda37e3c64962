//! The ordered and the folded path, given the same random history, leave the tables that a model predicts.

use crate::{database, for_each_engine};
use anyhow::Result;
use std::collections::BTreeMap;
use std::path::Path;
use trailgate_chaos_tests::database::{Database, Engine};
use trailgate_databases::{Cancel, Target, TargetScope};
use trailgate_protocol::fold::{Fold, Folding, Slot, Step};
use trailgate_protocol::record::Change;
use trailgate_protocol::row::{Cell, RowBuf};
use trailgate_protocol::schema::{Column, Kind, Table, TableName};

for_each_engine!(with_mysql: both_paths_give_the_same_tables);

const HISTORIES: u64 = 250;
/// The second has a unique `b`, and the last two have no key.
const NAMES: [&str; 5] = ["plain", "seats", "composite", "keyless", "indexed"];
const KEYS: [&[usize]; 5] = [&[0], &[0], &[0, 2], &[], &[]];
const SCHEMA: &str = "
    CREATE TABLE plain (a integer PRIMARY KEY, b integer, c integer);
    CREATE TABLE seats (a integer PRIMARY KEY, b integer UNIQUE, c integer);
    CREATE TABLE composite (a integer NOT NULL, b integer, c integer NOT NULL, PRIMARY KEY (c, a));
    CREATE TABLE keyless (a integer, b integer, c integer);
    CREATE TABLE indexed (a integer, b integer, c integer); CREATE INDEX by_b ON indexed (b);";

type Values = [Option<i64>; 3];

enum Event {
    Row { table: usize, old: Option<RowBuf<'static>>, new: Option<RowBuf<'static>>, is_insert: bool },
    Truncate(usize),
}

/// The source: it makes only changes that a database with these constraints would accept.
struct Model {
    tables: [Vec<Values>; 5],
    random: fastrand::Rng,
    events: Vec<Event>,
}

fn image(values: Values, keep: impl Fn(usize) -> bool) -> RowBuf<'static> {
    (0..3).map(|at| if keep(at) { values[at].map_or(Cell::Null, Cell::Integer) } else { Cell::Absent }).collect()
}

impl Model {
    fn value(&mut self, table: usize, column: usize) -> Option<i64> {
        let range = if KEYS[table].is_empty() { 4 } else { 60 };
        (KEYS[table].contains(&column) || self.random.u8(..8) > 0).then(|| self.random.i64(-2..range))
    }

    fn clashes(&self, table: usize, values: Values, except: Option<usize>) -> bool {
        let same_key =
            |other: &Values| !KEYS[table].is_empty() && KEYS[table].iter().all(|&at| other[at] == values[at]);
        let same_seat = |other: &Values| table == 1 && values[1].is_some() && other[1] == values[1];
        self.tables[table]
            .iter()
            .enumerate()
            .any(|(at, other)| Some(at) != except && (same_key(other) || same_seat(other)))
    }

    fn update(&mut self, table: usize, row: usize, column: usize, value: Option<i64>) {
        let (old, key) = (self.tables[table][row], KEYS[table]);
        let mut new = old;
        new[column] = value;
        if self.clashes(table, new, Some(row)) {
            return;
        }
        // As in a real log: the old row is whole, or only a key that moved; unchanged values may be left out.
        let is_whole = key.is_empty() || self.random.bool();
        let old_image = (is_whole || key.contains(&column)).then(|| image(old, |at| is_whole || key.contains(&at)));
        let leaves_out = self.random.bool();
        let new_image = image(new, |at| !leaves_out || at == column || key.contains(&at));
        self.tables[table][row] = new;
        self.events.push(Event::Row { table, old: old_image, new: Some(new_image), is_insert: false });
    }

    /// `barriers` is how many changes in a hundred cannot simply be folded.
    fn step(&mut self, barriers: u8) {
        let table = self.random.usize(..NAMES.len());
        let (count, key) = (self.tables[table].len(), KEYS[table]);
        let (row, other) = (self.random.usize(..count.max(1)), self.random.usize(..count.max(1)));
        match (self.random.u8(..100) < barriers, self.random.u8(..10)) {
            _ if count == 0 => self.insert(table),
            (false, 0..4) => self.insert(table),
            (false, 4..8) => {
                let column = if key.contains(&2) { 1 } else { self.random.usize(1..3) };
                let value = self.value(table, column);
                self.update(table, row, column, value);
            }
            (false, _) => {
                let old = image(self.tables[table].swap_remove(row), |at| key.is_empty() || key.contains(&at));
                self.events.push(Event::Row { table, old: Some(old), new: None, is_insert: false });
            }
            (true, 0) => {
                self.tables[table].clear();
                self.events.push(Event::Truncate(table));
            }
            // Two rows swap a unique value, or their keys, by way of a spare one.
            (true, kind) => {
                let column = usize::from(kind > 5);
                let (mine, theirs) = (self.tables[table][row][column], self.tables[table][other][column]);
                [(row, Some(1000)), (other, mine), (row, theirs)]
                    .into_iter()
                    .for_each(|(row, value)| self.update(table, row, column, value));
            }
        }
    }

    fn insert(&mut self, table: usize) {
        let values = [0, 1, 2].map(|column| self.value(table, column));
        if !self.clashes(table, values, None) {
            self.tables[table].push(values);
            self.events.push(Event::Row { table, old: None, new: Some(image(values, |_| true)), is_insert: true });
        }
    }

    fn show(&self, table: usize) -> String {
        let line =
            |values: &Values| values.map(|value| value.map_or("NULL".into(), |value| value.to_string())).join("|");
        let mut lines: Vec<String> = self.tables[table].iter().map(line).collect();
        lines.sort();
        lines.join(" ")
    }
}

struct Applier {
    database: Database,
    target: Box<dyn Target>,
    bound: Vec<(Slot, Folding)>,
}

impl Applier {
    fn new(engine: Engine) -> Result<Self> {
        let database = database(engine, SCHEMA)?;
        let scope = TargetScope { cluster: "test".into(), route: "test".into(), ..TargetScope::default() };
        let mut target =
            trailgate_databases::open(&database.url().into(), Path::new("/"))?.target(&scope, &Cancel::default())?;
        let describe = |(name, key): (&str, &[usize])| Table {
            cascades: Vec::new(),
            lineage: None,
            name: TableName { schema: "any".into(), name: name.into(), in_default_schema: true },
            engine: "model".into(),
            columns: ["a", "b", "c"]
                .map(|name| Column { name: name.into(), kind: Kind::Any, native_type: String::new() })
                .into(),
            key: key.into(),
        };
        let bound = NAMES.into_iter().zip(KEYS).map(|table| target.bind(&describe(table))).collect::<Result<_, _>>()?;
        Ok(Self { database, target, bound })
    }

    fn steps<'a>(&self, events: &'a [Event], is_folded: bool) -> Vec<Step<'a>> {
        let mut fold = Fold::default();
        for event in events {
            match event {
                Event::Truncate(table) => fold.truncate(vec![self.bound[*table].0]),
                Event::Row { table, old, new, is_insert } => {
                    let change = match (old.as_ref().map(RowBuf::row), new.as_ref().map(RowBuf::row)) {
                        (_, Some(new)) if *is_insert => Change::Insert { new },
                        (old, Some(new)) => Change::Update { old, new },
                        (old, None) => Change::Delete { old: old.expect("a delete has an old row") },
                    };
                    let (slot, folding) = &self.bound[*table];
                    fold.push(*slot, if is_folded { folding } else { &Folding::Never }, change);
                }
            }
        }
        fold.finish()
    }

    /// Returns why the target refused, if it did.
    fn apply(&mut self, steps: &[Step<'_>]) -> Result<Option<String>> {
        self.target.begin()?;
        let refusal = self.target.write(steps).err().map(|failure| failure.fault.to_string());
        if refusal.is_some() { self.target.rollback() } else { self.target.commit() }?;
        Ok(refusal)
    }
}

fn both_paths_give_the_same_tables(engine: Engine) -> Result<()> {
    let (mut ordered, mut folded) = (Applier::new(engine)?, Applier::new(engine)?);
    let mut sessions = [ordered.database.session()?, folded.database.session()?];
    let mut model = Model { tables: Default::default(), random: fastrand::Rng::new(), events: Vec::new() };
    let mut seen = BTreeMap::<&str, u64>::new();
    for seed in 0..HISTORIES {
        model.random.seed(seed);
        let barriers = [0, 0, 1, 10][seed as usize % 4];
        (0..model.random.usize(1..300)).for_each(|_| model.step(barriers));
        let events = std::mem::take(&mut model.events);

        let in_order = ordered.steps(&events, false);
        assert_eq!(ordered.apply(&in_order)?, None, "seed {seed}");
        let steps = folded.steps(&events, true);
        *seen.entry("large sets").or_default() +=
            steps.iter().filter(|step| matches!(step, Step::Set { rows, .. } if rows.len() > 8)).count() as u64;
        match folded.apply(&steps)? {
            // The one thing that folding may trip on, and the applier then replays in order.
            Some(refusal) => {
                assert!(
                    refusal.contains("seats")
                        && ["unique", "duplicate"].iter().any(|word| refusal.to_lowercase().contains(word)),
                    "seed {seed}: {refusal}"
                );
                assert_eq!(folded.apply(&in_order)?, None, "seed {seed}");
                *seen.entry("replayed").or_default() += 1;
            }
            None => *seen.entry("folded").or_default() += 1,
        }
        for (session, (table, name)) in NAMES.iter().enumerate().flat_map(|table| [(0, table), (1, table)]) {
            assert_eq!(
                sessions[session].show(&format!("SELECT * FROM {name}"))?,
                model.show(table),
                "seed {seed}, {name}, path {session}"
            );
        }
    }
    assert!(seen["large sets"] > 100 && seen["replayed"] > 5 && seen["folded"] > 100, "{seen:?}");
    Ok(())
}
