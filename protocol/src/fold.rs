//! Folds a run of changes into a few set-wise steps that leave the same rows.
//!
//! The steps of one table are deletes, then updates, then inserts, so a key or a unique value that is
//! freed and taken again is free in time. Tables are independent of each other, because targets suspend
//! foreign keys and triggers. What cannot be folded is a barrier: it keeps its place as a step of its own.
//! A unique value that passes between two updated rows can still clash; the applier then replays in order.

use crate::record::Change;
use crate::row::{Row, RowBuf};
use foldhash::HashMap;
use std::borrow::Cow;
use std::collections::hash_map::Entry;

/// A target's handle on one of its tables.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Slot(pub usize);

/// How far a table's changes may be folded.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Folding {
    /// Rows are told apart by these columns, ascending.
    ByKey(Vec<usize>),
    /// Rows are told apart by all their values, and may repeat.
    Multiset,
    /// Only runs of inserts are gathered.
    Inserts,
    Never,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SetAction {
    Delete,
    Update,
    Insert,
}

impl SetAction {
    pub fn name(self) -> &'static str {
        match self {
            SetAction::Delete => "delete",
            SetAction::Update => "update",
            SetAction::Insert => "insert",
        }
    }

    pub fn of(change: Change<'_>) -> Self {
        match change {
            Change::Insert { .. } => SetAction::Insert,
            Change::Update { .. } => SetAction::Update,
            Change::Delete { .. } => SetAction::Delete,
        }
    }

    /// The same work, for one row of the set.
    #[inline]
    pub fn on(self, row: Row<'_>) -> Change<'_> {
        match self {
            SetAction::Delete => Change::Delete { old: row },
            SetAction::Update => Change::Update { old: None, new: row },
            SetAction::Insert => Change::Insert { new: row },
        }
    }
}

/// Each row of a step must affect exactly one row of the target.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Step<'a> {
    Row {
        table: Slot,
        change: Change<'a>,
    },
    /// No key appears twice in a set, but a row of a table with no key may.
    Set {
        table: Slot,
        action: SetAction,
        rows: Vec<RowBuf<'a>>,
    },
    Truncate {
        tables: Vec<Slot>,
    },
}

/// The net effect on one key.
struct Net<'a> {
    /// The row that was there before is deleted.
    deleted: Option<Row<'a>>,
    /// The row that is there afterwards, and how it gets there.
    written: Option<(SetAction, RowBuf<'a>)>,
}

impl<'a> Net<'a> {
    #[inline]
    fn first(change: Change<'a>) -> Self {
        match change {
            Change::Insert { new } => Net { deleted: None, written: Some((SetAction::Insert, new.into())) },
            Change::Update { new, .. } => Net { deleted: None, written: Some((SetAction::Update, new.into())) },
            Change::Delete { old } => Net { deleted: Some(old), written: None },
        }
    }

    /// Returns false for a change that cannot follow, which the target must see in order to refuse it.
    #[inline]
    fn then(&mut self, change: Change<'a>) -> bool {
        match (change, &mut self.written) {
            (Change::Insert { new }, None) => self.written = Some((SetAction::Insert, new.into())),
            (Change::Update { new, .. }, Some((_, row))) => *row = new.over(row.row()),
            (Change::Delete { old }, Some((action, _))) => {
                if *action == SetAction::Update {
                    self.deleted = Some(old);
                }
                self.written = None;
            }
            _ => return false,
        }
        true
    }
}

#[derive(Default)]
struct Pending<'a> {
    /// Indexes into `nets`, which keeps what is hashed and sorted small.
    by_key: HashMap<Cow<'a, [u8]>, usize>,
    nets: Vec<Net<'a>>,
    /// While a keyed table has had only inserts, each above the last, they need no map.
    ascending: Vec<Row<'a>>,
    highest: Cow<'a, [u8]>,
    added: Vec<RowBuf<'a>>,
    removed: Vec<Row<'a>>,
}

impl<'a> Pending<'a> {
    /// Returns false if `change` is a barrier.
    #[inline]
    fn absorb(&mut self, folding: &Folding, change: Change<'a>) -> bool {
        match (folding, change) {
            (Folding::ByKey(columns), _) => {
                let Some(key) = change.subject().key(columns) else { return false };
                if let Change::Update { old: Some(_), new } = change
                    && new.key(columns).as_ref() != Some(&key)
                {
                    return false;
                }
                if let Change::Insert { new } = change
                    && self.by_key.is_empty()
                    && key > self.highest
                {
                    self.ascending.push(new);
                    self.highest = key;
                    return true;
                }
                if !self.ascending.is_empty() {
                    self.by_key
                        .extend(self.ascending.iter().zip(0..).filter_map(|(new, nth)| Some((new.key(columns)?, nth))));
                    self.nets = std::mem::take(&mut self.ascending)
                        .into_iter()
                        .map(|new| Net::first(Change::Insert { new }))
                        .collect();
                }
                match self.by_key.entry(key) {
                    Entry::Occupied(nth) => return self.nets[*nth.get()].then(change),
                    Entry::Vacant(unseen) => unseen.insert(self.nets.len()),
                };
                self.nets.push(Net::first(change));
            }
            (Folding::Multiset | Folding::Inserts, Change::Insert { new }) => self.added.push(new.into()),
            (Folding::Multiset, Change::Delete { old }) if old.is_complete() => self.removed.push(old),
            (Folding::Multiset, Change::Update { old: Some(old), new }) if old.is_complete() => {
                self.removed.push(old);
                self.added.push(new.over(old));
            }
            _ => return false,
        }
        true
    }

    fn flush(&mut self, table: Slot, steps: &mut Vec<Step<'a>>) {
        let Pending { by_key, mut nets, ascending, added: mut inserts, removed, .. } = std::mem::take(self);
        inserts.extend(ascending.into_iter().map(RowBuf::from));
        let (mut deletes, mut updates) = (cancel(removed, &mut inserts), Vec::new());
        let mut order: Vec<_> = by_key.iter().map(|(key, nth)| (sort_prefix(key), key, *nth)).collect();
        // Key order walks the target's index from one end to the other.
        order.sort_unstable();
        for (_, _, nth) in order {
            let net = &mut nets[nth];
            deletes.extend(net.deleted.map(RowBuf::from));
            match net.written.take() {
                Some((SetAction::Update, row)) => updates.push(row),
                Some((_, row)) => inserts.push(row),
                None => {}
            }
        }
        let sets = [(SetAction::Delete, deletes), (SetAction::Update, updates), (SetAction::Insert, inserts)];
        let filled = sets.into_iter().filter(|(_, rows)| !rows.is_empty());
        steps.extend(filled.map(|(action, rows)| Step::Set { table, action, rows }));
    }
}

/// Lets most comparisons finish without following a pointer.
#[inline]
fn sort_prefix(key: &[u8]) -> u64 {
    let (mut prefix, length) = ([0; 8], key.len().min(8));
    prefix[..length].copy_from_slice(&key[..length]);
    u64::from_be_bytes(prefix)
}

/// Strikes out each row that is both removed and added, and returns the removals that are left.
fn cancel<'a>(removed: Vec<Row<'a>>, added: &mut Vec<RowBuf<'a>>) -> Vec<RowBuf<'a>> {
    if removed.is_empty() {
        return Vec::new();
    }
    let mut unmatched: HashMap<&[u8], usize> = HashMap::default();
    removed.iter().for_each(|row| *unmatched.entry(row.packed()).or_default() += 1);
    let mut claim = |row: Row<'_>| unmatched.get_mut(row.packed()).filter(|left| **left > 0).map(|left| *left -= 1);
    added.retain(|row| claim(row.row()).is_none());
    removed.into_iter().filter(|row| claim(*row).is_some()).map(RowBuf::from).collect()
}

#[derive(Default)]
pub struct Fold<'a> {
    pending: Vec<Pending<'a>>,
    steps: Vec<Step<'a>>,
}

impl<'a> Fold<'a> {
    #[inline]
    pub fn push(&mut self, table: Slot, folding: &Folding, change: Change<'a>) {
        if self.pending.len() <= table.0 {
            self.pending.resize_with(table.0 + 1, Pending::default);
        }
        let pending = &mut self.pending[table.0];
        if !pending.absorb(folding, change) {
            pending.flush(table, &mut self.steps);
            self.steps.push(Step::Row { table, change });
        }
    }

    pub fn truncate(&mut self, tables: Vec<Slot>) {
        for &table in &tables {
            if let Some(pending) = self.pending.get_mut(table.0) {
                pending.flush(table, &mut self.steps);
            }
        }
        self.steps.push(Step::Truncate { tables });
    }

    pub fn finish(mut self) -> Vec<Step<'a>> {
        for (table, pending) in self.pending.iter_mut().enumerate() {
            pending.flush(Slot(table), &mut self.steps);
        }
        self.steps
    }
}
