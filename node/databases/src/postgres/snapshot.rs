//! The load's view of the source: the snapshot that a temporary slot exports at an exact position.

use super::connection::{Connection, Purpose};
use super::error::{PgError, PgResult};
use super::types::Types;
use super::{Lsn, catalog, copy, qualified};
use crate::net::Endpoint;
use crate::source::changed_during_load;
use crate::sql::{join, quote};
use crate::{Cancel, Snapshot};
use parking_lot::Mutex;
use postgres_protocol::escape::escape_literal;
use std::sync::Arc;
use trailgate_protocol::chunk::{ChunkWriter, Form};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::{Kind, Table};

pub(super) struct PostgresSnapshot {
    position: Lsn,
    name: String,
    /// Its open transaction keeps the snapshot alive. It locks no table: a reader could then queue behind
    /// an ALTER that waits for it, in a deadlock that the server cannot see.
    _holder: Mutex<Connection>,
    idle_readers: Mutex<Vec<Connection>>,
    endpoint: Arc<Endpoint>,
    cancel: Cancel,
}

fn adopt(snapshot: &str) -> String {
    format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}", escape_literal(snapshot))
}

impl PostgresSnapshot {
    /// Making a slot waits out every open transaction, so none can have written to a table before it was
    /// published and yet be missing from the snapshot.
    pub fn take(endpoint: &Arc<Endpoint>, cancel: &Cancel, cluster: &str) -> PgResult<Self> {
        let mut exporter = Connection::open(endpoint, Purpose::Replication, cancel)?;
        let slot = format!("trailgate_{cluster}_load_{:08x}", fastrand::u32(..));
        let created =
            exporter.run(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput (SNAPSHOT 'export')"))?;
        let Some([_, Some(position), Some(exported), ..]) = created.first().map(Vec::as_slice) else {
            return Err(PgError::unexpected("a slot with no snapshot"));
        };
        // Handed on, so that the slot does not pin the log for as long as the load takes.
        let mut holder = Connection::open(endpoint, Purpose::Queries, cancel)?;
        holder.run(&adopt(exported))?;
        Ok(Self {
            position: Lsn::parse(position)?,
            name: holder.value("SELECT pg_export_snapshot()", &[])?.unwrap_or_default(),
            _holder: Mutex::new(holder),
            idle_readers: Mutex::default(),
            endpoint: endpoint.clone(),
            cancel: cancel.clone(),
        })
    }

    /// Locks the table, and returns how to name it if it is still what the snapshot knows.
    fn lock(&self, reader: &mut Connection, table: &Table) -> PgResult<Option<String>> {
        let name = qualified(&table.name.schema, &table.name.name);
        match reader.run(&format!("{}; LOCK TABLE {name} IN ACCESS SHARE MODE", adopt(&self.name))) {
            Err(error) if ["42P01", "3F000", "22023", "42704"].iter().any(|code| error.has_code(code)) => {
                return Ok(None);
            }
            outcome => outcome?,
        };
        let oid = reader.value("SELECT $1::regclass::oid", &[&name])?.and_then(|oid| oid.parse().ok());
        // Queries on the catalogue see the snapshot's past, and functions see the present.
        let Some(then) = catalog::relations(reader, oid)?.pop() else { return Ok(None) };
        let files_now = "SELECT string_agg(pg_relation_filenode(oid)::text, ',' ORDER BY oid) \
                         FROM (SELECT $1::regclass::oid UNION SELECT relid FROM pg_partition_tree($1)) tree (oid)";
        let is_unchanged = reader.value(files_now, &[&name])?.unwrap_or_default() == then.files()
            && then.table(reader, &mut Types::default())? == *table;
        Ok(is_unchanged.then(|| then.only()))
    }
}

/// Gives `emit` the rows of `from`, and ends the reader's transaction.
pub(super) fn copy(
    reader: &mut Connection,
    table: &Table,
    from: &str,
    form: Form,
    emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>,
) -> PgResult<()> {
    let columns = join(&table.columns, ", ", |column| quote(&column.name));
    let (select, mut chunks) = (format!("COPY (SELECT {columns} FROM {from}) TO STDOUT"), ChunkWriter::default());
    let is_bytes: Vec<bool> = table.columns.iter().map(|column| column.kind == Kind::Bytes).collect();
    let mut send = |chunk: Option<Vec<u8>>| Ok(chunk.map_or(Ok(()), &mut *emit)?);
    match form {
        Form::Cells => reader.copy_out(&format!("{select}; COMMIT"), |line| {
            send(chunks.push(|out| copy::read_line(line, &is_bytes, out))?)
        }),
        Form::Native => reader.copy_out(&format!("{select} (FORMAT binary); COMMIT"), |message| {
            copy::binary_row(message).map_or(Ok(()), |row| send(chunks.push_native(row)?))
        }),
    }?;
    send(chunks.flush()?)
}

impl Snapshot for PostgresSnapshot {
    fn position(&self) -> Position {
        self.position.position()
    }

    fn read(&self, table: &Table, form: Form, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault> {
        let idle = self.idle_readers.lock().pop();
        let mut reader = idle.map_or_else(|| Connection::open(&self.endpoint, Purpose::Queries, &self.cancel), Ok)?;
        let from = self.lock(&mut reader, table).and_then(|from| Ok(from.ok_or_else(|| changed_during_load(table))?));
        from.and_then(|from| copy(&mut reader, table, &from, form, emit))
            .map_err(|error| Fault::from(error).table(&table.name))?;
        self.idle_readers.lock().push(reader);
        Ok(())
    }
}
