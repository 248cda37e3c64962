//! What a peer does with one incoming write, given what it holds under that key.

use super::version::{Version, Versioned};
use crate::fault::{Fault, Recovery};
use crate::fold::SetAction;
use crate::record::Change;
use crate::row::{Cell, Row, RowBuf};
use bigdecimal::BigDecimal;

/// One change to one key, with its whole row.
#[derive(Debug, Clone)]
pub struct Write<'a> {
    pub action: SetAction,
    /// For a delete, the row that was deleted.
    pub row: RowBuf<'a>,
    before: Option<Row<'a>>,
    pub versioned: Versioned<'a>,
}

fn unversioned() -> Fault {
    Fault::new(Recovery::Resync, "a peer changed a row without giving it a version")
        .cause("Trailgate's triggers on the table were off, or the table's replica identity was changed")
}

impl<'a> Write<'a> {
    /// A change of key has two versions with a semicolon between, and becomes a delete and an insert.
    #[inline]
    pub fn split(change: Change<'a>, versions: &'a str) -> Result<(Option<Self>, Self), Fault> {
        let write = |action: SetAction, row: RowBuf<'a>, before: Option<Row<'a>>, text: &'a str| {
            let is_whole = action == SetAction::Delete || row.row().is_complete();
            let versioned = Versioned::parse(text).filter(|_| is_whole).ok_or_else(unversioned)?;
            Ok::<_, Fault>(Write { action, row, before, versioned })
        };
        Ok(match (change, versions.split_once(';')) {
            (Change::Insert { new }, _) => (None, write(SetAction::Insert, new.into(), None, versions)?),
            (Change::Delete { old }, _) => (None, write(SetAction::Delete, old.into(), None, versions)?),
            (Change::Update { old, new }, None) => {
                (None, write(SetAction::Update, old.map_or(new.into(), |old| new.over(old)), old, versions)?)
            }
            (Change::Update { old: Some(old), new }, Some((gone, come))) => (
                Some(write(SetAction::Delete, old.into(), None, gone)?),
                write(SetAction::Insert, new.over(old), None, come)?,
            ),
            (Change::Update { old: None, .. }, Some(_)) => return Err(unversioned()),
        })
    }

    /// What this adds to each of the `delta` columns.
    fn additions(&self, delta: &[usize]) -> Result<Vec<BigDecimal>, Fault> {
        let values = |row: Row<'_>| delta.iter().map(|&column| number(row.cells().nth(column))).collect();
        let before: Vec<BigDecimal> = match (self.action, self.before) {
            (SetAction::Delete, _) => return Ok(Vec::new()),
            (SetAction::Insert, _) => totals(self.versioned.totals, delta.len())?,
            (SetAction::Update, before) => before.map_or_else(|| Err(unversioned()), values)?,
        };
        let after: Vec<BigDecimal> = values(self.row.row())?;
        Ok(after.into_iter().zip(before).map(|(after, before)| after - before).collect())
    }
}

fn number(cell: Option<Cell<'_>>) -> Result<BigDecimal, Fault> {
    // An exponent could make a number of any length.
    let is_plain = |text: &[u8]| text.iter().all(|byte| byte.is_ascii_digit() || b"-.".contains(byte));
    let parsed = match cell {
        Some(Cell::Integer(value)) => Some(value.into()),
        Some(Cell::Text(text)) if is_plain(text) => BigDecimal::parse_bytes(text, 10),
        _ => None,
    };
    parsed.ok_or_else(|| {
        Fault::new(Recovery::Resync, "a delta column holds a value that cannot be added exactly")
            .cause(format!("{} is not an exact number", cell.unwrap_or(Cell::Absent)))
            .remedy("correct the value on the peer that has it")
    })
}

fn totals(text: &str, count: usize) -> Result<Vec<BigDecimal>, Fault> {
    let mut given = text.split(',').filter(|total| !total.is_empty());
    (0..count).map(|_| number(Some(given.next().map_or(Cell::Integer(0), |t| Cell::Text(t.as_bytes()))))).collect()
}

/// GoldenGate's names: what came, and whether the row was there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConflictKind {
    InsertExists,
    UpdateExists,
    UpdateMissing,
    DeleteExists,
    DeleteMissing,
}

impl ConflictKind {
    pub fn name(self) -> &'static str {
        ["insert-exists", "update-exists", "update-missing", "delete-exists", "delete-missing"][self as usize]
    }
}

/// Two writes of which neither knew the other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Conflict<'a> {
    pub kind: ConflictKind,
    pub local: Version<'a>,
    pub incoming: Version<'a>,
}

impl<'a> Conflict<'a> {
    pub fn winner(&self) -> &'a str {
        self.local.max(self.incoming).origin
    }
}

/// What happens to the row.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect<'a> {
    Nothing,
    /// An update leaves out the columns that keep their values.
    Write(SetAction, RowBuf<'a>),
}

#[derive(Debug)]
pub struct Resolution<'a> {
    pub effect: Effect<'a>,
    pub conflict: Option<Conflict<'a>>,
}

/// What a peer holds under one key.
#[derive(Debug, Clone, Default)]
pub struct Held<'a> {
    pub versioned: Option<Versioned<'a>>,
    pub exists: bool,
    /// The delta columns' values, or what they were when the row was deleted.
    pub totals: String,
    /// The version is an incoming one, or the totals have moved, so the version table must be written.
    pub is_dirty: bool,
}

impl<'a> Held<'a> {
    fn conflict(&self, write: &Write<'a>, wins: bool) -> Option<Conflict<'a>> {
        let (local, incoming) = (self.versioned?, write.versioned);
        let (higher, lower) = if wins { (incoming, local) } else { (local, incoming) };
        let kind = match (write.action, self.exists) {
            _ if higher.descends_from(&lower.version) => return None,
            // The writer may have purged this very tombstone, and no row is lost in any case.
            (SetAction::Insert, false) if wins => return None,
            (SetAction::Insert, _) => ConflictKind::InsertExists,
            (SetAction::Update, true) => ConflictKind::UpdateExists,
            (SetAction::Update, false) => ConflictKind::UpdateMissing,
            (SetAction::Delete, true) => ConflictKind::DeleteExists,
            (SetAction::Delete, false) => ConflictKind::DeleteMissing,
        };
        Some(Conflict { kind, local: local.version, incoming: incoming.version })
    }

    /// Returns whether anything was added.
    fn add(&mut self, write: &Write<'_>, delta: &[usize]) -> Result<bool, Fault> {
        let additions = write.additions(delta)?;
        let mut sums = totals(&self.totals, delta.len())?;
        sums.iter_mut().zip(&additions).for_each(|(sum, addition)| *sum += addition);
        self.totals = sums.iter().map(BigDecimal::to_plain_string).collect::<Vec<_>>().join(",");
        Ok(additions.iter().any(|addition| *addition != 0))
    }

    /// `row` with the totals in its `delta` columns, and only those others that `keeps` accepts.
    fn totalled(&self, row: Row<'_>, delta: &[usize], keeps: impl Fn(usize) -> bool) -> RowBuf<'a> {
        let total = |column: usize| self.totals.split(',').nth(delta.iter().position(|&at| at == column)?);
        let cells = row.cells().enumerate().map(|(column, cell)| match total(column) {
            Some(total) => Cell::Text(total.as_bytes()),
            None if keeps(column) => cell,
            None => Cell::Absent,
        });
        cells.collect()
    }

    /// Takes in a write from another peer. `key` and `delta` are columns of its row.
    ///
    /// A version that equals the one held wins too: a statement whose own triggers changed its row again
    /// shares the version of that later change, which comes after it.
    #[inline]
    pub fn receive(&mut self, write: &Write<'a>, key: &[usize], delta: &[usize]) -> Result<Resolution<'a>, Fault> {
        let wins = self.versioned.is_none_or(|local| write.versioned.version >= local.version);
        let conflict = self.conflict(write, wins);
        let is_generated = [Some(write.versioned), self.versioned].iter().flatten().any(Versioned::is_generated);
        if is_generated && self.exists && write.action == SetAction::Insert && conflict.is_some() {
            return Err(Fault::definite("two peers gave one key to different rows")
                .cause("a database generated it, and cannot be made to avoid the other's keys")
                .remedy("on both peers, give the row a new key of its own; and have the application choose its keys"));
        }
        let has_added = !delta.is_empty() && self.add(write, delta)?;
        let existed = self.exists;
        if wins {
            (self.versioned, self.exists) = (Some(write.versioned), write.action != SetAction::Delete);
        }
        self.is_dirty |= wins || has_added;
        let whole =
            || if delta.is_empty() { write.row.clone() } else { self.totalled(write.row.row(), delta, |_| true) };
        let effect = match (existed, self.exists) {
            (false, true) => Effect::Write(SetAction::Insert, whole()),
            (true, false) => Effect::Write(SetAction::Delete, write.row.clone()),
            (true, true) if wins => Effect::Write(SetAction::Update, whole()),
            (true, true) if has_added => {
                Effect::Write(SetAction::Update, self.totalled(write.row.row(), delta, |column| key.contains(&column)))
            }
            _ => Effect::Nothing,
        };
        Ok(Resolution { effect, conflict })
    }
}
