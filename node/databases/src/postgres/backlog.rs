//! Reads a backlog through the SQL interface, which is several times faster than streaming it.
//!
//! A call consumes what it returns, before any of that is in the trail. So it reads a temporary copy of
//! the slot, and the real one moves only as far as the trail has sealed. A call also returns nothing until
//! it has decoded all of its stretch of the log. So two sessions take turns, and one decodes while the
//! other is read.

use super::Lsn;
use super::connection::{Connection, Purpose};
use super::copy::binary_row;
use super::error::{PgError, PgResult};
use super::log::Reading;
use super::pgoutput::Fields;
use super::setup::Setup;
use postgres_protocol::message::frontend;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const LARGE_BYTES: u64 = 24 << 20;
/// Short, so that the target soon has work.
const FIRST_STRETCH_BYTES: u64 = 8 << 20;
const USUAL_STRETCH_BYTES: u64 = 64 << 20;
/// The server holds a stretch's result in a temporary file.
const LONG_STRETCH_BYTES: u64 = 512 << 20;
/// Each call reads again from the slot's restart position. With a long transaction open, that is too much.
const MAX_REREAD_BYTES: u64 = 1 << 30;
const FEW_COMMITS: u64 = 100;
const RELEASE_EVERY: Duration = Duration::from_secs(15);
/// A row's count of columns, and the length of the only one.
const ROW_PREFIX_BYTES: usize = 6;

/// A session, with its copy of the slot.
struct Reader {
    connection: Connection,
    copy: String,
}

struct Place {
    restart: Lsn,
    reached: Lsn,
    end: Lsn,
}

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

impl Reader {
    fn open(setup: &Setup<'_>) -> PgResult<Self> {
        let (wire, slot) = (&setup.connection.wire, setup.name);
        let mut connection = Connection::open(&wire.endpoint, Purpose::Queries, &wire.cancel)?;
        let copy = format!("trailgate_{}_bulk_{:08x}", setup.scope.cluster, fastrand::u32(..));
        connection.run(&format!("SELECT pg_copy_logical_replication_slot('{slot}', '{copy}', true)"))?;
        Ok(Self { connection, copy })
    }

    fn place(&mut self) -> PgResult<Place> {
        let sql = "SELECT restart_lsn, confirmed_flush_lsn, pg_current_wal_flush_lsn() FROM pg_replication_slots WHERE slot_name = $1";
        let found = self.connection.execute(sql, &[&self.copy])?.0.into_iter().flatten().flatten();
        match found.map(|lsn| Lsn::parse(&lsn)).collect::<PgResult<Vec<_>>>()?[..] {
            [restart, reached, end] => Ok(Place { restart, reached, end }),
            _ => Err(PgError::unexpected("a copy of the slot that has lost its log")),
        }
    }

    /// Returns how much before `from` the next call will have to read again.
    fn skip_to(&mut self, from: Lsn) -> PgResult<u64> {
        advance(&mut self.connection, &self.copy, from)?;
        match self.place()? {
            Place { restart, reached, .. } if reached == from => Ok(from.0.saturating_sub(restart.0)),
            _ => Err(PgError::unexpected("a slot that has moved past what was captured")),
        }
    }

    /// Has the server start on the stretch that ends at `up_to`.
    fn ask(&mut self, slot: &str, up_to: Lsn) -> PgResult<()> {
        let options = format!("'proto_version', '1', 'publication_names', '{slot}'");
        let changes = format!("pg_logical_slot_get_binary_changes('{}', '{up_to}', NULL, {options})", self.copy);
        let sql = format!("COPY (SELECT data FROM {changes}) TO STDOUT (FORMAT binary)");
        frontend::query(&sql, &mut self.connection.output)?;
        self.connection.flush()
    }

    /// Returns how far that went, which is to the end of a record, and how many transactions it held.
    fn read(&mut self, reading: &mut Reading<'_>, up_to: Lsn) -> PgResult<(Lsn, u64)> {
        let mut commits = 0;
        self.connection.copied_rows(|row| {
            if let Some(message) = binary_row(row).and_then(|row| row.get(ROW_PREFIX_BYTES..)) {
                commits += u64::from(message.first() == Some(&b'C'));
                reading.decoder.decode(Fields(message), reading.cutter)?;
            }
            Ok(if reading.cutter.has_ready() { reading.sink.store(reading.cutter) } else { Ok(()) }?)
        })?;
        // The next stretch starts at `up_to`, so any less would be a gap.
        let reached = Some(self.place()?.reached).filter(|reached| *reached >= up_to);
        let reached = reached.ok_or_else(|| PgError::unexpected("less of the log than was asked for"))?;
        reading.decoder.keepalive(reached, reading.cutter)?;
        Ok(reading.sink.idle(reading.cutter).map(|()| (reached, commits))?)
    }
}

fn read_stretches(reading: &mut Reading<'_>, start: Lsn) -> PgResult<bool> {
    let (setup, mut busy) = (&mut reading.decoder.setup, VecDeque::new());
    let (slot, mut idle) = (setup.name.to_owned(), vec![Reader::open(setup)?]);
    // A load may need a slot too.
    let has_spare = "SELECT current_setting('max_replication_slots')::int - count(*) > 1 FROM pg_replication_slots";
    if setup.connection.is_true(has_spare, &[])? {
        idle.push(Reader::open(setup)?);
    }
    let (mut from, mut stretch_bytes, mut released_at) = (start, FIRST_STRETCH_BYTES, Instant::now());
    let (mut has_seen_end, mut is_worthwhile, mut growth) = (false, true, 1);
    loop {
        while let Some(reader) = idle.last_mut() {
            let left_bytes = reader.place()?.end.0.saturating_sub(from.0);
            if !is_worthwhile || left_bytes == 0 || (has_seen_end && left_bytes < LARGE_BYTES) {
                break;
            }
            let reread_bytes = reader.skip_to(from)?;
            is_worthwhile = reread_bytes <= MAX_REREAD_BYTES;
            if is_worthwhile {
                // At least as much as is read again, which keeps the whole of the work linear.
                let bytes = stretch_bytes.max((growth * reread_bytes).min(LONG_STRETCH_BYTES)).max(reread_bytes);
                (from, has_seen_end) = (Lsn(from.0 + bytes.min(left_bytes)), bytes >= left_bytes);
                reader.ask(&slot, from)?;
                busy.extend(idle.pop().map(|reader| (reader, from)));
                stretch_bytes = (2 * stretch_bytes).min(USUAL_STRETCH_BYTES);
            }
        }
        let Some((mut reader, up_to)) = busy.pop_front() else { break };
        let (reached, commits) = reader.read(reading, up_to)?;
        // Short stretches keep the target fed, and long ones read less again. Large transactions cost half as
        // much to pass over as to decode, and small ones far less.
        (from, growth) = (from.max(reached), if commits < FEW_COMMITS { 3 } else { 1 });
        reader.connection.wire.cancel.check()?;
        if released_at.elapsed() > RELEASE_EVERY {
            release(reading, &mut reader.connection, &slot)?;
            released_at = Instant::now();
        }
        // They take turns, or the one that waits would keep the log from its old place on.
        idle.insert(0, reader);
    }
    // A stream starts by decoding all that follows the slot's restart position, which would be the whole backlog
    // again. Advancing the slot passes over that at a sixth of the cost. The first pass moves the restart
    // position only to the first place that it meets, and the second to the last.
    reading.sink.settle(reading.cutter)?;
    for reader in idle.iter_mut().take(1) {
        (0..2).try_for_each(|_| release(reading, &mut reader.connection, &slot))?;
    }
    Ok(is_worthwhile)
}

/// The log that is to prove that it continues the trail must be kept until it has.
fn release(reading: &Reading<'_>, connection: &mut Connection, slot: &str) -> PgResult<()> {
    let released = reading.released()?.filter(|_| !reading.cutter.is_replaying());
    released.map_or(Ok(()), |released| advance(connection, slot, released))
}

fn advance(connection: &mut Connection, slot: &str, to: Lsn) -> PgResult<()> {
    let sql = "SELECT pg_replication_slot_advance(slot_name, $2) FROM pg_replication_slots WHERE slot_name = $1 AND confirmed_flush_lsn <= $2";
    connection.execute(sql, &[slot, &to.to_string()]).map(drop)
}
