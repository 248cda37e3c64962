//! The servers of a benchmark: for each engine one to read from and one to write to.

use crate::database::{Database, Engine};
use crate::servers::{Installation, MysqlServer, PostgresServer};
use anyhow::{Context, Result};

const POSTGRES: &str =
    "shared_buffers = 2GB\nmax_wal_size = 16GB\ncheckpoint_timeout = 1h\nwal_retrieve_retry_interval = 10ms\n";
const MYSQL: [&str; 3] =
    ["--innodb-buffer-pool-size=2G", "--loose-innodb-redo-log-capacity=1G", "--loose-innodb-log-file-size=1G"];

#[derive(Clone, Copy)]
pub enum Side {
    Source,
    Target,
}

#[derive(Default)]
pub struct Stand {
    postgres: Vec<PostgresServer>,
    mysql: Vec<MysqlServer>,
}

impl Stand {
    pub fn start(installation: &Installation, engines: &[Engine]) -> Result<Self> {
        let mut stand = Self::default();
        for &engine in engines {
            if engine == Engine::Postgres {
                stand.postgres =
                    (0..2).map(|_| PostgresServer::start(installation, POSTGRES)).collect::<Result<_>>()?;
            } else if engine.is_mysql_family() {
                crate::servers::provide_mysql(engine)?;
                // The target syncs, and keeps a binlog or not, as its engine does by default.
                let binlog = if engine == Engine::Mysql { "--sync-binlog=1" } else { "--skip-log-bin" };
                let target = [&MYSQL[..], &["--innodb-flush-log-at-trx-commit=1", binlog]].concat();
                stand.mysql.extend([MysqlServer::for_tests(engine, &MYSQL)?, MysqlServer::for_tests(engine, &target)?]);
            }
        }
        Ok(stand)
    }

    /// An empty database.
    pub fn create(&self, engine: Engine, side: Side) -> Result<Database> {
        match engine {
            Engine::Postgres => self.postgres.get(side as usize).context("no such server")?.reach.create_database(),
            Engine::Sqlite => {
                let database = engine.create()?;
                database.run("PRAGMA journal_mode = WAL").map(|()| database)
            }
            _ => {
                let mut servers = self.mysql.iter().filter(|server| server.reach.engine == engine);
                servers.nth(side as usize).context("no such server")?.reach.create_database()
            }
        }
    }

    /// Where native replication puts `source`. A MySQL replica has its databases made for it.
    pub fn replica_of(&self, source: &Database) -> Result<Database> {
        let Database::Mysql { server, name } = source else { return self.create(source.engine(), Side::Target) };
        let target = self.mysql.iter().rfind(|target| target.reach.engine == server.engine);
        Ok(target.context("no such server")?.reach.database(name))
    }

    /// Of the sources' servers and of the targets', so far.
    pub fn cpu_seconds(&self) -> [f64; 2] {
        let postgres = self.postgres.iter().map(PostgresServer::cpu_seconds);
        let mut seconds = [0.0; 2];
        for (nth, used) in postgres.chain(self.mysql.iter().map(MysqlServer::cpu_seconds)).enumerate() {
            seconds[nth % 2] += used.unwrap_or(f64::NAN);
        }
        seconds
    }
}

/// Leaves a server with no work of its own that could fall into a timing.
pub fn tidy(database: &Database) -> Result<()> {
    match database.engine() {
        Engine::Postgres => database.run("VACUUM ANALYZE").and_then(|()| database.run("CHECKPOINT")),
        _ => Ok(()),
    }
}
