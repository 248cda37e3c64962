//! Reads the binlog as whole transactions, each with the events that concern one database.
//!
//! Only a transaction's end says whether it counts: it may be rolled back, in whole or to a savepoint,
//! or merely prepared. So its events are kept until then.

use super::Flavour;
use super::connection::{Connection, is_end};
use super::error::{MyError, MyResult};
use super::fields::{Fields, lossy};
use super::gtid::{Executed, Gtid, uuid};
use super::spool::Spool;
use crate::net::shrink;
use std::io::{BufReader, Read};
use std::time::Duration;
use trailgate_protocol::fault::{Fault, Recovery};

const HEADER_BYTES: usize = 19;
const MAX_EVENT_BYTES: u64 = 1 << 31;

pub(super) mod event {
    pub const QUERY: u8 = 2;
    pub const FORMAT: u8 = 15;
    pub const XID: u8 = 16;
    pub const LOAD_QUERY: u8 = 18;
    pub const TABLE_MAP: u8 = 19;
    pub const INSERT: u8 = 23;
    pub const UPDATE: u8 = 24;
    pub const DELETE: u8 = 25;
    pub const INCIDENT: u8 = 26;
    pub const GTID: u8 = 33;
    pub const ANONYMOUS_GTID: u8 = 34;
    pub const XA_PREPARE: u8 = 38;
    pub const PARTIAL_UPDATE: u8 = 39;
    pub const PAYLOAD: u8 = 40;
    pub const TAGGED_GTID: u8 = 42;
    pub const MARIADB_GTID: u8 = 162;
    pub const COMPRESSED_QUERY: u8 = 165;
    /// These change no row: a stop, a rotation, a statement's context and text, a loaded file's blocks,
    /// heartbeats, lists of GTIDs, group replication's bookkeeping, checkpoints, and the start of encryption.
    pub const HARMLESS: [u8; 19] = [3, 4, 5, 9, 11, 13, 14, 17, 27, 28, 29, 35, 36, 37, 41, 160, 161, 163, 164];
}

pub(super) enum Ending {
    Commit,
    /// An XA transaction of this name awaits its fate.
    Prepare(String),
    /// It has come: to be committed, or not.
    Settle(String, bool),
}

pub(super) struct Transaction {
    pub gtid: Gtid,
    pub unix_micros: i64,
    pub events: Spool,
    pub ending: Ending,
    /// Its first statement is not its last.
    has_begun: bool,
    savepoints: Vec<(String, u64)>,
}

pub(super) struct Binlog {
    connection: Connection,
    has_checksums: bool,
    open: Option<Transaction>,
    /// The ids of the open transaction's tables that are in the database.
    tables: Vec<u64>,
}

/// MariaDB's: a byte that says how many more give the length, and then zlib.
fn inflate(mut packed: Fields<'_>) -> MyResult<Vec<u8>> {
    let bytes = packed.byte()? & 7;
    let (length, mut plain) = (packed.big(bytes.into())?, Vec::new());
    flate2::read::ZlibDecoder::new(packed.0)
        .take(length.min(MAX_EVENT_BYTES))
        .read_to_end(&mut plain)
        .map_err(MyError::unreadable)?;
    if plain.len() as u64 == length {
        Ok(plain)
    } else {
        Err(MyError::unreadable("a compressed event of the wrong length"))
    }
}

/// An integer of MySQL's newer events: the low bits of its first byte count its bytes.
fn variable(fields: &mut Fields<'_>) -> MyResult<u64> {
    match fields.0.first().map_or(0, |first| first.trailing_ones()) as usize {
        8 => fields.byte().and_then(|_| fields.little(8)),
        more => Ok(fields.little(more + 1)? >> (more + 1)),
    }
}

fn tagged_gtid(mut body: Fields<'_>) -> MyResult<Gtid> {
    // The format's version, size and last needed field; then the flags. Each field has its number before it.
    (0..6).try_for_each(|_| variable(&mut body).map(drop))?;
    let id: Vec<u8> = (0..16).map(|_| variable(&mut body).map(|byte| byte as u8)).collect::<MyResult<_>>()?;
    let [_, zigzag, _, length] = [(); 4].map(|()| variable(&mut body));
    Ok(Gtid::Mysql { writer: (uuid(&id), lossy(body.take(length? as usize)?)), number: zigzag? >> 1 })
}

impl Binlog {
    /// The server says only in its first answer whether it still has what follows `after`.
    pub fn open(beside: &Connection, after: &Executed) -> MyResult<Self> {
        const DUMP: u8 = 18;
        const DUMP_BY_GTID: u8 = 30;
        let mut connection = beside.another()?;
        connection.run(&format!(
            "SET @master_binlog_checksum = @@global.binlog_checksum, @source_binlog_checksum = @@global.binlog_checksum, \
             @master_heartbeat_period = 1000000000, @source_heartbeat_period = 1000000000, @mariadb_slave_capability = 4, \
             @slave_connect_state = '{}'",
            if connection.flavour == Flavour::Mariadb { after.to_string() } else { String::new() }
        ))?;
        // A server ends the older of two readers with one id, so it must not be a real replica's.
        let (server_id, set) = (fastrand::u32(1 << 31..).to_le_bytes(), after.encode());
        match connection.flavour {
            Flavour::Mariadb => connection.command(DUMP, &[&[4, 0, 0, 0, 0, 0][..], &server_id].concat())?,
            Flavour::Mysql => {
                let no_file = [0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 0];
                connection.command(
                    DUMP_BY_GTID,
                    &[&[4, 0][..], &server_id, &no_file, &(set.len() as u32).to_le_bytes(), &set].concat(),
                )?
            }
        }
        connection.wire.goodbye = &[];
        connection.packet()?;
        Ok(Self { connection, has_checksums: false, open: None, tables: Vec::new() })
    }

    /// Returns whether anything arrived.
    pub fn wait(&mut self, patience: Duration) -> MyResult<bool> {
        shrink(&mut self.connection.input);
        Ok(self.connection.wire.read_within(&mut self.connection.input, patience)? > 0)
    }

    /// The next transaction, if all of it has arrived.
    pub fn buffered(&mut self) -> MyResult<Option<Transaction>> {
        while let Some(packet) = self.connection.buffered()? {
            let event = packet.get(1..).filter(|event| event.len() >= HEADER_BYTES && !is_end(&packet));
            let mut event = event.ok_or_else(|| Fault::transient("the server ended the binlog's stream"))?;
            if event[4] == event::FORMAT {
                self.has_checksums = event[event.len() - 5] == 1;
            } else if !event::HARMLESS.contains(&event[4]) {
                if let Some((checked, sum)) = event.split_last_chunk().filter(|_| self.has_checksums) {
                    event = (crc32fast::hash(checked) == u32::from_le_bytes(*sum))
                        .then_some(checked)
                        .ok_or_else(damaged)?;
                }
                if self.take(event)? {
                    return Ok(self.open.take());
                }
            }
        }
        Ok(None)
    }

    /// Returns whether the event ends the open transaction.
    fn take(&mut self, event: &[u8]) -> MyResult<bool> {
        let mut body = Fields(event);
        let (seconds, kind, server) = (body.little(4)?, body.byte()?, body.little(4)?);
        body.take(HEADER_BYTES - 9)?;
        let (mut unix_micros, mut has_begun) = (seconds * 1_000_000, false);
        let gtid = match kind {
            event::GTID => {
                let (_flags, id, number) = (body.byte()?, body.take(16)?, body.little(8)?);
                unix_micros =
                    body.take(17).and_then(|_| body.little(7)).map_or(unix_micros, |micros| micros & ((1 << 55) - 1));
                Gtid::Mysql { writer: (uuid(id), String::new()), number }
            }
            event::TAGGED_GTID => tagged_gtid(body)?,
            event::MARIADB_GTID => {
                let (sequence, domain) = (body.little(8)?, body.little(4)?);
                has_begun = body.byte()? & 1 == 0;
                Gtid::Mariadb { domain, server, sequence }
            }
            event::ANONYMOUS_GTID => {
                return Err(Fault::broken_history("a transaction was logged while gtid_mode was not ON").into());
            }
            event::INCIDENT => {
                return Err(Fault::broken_history("the server noted that changes are missing from its binlog").into());
            }
            event::PAYLOAD => return self.unpack(body),
            _ => return self.add(kind, body),
        };
        let (events, savepoints) = Default::default();
        let opened = Transaction {
            gtid,
            unix_micros: unix_micros as i64,
            events,
            ending: Ending::Commit,
            has_begun,
            savepoints,
        };
        self.tables.clear();
        // What a crash cut short was rolled back, and its GTID is free again.
        self.open = Some(opened);
        Ok(false)
    }

    /// A compressed transaction, which is read an event at a time.
    fn unpack(&mut self, mut body: Fields<'_>) -> MyResult<bool> {
        const COMPRESSION: u64 = 2;
        let mut is_zstd = false;
        while let field @ 1.. = body.packed()? {
            is_zstd |= Fields(body.string()?).packed()? == 0 && field == COMPRESSION;
        }
        let mut plain: Box<dyn Read> =
            if is_zstd { Box::new(BufReader::new(zstd::Decoder::with_buffer(body.0)?)) } else { Box::new(body.0) };
        let mut event = vec![0; HEADER_BYTES];
        loop {
            event.truncate(HEADER_BYTES);
            plain.read_exact(&mut event).map_err(MyError::unreadable)?;
            event.resize(Fields(&event[9..]).little(4)?.clamp(HEADER_BYTES as u64, MAX_EVENT_BYTES) as usize, 0);
            plain.read_exact(&mut event[HEADER_BYTES..]).map_err(MyError::unreadable)?;
            if !event::HARMLESS.contains(&event[4]) && self.add(event[4], Fields(&event[HEADER_BYTES..]))? {
                return Ok(true);
            }
        }
    }

    fn add(&mut self, kind: u8, mut body: Fields<'_>) -> MyResult<bool> {
        let unknown = || MyError::unreadable(format!("a binlog event of type {kind}, which may hold changes"));
        let (open, whole) = (self.open.as_mut().ok_or_else(unknown)?, body.0);
        match kind {
            event::XID => return Ok(true),
            event::XA_PREPARE => {
                let (is_one_phase, format, first, second) =
                    (body.byte()? != 0, body.signed(4)?, body.little(4)?, body.little(4)?);
                let [first, second] = [body.take(first as usize)?, body.take(second as usize)?].map(hex::encode);
                if !is_one_phase {
                    open.ending = Ending::Prepare(format!("x'{first}',x'{second}',{format}"));
                }
                return Ok(true);
            }
            event::QUERY | event::LOAD_QUERY | event::COMPRESSED_QUERY => return open.statement(kind, body),
            event::TABLE_MAP => {
                let id = body.little(8)? & 0xffff_ffff_ffff;
                self.tables.retain(|known| *known != id);
                if super::table_map::names(&mut body)?[0] == self.connection.database.as_bytes() {
                    self.tables.push(id);
                    open.events.push(kind, &[whole])?;
                }
            }
            23..=25 | 30..=32 | event::PARTIAL_UPDATE | 166..=171
                if !self.tables.contains(&Fields(whole).little(6)?) => {}
            23..=25 | 30..=32 | event::PARTIAL_UPDATE | 166..=171 => {
                let start = body.take(8)?;
                if matches!(kind, 30..=39 | 169..) {
                    let extra = body.little(2)? as usize;
                    body.take(extra.saturating_sub(2))?;
                }
                let (action, rest) = (
                    match kind {
                        30..=32 => kind - 7,
                        166.. => event::INSERT + (kind - 166) % 3,
                        _ => kind,
                    },
                    body.0,
                );
                if kind < 166 {
                    return open.events.push(action, &[start, rest]).map(|()| false);
                }
                let bitmap = (body.packed()? as usize).div_ceil(8);
                body.take(if action == event::UPDATE { 2 * bitmap } else { bitmap })?;
                open.events.push(action, &[start, &rest[..rest.len() - body.0.len()], &inflate(body)?])?;
            }
            _ => return Err(unknown()),
        }
        Ok(false)
    }
}

fn damaged() -> Fault {
    Fault::new(Recovery::Resync, "a binlog event does not match its checksum").remedy("check the source's disk")
}

impl Transaction {
    /// Keeps a statement as its collation, whether it has escapes, its default database, and its text.
    fn statement(&mut self, kind: u8, mut body: Fields<'_>) -> MyResult<bool> {
        const NO_BACKSLASH_ESCAPES: u64 = 1 << 20;
        let (_, database, _, settings) = (body.take(8)?, body.byte()?, body.take(2)?, body.little(2)?);
        body.take(if kind == event::LOAD_QUERY { 13 } else { 0 })?;
        let (mut settings, name, _) =
            (Fields(body.take(settings as usize)?), body.take(database.into())?, body.byte()?);
        let inflated = (kind == event::COMPRESSED_QUERY).then(|| inflate(body)).transpose()?;
        let sql = inflated.as_deref().unwrap_or(body.0);
        let word = |start: &str| sql.strip_prefix(start.as_bytes()).map(|rest| lossy(rest).to_lowercase());
        let savepoint = |start: &str| word(start).map(|name| name.trim_matches(['`', '"']).to_owned());
        if sql == b"BEGIN" || sql.starts_with(b"XA START ") {
            self.has_begun = true;
        } else if sql == b"COMMIT" {
            return Ok(true);
        } else if sql == b"ROLLBACK" {
            return self.events.cut_to(0).map(|()| true);
        } else if let Some((name, commits)) =
            word("XA COMMIT ").map(|name| (name, true)).or(word("XA ROLLBACK ").map(|name| (name, false)))
        {
            self.ending = Ending::Settle(name, commits);
            return Ok(true);
        } else if let Some(name) = savepoint("SAVEPOINT ") {
            self.savepoints.retain(|(known, _)| *known != name);
            self.savepoints.push((name, self.events.bytes));
        } else if let Some(name) = savepoint("ROLLBACK TO ") {
            // The server ignores accents in these names, by rules of its own.
            let is_known = self.savepoints.iter().any(|(known, _)| *known == name);
            if !is_known && !self.savepoints.iter().all(|(known, _)| known.is_ascii() && name.is_ascii()) {
                return Err(MyError::unreadable(format!(
                    "a rollback to {name}, which is spelt like none of the savepoints"
                )));
            }
            // A savepoint that was set before the first change is not logged.
            let bytes = self.savepoints.iter().find(|(known, _)| *known == name).map_or(0, |(_, bytes)| *bytes);
            self.events.cut_to(bytes)?;
        } else {
            let (mut has_escapes, mut collation) = (true, &[33, 0][..]);
            // The settings that matter come first, and the length of an unknown one cannot be told.
            while let Ok(code) = settings.byte() {
                match code {
                    0 | 3 => drop(settings.take(4)?),
                    1 => has_escapes = settings.little(8)? & NO_BACKSLASH_ESCAPES == 0,
                    6 => drop(settings.sized(1)?),
                    4 => (collation, settings) = (settings.take(2)?, Fields::default()),
                    _ => break,
                }
            }
            self.events.push(event::QUERY, &[collation, &[has_escapes.into(), database], name, sql])?;
            return Ok(!self.has_begun);
        }
        Ok(false)
    }
}
