//! Database servers: finding or installing them, and running throw-away instances on loopback.

mod install;
mod mysql;
mod mysql_install;
mod postgres;

pub use install::{Installation, VERSIONS, provide};
pub use mysql::{Mysql, MysqlServer};
pub use mysql_install::provide_mysql;
pub use postgres::{PASSWORD, Postgres, PostgresServer};

use crate::database::Engine;
use anyhow::{Context, Result};

/// How `cargo xtask test` tells the tests what it has set up.
pub const PORT_VARIABLE: &str = "TRAILGATE_TEST_POSTGRES_PORT";
pub const INSTALLATIONS_VARIABLE: &str = "TRAILGATE_TEST_POSTGRES_FOLDERS";
const NOT_SET_UP: &str = "no PostgreSQL server was started: run the tests with `cargo xtask test`";

/// Oldest first.
pub fn installations() -> Result<Vec<Installation>> {
    let folders = std::env::var_os(INSTALLATIONS_VARIABLE).context(NOT_SET_UP)?;
    std::env::split_paths(&folders).map(|folder| Installation::at(folder).context(NOT_SET_UP)).collect()
}

pub fn newest() -> Result<Installation> {
    installations()?.pop().context(NOT_SET_UP)
}

/// The server that tests share, each in databases of its own.
pub fn shared() -> Result<Postgres> {
    Ok(Postgres { installation: newest()?, port: std::env::var(PORT_VARIABLE).context(NOT_SET_UP)?.parse()? })
}

pub fn mysql_port_variable(engine: Engine) -> String {
    format!("TRAILGATE_TEST_{engine:?}_PORT").to_uppercase()
}

/// The MySQL or MariaDB server that tests share, each in databases of its own.
pub fn shared_mysql(engine: Engine) -> Result<Mysql> {
    let port = std::env::var(mysql_port_variable(engine)).with_context(|| {
        format!("no {engine:?} server was started: `cargo xtask test` starts one, or says why it cannot")
    })?;
    Ok(Mysql { engine, port: port.parse()? })
}

/// A port that is free for TCP and UDP. It is below the range that the system hands out by itself, so
/// it stays free while its owner restarts.
pub fn free_port() -> u16 {
    use std::sync::atomic::{AtomicU16, Ordering};
    static HANDED_OUT: AtomicU16 = AtomicU16::new(0);
    loop {
        let port = 10_000
            + (std::process::id() as u16).wrapping_mul(997).wrapping_add(HANDED_OUT.fetch_add(1, Ordering::Relaxed))
                % 20_000;
        if std::net::TcpListener::bind(("127.0.0.1", port)).is_ok()
            && std::net::UdpSocket::bind(("127.0.0.1", port)).is_ok()
        {
            return port;
        }
    }
}
