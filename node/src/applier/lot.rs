//! The changes that a route has parked, and the rows that they hold back.

use super::sieve::Entry;
use super::tables::Known;
use crate::clock;
use foldhash::{HashMap, HashSet};
use ring::digest::{SHA256, digest};
use trailgate_databases::{KEPT_VALUE_BYTES, Stowed, Target, WriteFault};
use trailgate_protocol::fault::{Fault, printable};
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::parked::{Held, Parked};
use trailgate_protocol::record::{Change, Record, name_row, show_row};
use trailgate_protocol::row::{Cell, Row};
use trailgate_protocol::schema::{Table, TableName};

/// For each route, since the rows that they hold back are kept in memory.
const MAX_PARKED: u64 = 100_000;
const STOWED_AT_ONCE: usize = 500;

pub(super) type RowId = [u8; 16];

/// What a change has besides its rows.
pub(super) struct Note<'a> {
    pub position: &'a str,
    pub unix_micros: i64,
    /// Why its row could not be made, if so.
    pub unmapped: Option<&'a str>,
    /// If it has been parked before.
    pub id: Option<i64>,
}

pub(super) struct Refusal<'e> {
    pub entry: &'e Entry<'e>,
    pub state: Held,
    pub fault: Option<Fault>,
}

/// What is parked, as the target's open transaction has it.
#[derive(Default)]
pub(super) struct Ground {
    pub count: u64,
    /// It differs from what the target has committed.
    pub is_changed: bool,
    last_id: i64,
    /// By the table's id.
    held: HashMap<String, HashSet<RowId>>,
}

fn id_of(bytes: &[u8]) -> RowId {
    let digest = digest(&SHA256, bytes);
    std::array::from_fn(|nth| digest.as_ref()[nth])
}

pub fn table_id(table: &TableName) -> String {
    hex::encode(id_of(format!("{}\0{}", table.schema, table.name).as_bytes()))
}

/// Of the row before the change, and after it if that is another. A row with no key is known by all of its values.
pub(super) fn row_ids(table: &Table, change: Change<'_>) -> Vec<RowId> {
    let id = |row: Row<'_>| match table.key.is_empty() {
        true => row.is_complete().then(|| id_of(row.packed())),
        false => row.key(&table.key).map(|key| id_of(&key)),
    };
    let after = if let Change::Update { old: Some(old), new } = change { id(new.over(old).row()) } else { None };
    let mut ids: Vec<RowId> = id(change.subject()).into_iter().chain(after).collect();
    ids.dedup();
    ids
}

/// Values that the change does not carry are left out.
pub(super) fn show_change(table: &Table, change: Change<'_>, most_bytes: usize) -> String {
    let (Change::Insert { new: row } | Change::Update { new: row, .. } | Change::Delete { old: row }) = change;
    let present = table.columns.iter().zip(row.cells()).filter(|(_, cell)| !cell.is_absent());
    let (columns, cells): (_, Vec<Cell<'_>>) = present.map(|(column, cell)| (column.clone(), cell)).unzip();
    show_row(&Table { columns, ..Table::named(table.name.clone()) }, cells.into_iter().map(Cell::to_text), most_bytes)
}

fn stow(Refusal { entry, state, fault }: &Refusal<'_>, id: i64) -> Stowed {
    let (Entry { known, change, note, .. }, mut packed) = (entry, Vec::new());
    note.unmapped.iter().for_each(|why| Record::Unmapped { why }.put(&mut packed));
    Record::Row { table: 0, change: *change }.put(&mut packed);
    let error = fault.as_ref().map(Fault::details).map_or("an earlier change to its row is parked".into(), |facts| {
        let column = facts.column.as_ref().map(|column| format!("column {column}"));
        [Some(facts.what.clone()), column, facts.cause.clone()].into_iter().flatten().collect::<Vec<_>>().join(": ")
    });
    let shown = Parked {
        id,
        state: *state,
        table: printable(&known.table.name.to_string()),
        key: printable(&name_row(&known.table, change.subject())),
        operation: SetAction::of(*change).name().into(),
        position: note.position.into(),
        committed_at: clock::show(note.unix_micros),
        row: show_change(&known.table, *change, KEPT_VALUE_BYTES),
        error: printable(&error),
    };
    let row_ids = row_ids(&known.table, *change).iter().map(hex::encode).collect::<Vec<_>>().join(" ");
    Stowed { shown, table_id: known.id.clone(), row_ids, packed }
}

impl Ground {
    pub fn read(target: &mut dyn Target) -> Result<Self, Fault> {
        let mut ground = Self::default();
        if target.has_parking()? {
            ground.last_id = target.last_parked_id()?;
            for [table, rows] in target.parked_rows()? {
                let ids = rows.split(' ').filter_map(|id| RowId::try_from(hex::decode(id).ok()?).ok());
                ground.held.entry(table).or_default().extend(ids);
                ground.count += 1;
            }
        }
        Ok(ground)
    }

    #[inline]
    pub fn held_in(&self, known: &Known) -> Option<&HashSet<RowId>> {
        self.held.get(&known.id)
    }

    pub fn hold(&mut self, known: &Known, rows: Vec<RowId>) {
        self.is_changed = true;
        self.held.entry(known.id.clone()).or_default().extend(rows);
    }

    /// The table has been emptied, which would have undone all that is parked for it.
    pub fn clear(&mut self, known: &Known, target: &mut dyn Target) -> Result<(), Fault> {
        if self.held.remove(&known.id).is_some() {
            self.is_changed = true;
            self.count = self.count.saturating_sub(target.discard_table(&known.id)?);
        }
        Ok(())
    }

    /// `refusals` are in the order of the log.
    pub fn park(&mut self, refusals: &[Refusal<'_>], target: &mut dyn Target) -> Result<(), WriteFault> {
        if let Some(excess) = refusals.get(MAX_PARKED.saturating_sub(self.count) as usize) {
            let fault =
                Fault::definite(format!("{MAX_PARKED} changes are parked, which is as many as a route may have"))
                    .remedy("mend what `trailgate errors` shows and run `trailgate errors retry`, or discard them");
            return Err(WriteFault { step: excess.entry.index, fault });
        }
        for some in refusals.chunks(STOWED_AT_ONCE) {
            let stowed = some.iter().map(|refusal| {
                self.last_id += 1;
                stow(refusal, refusal.entry.note.id.unwrap_or(self.last_id))
            });
            let stowed: Vec<Stowed> = stowed.collect();
            (self.is_changed, self.count) = (true, self.count + some.len() as u64);
            target.park(&stowed).map_err(|fault| WriteFault { step: some[0].entry.index, fault })?;
        }
        Ok(())
    }
}
