//! A throw-away MySQL or MariaDB server.

use super::install::cache;
use super::postgres::{give, unprivileged};
use super::{PASSWORD, free_port, mysql_install};
use crate::database::{Database, Engine};
use crate::process::{Process, run};
use anyhow::{Result, bail, ensure};
use rustix::process::Signal;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// How to reach a server.
#[derive(Debug, Clone)]
pub struct Mysql {
    pub engine: Engine,
    pub port: u16,
}

impl Mysql {
    pub fn database(&self, name: &str) -> Database {
        Database::Mysql { server: self.clone(), name: name.into() }
    }

    pub fn create_database(&self) -> Result<Database> {
        let name = format!("test_{:012x}", fastrand::u64(..1 << 48));
        self.database("mysql").run(&format!("CREATE DATABASE {name} CHARACTER SET utf8mb4"))?;
        Ok(self.database(&name))
    }

    /// The engine's own command-line client, aimed at this server.
    pub fn client(&self) -> Result<Command> {
        let mut client = Command::new(mysql_install::client(self.engine)?);
        client.args(["--no-defaults", "--host=127.0.0.1", "--user=root", "--default-character-set=utf8mb4"]);
        client.arg(format!("--port={}", self.port)).env("MYSQL_PWD", PASSWORD);
        // MySQL takes a password only through TLS, or encrypted with this key.
        client.args((self.engine == Engine::Mysql).then_some("--get-server-public-key"));
        Ok(client)
    }
}

pub struct MysqlServer {
    pub reach: Mysql,
    arguments: Vec<String>,
    process: Option<Process>,
    folder: TempDir,
}

/// Small files, since each server starts from a copy of them.
fn sizes(engine: Engine) -> [&'static str; 2] {
    let log = if engine == Engine::Mysql { "--innodb-redo-log-capacity=32M" } else { "--innodb-log-file-size=32M" };
    ["--innodb-buffer-pool-size=64M", log]
}

/// A data folder that is initialised once for each version, because that takes many seconds.
fn template(engine: Engine) -> Result<PathBuf> {
    let template = cache().join(format!("empty-{}", mysql_install::version(engine)?));
    if !template.exists() {
        fs::create_dir_all(cache())?;
        let draft = tempfile::tempdir_in(cache())?;
        give(draft.path(), 0o755)?;
        let program = mysql_install::program(engine, ["mysqld", "mariadb-install-db"])?;
        let mut initialise = unprivileged(Command::new(program), draft.path());
        initialise.arg("--no-defaults").arg(format!("--datadir={}/data", draft.path().display())).args(sizes(engine));
        run(initialise.arg(if engine == Engine::Mysql { "--initialize-insecure" } else { "--skip-test-db" }))?;
        if engine == Engine::Mysql {
            // Each copy must make up a server UUID of its own.
            fs::remove_file(draft.path().join("data/auto.cnf"))?;
        }
        // Another test may have got there first.
        let renamed = fs::rename(draft.path().join("data"), &template);
        ensure!(template.exists(), "cannot make {}: {renamed:?}", template.display());
    }
    Ok(template)
}

impl MysqlServer {
    /// Its time zone is far from what Trailgate pins. `extra_args` come last, and so override the others.
    pub fn for_tests(engine: Engine, extra_args: &[&str]) -> Result<Self> {
        ensure!(engine.is_mysql_family(), "{engine:?} is neither MySQL nor MariaDB");
        let (folder, port) = (tempfile::Builder::new().prefix("trailgate-mysql-").tempdir_in("/tmp")?, free_port());
        give(folder.path(), 0o755)?;
        run(unprivileged(Command::new("cp"), folder.path()).arg("-R").arg(template(engine)?).arg("data"))?;
        let first = format!("SET sql_log_bin = 0;\nALTER USER root@localhost IDENTIFIED BY '{PASSWORD}';\n");
        fs::write(folder.path().join("init.sql"), first)?;
        give(&folder.path().join("init.sql"), 0o600)?;

        let home = folder.path().display();
        let own: &[&str] = match engine {
            Engine::Mysql => &["--mysqlx=OFF", "--gtid-mode=ON", "--enforce-gtid-consistency=ON"],
            _ => &["--binlog-format=ROW"],
        };
        let arguments = format!(
            "--no-defaults --datadir={home}/data --socket={home}/socket --init-file={home}/init.sql --tmpdir={home} \
             --bind-address=127.0.0.1 --port={port} --server-id={port} --log-bin=binlog --binlog-row-metadata=FULL \
             --performance-schema=OFF --max-connections=400 --default-time-zone=+05:45"
        );
        // Each commit still reaches the system's cache, so killing the server loses none.
        let syncing = ["--sync-binlog=1", "--innodb-flush-log-at-trx-commit=2"];
        let more = [own, &sizes(engine), &syncing, extra_args].concat();
        let arguments = arguments.split(' ').chain(more).map(String::from).collect();
        let mut server = Self { reach: Mysql { engine, port }, arguments, process: None, folder };
        server.resume().map(|()| server)
    }

    /// Holds its Unix `socket`, its `log`, and its data and binlog under `data`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// `Signal::TERM` is a clean stop, and `Signal::KILL` is a crash.
    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        self.process.take().map_or(Ok(()), |mut process| process.stop(signal).map(drop))
    }

    pub fn cpu_seconds(&self) -> Option<f64> {
        self.process.as_ref()?.cpu_seconds()
    }

    pub fn resume(&mut self) -> Result<()> {
        let (log, engine) = (self.folder().join("log"), self.reach.engine);
        let mut server = unprivileged(Command::new(mysql_install::server(engine)?), self.folder());
        let output = fs::File::options().create(true).append(true).open(&log)?;
        let process = self.process.insert(Process::spawn(server.args(&self.arguments).stderr(output))?);
        // The client, unlike a session, also gets into a server that insists on TLS.
        let mut probe = self.reach.client()?;
        probe.arg("--execute=SELECT 1");
        crate::until(&format!("{engine:?} is ready"), || match process.exit()? {
            Some(_) => bail!("{engine:?} did not start:\n{}", fs::read_to_string(&log)?),
            None => Ok(run(&mut probe).is_ok()),
        })
    }
}
