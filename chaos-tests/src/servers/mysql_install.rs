//! Finds the programs of MySQL and MariaDB, and installs what is missing.

use super::install::{as_root, cache, conda, create_with_conda, has};
use crate::database::Engine;
use crate::process::run;
use anyhow::{Context, Result};
use std::path::PathBuf;
use std::process::Command;

const MYSQL_PREFIX: &str = "mysql-8.4";

/// One of the engine's programs, by its name in MySQL or in MariaDB.
pub fn program(engine: Engine, [in_mysql, in_mariadb]: [&str; 2]) -> Result<PathBuf> {
    if engine == Engine::Mysql {
        // Not from the PATH, where MariaDB has programs of the same names.
        return Some(cache().join(MYSQL_PREFIX).join("bin").join(in_mysql))
            .filter(|path| path.is_file())
            .context("MySQL 8.4 is not installed: put micromamba on the PATH, and run `cargo xtask test`");
    }
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(["/usr/sbin", "/usr/libexec"].map(PathBuf::from));
    folders.map(|folder| folder.join(in_mariadb)).find(|path| path.is_file()).with_context(|| {
        format!("MariaDB is not installed ({in_mariadb} is missing): install it, and run `cargo xtask test`")
    })
}

pub fn server(engine: Engine) -> Result<PathBuf> {
    program(engine, ["mysqld", "mariadbd"])
}

pub fn client(engine: Engine) -> Result<PathBuf> {
    program(engine, ["mysql", "mariadb"])
}

pub fn version(engine: Engine) -> Result<String> {
    let banner = run(Command::new(server(engine)?).args(["--no-defaults", "--version"]))?;
    Ok(banner.split_whitespace().skip_while(|word| *word != "Ver").nth(1).context("no version")?.into())
}

/// Fails, saying why, if this machine cannot have `engine`.
pub fn provide_mysql(engine: Engine) -> Result<()> {
    let find = || server(engine).and_then(|_| client(engine)).map(drop);
    match (engine, conda()) {
        _ if find().is_ok() => {}
        (Engine::Mysql, Some(conda)) => {
            eprintln!("Installing MySQL 8.4 from conda-forge into {}", cache().join(MYSQL_PREFIX).display());
            create_with_conda(conda, &cache().join(MYSQL_PREFIX), &["mysql-server=8.4", "mysql-client=8.4"])?;
        }
        (Engine::Mariadb, _) if has("apt-get") => {
            eprintln!("Installing this system's MariaDB package");
            as_root(&["apt-get", "update"])?;
            as_root(&["apt-get", "install", "--yes", "mariadb-server-core", "mariadb-client-core"])?;
        }
        _ => {}
    }
    find()
}
