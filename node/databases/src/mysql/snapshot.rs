//! The load's view of the source: one consistent read, tied to a GTID position without taking any lock.

use super::charset::Charsets;
use super::connection::Connection;
use super::error::{MyError, MyResult, NO_SUCH_TABLE};
use super::fields::Fields;
use super::gtid::Executed;
use super::values::{Values, selection};
use super::{Flavour, catalog, literal, own_name};
use crate::Snapshot;
use crate::source::changed_during_load;
use crate::sql::{join, quote};
use parking_lot::Mutex;
use std::time::{Duration, Instant};
use trailgate_protocol::chunk::{ChunkWriter, Form};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::Table;

const START: &str = "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY";
const PATIENCE: Duration = Duration::from_secs(20);
const BAD_FIELD: u16 = 1054;
const TABLE_REBUILT: u16 = 1412;

pub(super) struct MysqlSnapshot {
    position: Position,
    /// A server cannot share a view between sessions, so tables are read one at a time. `None` after a failure.
    reader: Mutex<Option<Connection>>,
}

/// MariaDB says which place in the binlog a view has.
fn start_on_mariadb(reader: &mut Connection) -> MyResult<Executed> {
    let status: Vec<[String; 2]> = reader.rows(&format!("{START}; SHOW STATUS LIKE 'binlog_snapshot%'"))?;
    let value = |end: &str| {
        status.iter().find(|[name, _]| name.ends_with(end)).map_or(String::new(), |[_, value]| literal::text(value))
    };
    match reader.row(&format!("SELECT coalesce(binlog_gtid_pos({}, {}), '?')", value("file"), value("position")))? {
        [unknown] if unknown == "?" => Err(Fault::transient("the binlog was purged as the load began").into()),
        [set] => Ok(Executed::parse(&set)?),
    }
}

/// MySQL commits in the binlog's order, so a view holds all that was executed before it began, and perhaps
/// some transactions that follow. It holds no more if nothing has been executed since, and either none
/// is being committed, or the first that is, is a marker of ours that the view does not see.
fn start_on_mysql(reader: &mut Connection, marker: &mut Connection, cluster: &str) -> MyResult<Executed> {
    let (captures, started) = (quote(&own_name(cluster, "captures")), Instant::now());
    for attempt in 0u32.. {
        let mark = fastrand::i64(..);
        if attempt > 0 {
            marker.send(format!("UPDATE {captures} SET marker = {mark}").as_bytes())?;
            std::thread::sleep(Duration::from_micros(fastrand::u64(..1 << (attempt % 12))));
        }
        let found = reader.column(&format!(
            "SELECT @@global.gtid_executed; {START}; SELECT @@global.gtid_owned; SELECT @@global.gtid_executed; \
             SELECT count(*) FROM {captures} WHERE marker = {mark}"
        ))?;
        if attempt > 0 {
            marker.results(|_| Ok(()), drop)?;
        }
        let [before, owned, after, seen] = &found[..] else { break };
        // As `UUID:NUMBER#SESSION:NUMBER#SESSION`, with commas between UUIDs.
        let owners = owned.split(':').skip(1).map(|owner| {
            owner
                .split_once('#')
                .and_then(|(number, session)| number.parse::<u64>().ok().zip(session.parse::<u32>().ok()))
        });
        let is_marker_first =
            !owned.contains(',') && owners.min().flatten().is_some_and(|(_, session)| session == marker.id);
        if before == after && (owned.is_empty() || (is_marker_first && seen == "0")) {
            return Ok(Executed::parse(before)?);
        }
        if started.elapsed() > PATIENCE {
            break;
        }
    }
    Err(Fault::transient(
        "no view of the source could be tied to a position, as other transactions were always committing",
    )
    .into())
}

impl MysqlSnapshot {
    pub fn take(beside: &mut Connection, cluster: &str) -> MyResult<Self> {
        let mut reader = beside.another()?;
        reader.run("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")?;
        let executed = match reader.flavour {
            Flavour::Mariadb => start_on_mariadb(&mut reader)?,
            Flavour::Mysql => start_on_mysql(&mut reader, beside, cluster)?,
        };
        reader.run("SAVEPOINT unlocked")?;
        Ok(Self { position: executed.position(), reader: Mutex::new(Some(reader)) })
    }
}

/// Gives `emit` the table's rows. Text is asked for as it is stored, and converted as the binlog's is.
pub(super) fn copy(
    reader: &mut Connection,
    table: &Table,
    emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>,
) -> MyResult<()> {
    let (name, mut values) = (quote(&table.name.name), Values::new(Charsets::new(reader)));
    // Within a transaction, this keeps the table from being altered until it has been read.
    reader.run(&format!("SELECT 1 FROM {name} LIMIT 0"))?;
    let relation = catalog::find(reader, &table.name.name)?.filter(|now| now.table() == *table);
    let columns = relation.ok_or_else(|| changed_during_load(table))?.columns;
    let list = join(&columns, ", ", |column| selection(&column.name, &column.shape));
    reader.send(
        format!("SET character_set_results = binary; SELECT {list} FROM {name}; SET character_set_results = utf8mb4")
            .as_bytes(),
    )?;
    let mut chunks = ChunkWriter::default();
    let row = |mut fields: Fields<'_>| {
        let fill = |out: &mut Vec<u8>| {
            columns.iter().try_for_each(|column| {
                let put = values.selected(&column.shape.form, &column.shape.charset, fields.nullable()?, out);
                put.map_err(|error| MyError::from(Fault::from(error).column(&column.name)))
            })
        };
        Ok(chunks.push(fill)?.map_or(Ok(()), &mut *emit)?)
    };
    reader.results(row, drop)?;
    Ok(chunks.flush()?.map_or(Ok(()), emit)?)
}

impl Snapshot for MysqlSnapshot {
    fn position(&self) -> Position {
        self.position.clone()
    }

    fn read(&self, table: &Table, form: Form, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault> {
        crate::source::only_cells(form)?;
        let mut held = self.reader.lock();
        let mut reader = held.take().ok_or_else(|| Fault::transient("the load's snapshot is gone"))?;
        match copy(&mut reader, table, emit).and_then(|()| reader.run("ROLLBACK TO unlocked")) {
            Ok(()) => {
                *held = Some(reader);
                Ok(())
            }
            Err(error) if error.has_code(&[NO_SUCH_TABLE, BAD_FIELD, TABLE_REBUILT]) => Err(changed_during_load(table)),
            Err(error) => Err(Fault::from(error).table(&table.name)),
        }
    }
}
