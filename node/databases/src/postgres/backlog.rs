//! Reads a backlog through the SQL interface, which is several times faster than streaming it.
//!
//! A call consumes what it returns, before any of that is in the trail. So it reads a temporary copy of
//! the slot, and the real one moves only as far as the trail has sealed.

use super::Lsn;
use super::connection::{Connection, Purpose};
use super::error::{PgError, PgResult};
use super::log::Reading;
use super::pgoutput::Fields;
use postgres_protocol::message::{backend::Message, frontend};
use std::time::{Duration, Instant};

const LARGE_BYTES: u64 = 24 << 20;
/// A call returns nothing until it has decoded all of its stretch, so the first is short.
const FIRST_STRETCH_BYTES: u64 = 8 << 20;
const LONGEST_STRETCH_BYTES: u64 = 64 << 20;
/// Each call reads again from the slot's restart position, and the server holds its result. With a long
/// transaction open, that is too much of both.
const MAX_REREAD_BYTES: u64 = 1 << 30;
const RELEASE_EVERY: Duration = Duration::from_secs(15);
const COPY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
/// A row's count of columns, and the length of the only one.
const ROW_PREFIX_BYTES: usize = 6;

pub(super) fn is_large(connection: &mut Connection, from: Lsn) -> PgResult<bool> {
    let end = Lsn::parse(&connection.value("SELECT pg_current_wal_flush_lsn()", &[])?.unwrap_or_default())?;
    Ok(end.0.saturating_sub(from.0) > LARGE_BYTES)
}

/// Reads from `start` until little is left. Returns false if the server cannot give it this way.
pub(super) fn read(reading: &mut Reading<'_>, start: Lsn) -> PgResult<bool> {
    match read_stretches(reading, start) {
        // Such as having no free slot, or a limit on temporary files. Streaming reports any lasting error.
        Err(PgError::Server(error)) if !reading.decoder.in_transaction => {
            tracing::debug!("streaming the backlog instead of reading it in bulk: {}", error.message);
            Ok(false)
        }
        outcome => outcome,
    }
}

fn read_stretches(reading: &mut Reading<'_>, start: Lsn) -> PgResult<bool> {
    let setup = &reading.decoder.setup;
    let (slot, copy) =
        (setup.name.to_owned(), format!("trailgate_{}_bulk_{:08x}", setup.scope.cluster, fastrand::u32(..)));
    let mut reader =
        Connection::open(&setup.connection.wire.endpoint, Purpose::Queries, &setup.connection.wire.cancel)?;
    reader.run(&format!("SET work_mem = '64MB'; SELECT pg_copy_logical_replication_slot('{slot}', '{copy}', true)"))?;
    advance(&mut reader, &copy, start)?;

    let (mut stretch_bytes, mut released_at, mut has_seen_end) = (FIRST_STRETCH_BYTES, Instant::now(), false);
    loop {
        let place = "SELECT restart_lsn, confirmed_flush_lsn, pg_current_wal_flush_lsn() FROM pg_replication_slots WHERE slot_name = $1";
        let lsns = reader.execute(place, &[&copy])?.0.into_iter().flatten().flatten().map(|lsn| Lsn::parse(&lsn));
        let [restart, reached, end] = lsns.collect::<PgResult<Vec<_>>>()?[..] else { return Ok(false) };
        reading.decoder.keepalive(reached, reading.cutter)?;
        reading.sink.idle(reading.cutter)?;
        let reread_bytes = reached.0.saturating_sub(restart.0);
        if (has_seen_end && end.0.saturating_sub(reached.0) < LARGE_BYTES) || reread_bytes > MAX_REREAD_BYTES {
            return Ok(reread_bytes <= MAX_REREAD_BYTES);
        }
        reader.wire.cancel.check()?;
        if let Some(released) = reading.released()?.filter(|_| released_at.elapsed() > RELEASE_EVERY) {
            advance(&mut reader, &slot, released)?;
            released_at = Instant::now();
        }
        // At least as much as is read again, which keeps the whole of the work linear.
        let up_to = Lsn(reached.0 + stretch_bytes.max(reread_bytes));
        has_seen_end = up_to >= end;
        let changes = format!(
            "pg_logical_slot_get_binary_changes('{copy}', '{up_to}', NULL, \
             'proto_version', '1', 'publication_names', '{slot}')"
        );
        frontend::query(&format!("COPY (SELECT data FROM {changes}) TO STDOUT (FORMAT binary)"), &mut reader.output)?;
        reader.drain(|message| {
            let Message::CopyData(row) = message else { return Ok(()) };
            if let Some(message) = row.data().strip_prefix(COPY_HEADER).unwrap_or(row.data()).get(ROW_PREFIX_BYTES..) {
                reading.decoder.decode(Fields(message), reading.cutter)?;
            }
            Ok(if reading.cutter.has_ready() { reading.sink.store(reading.cutter) } else { Ok(()) }?)
        })?;
        stretch_bytes = (2 * stretch_bytes).min(LONGEST_STRETCH_BYTES);
    }
}

fn advance(connection: &mut Connection, slot: &str, to: Lsn) -> PgResult<()> {
    let sql = "SELECT pg_replication_slot_advance(slot_name, $2) FROM pg_replication_slots WHERE slot_name = $1 AND confirmed_flush_lsn < $2";
    connection.execute(sql, &[slot, &to.to_string()]).map(drop)
}
