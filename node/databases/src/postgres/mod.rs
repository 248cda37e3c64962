//! PostgreSQL 15 to 18.
//!
//! One thin client on `postgres-protocol` serves every connection. The replication protocol needs it
//! in any case, and it lets statements and COPY share one pipeline.

mod backlog;
mod binary;
mod binary_load;
mod catalog;
mod connection;
mod copy;
mod create;
mod endpoint;
mod error;
mod handshake;
mod log;
mod pairing;
mod peer;
mod pgoutput;
mod recipe;
mod sequences;
mod sets;
mod setup;
mod snapshot;
mod source;
mod statements;
mod stream;
mod target;
mod teardown;
#[cfg(test)]
mod tests;
mod types;
mod version_triggers;
mod write;

use crate::net::Endpoint;
use crate::{Cancel, Database, Source, SourceScope, Target, TargetScope};
use std::path::Path;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::TableName;

const ENGINE: &str = "postgresql";
const DEFAULT_SCHEMA: &str = "public";
const OWN_SCHEMA: &str = "trailgate";
/// In a mark, this says that the writer settles versions itself.
const PEER_MARK: &str = "peer";
/// In its place, this says that a table's rows have been deleted ahead of its truncate.
const EMPTIED_MARK: &str = "emptied";

pub(crate) struct Postgres(Arc<Endpoint>);

impl Postgres {
    /// `url` is what follows the scheme's colon.
    pub fn parse(url: &str, folder: &Path) -> Result<Self, Fault> {
        Ok(Self(Arc::new(endpoint::parse(url, folder)?)))
    }
}

impl Database for Postgres {
    fn label(&self) -> String {
        self.0.to_string()
    }

    fn source(&self, scope: &SourceScope, cancel: &Cancel) -> Result<Box<dyn Source>, Fault> {
        Ok(Box::new(source::PostgresSource::connect(&self.0, scope, cancel)?))
    }

    fn target(&self, scope: &TargetScope, cancel: &Cancel) -> Result<Box<dyn Target>, Fault> {
        Ok(Box::new(target::PostgresTarget::connect(&self.0, scope, cancel)?))
    }

    fn teardown(&self, cluster: &str, name: &str) -> Result<bool, Fault> {
        Ok(teardown::run(&self.0, cluster, name)?)
    }
}

fn table_name(schema: &str, name: &str) -> TableName {
    TableName { schema: schema.into(), name: name.into(), in_default_schema: schema == DEFAULT_SCHEMA }
}

fn qualified(schema: &str, name: &str) -> String {
    format!("{}.{}", crate::sql::quote(schema), crate::sql::quote(name))
}

/// The name of a capture's slot and of its publication.
fn capture_name(cluster: &str, database: &str) -> String {
    format!("trailgate_{cluster}_{database}").to_lowercase().replace('-', "_")
}

/// A place in the write-ahead log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Lsn(u64);

impl Lsn {
    /// Reads the server's form, or a position.
    fn parse(text: &str) -> Result<Self, error::PgError> {
        let halves = text.trim_start_matches("lsn:").split_once('/');
        let half = |digits: &str| u32::from_str_radix(digits, 16).ok().map(u64::from);
        let lsn = halves.and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)));
        lsn.ok_or_else(|| Fault::broken_history(format!("{text} is not a position in a PostgreSQL log")).into())
    }

    /// Of fixed width, so that text order is log order. This runs twice for each transaction.
    fn with_text<T>(self, then: impl FnOnce(&str) -> T) -> T {
        let mut text = *b"lsn:00000000/00000000";
        for (nibble, at) in (4..12).chain(13..21).rev().enumerate() {
            text[at] = b"0123456789ABCDEF"[(self.0 >> (4 * nibble)) as usize & 15];
        }
        then(str::from_utf8(&text).unwrap_or_default())
    }

    fn position(self) -> Position {
        self.with_text(|text| Position::new(text))
    }
}

/// The server's form.
impl std::fmt::Display for Lsn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}
