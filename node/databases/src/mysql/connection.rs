//! A session: packets in and out, and plain queries whose values are text.

use super::Flavour;
use super::error::{MyError, MyResult};
use super::fields::{Fields, lossy};
use crate::Cancel;
use crate::ledger::TextRow;
use crate::net::{Endpoint, Wire, shrink};
use bytes::{Buf, BytesMut};
use std::sync::Arc;
use trailgate_protocol::schema::TableName;

/// A payload of this size continues in the next packet.
const FULL_PACKET: usize = 0xff_ffff;
const QUERY: u8 = 3;
const MORE_RESULTS: u64 = 8;

pub(super) struct Connection {
    pub wire: Wire,
    pub input: BytesMut,
    sequence: u8,
    pub flavour: Flavour,
    pub id: u32,
    /// As the server spells it.
    pub database: String,
    /// The server keeps tables' names in lower case.
    pub folds_names: bool,
    pub max_packet: usize,
}

/// What a statement that gives no rows reports.
#[derive(Default)]
pub(super) struct Done {
    pub affected: u64,
    /// Of an insert of several rows: how many found their key taken.
    pub duplicates: Option<u64>,
}

pub(super) fn is_end(packet: &[u8]) -> bool {
    packet.first() == Some(&0xfe) && packet.len() < 9
}

impl Connection {
    pub fn open(endpoint: &Arc<Endpoint>, cancel: &Cancel) -> MyResult<Self> {
        super::handshake::open(endpoint, cancel)
    }

    pub fn another(&self) -> MyResult<Self> {
        Self::open(&self.wire.endpoint, &self.wire.cancel)
    }

    pub fn over(wire: Wire) -> Self {
        let (input, sequence, id, database, folds_names, max_packet) = Default::default();
        Self { wire, input, sequence, flavour: Flavour::Mysql, id, database, folds_names, max_packet }
    }

    pub fn table_name(&self, name: &str) -> TableName {
        TableName { schema: self.database.clone(), name: name.into(), in_default_schema: true }
    }

    /// Continues an exchange.
    pub fn reply(&mut self, payload: &[u8]) -> MyResult<()> {
        let mut framed = Vec::with_capacity(payload.len().min(FULL_PACKET) + 4);
        for part in payload.chunks(FULL_PACKET).chain(payload.len().is_multiple_of(FULL_PACKET).then_some(&[][..])) {
            framed.clear();
            framed.extend((part.len() as u32 | u32::from(self.sequence) << 24).to_le_bytes());
            framed.extend_from_slice(part);
            self.sequence = self.sequence.wrapping_add(1);
            self.wire.write(&framed)?;
        }
        Ok(())
    }

    pub fn command(&mut self, command: u8, body: &[u8]) -> MyResult<()> {
        self.sequence = 0;
        self.reply(&[&[command], body].concat())
    }

    /// Sends statements, whose results [`Self::results`] must read before anything else is sent.
    pub fn send(&mut self, sql: &[u8]) -> MyResult<()> {
        self.command(QUERY, sql)
    }

    /// The next payload, if all of it has arrived.
    #[inline]
    pub fn buffered(&mut self) -> MyResult<Option<BytesMut>> {
        let (mut end, mut parts) = (0, 0);
        let last = loop {
            let Some(&[a, b, c, sequence]) = self.input.get(end..end + 4) else { return Ok(None) };
            let length = u32::from_le_bytes([a, b, c, 0]) as usize;
            (end, parts) = (end + 4 + length, parts + 1);
            if length < FULL_PACKET {
                break sequence;
            }
        };
        if self.input.len() < end {
            return Ok(None);
        }
        self.sequence = last.wrapping_add(1);
        let mut payload = self.input.split_to(end);
        for part in 1..parts {
            let start = part * (FULL_PACKET + 4) + 4;
            payload.copy_within(start..end.min(start + FULL_PACKET), 4 + part * FULL_PACKET);
        }
        payload.truncate(end - 4 * (parts - 1));
        payload.advance(4);
        if payload.first() == Some(&0xff) { Err(MyError::from_packet(&payload)) } else { Ok(Some(payload)) }
    }

    #[inline]
    pub fn packet(&mut self) -> MyResult<BytesMut> {
        loop {
            if let Some(payload) = self.buffered()? {
                return Ok(payload);
            }
            shrink(&mut self.input);
            self.wire.read(&mut self.input)?;
        }
    }

    /// Reads every statement's result. The server runs none after one that fails.
    pub fn results(
        &mut self,
        mut row: impl FnMut(Fields<'_>) -> MyResult<()>,
        mut done: impl FnMut(Done),
    ) -> MyResult<()> {
        loop {
            let first = self.packet()?;
            let status = if let [0, rest @ ..] = &first[..] {
                let mut fields = Fields(rest);
                let (affected, _id, status) = (fields.packed()?, fields.packed()?, fields.little(2)?);
                let words = lossy(fields.0);
                let duplicates =
                    words.split_once("Duplicates: ").and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
                done(Done { affected, duplicates });
                status
            } else {
                while !is_end(&self.packet()?) {}
                loop {
                    match self.packet()? {
                        end if is_end(&end) => break Fields(&end).little(5)? >> 24,
                        values => row(Fields(&values))?,
                    }
                }
            };
            if status & MORE_RESULTS == 0 {
                return Ok(());
            }
        }
    }

    /// Returns the rows of all statements, and how many the last one that gives none affected.
    pub fn execute(&mut self, sql: impl AsRef<[u8]>) -> MyResult<(Vec<TextRow>, u64)> {
        self.send(sql.as_ref())?;
        let (mut rows, mut affected) = (Vec::new(), 0);
        let row = |values: Fields<'_>| values.all(|values| Ok(values.nullable()?.map(lossy))).map(|row| rows.push(row));
        self.results(row, |done| affected = done.affected)?;
        Ok((rows, affected))
    }

    pub fn run(&mut self, sql: &str) -> MyResult<()> {
        self.execute(sql).map(drop)
    }

    /// The first `N` values of each row, with NULL as an empty text.
    pub fn rows<const N: usize>(&mut self, sql: &str) -> MyResult<Vec<[String; N]>> {
        let fixed = |row: TextRow| {
            let mut values = row.into_iter();
            std::array::from_fn(|_| values.next().flatten().unwrap_or_default())
        };
        Ok(self.execute(sql)?.0.into_iter().map(fixed).collect())
    }

    pub fn row<const N: usize>(&mut self, sql: &str) -> MyResult<[String; N]> {
        self.rows(sql)?.pop().ok_or_else(|| MyError::unreadable("no row, where one was due"))
    }

    pub fn column(&mut self, sql: &str) -> MyResult<Vec<String>> {
        Ok(self.rows(sql)?.into_iter().map(|[value]| value).collect())
    }

    pub fn is_true(&mut self, sql: &str) -> MyResult<bool> {
        Ok(self.column(sql)?.first().is_some_and(|value| value == "1"))
    }

    pub fn has_table(&mut self, name: &str) -> MyResult<bool> {
        self.is_true(&super::catalog::exists(name))
    }

    /// A copy of a server's files keeps its UUID, but not its place.
    pub fn identity(&mut self) -> MyResult<String> {
        let id = if self.flavour == Flavour::Mysql { "@@server_uuid" } else { "@@server_id" };
        let [identity] = self
            .row(&format!("SELECT concat_ws(' ', {id}, hex(@@hostname), @@port, hex(@@datadir), hex(database()))"))?;
        Ok(identity)
    }
}
