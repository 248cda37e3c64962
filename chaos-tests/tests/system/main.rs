//! Every test that needs a database or a node. They are one program so that they share one server.

mod all_types;
mod apply_paths;
mod chains;
mod chaos;
mod commands;
mod conflicts;
mod connections;
mod consolidation;
mod contract;
mod crashes;
mod delay;
mod expressions;
mod fast_paths;
mod history;
mod load;
mod mappings;
mod mysql;
mod mysql_log;
mod parking;
mod peer_keys;
mod peers;
mod postgres;
mod samples;
mod schema_changes;
mod sqlite;
mod topologies;
mod types;

use anyhow::Result;
use trailgate_chaos_tests::cluster::{Cluster, WEST};
use trailgate_chaos_tests::database::{Database, Engine};
use trailgate_chaos_tests::mesh::Mesh;
use trailgate_protocol::batch::Contents;
use trailgate_protocol::custody::Standing;
use trailgate_protocol::position::Position;

const T: &str = "CREATE TABLE t (id integer PRIMARY KEY, v integer);";

fn database(engine: Engine, sql: &str) -> Result<Database> {
    let database = engine.create()?;
    database.run(sql).map(|()| database)
}

/// A source that `sql` has set up, replicating to an empty target.
fn replicating(from: Engine, to: Engine, sql: &str) -> Result<Cluster> {
    Cluster::running(&database(from, sql)?, &to.create()?, "")
}

/// As [`replicating`], with `more` at the end of the flow.
fn flowing(from: Engine, to: Engine, sql: &str, more: &str) -> Result<Cluster> {
    Cluster::running(&database(from, sql)?, &to.create()?, more)
}

/// Stops the target's node, and returns every batch of its trail. It must still have all since the load.
fn collected(cluster: &mut Cluster) -> Result<Vec<Contents>> {
    cluster.stop(WEST)?;
    let trail = trailgate_trail::Trail::open(&cluster.path("data/west/trails/main.source.target"))?;
    let mut start = trail.standing().map(|standing| standing.reached).expect("the trail is started");
    let loaded = cluster.target.own_table("loaded_tables")?;
    start.bookmark = Position::new(cluster.target.show(&format!("SELECT min(position) FROM {loaded}"))?).into();
    let (mut reader, mut batches) = (trail.reader(&Standing::at(start))?, Vec::new());
    while let Some(batch) = reader.read()? {
        batches.push(batch.unpack(&mut Default::default())?);
    }
    Ok(batches)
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

/// Makes a module of tests, each of which calls `$test` with its own engines.
macro_rules! on_engines {
    ($test:ident: $($name:ident($($engine:ident),+)),+ $(,)?) => {
        mod $test {$(
            #[test]
            fn $name() -> anyhow::Result<()> { super::$test($(trailgate_chaos_tests::database::Engine::$engine),+) }
        )+}
    };
}

/// Makes a test of each function for each pair of PostgreSQL and SQLite. `with_mysql:` adds six pairs, which
/// have MySQL and MariaDB on each side and facing each other engine.
macro_rules! for_each_pair {
    (@ $test:ident $($more:tt)*) => {
        crate::on_engines!($test:
            postgres_to_postgres(Postgres, Postgres), postgres_to_sqlite(Postgres, Sqlite),
            sqlite_to_postgres(Sqlite, Postgres), sqlite_to_sqlite(Sqlite, Sqlite), $($more)*
        );
    };
    (with_mysql: $($test:ident),* $(,)?) => {$(
        crate::for_each_pair!(@ $test
            mysql_to_postgres(Mysql, Postgres), postgres_to_mysql(Postgres, Mysql),
            mariadb_to_sqlite(Mariadb, Sqlite), sqlite_to_mariadb(Sqlite, Mariadb),
            mysql_to_mariadb(Mysql, Mariadb), mariadb_to_mysql(Mariadb, Mysql)
        );
    )*};
    ($($test:ident),* $(,)?) => {$(crate::for_each_pair!(@ $test);)*};
}

/// Makes a test of each function for PostgreSQL and SQLite. `with_mysql:` adds MySQL and MariaDB.
macro_rules! for_each_engine {
    (with_mysql: $($test:ident),* $(,)?) => {$(
        crate::on_engines!($test: postgres(Postgres), sqlite(Sqlite), mysql(Mysql), mariadb(Mariadb));
    )*};
    ($($test:ident),* $(,)?) => {$(crate::on_engines!($test: postgres(Postgres), sqlite(Sqlite));)*};
}
pub(crate) use {for_each_engine, for_each_pair, on_engines};
