//! SQLite.
//!
//! It has no log that others can read, and its hooks see only their own connection. So triggers write
//! each change to a table, whichever program makes it.

mod catalog;
mod connection;
mod create;
mod log;
mod peer;
mod schema_sql;
mod setup;
mod snapshot;
mod source;
mod target;
mod teardown;
mod triggers;
mod types;
mod version_triggers;
mod write;

use crate::{Cancel, Database, Source, SourceScope, Target, TargetScope};
use std::path::{Path, PathBuf};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Position;
use trailgate_protocol::schema::TableName;

const ENGINE: &str = "sqlite";
const OWN_PREFIX: &str = "_trailgate_";

pub(crate) struct Sqlite(PathBuf);

impl Sqlite {
    /// `url` is what follows the scheme's colon: a path, with or without `//` before it.
    pub fn parse(url: &str, folder: &Path) -> Result<Self, Fault> {
        match url.strip_prefix("//").unwrap_or(url).trim() {
            path if path.is_empty() || path == ":memory:" || path.contains('?') => {
                Err(Fault::definite("a SQLite URL is the path of a file, and nothing else")
                    .remedy("write sqlite:shop.db or sqlite:/var/lib/shop.db"))
            }
            path => Ok(Self(folder.join(path).components().collect())),
        }
    }
}

impl Database for Sqlite {
    fn label(&self) -> String {
        format!("sqlite:{}", self.0.display())
    }

    fn exists(&self) -> bool {
        self.0.exists()
    }

    fn create(&self) -> Result<(), Fault> {
        if self.exists() { Ok(()) } else { Ok(connection::File::create(&self.0).map(drop)?) }
    }

    fn source(&self, scope: &SourceScope, cancel: &Cancel) -> Result<Box<dyn Source>, Fault> {
        Ok(Box::new(source::SqliteSource::open(&self.0, scope, cancel)?))
    }

    fn target(&self, scope: &TargetScope, _: &Cancel) -> Result<Box<dyn Target>, Fault> {
        Ok(Box::new(target::SqliteTarget::open(&self.0, scope)?))
    }

    fn teardown(&self, cluster: &str, _: &str) -> Result<bool, Fault> {
        Ok(teardown::run(&self.0, cluster)?)
    }
}

fn table_name(name: &str) -> TableName {
    TableName { schema: "main".into(), name: name.into(), in_default_schema: true }
}

/// Starts the name of every object of one cluster.
fn cluster_prefix(cluster: &str) -> String {
    format!("{OWN_PREFIX}{cluster}_")
}

/// Starts the name of every object of one capture, which so needs no quotes.
fn capture_prefix(scope: &SourceScope) -> String {
    format!("{}{}_", cluster_prefix(&scope.cluster), scope.database.replace('-', "_").to_lowercase())
}

/// The position just after the change with this id. Of fixed width, so that text order is log order.
fn with_position<T>(id: i64, then: impl FnOnce(&str) -> T) -> T {
    let (mut text, mut digits) = (*b"change:0000000000000000000", itoa::Buffer::new());
    let digits = digits.format(id.max(0)).as_bytes();
    let start = text.len() - digits.len();
    text[start..].copy_from_slice(digits);
    then(str::from_utf8(&text).unwrap_or_default())
}

fn position(id: i64) -> Position {
    with_position(id, |text| Position::new(text))
}

fn change_id(position: &Position) -> Result<i64, Fault> {
    let id = position.as_str().strip_prefix("change:").and_then(|digits| digits.parse().ok());
    id.ok_or_else(|| Fault::broken_history(format!("{position} is not a position in a SQLite file")))
}
