//! Sources and targets. Nothing outside this crate knows which engine it is talking to.
//!
//! Every call blocks, and is made from a thread that one actor owns. A [`Cancel`] ends any wait.

mod binding;
mod cancel;
mod conflicts;
mod drift;
mod ledger;
mod mysql;
mod net;
mod parking;
mod planning;
mod postgres;
mod roster;
mod source;
mod sql;
mod sqlite;
mod target;
mod versions;

pub use cancel::Cancel;
pub use conflicts::{ConflictLog, KEPT_CONFLICTS, KEPT_VALUE_BYTES};
pub use ledger::{Ledger, LoadedTable, Progress, TextRow};
pub use parking::{Parking, Stowed};
pub use roster::{Member, Roster};
pub use source::{LogSink, Origin, Snapshot, Source, SourceScope, Survey};
pub use target::{
    Captured, NativeLoad, Presence, Rehearsal, Target, TargetScope, WriteFault, is_about_row, is_clash, is_missing,
};
pub use versions::{Found, SharedTable, Versions, version_row};

use secrecy::{ExposeSecret, SecretString};
use std::path::Path;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;

/// A database that is named by a URL, and not yet connected to.
pub trait Database: Send + Sync {
    /// The URL in a standard form, without its password.
    fn label(&self) -> String;
    /// False for a database that Trailgate would create as a target.
    fn exists(&self) -> bool {
        true
    }
    /// Makes [`Self::exists`] true.
    fn create(&self) -> Result<(), Fault> {
        Ok(())
    }
    fn source(&self, scope: &SourceScope, cancel: &Cancel) -> Result<Box<dyn Source>, Fault>;
    fn target(&self, scope: &TargetScope, cancel: &Cancel) -> Result<Box<dyn Target>, Fault>;
    /// Removes all that `cluster` has put here, and returns whether there was any. `name` is what the cluster calls this database.
    fn teardown(&self, cluster: &str, name: &str) -> Result<bool, Fault>;
}

/// What a read-only look at a database's set-up found.
#[derive(Debug, Default)]
pub struct Findings {
    pub problems: Vec<Fault>,
    /// The statements that setting up would run.
    pub sql: Vec<String>,
}

/// The one provider of every TLS connection, to a database or a node.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, but it builds with a C compiler alone")]
pub fn crypto_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// `folder` is where relative paths in the URL start.
pub fn open(url: &SecretString, folder: &Path) -> Result<Arc<dyn Database>, Fault> {
    let (scheme, rest) = url.expose_secret().trim().split_once(':').unwrap_or_default();
    match scheme.to_lowercase().as_str() {
        "postgres" | "postgresql" => Ok(Arc::new(postgres::Postgres::parse(rest, folder)?)),
        "mysql" => Ok(Arc::new(mysql::Mysql::parse("mysql", rest, folder)?)),
        "mariadb" => Ok(Arc::new(mysql::Mysql::parse("mariadb", rest, folder)?)),
        "sqlite" => Ok(Arc::new(sqlite::Sqlite::parse(rest, folder)?)),
        _ => Err(Fault::definite("this URL is not for an engine that this release supports").remedy(
            "write postgres://USER:PASSWORD@HOST:PORT/DATABASE, the same with mysql or mariadb, or sqlite:PATH",
        )),
    }
}
