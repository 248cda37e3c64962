//! A session: messages in and out, and plain queries whose values are text.

use super::error::{PgError, PgResult};
use crate::Cancel;
use crate::ledger::TextRow;
use crate::net::Endpoint;
use crate::net::{Wire, shrink};
use bytes::{Buf, BufMut, BytesMut};
use fallible_iterator::FallibleIterator;
use foldhash::HashMap;
use postgres_protocol::IsNull;
use postgres_protocol::message::backend::{CommandCompleteBody, Message};
use postgres_protocol::message::frontend::{self, BindError};
use serde::de::DeserializeOwned;
use std::io;
use std::sync::Arc;

const MAX_KEPT: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Queries,
    /// Queries, under an `application_name` by which the session can be found again.
    Named(&'a str),
    Replication,
    /// A look at another session, which must not itself wait for long.
    Probe,
}

pub(super) struct Connection {
    pub wire: Wire,
    pub input: BytesMut,
    /// Sent by [`Self::flush`], or before the next wait for a reply.
    pub output: BytesMut,
    /// The server's major version.
    pub version: u32,
    /// The names under which [`Self::execute`] has prepared statements.
    pub kept: HashMap<String, String>,
}

/// One parameter of a statement.
pub(super) struct Parameter<B> {
    pub is_binary: bool,
    pub value: Option<B>,
}

pub(super) fn affected_rows(body: &CommandCompleteBody) -> u64 {
    body.tag().ok().and_then(|tag| tag.rsplit(' ').next()?.parse().ok()).unwrap_or(0)
}

impl Connection {
    pub fn open(endpoint: &Arc<Endpoint>, purpose: Purpose<'_>, cancel: &Cancel) -> PgResult<Self> {
        super::handshake::open(endpoint, purpose, cancel)
    }

    pub fn over(wire: Wire) -> Self {
        Self { wire, input: BytesMut::new(), output: BytesMut::new(), version: 0, kept: HashMap::default() }
    }

    pub fn flush(&mut self) -> PgResult<()> {
        if !self.output.is_empty() {
            self.wire.write(&self.output)?;
            self.output.clear();
            shrink(&mut self.output);
        }
        Ok(())
    }

    #[inline]
    pub fn receive(&mut self) -> PgResult<Message> {
        self.flush()?;
        loop {
            if let Some(message) = Message::parse(&mut self.input)? {
                return Ok(message);
            }
            self.wire.read(&mut self.input)?;
        }
    }

    /// Hands every reply to `each` until the server is ready again, and then returns its first error.
    pub fn drain(&mut self, mut each: impl FnMut(Message) -> PgResult<()>) -> PgResult<()> {
        self.drain_with(|connection| match connection.receive() {
            Ok(message) if !matches!(message, Message::ReadyForQuery(_) | Message::ErrorResponse(_)) => {
                each(message).map(|()| None)
            }
            other => Ok(Some(other)),
        })
    }

    /// `next` returns what it has received and not dealt with.
    #[inline]
    fn drain_with(&mut self, mut next: impl FnMut(&mut Self) -> PgResult<Option<PgResult<Message>>>) -> PgResult<()> {
        let mut error: Option<PgError> = None;
        loop {
            match next(self)? {
                Some(Ok(Message::ReadyForQuery(_))) => return error.map_or(Ok(()), Err),
                Some(Ok(Message::ErrorResponse(body))) => drop(error.get_or_insert(body.into())),
                // A server that is going down says why before it hangs up.
                Some(Err(lost)) => return Err(error.unwrap_or(lost)),
                _ => {}
            }
        }
    }

    /// Runs a `COPY TO STDOUT`.
    pub fn copy_out(&mut self, sql: &str, each: impl FnMut(&[u8]) -> PgResult<()>) -> PgResult<()> {
        frontend::query(sql, &mut self.output)?;
        self.copied_rows(each)
    }

    /// Gives `each` the rows of a `COPY TO STDOUT`, where they lie in the buffer.
    #[inline]
    pub fn copied_rows(&mut self, mut each: impl FnMut(&[u8]) -> PgResult<()>) -> PgResult<()> {
        self.drain_with(|connection| {
            let mut rest = &connection.input[..];
            while let Some((&[b'd', a, b, c, d], body)) = rest.split_first_chunk()
                && let Some((row, more)) =
                    body.split_at_checked((u32::from_be_bytes([a, b, c, d]) as usize).wrapping_sub(4))
            {
                each(row)?;
                rest = more;
            }
            connection.input.advance(connection.input.len() - rest.len());
            match connection.receive() {
                Ok(Message::CopyData(row)) => each(row.data()).map(|()| None),
                other => Ok(Some(other)),
            }
        })
    }

    pub fn collect(&mut self) -> PgResult<(Vec<TextRow>, u64)> {
        let (mut rows, mut affected) = (Vec::new(), 0);
        self.drain(|message| {
            match message {
                Message::DataRow(row) => {
                    let text = |range| String::from_utf8_lossy(&row.buffer()[range]).into_owned();
                    rows.push(row.ranges().map(|range: Option<std::ops::Range<usize>>| Ok(range.map(text))).collect()?);
                }
                Message::CommandComplete(body) => affected = affected_rows(&body),
                _ => {}
            }
            Ok(())
        })?;
        Ok((rows, affected))
    }

    /// Runs statements that have no parameters.
    pub fn run(&mut self, sql: &str) -> PgResult<Vec<TextRow>> {
        frontend::query(sql, &mut self.output)?;
        Ok(self.collect()?.0)
    }

    /// Queues one execution of the prepared statement `name`.
    pub fn queue<B: AsRef<[u8]>>(&mut self, name: &str, parameters: &[Parameter<B>]) -> PgResult<()> {
        let formats = parameters.iter().map(|parameter| i16::from(parameter.is_binary));
        let put = |parameter: &Parameter<B>, out: &mut BytesMut| {
            parameter.value.iter().for_each(|value| out.put_slice(value.as_ref()));
            Ok(if parameter.value.is_some() { IsNull::No } else { IsNull::Yes })
        };
        frontend::bind("", name, formats, parameters, put, None, &mut self.output).map_err(|error| match error {
            BindError::Conversion(error) => io::Error::other(error),
            BindError::Serialization(error) => error,
        })?;
        Ok(frontend::execute("", 0, &mut self.output)?)
    }

    /// Returns the rows, and how many were affected.
    pub fn execute(&mut self, sql: &str, parameters: &[&str]) -> PgResult<(Vec<TextRow>, u64)> {
        let known = self.kept.get(sql).cloned();
        // Planning a look at the catalogue takes ten times as long as the look.
        let keeps = known.is_none() && !parameters.is_empty() && self.kept.len() < MAX_KEPT;
        let name = if keeps { format!("k{:016x}", fastrand::u64(..)) } else { known.clone().unwrap_or_default() };
        if known.is_none() {
            frontend::parse(&name, sql, None, &mut self.output)?;
        }
        let parameters: Vec<_> =
            parameters.iter().map(|text| Parameter { is_binary: false, value: Some(text) }).collect();
        self.queue(&name, &parameters)?;
        frontend::sync(&mut self.output);
        let outcome = self.collect();
        match (keeps, &outcome) {
            (true, Ok(_)) => drop(self.kept.insert(sql.into(), name)),
            // It may or may not have been prepared. This goes out with the next statement.
            (true, Err(_)) => frontend::close(b'S', &name, &mut self.output)?,
            (false, _) => {}
        }
        outcome
    }

    /// The first value of the first row.
    pub fn value(&mut self, sql: &str, parameters: &[&str]) -> PgResult<Option<String>> {
        Ok(self.execute(sql, parameters)?.0.into_iter().next().and_then(|row| row.into_iter().next()?))
    }

    pub fn is_true(&mut self, sql: &str, parameters: &[&str]) -> PgResult<bool> {
        Ok(self.value(sql, parameters)?.as_deref() == Some("t"))
    }

    /// Each row of `sql` as a `T`, whose fields are named as the columns are.
    pub fn structs<T: DeserializeOwned>(&mut self, sql: &str, parameters: &[&str]) -> PgResult<Vec<T>> {
        let (rows, _) = self.execute(&format!("SELECT row_to_json(found) FROM ({sql}) found"), parameters)?;
        let parse = |json: String| serde_json::from_str(&json).map_err(|error| PgError::Io(error.into()));
        rows.into_iter().flatten().flatten().map(parse).collect()
    }

    /// The start time tells a server from a copy of its files.
    pub fn identity(&mut self) -> PgResult<String> {
        Ok(self
            .value(
                "SELECT concat_ws(' ', pg_postmaster_start_time(), current_setting('port'), current_database())",
                &[],
            )?
            .unwrap_or_default())
    }

    /// Runs `body` in a transaction, during which no other Trailgate changes this database's set-up.
    pub fn exclusively<T>(&mut self, body: impl FnOnce(&mut Self) -> PgResult<T>) -> PgResult<T> {
        let outcome =
            self.run("BEGIN; SELECT pg_advisory_xact_lock(hashtext('trailgate'), 0)").and_then(|_| body(self));
        let ended = self.run(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" });
        outcome.and_then(|value| ended.map(|_| value))
    }
}
