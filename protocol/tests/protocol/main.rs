//! The formats and the state machines, in memory.

mod convergence;
mod custody;
mod formats;
mod simulation;
mod values;

use trailgate_protocol::batch::BatchId;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::position::{Checkpoint, History, Position};
use trailgate_protocol::record::{Action, TableId};
use trailgate_protocol::row::{Cell, put_row};
use trailgate_protocol::schema::{Column, Kind, Table, TableName};

fn position(n: u64) -> Position {
    Position::new(format!("{n:06}"))
}

fn start() -> Checkpoint {
    Checkpoint { history: History("h".into()), bookmark: position(0).into() }
}

fn table(name: &str, columns: usize) -> Table {
    let column = |nth: usize| Column { name: format!("c{nth}"), kind: Kind::Any, native_type: "any".into() };
    let name = TableName { schema: "s".into(), name: name.into(), in_default_schema: true };
    Table {
        name,
        engine: "test".into(),
        columns: (0..columns).map(column).collect(),
        key: vec![0],
        cascades: Vec::new(),
        lineage: None,
    }
}

fn cutter(head: Checkpoint, epoch: u64, sequence: u64, full_bytes: usize) -> Cutter {
    Cutter::new(head, BatchId { epoch, sequence }, full_bytes)
}

fn put(cutter: &mut Cutter, table: TableId, action: Action, rows: &[&[Cell<'_>]]) {
    let put_cells = |cells: &[Cell<'_>], out: &mut Vec<u8>| {
        cells.iter().for_each(|cell| cell.put(out));
        Ok(())
    };
    let put_rows = |out: &mut Vec<u8>| rows.iter().try_for_each(|cells| put_row(out, |out| put_cells(cells, out)));
    cutter.row(table, action, put_rows).expect("the row is small");
}
