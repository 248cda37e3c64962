//! Deletes a set of rows from a table that has no index, in a few passes over it instead of one for each row.
//!
//! A list of values takes every copy of each. So the copies are counted first, and where some are to stay
//! the list is halved until those rows stand alone.

use super::error::MyResult;
use super::literal::{Stored, encode};
use super::write::{BoundTable, Pipeline, exact_form};
use crate::sql::join;
use crate::target::{about, wrong_count};
use foldhash::HashMap;
use trailgate_protocol::record::Change;
use trailgate_protocol::row::{Row, RowBuf};

const LIST_BYTES: usize = 2 << 20;
const LONGEST_LISTED_BYTES: usize = 16 << 10;
/// A statement for one row ends at that row, and a list takes two whole passes.
const FEWEST_LISTED: usize = 8;

/// A row, and its values as a list has them.
type Listed<'a> = (Row<'a>, Vec<u8>);

pub(super) fn delete<'a>(pipeline: &mut Pipeline<'a>, table: &'a BoundTable, rows: &'a [RowBuf<'a>]) -> MyResult<()> {
    let mut copies: HashMap<Row<'a>, u64> = HashMap::default();
    rows.iter().for_each(|row| *copies.entry(row.row()).or_default() += 1);
    let forms: Vec<_> = (table.binding.columns.iter().zip(&table.columns))
        .map(|(target, name)| exact_form(&target.engine.shape.form, name).unwrap_or((name.clone(), ["", ""])))
        .collect();
    // By their count of copies, and by their NULL columns, which a list cannot match.
    let mut lists: HashMap<(u64, Vec<usize>), Vec<Listed<'a>>> = HashMap::default();
    for (row, copies) in copies {
        let (mut values, mut nulls) = (Vec::new(), Vec::new());
        for (column, cell) in row.cells().enumerate().filter(|(column, _)| !table.binding.columns[*column].generated) {
            let named = |fault| about(fault, &table.binding.table, Some(Change::Delete { old: row }));
            match (encode(&table.binding, column, cell).map_err(named)?, forms[column].1) {
                (Stored::Null, _) => nulls.push(column),
                (stored, [before, after]) => {
                    values.extend(if values.is_empty() { "(" } else { "," }.bytes().chain(before.bytes()));
                    stored.put(&mut values);
                    values.extend(after.bytes());
                }
            }
        }
        match values.len() {
            1..LONGEST_LISTED_BYTES => lists.entry((copies, nulls)).or_default().push((row, values)),
            _ => pipeline.queue_copies(table, row, copies)?,
        }
    }
    for ((copies, nulls), listed) in lists {
        let compared = join(table.binding.written().filter(|column| !nulls.contains(column)), ", ", |column| {
            forms[column].0.clone()
        });
        let nulls = join(nulls, "", |column| format!("{} IS NULL AND ", table.columns[column]));
        List { table, copies, from: format!("FROM {} WHERE {nulls}({compared}) IN (", table.name), compared }
            .delete(pipeline, &listed)?;
    }
    Ok(())
}

struct List<'a> {
    table: &'a BoundTable,
    copies: u64,
    compared: String,
    /// Up to the first of the listed values.
    from: String,
}

impl<'a> List<'a> {
    fn delete(&self, pipeline: &mut Pipeline<'a>, listed: &[Listed<'a>]) -> MyResult<()> {
        if listed.len() < FEWEST_LISTED {
            return listed.iter().try_for_each(|(row, _)| pipeline.queue_copies(self.table, *row, self.copies));
        }
        if listed.iter().map(|(_, values)| values.len() + 2).sum::<usize>() < LIST_BYTES.min(pipeline.max_packet() / 2)
        {
            let values = listed.iter().map(|(_, values)| &values[..]).collect::<Vec<_>>().join(&b"),"[..]);
            let statement = |start: &str, end: &str| {
                [start.as_bytes(), self.from.as_bytes(), &values, b"))", end.as_bytes()].concat()
            };
            let start = format!("SELECT count(*), coalesce(sum(n <> {}), 0) FROM (SELECT count(*) AS n ", self.copies);
            let (found, _) = pipeline.run(&statement(&start, &format!(" GROUP BY {}) AS found", self.compared)))?;
            if found == Some(vec![Some(listed.len().to_string()), Some("0".into())]) {
                let ((_, affected), expected) =
                    (pipeline.run(&statement("DELETE ", ""))?, listed.len() as u64 * self.copies);
                return match affected == expected {
                    true => Ok(()),
                    false => Err(wrong_count(&self.table.binding.table, None, affected, expected).into()),
                };
            }
        }
        listed.chunks(listed.len().div_ceil(2)).try_for_each(|half| self.delete(pipeline, half))
    }
}
