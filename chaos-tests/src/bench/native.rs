//! The databases' own replication: PostgreSQL's logical kind at its fastest, and the others' with default settings.

use crate::database::{Database, Engine};
use crate::servers::PASSWORD;
use anyhow::Result;

pub struct Native {
    source: Database,
    pub target: Database,
}

impl Native {
    /// Leaves it stopped, with nothing copied yet. On PostgreSQL the target must have the tables.
    pub fn new(source: &Database, target: Database, tables: &[&str]) -> Result<Self> {
        let native = Self { source: source.clone(), target };
        native.command(&match source {
            Database::Mysql { server, .. } if server.engine == Engine::Mysql => format!(
                "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = {}, SOURCE_USER = 'root', \
                 SOURCE_PASSWORD = '{PASSWORD}', SOURCE_AUTO_POSITION = 1, GET_SOURCE_PUBLIC_KEY = 1",
                server.port
            ),
            Database::Mysql { server, .. } => format!(
                "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = 'root', \
                 MASTER_PASSWORD = '{PASSWORD}', MASTER_USE_GTID = slave_pos",
                server.port
            ),
            _ => {
                source.run(&format!("CREATE PUBLICATION native FOR TABLE {}", tables.join(", ")))?;
                let streaming = if source.number("SHOW server_version_num")? >= 160_000 { "parallel" } else { "on" };
                let options = format!("binary = true, streaming = {streaming}, enabled = false");
                format!("CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION native WITH ({options})", source.url())
            }
        })?;
        Ok(native)
    }

    /// A replica's database is not there until it has been replicated.
    fn command(&self, sql: &str) -> Result<()> {
        match &self.target {
            Database::Mysql { server, .. } => server.database("mysql").run(sql),
            target => target.run(sql),
        }
    }

    fn is_postgres(&self) -> bool {
        self.source.engine() == Engine::Postgres
    }

    pub fn start(&self) -> Result<()> {
        self.command(if self.is_postgres() { "ALTER SUBSCRIPTION native ENABLE" } else { "START REPLICA" })
    }

    pub fn stop(&self) -> Result<()> {
        if !self.is_postgres() {
            return self.command("STOP REPLICA");
        }
        let copying = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'";
        crate::until("native replication has copied the tables", || Ok(self.target.number(copying)? == 0))?;
        self.command("ALTER SUBSCRIPTION native DISABLE")?;
        let active = "SELECT count(*) FROM pg_replication_slots WHERE active AND slot_name = 'native'";
        crate::until("the subscriber is gone", || Ok(self.source.number(active)? == 0))
    }

    /// As [`super::course::Course::rest`].
    pub fn rest(&self) -> Result<()> {
        let advance = "SELECT pg_replication_slot_advance('native', pg_current_wal_lsn())";
        (0..2).filter(|_| self.is_postgres()).try_for_each(|_| self.source.run(advance))
    }

    pub fn remove(&self) -> Result<()> {
        self.command("DROP SUBSCRIPTION native").and_then(|()| self.source.run("DROP PUBLICATION native"))
    }
}
