//! Fills a table with another PostgreSQL's rows in binary form, which neither server nor node has to parse.

use super::connection::Connection;
use super::copy::{BINARY_HEADER, BINARY_TRAILER};
use super::error::PgResult;
use super::statements::BoundTable;
use crate::NativeLoad;
use crate::target::wrong_count;
use postgres_protocol::message::frontend::{self, CopyData};
use trailgate_protocol::chunk::Chunk;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::Kind;

/// A refusal is heard only at the end of a statement, so none is longer than this.
const STATEMENT_BYTES: usize = 32 << 20;

pub(super) struct BinaryLoad<'a> {
    connection: &'a mut Connection,
    table: &'a BoundTable,
}

impl<'a> BinaryLoad<'a> {
    /// Only the types that Trailgate knows have one binary form on every server. Others may have none, or hold OIDs.
    pub fn new(connection: &'a mut Connection, table: &'a BoundTable) -> Option<Self> {
        let is_known = table.binding.table.columns.iter().all(|column| column.kind != Kind::Opaque);
        (is_known && table.binding.is_verbatim()).then_some(Self { connection, table })
    }

    fn send(&mut self, bytes: &[u8]) -> PgResult<()> {
        CopyData::new(bytes)?.write(&mut self.connection.output);
        self.connection.flush()
    }

    /// Runs one statement, and returns the chunk that is to start the next.
    fn statement(
        &mut self,
        first: Chunk,
        next: &mut dyn FnMut() -> Result<Option<Chunk>, Fault>,
    ) -> PgResult<Option<Chunk>> {
        frontend::query(&self.table.copy(true), &mut self.connection.output)?;
        self.send(BINARY_HEADER)?;
        let (mut coming, mut bytes, mut rows) = (Ok(Some(first)), 0, 0);
        while let Some(chunk) = coming.as_mut().ok().filter(|_| bytes < STATEMENT_BYTES).and_then(Option::take) {
            self.send(chunk.native_rows())?;
            (bytes, rows) = (bytes + chunk.native_rows().len(), rows + chunk.count);
            drop(chunk);
            coming = next();
        }
        self.send(BINARY_TRAILER)?;
        frontend::copy_done(&mut self.connection.output);
        match self.connection.collect()?.1 {
            copied if copied == rows => Ok(coming?),
            copied => Err(wrong_count(&self.table.binding.table, None, copied, rows).into()),
        }
    }
}

impl NativeLoad for BinaryLoad<'_> {
    fn insert(&mut self, next: &mut dyn FnMut() -> Result<Option<Chunk>, Fault>) -> Result<(), Fault> {
        let mut coming = next()?;
        while let Some(first) = coming {
            coming = self.statement(first, next)?;
        }
        Ok(())
    }
}
