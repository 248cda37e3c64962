//! MySQL 8.0 to 9 and MariaDB 10.6 and later.
//!
//! One thin client serves every connection, so that statements can be pipelined and the binlog read
//! straight from the socket's buffer. A URL names one database, which also holds Trailgate's own tables.

mod binlog;
mod catalog;
mod charset;
mod connection;
mod create;
mod decoder;
mod endpoint;
mod error;
mod fields;
mod grants;
mod gtid;
mod handshake;
mod json;
mod literal;
mod log;
mod look_up;
mod peer;
mod scan;
mod shape;
mod snapshot;
mod source;
mod spool;
mod statement;
mod table_map;
mod target;
#[cfg(test)]
mod tests;
mod values;
mod version_triggers;
mod write;

use crate::net::Endpoint;
use crate::sql::quote;
use crate::{Cancel, Database, Source, SourceScope, Target, TargetScope};
use connection::Connection;
use std::path::Path;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;

const OWN_PREFIX: &str = "_trailgate_";
const DROP_ATTEMPTS: u32 = 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Flavour {
    Mysql,
    Mariadb,
}

impl Flavour {
    fn engine(self) -> &'static str {
        match self {
            Flavour::Mysql => "mysql",
            Flavour::Mariadb => "mariadb",
        }
    }

    /// Whether `engine` spells its types as these two do.
    fn is_kin(engine: &str) -> bool {
        [Flavour::Mysql, Flavour::Mariadb].iter().any(|flavour| flavour.engine() == engine)
    }

    /// The collation under which only equal texts are equal.
    fn exact_collation(self) -> &'static str {
        match self {
            Flavour::Mysql => "utf8mb4_0900_bin",
            Flavour::Mariadb => "utf8mb4_nopad_bin",
        }
    }
}

fn own_name(cluster: &str, name: &str) -> String {
    format!("{OWN_PREFIX}{cluster}_{name}")
}

/// The kinds of row in the table `notices`, which exist only to be read from the binlog.
mod notice {
    /// Its body is the path of the changes that follow.
    pub const MARK: &str = "mark";
    /// The same, from a writer that settles versions itself.
    pub const PEER_MARK: &str = "peer";
    pub const NOW: &str = "now";
    pub const ADDED: &str = "added";
    pub const CHANGED: &str = "changed";

    /// Statements for within a transaction.
    pub fn sql(cluster: &str, kind: &str, name: &str, body: &str) -> String {
        let (table, id) = (super::quote(&super::own_name(cluster, "notices")), fastrand::i64(..));
        let [name, body] = [name, body].map(super::literal::text);
        format!("INSERT INTO {table} VALUES ({id}, '{kind}', {name}, {body}); DELETE FROM {table} WHERE id = {id}")
    }
}

pub(crate) struct Mysql(Arc<Endpoint>);

impl Mysql {
    /// `url` is what follows the scheme's colon. Either scheme serves either server.
    pub fn parse(scheme: &'static str, url: &str, folder: &Path) -> Result<Self, Fault> {
        Ok(Self(Arc::new(endpoint::parse(scheme, url, folder)?)))
    }
}

impl Database for Mysql {
    fn label(&self) -> String {
        self.0.to_string()
    }

    fn source(&self, scope: &SourceScope, cancel: &Cancel) -> Result<Box<dyn Source>, Fault> {
        Ok(Box::new(source::MysqlSource { connection: Connection::open(&self.0, cancel)?, scope: scope.clone() }))
    }

    fn target(&self, scope: &TargetScope, cancel: &Cancel) -> Result<Box<dyn Target>, Fault> {
        Ok(Box::new(target::MysqlTarget::connect(&self.0, scope, cancel)?))
    }

    fn teardown(&self, cluster: &str, _: &str) -> Result<bool, Fault> {
        let (mut connection, prefix) = (Connection::open(&self.0, &Cancel::default())?, own_name(cluster, ""));
        let mut found = false;
        connection.run(&format!("SET {}", target::LOCK_TIMEOUTS))?;
        // Triggers first: while one is left, the application's writes need the tables.
        for (kind, schema) in [("trigger", "trigger_schema"), ("table", "table_schema")] {
            let sql = format!("SELECT {kind}_name FROM information_schema.{kind}s WHERE {schema} = database()");
            for name in connection.column(&sql)?.iter().filter(|name| name.starts_with(&prefix)) {
                let drop = |_| connection.run(&format!("DROP {kind} IF EXISTS {}", quote(name)));
                // The application queues behind a statement that waits for a table, so each wait is short.
                let outcome = (0..DROP_ATTEMPTS)
                    .map(drop)
                    .find(|outcome| !outcome.as_ref().is_err_and(|error| error.has_code(&[error::LOCK_TIMEOUT])));
                let busy = || {
                    Fault::transient("a transaction of the application's keeps a table in use")
                        .remedy("run this again when it has ended")
                };
                outcome.ok_or_else(busy)??;
                found = true;
            }
        }
        Ok(found)
    }
}
