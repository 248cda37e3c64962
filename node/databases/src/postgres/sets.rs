//! Puts a set of rows into the forms that set-wise statements read: arrays, or the rows of a COPY.

use super::binary::Binary;
use super::copy::write_field;
use super::statements::BoundTable;
use crate::target::about;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::fold::SetAction;
use trailgate_protocol::row::{Cell, Row};

const TEXT: u32 = 25;
const TEXT_ARRAY: u32 = 1009;

pub(super) struct Array {
    pub oid: u32,
    pub bytes: Vec<u8>,
}

fn name_row(table: &BoundTable, row: Row<'_>) -> impl FnOnce(Fault) -> Fault {
    move |fault| about(fault, &table.binding.table, Some(SetAction::Insert.on(row)))
}

/// One array for each of `columns`: of the column's own type if all of its values have a binary form, or else of text.
pub(super) fn arrays<'r>(
    table: &BoundTable,
    columns: &[usize],
    rows: impl ExactSizeIterator<Item = Row<'r>> + Clone,
) -> Result<Vec<Array>, Fault> {
    let (mut forms, mut cells): (Vec<_>, Vec<Cell<'_>>) =
        (columns.iter().map(|&column| table.binary[column]).collect(), Vec::new());
    loop {
        let start = |(form, &column): (&Option<(Binary, u32)>, &usize)| {
            let own = table.binding.columns[column].engine.type_info.base_oid;
            let (element, oid) = form.map_or((TEXT, TEXT_ARRAY), |(_, array)| (own, array));
            let (dimensions, may_have_nulls, lower_bound) = (1, 1, 1);
            let header = [dimensions, may_have_nulls, element, rows.len() as u32, lower_bound];
            Array { oid, bytes: header.map(u32::to_be_bytes).concat() }
        };
        let (mut arrays, mut is_whole): (Vec<Array>, _) = (forms.iter().zip(columns).map(start).collect(), true);
        for row in rows.clone() {
            cells.clear();
            cells.extend(row.cells());
            for ((array, form), &column) in arrays.iter_mut().zip(&mut forms).zip(columns) {
                let value = table.encode(column, cells[column]).map_err(name_row(table, row))?;
                let put = form.map_or(Binary::Same, |(binary, _)| binary).put(value.as_deref(), &mut array.bytes);
                is_whole &= put.is_some() || form.take().is_none();
            }
        }
        if is_whole {
            return Ok(arrays);
        }
    }
}

/// Appends a row of a binary COPY. Returns false, with nothing appended, if one of its values has no binary form.
#[inline]
pub(super) fn put_tuple(table: &BoundTable, row: Row<'_>, out: &mut Vec<u8>) -> Result<bool, Fault> {
    let (start, mut count) = (out.len(), 0u16);
    out.extend([0; 2]);
    for (column, cell) in row.cells().enumerate().filter(|(column, _)| !table.binding.columns[*column].generated) {
        let value = table.encode(column, cell).map_err(name_row(table, row))?;
        if table.binary[column].and_then(|(binary, _)| binary.put(value.as_deref(), out)).is_none() {
            out.truncate(start);
            return Ok(false);
        }
        count += 1;
    }
    out[start..start + 2].copy_from_slice(&count.to_be_bytes());
    Ok(true)
}

/// Appends a row of a COPY in text.
#[inline]
pub(super) fn put_line(table: &BoundTable, row: Row<'_>, out: &mut Vec<u8>) -> Result<(), Fault> {
    for (column, cell) in row.cells().enumerate().filter(|(column, _)| !table.binding.columns[*column].generated) {
        write_field(table.encode(column, cell).map_err(name_row(table, row))?.as_deref(), table.is_bytes(column), out);
        out.push(b'\t');
    }
    out.pop();
    out.push(b'\n');
    Ok(())
}
