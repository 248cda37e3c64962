//! Does on the target what a source's foreign keys did to child rows without logging it.
//!
//! The children are found in the target, which at that point holds what the source held. Their values
//! stay in the target's own form from being read to being written.

use super::tables::Tables;
use trailgate_databases::Target;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::fold::{SetAction, Slot, Step};
use trailgate_protocol::record::Change;
use trailgate_protocol::row::{Cell, Row, RowBuf};
use trailgate_protocol::schema::{Cascade, Reaction, Table};

/// Parents that are looked for, or children that are held, at once.
pub(super) const STRIDE: usize = 500;
/// No source cascades further. Rows that only the target has could.
const MAX_DEPTH: usize = 32;
const MAX_STRAYS: usize = 1000;

#[derive(Clone)]
pub(super) struct Link {
    pub child: usize,
    columns: Vec<usize>,
    parent_columns: Vec<usize>,
    /// As [`Cascade::loose`].
    loose: Vec<(usize, bool)>,
    on_delete: Option<Reaction>,
    on_update: Option<Reaction>,
}

fn cell<'r>(row: Row<'r>, column: usize) -> Cell<'r> {
    row.cells().nth(column).unwrap_or(Cell::Absent)
}

/// `None` where collations differ from each other: over accents and the like, and over trailing spaces.
fn are_alike(a: &str, b: &str, ignores_case: bool) -> Option<bool> {
    let is_same = |a: &str, b: &str| a == b || (ignores_case && a.eq_ignore_ascii_case(b));
    let is_plain = [a, b].iter().all(|text| text.bytes().all(|byte| (b' '..=b'~').contains(&byte)));
    if is_same(a, b) { Some(true) } else { (is_plain && !is_same(a.trim_end(), b.trim_end())).then_some(false) }
}

impl Link {
    pub fn new(cascade: &Cascade, child: usize, child_table: &Table, parent: &Table) -> Self {
        let place =
            |table: &Table, name: &str| table.columns.iter().position(|column| column.name.eq_ignore_ascii_case(name));
        let places =
            cascade.columns.iter().filter_map(|(own, theirs)| place(child_table, own).zip(place(parent, theirs)));
        let (columns, parent_columns) = places.unzip();
        let loose = cascade
            .loose
            .iter()
            .filter_map(|(name, ignores_case)| Some((place(child_table, name)?, *ignores_case)))
            .collect();
        Self { child, columns, parent_columns, loose, on_delete: cascade.on_delete, on_update: cascade.on_update }
    }

    pub fn refers_to(&self, key: &[usize]) -> bool {
        self.loose.is_empty()
            && self.parent_columns.len() == key.len()
            && key.iter().all(|column| self.parent_columns.contains(column))
    }

    /// Whether `change`, to a parent with this `key`, may reach children.
    pub fn may_follow(&self, change: Change<'_>, key: &[usize]) -> bool {
        let Change::Update { old, new } = change else {
            return matches!(change, Change::Delete { .. }) && self.on_delete.is_some();
        };
        let may_differ = |&column: &usize| match (old, cell(new, column)) {
            (_, Cell::Absent) => false,
            (Some(old), new) => !new.is(cell(old, column)),
            (None, _) => !key.contains(&column),
        };
        self.on_update.is_some() && self.parent_columns.iter().any(may_differ)
    }

    /// `child`, referring to `parent`.
    fn refer(&self, child: &[Cell<'_>], parent: Row<'_>) -> RowBuf<'static> {
        let referred = |column: usize| {
            self.columns.iter().position(|own| *own == column).map(|nth| cell(parent, self.parent_columns[nth]))
        };
        child.iter().enumerate().map(|(column, own)| referred(column).unwrap_or(*own)).collect()
    }
}

/// Changes to one parent table: any number of deletes, or one update.
pub(super) struct Origin<'a> {
    pub table: usize,
    pub slot: Slot,
    pub at: &'a str,
    pub changes: Vec<Change<'a>>,
}

pub(super) struct Cascader<'s> {
    pub tables: &'s mut Tables,
    pub target: &'s mut dyn Target,
    pub at: &'s str,
    /// The column that holds the source's name, which a cascade never clears, is the last.
    pub has_source_column: bool,
}

impl Cascader<'_> {
    /// Writes the changes, and all that follows from them.
    pub fn apply(&mut self, origin: &Origin<'_>) -> Result<(), Fault> {
        let (key, wanted) = (self.tables.known[origin.table].table.key.clone(), self.wanted(origin.table, &[]));
        let subjects: Vec<Row<'_>> = origin.changes.iter().map(|change| change.subject()).collect();
        let before = self.target.matching(origin.slot, &key, &subjects, &wanted, STRIDE)?;
        let after = match origin.changes[..] {
            [change @ Change::Update { old, new }] => {
                self.write(&[Step::Row { table: origin.slot, change }])?;
                self.target.matching(origin.slot, &key, &[new.over(old.unwrap_or(new)).row()], &wanted, 1)?.pop()
            }
            _ => {
                let rows = subjects.into_iter().map(RowBuf::from).collect();
                self.write(&[Step::Set { table: origin.slot, action: SetAction::Delete, rows }]).map(|()| None)?
            }
        };
        self.follow(origin.table, &before, after.as_ref().map(RowBuf::row), 0)
    }

    fn write(&mut self, steps: &[Step<'_>]) -> Result<(), Fault> {
        self.target.write(steps).map_err(|failure| failure.fault)
    }

    /// The columns that identify a row, those that its children refer to, and `more`.
    fn wanted(&self, table: usize, more: &[usize]) -> Vec<usize> {
        let known = &self.tables.known[table];
        let is_wanted = |column: &usize| {
            known.table.key.is_empty()
                || known.table.key.contains(column)
                || more.contains(column)
                || known.links.iter().any(|link| link.parent_columns.contains(column))
        };
        (0..known.table.columns.len()).filter(is_wanted).collect()
    }

    /// `parents` were deleted, or the one of them became `after`.
    fn follow(
        &mut self,
        table: usize,
        parents: &[RowBuf<'_>],
        after: Option<Row<'_>>,
        depth: usize,
    ) -> Result<(), Fault> {
        if depth > MAX_DEPTH {
            return Err(Fault::definite("a cascade goes deeper on the target than it can have on the source")
                .table(&self.tables.known[table].table.name)
                .remedy("copy the table again with `trailgate resync`"));
        }
        for link in self.tables.known[table].links.clone() {
            let reaction = if after.is_some() { link.on_update } else { link.on_delete };
            let Some(reaction) = reaction.filter(|_| self.at > self.tables.known[link.child].loaded_at.as_str()) else {
                continue;
            };
            let is_left = |parent: &Row<'_>| {
                after.is_none_or(|after| {
                    link.parent_columns.iter().any(|&column| !cell(after, column).is(cell(*parent, column)))
                })
            };
            let blank = vec![Cell::Absent; self.tables.known[link.child].table.columns.len()];
            let probes: Vec<RowBuf<'_>> =
                parents.iter().map(RowBuf::row).filter(is_left).map(|parent| link.refer(&blank, parent)).collect();
            while self.react(&link, reaction, &probes, after, depth)? {}
            for probes in self.respelt(table, &link, &probes)?.chunks(STRIDE) {
                while self.react(&link, reaction, probes, after, depth)? {}
            }
        }
        Ok(())
    }

    /// The source's collation may let a child spell a key otherwise than its parent, where the target's does
    /// not. Such children refer to nothing here. Returns `probes` as any of them spell it.
    fn respelt(&mut self, parent: usize, link: &Link, probes: &[RowBuf<'_>]) -> Result<Vec<RowBuf<'static>>, Fault> {
        if link.loose.is_empty() || probes.is_empty() {
            return Ok(Vec::new());
        }
        let slots =
            [self.tables.known[link.child].own_form(self.target)?, self.tables.known[parent].own_form(self.target)?];
        let pairs: Vec<_> = link.columns.iter().copied().zip(link.parent_columns.iter().copied()).collect();
        let shown: Vec<usize> = link.loose.iter().map(|(column, _)| *column).collect();
        let (strays, mut respelt) = (self.target.strays(slots, &pairs, &shown, MAX_STRAYS)?, Vec::new());
        let mut is_in_doubt = strays.len() == MAX_STRAYS;
        for (stray, probe) in strays.iter().flat_map(|stray| probes.iter().map(move |probe| (stray, probe))) {
            let (mut cells, mut verdicts) = (probe.row().cells().collect::<Vec<_>>(), Vec::new());
            for (spelling, &(column, ignores_case)) in stray.iter().flatten().zip(&link.loose) {
                let own = std::mem::replace(&mut cells[column], Cell::Text(spelling.as_bytes()))
                    .to_text()
                    .unwrap_or_default();
                verdicts.push(are_alike(&own, spelling, ignores_case));
            }
            if !verdicts.contains(&Some(false)) {
                is_in_doubt |= verdicts.contains(&None);
                respelt.push(cells.into_iter().collect());
            }
        }
        if is_in_doubt {
            return Err(Fault::new(
                Recovery::Resync,
                "only the source's collation can tell which rows a cascade reached",
            )
            .table(&self.tables.known[link.child].table.name)
            .cause("some of its rows do not spell their parent's key exactly")
            .remedy("spell those keys on the source as their parents do"));
        }
        Ok(respelt)
    }

    /// Deals with some of the children. Returns whether there may be more.
    fn react(
        &mut self,
        link: &Link,
        reaction: Reaction,
        probes: &[RowBuf<'_>],
        after: Option<Row<'_>>,
        depth: usize,
    ) -> Result<bool, Fault> {
        let (table, wanted) =
            (self.tables.known[link.child].own_form(self.target)?, self.wanted(link.child, &link.columns));
        let probes: Vec<Row<'_>> = probes.iter().map(RowBuf::row).collect();
        let children = if probes.is_empty() {
            Vec::new()
        } else {
            self.target.matching(table, &link.columns, &probes, &wanted, STRIDE)?
        };
        if children.is_empty() {
            return Ok(false);
        }
        let is_full = children.len() == STRIDE;
        if (reaction, after) == (Reaction::Follow, None) {
            self.write(&[Step::Set { table, action: SetAction::Delete, rows: children.clone() }])?;
            return self.follow(link.child, &children, None, depth + 1).map(|()| is_full);
        }
        let cleared = &link.columns[..link.columns.len() - usize::from(self.has_source_column)];
        let changed = |child: &RowBuf<'_>| match after.filter(|_| reaction == Reaction::Follow) {
            Some(parent) => link.refer(&child.row().cells().collect::<Vec<_>>(), parent),
            None => child
                .row()
                .cells()
                .enumerate()
                .map(|(column, cell)| if cleared.contains(&column) { Cell::Null } else { cell })
                .collect(),
        };
        // Where the target takes the new value for the old, the same rows are found again.
        let moves: Vec<_> = children.iter().map(|old| (old, changed(old))).filter(|(old, new)| *old != new).collect();
        let steps = moves
            .iter()
            .map(|(old, new)| Step::Row { table, change: Change::Update { old: Some(old.row()), new: new.row() } });
        self.write(&steps.collect::<Vec<_>>())?;
        for (old, new) in &moves {
            self.follow(link.child, std::slice::from_ref(old), Some(new.row()), depth + 1)?;
        }
        Ok(is_full && !moves.is_empty())
    }
}
