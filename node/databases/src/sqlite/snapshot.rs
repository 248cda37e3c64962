//! The load's view of the source: one read transaction, which also sees where the change table ends.

use super::connection::{File, SqliteResult};
use super::setup::Setup;
use super::types::cell;
use super::{catalog, position};
use crate::source::changed_during_load;
use crate::sql::{join, quote};
use crate::{Snapshot, SourceScope};
use parking_lot::Mutex;
use trailgate_protocol::chunk::{ChunkWriter, Form};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::Table;

pub(super) struct SqliteSnapshot {
    file: Mutex<File>,
    position: Position,
}

impl SqliteSnapshot {
    pub fn take(file: File, scope: &SourceScope) -> SqliteResult<Self> {
        file.run("BEGIN")?;
        Ok(Self { position: position(Setup::new(&file, scope).span()?.1), file: Mutex::new(file) })
    }
}

pub(super) fn copy(file: &File, table: &Table, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> SqliteResult<()> {
    if catalog::find(file, &table.name.name)?.is_none_or(|found| found.table() != *table) {
        return Err(changed_during_load(table).into());
    }
    let columns = join(&table.columns, ", ", |column| quote(&column.name));
    let mut select = file.sql.prepare(&format!("SELECT {columns} FROM {}", quote(&table.name.name)))?;
    let (mut rows, mut chunks) = (select.query([])?, ChunkWriter::default());
    while let Some(row) = rows.next()? {
        let put_cells = |out: &mut Vec<u8>| -> SqliteResult<()> {
            Ok((0..table.columns.len()).try_for_each(|column| row.get_ref(column).map(|value| cell(value).put(out)))?)
        };
        chunks.push(put_cells)?.map_or(Ok(()), &mut *emit)?;
    }
    Ok(chunks.flush()?.map_or(Ok(()), emit)?)
}

impl Snapshot for SqliteSnapshot {
    fn position(&self) -> Position {
        self.position.clone()
    }

    fn read(&self, table: &Table, form: Form, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault> {
        crate::source::only_cells(form)?;
        copy(&self.file.lock(), table, emit).map_err(|error| error.0.table(&table.name))
    }
}
