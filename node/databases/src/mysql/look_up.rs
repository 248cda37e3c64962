//! What a peer holds under a set of keys.
//!
//! A key's version is read before its row. Should the application write in between, the version's count of
//! writes is then the stale one, which the applier notices.

use super::error::MyResult;
use super::literal::{Stored, encode};
use super::peer::ROW_IS_LOCKED;
use super::shape::Form;
use super::target::MysqlTarget;
use super::write::BoundTable;
use crate::Found;
use crate::sql::join;
use crate::target::unbound_slot;
use foldhash::HashMap;
use std::io::Write;
use trailgate_protocol::fold::Slot;
use trailgate_protocol::row::Row;

/// Beyond this, the optimiser may give up on a list's ranges, and scan the table.
const MAX_LISTED: usize = 900;
const VERSION: &str = "IF(v.micros > 0, concat_ws(' ', coalesce(v.\"rank\", ''), v.micros, v.origin, v.seen, ''), '')";

pub(super) struct LookUp<'a> {
    pub slot: Slot,
    /// The version table, quoted.
    pub versions: &'a str,
    pub delta: &'a [usize],
}

/// The key's numbers with commas between, if it has only whole numbers.
fn numbers(table: &BoundTable, key: &[usize], row: Row<'_>) -> Option<String> {
    let number = |&column: &usize| match (
        &table.binding.columns[column].engine.shape.form,
        encode(&table.binding, column, row.cells().nth(column)?),
    ) {
        (Form::Integer { .. }, Ok(Stored::Integer(number))) => Some(number.to_string()),
        _ => None,
    };
    Some(key.iter().map(number).collect::<Option<Vec<_>>>()?.join(","))
}

impl LookUp<'_> {
    pub fn run(&self, target: &mut MysqlTarget, rows: &[Row<'_>]) -> MyResult<Vec<Found>> {
        let mut found = Vec::new();
        for rows in rows.chunks(MAX_LISTED) {
            found.extend(match self.by_list(target, rows) {
                Ok(Some(listed)) => listed,
                Err(error) if !error.has_code(&ROW_IS_LOCKED) => return Err(error),
                _ => self.one_by_one(target, rows)?,
            });
        }
        Ok(found)
    }

    fn totals(&self, table: &BoundTable) -> String {
        format!(
            "CAST(concat_ws(',', NULL{}) AS BINARY)",
            join(self.delta, "", |&column| format!(", t.{}", table.columns[column]))
        )
    }

    /// Only a number comes back spelt as it was asked for.
    fn by_list(&self, target: &mut MysqlTarget, rows: &[Row<'_>]) -> MyResult<Option<Vec<Found>>> {
        let table = target.tables.get(self.slot.0).ok_or_else(unbound_slot)?;
        let key = table.binding.version_key();
        let Some(keys) = rows.iter().map(|row| numbers(table, &key, *row)).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let select = |values: &str, from: &str, columns: Vec<String>| {
            let (spelt, list) = (join(&columns, ", ", |column| format!("{column} + 0")), keys.join("), ("));
            format!(
                "SELECT concat_ws(',', {spelt}), {values} FROM {from} WHERE ({}) IN (({list})) FOR UPDATE NOWAIT",
                columns.join(", ")
            )
        };
        let of_versions = select(
            &format!("{VERSION}, v.totals, v.writes"),
            &format!("{} AS v", self.versions),
            (0..key.len()).map(|nth| format!("v.k{nth}")).collect(),
        );
        let of_rows = select(
            &self.totals(table),
            &format!("{} AS t", table.name),
            key.iter().map(|&column| format!("t.{}", table.columns[column])).collect(),
        );
        let mut found: HashMap<String, Found> = HashMap::default();
        for [key, versioned, totals, writes] in target.connection.rows(&of_versions)? {
            found.insert(
                key.clone(),
                Found { versioned, totals, entry: writes.parse().ok().zip(Some(key)), ..Found::default() },
            );
        }
        for [key, totals] in target.connection.rows(&of_rows)? {
            let found = found.entry(key).or_default();
            (found.exists, found.is_spelt_alike, found.totals) = (true, true, totals);
        }
        Ok(Some(keys.iter().map(|key| found.get(key).cloned().unwrap_or_default()).collect()))
    }

    fn one_by_one(&self, target: &mut MysqlTarget, rows: &[Row<'_>]) -> MyResult<Vec<Found>> {
        let table = target.tables.get(self.slot.0).ok_or_else(unbound_slot)?;
        let key = table.binding.version_key();
        let exists = format!("t.{} IS NOT NULL", table.columns[key[0]]);
        // As a list spells it, since one key may be asked for in two spellings, and in two ways.
        let entry = join(key.iter().enumerate(), ", ", |(nth, &column)| {
            match table.binding.columns[column].engine.shape.form {
                Form::Integer { .. } => format!("v.k{nth} + 0"),
                _ => format!("hex(concat(v.k{nth}))"),
            }
        });
        let held = format!(
            "{VERSION}, IF({exists}, {}, v.totals), v.writes, concat_ws(',', {entry}) FROM (SELECT 1) AS one LEFT JOIN {} AS v ON ",
            self.totals(table),
            self.versions
        );
        let found = target.for_each(self.slot, rows, |pipeline, table, row| {
            write!(pipeline.sql, "SELECT STRAIGHT_JOIN {exists}, ")?;
            pipeline.is_exactly(table, "t.", &key, row)?;
            write!(pipeline.sql, ", {held}")?;
            pipeline.equals(table, |_, nth| format!("v.k{nth}"), &key, row)?;
            write!(pipeline.sql, " LEFT JOIN {} AS t ON ", table.name)?;
            pipeline.equals(table, |column, _| format!("t.{}", table.columns[column]), &key, row)?;
            Ok(write!(pipeline.sql, " FOR UPDATE NOWAIT")?)
        })?;
        let read = |row: crate::TextRow| {
            let mut values = row.into_iter().map(Option::unwrap_or_default);
            let [exists, is_alike, versioned, totals, writes, entry] =
                std::array::from_fn(|_| values.next().unwrap_or_default());
            Found {
                exists: exists == "1",
                is_spelt_alike: is_alike == "1",
                versioned,
                totals,
                entry: writes.parse().ok().zip(Some(entry)),
            }
        };
        Ok(found.into_iter().map(read).collect())
    }
}
