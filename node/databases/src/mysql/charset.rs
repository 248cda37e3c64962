//! Turns a column's bytes into UTF-8.
//!
//! The servers' character sets differ from the standards of the same names, and from each other's. So
//! the server itself is asked what each character is, once, when that character is first met.

use super::connection::Connection;
use super::error::{MyError, MyResult};
use crate::Cancel;
use crate::net::Endpoint;
use crate::sql::join;
use foldhash::HashMap;
use std::sync::Arc;
use trailgate_protocol::fault::{Fault, Recovery};

pub(super) struct Charsets {
    endpoint: Arc<Endpoint>,
    cancel: Cancel,
    connection: Option<Connection>,
    /// By collation: its character set, and the most bytes that a character takes.
    collations: HashMap<u64, (String, u32)>,
    /// By character set. No character's bytes are the start of another's.
    known: HashMap<String, HashMap<Vec<u8>, char>>,
}

impl Charsets {
    pub fn new(beside: &Connection) -> Self {
        let (endpoint, cancel) = (beside.wire.endpoint.clone(), beside.wire.cancel.clone());
        Self { endpoint, cancel, connection: None, collations: HashMap::default(), known: HashMap::default() }
    }

    /// One that is free while another is in the middle of a result.
    pub fn connection(&mut self) -> MyResult<&mut Connection> {
        let connection = self.connection.take().map_or_else(|| Connection::open(&self.endpoint, &self.cancel), Ok)?;
        Ok(self.connection.insert(connection))
    }

    pub fn of_collation(&mut self, id: u64) -> MyResult<(String, u32)> {
        // MariaDB lists the ids of its newer collations only in the second.
        for view in ["collations", "collation_character_set_applicability"] {
            if let Some(known) = self.collations.get(&id) {
                return Ok(known.clone());
            }
            let sql = format!(
                "SELECT character_set_name, maxlen FROM information_schema.{view} \
                 JOIN information_schema.character_sets USING (character_set_name) WHERE id = {id}"
            );
            let found = self
                .connection()?
                .rows(&sql)?
                .pop()
                .map(|[name, width]| (id, (name, width.parse().unwrap_or(1).max(1))));
            self.collations.extend(found);
        }
        self.collations.get(&id).cloned().ok_or_else(|| MyError::unreadable(format!("the collation number {id}")))
    }

    /// Gives `bytes` back, or else what it has put into `buffer`.
    #[inline]
    pub fn decode<'b>(&mut self, charset: &str, bytes: &'b [u8], buffer: &'b mut Vec<u8>) -> MyResult<&'b [u8]> {
        let unit = match charset {
            "" | "utf8mb4" | "utf8mb3" | "utf8" | "binary" => return Ok(bytes),
            "ucs2" | "utf16" | "utf16le" => 2,
            "utf32" => 4,
            _ if charset != "swe7" && bytes.is_ascii() => return Ok(bytes),
            _ => 1,
        };
        buffer.clear();
        let mut rest = bytes;
        while !rest.is_empty() {
            let known = self.known.get(charset);
            let starts = (unit..=4).step_by(unit).filter_map(|length| rest.get(..length));
            let (length, character) = match starts.clone().find_map(|start| Some((start.len(), *known?.get(start)?))) {
                Some(found) => found,
                None => self.learn(charset, &starts.collect::<Vec<_>>())?,
            };
            buffer.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes());
            rest = &rest[length..];
        }
        Ok(buffer)
    }

    pub fn text(&mut self, charset: &str, bytes: &[u8]) -> MyResult<String> {
        Ok(super::fields::lossy(self.decode(charset, bytes, &mut Vec::new())?))
    }

    /// Finds the shortest of `starts` that is a character. What the server cannot convert, it makes a question mark.
    fn learn(&mut self, charset: &str, starts: &[&[u8]]) -> MyResult<(usize, char)> {
        let convert = |start: &&[u8]| {
            format!("SELECT hex(CONVERT(CONVERT(x'{}' USING {charset}) USING utf8mb4))", hex::encode(start))
        };
        let answers =
            if starts.is_empty() { Vec::new() } else { self.connection()?.column(&join(starts, "; ", convert))? };
        for (start, answer) in starts.iter().zip(answers) {
            let text = hex::decode(answer).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
            let Ok(character) = text.parse::<char>() else { continue };
            if character != '?' || start.iter().filter(|byte| **byte != 0).eq(b"?") {
                self.known.entry(charset.into()).or_default().insert(start.to_vec(), character);
                return Ok((start.len(), character));
            }
        }
        Err(Fault::new(Recovery::Resync, "a text holds bytes that have no meaning in its character set")
            .cause(format!(
                "x'{}' does not start with a character of {charset} that Unicode has",
                hex::encode(starts.last().copied().unwrap_or_default())
            ))
            .remedy("correct the value, or give the column a binary type")
            .into())
    }
}
