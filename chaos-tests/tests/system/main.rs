//! Every test that needs a database or a node. They are one program so that they share one server.

mod apply_paths;
mod chains;
mod chaos;
mod commands;
mod conflicts;
mod connections;
mod consolidation;
mod contract;
mod crashes;
mod history;
mod load;
mod peer_keys;
mod peers;
mod postgres;
mod samples;
mod schema_changes;
mod sqlite;
mod topologies;
mod types;

use anyhow::Result;
use trailgate_chaos_tests::cluster::Cluster;
use trailgate_chaos_tests::database::{Database, Engine};
use trailgate_chaos_tests::mesh::Mesh;

const T: &str = "CREATE TABLE t (id integer PRIMARY KEY, v integer);";

fn database(engine: Engine, sql: &str) -> Result<Database> {
    let database = engine.create()?;
    database.run(sql).map(|()| database)
}

/// A source that `sql` has set up, replicating to an empty target.
fn replicating(from: Engine, to: Engine, sql: &str) -> Result<Cluster> {
    Cluster::running(&database(from, sql)?, &to.create()?, "")
}

const PEER_NAMES: [&str; 3] = ["a", "b", "c"];

/// Peers `a`, `b` and perhaps `c`, not yet running, of which `sql` has set up the first. `more` goes into their flow.
fn new_peers(engines: &[Engine], sql: &str, more: &str) -> Result<Mesh> {
    let databases = engines.iter().map(|engine| engine.create()).collect::<Result<Vec<_>>>()?;
    databases[0].run(sql)?;
    let named: Vec<_> = PEER_NAMES.into_iter().zip(&databases).collect();
    Mesh::new(&named, &format!("[flows.main]\npeers = {:?}\n{more}\n", &PEER_NAMES[..engines.len()]))
}

/// The same, started and caught up.
fn peers(engines: &[Engine], sql: &str, more: &str) -> Result<Mesh> {
    let mut mesh = new_peers(engines, sql, more)?;
    mesh.start_all()?;
    mesh.wait().map(|()| mesh)
}

/// Makes a test of each function for each of the four pairs of engines.
macro_rules! for_each_pair {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use trailgate_chaos_tests::database::Engine::{Postgres, Sqlite};
            #[test]
            fn postgres_to_postgres() -> anyhow::Result<()> { super::$test(Postgres, Postgres) }
            #[test]
            fn postgres_to_sqlite() -> anyhow::Result<()> { super::$test(Postgres, Sqlite) }
            #[test]
            fn sqlite_to_postgres() -> anyhow::Result<()> { super::$test(Sqlite, Postgres) }
            #[test]
            fn sqlite_to_sqlite() -> anyhow::Result<()> { super::$test(Sqlite, Sqlite) }
        }
    )*};
}

macro_rules! for_each_engine {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use trailgate_chaos_tests::database::Engine::{Postgres, Sqlite};
            #[test]
            fn postgres() -> anyhow::Result<()> { super::$test(Postgres) }
            #[test]
            fn sqlite() -> anyhow::Result<()> { super::$test(Sqlite) }
        }
    )*};
}
pub(crate) use {for_each_engine, for_each_pair};
