//! Every test that needs a database or a node. They are one program so that they share one server.

mod apply_paths;
mod chaos;
mod commands;
mod connections;
mod contract;
mod crashes;
mod history;
mod load;
mod postgres;
mod samples;
mod schema_changes;
mod sqlite;
mod topologies;
mod types;

use anyhow::Result;
use trailgate_chaos_tests::cluster::Cluster;
use trailgate_chaos_tests::database::{Database, Engine};

const T: &str = "CREATE TABLE t (id integer PRIMARY KEY, v integer);";

fn database(engine: Engine, sql: &str) -> Result<Database> {
    let database = engine.create()?;
    database.run(sql).map(|()| database)
}

/// A source that `sql` has set up, replicating to an empty target.
fn replicating(from: Engine, to: Engine, sql: &str) -> Result<Cluster> {
    Cluster::running(&database(from, sql)?, &to.create()?, "")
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
