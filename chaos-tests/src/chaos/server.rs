//! A private server of any engine that has one, to crash and to restart.

use crate::database::{Database, Engine};
use crate::servers::{Installation, MysqlServer, PostgresServer};
use anyhow::Result;
use rustix::process::Signal;
use std::path::PathBuf;

pub enum Server {
    Postgres(PostgresServer),
    Mysql(MysqlServer),
}

impl Server {
    /// An empty database, and its server if it has one.
    pub fn start(installation: &Installation, engine: Engine) -> Result<(Database, Option<Self>)> {
        let without_tls = match engine {
            Engine::Sqlite => return Ok((engine.create()?, None)),
            Engine::Postgres => {
                let server = PostgresServer::for_tests(installation, "max_wal_size = 64MB\nmin_wal_size = 32MB")?;
                return Ok((server.reach.database("postgres"), Some(Self::Postgres(server))));
            }
            Engine::Mysql => "--tls-version=",
            Engine::Mariadb => "--skip-ssl",
        };
        // The proxy must be able to see a COMMIT.
        let server = MysqlServer::for_tests(engine, &[without_tls])?;
        Ok((server.reach.create_database()?, Some(Self::Mysql(server))))
    }

    pub fn port(&self) -> u16 {
        match self {
            Self::Postgres(server) => server.reach.port,
            Self::Mysql(server) => server.reach.port,
        }
    }

    pub fn data(&self) -> PathBuf {
        match self {
            Self::Postgres(server) => server.folder().join("data"),
            Self::Mysql(server) => server.folder().join("data"),
        }
    }

    pub fn crash(&mut self) -> Result<()> {
        match self {
            Self::Postgres(server) => server.stop(Signal::QUIT),
            Self::Mysql(server) => server.stop(Signal::KILL),
        }
    }

    pub fn shut_down(&mut self) -> Result<()> {
        match self {
            Self::Postgres(server) => server.stop(Signal::INT),
            Self::Mysql(server) => server.stop(Signal::TERM),
        }
    }

    pub fn resume(&mut self) -> Result<()> {
        match self {
            Self::Postgres(server) => server.resume(),
            Self::Mysql(server) => server.resume(),
        }
    }
}
