//! A throw-away PostgreSQL server.

use super::{Installation, free_port};
use crate::database::Database;
use crate::process::{Process, run};
use anyhow::{Result, bail};
use rustix::process::Signal;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

/// Of the role `postgres`, and of MySQL's `root`.
pub const PASSWORD: &str = "throwaway-Secret-7";
const NOBODY: u32 = 65534;

/// How to reach a server.
#[derive(Debug, Clone)]
pub struct Postgres {
    pub installation: Installation,
    pub port: u16,
}

impl Postgres {
    pub fn database(&self, name: &str) -> Database {
        Database::Postgres { server: self.clone(), name: name.into() }
    }

    pub fn create_database(&self) -> Result<Database> {
        let name = format!("test_{:012x}", fastrand::u64(..1 << 48));
        self.database("postgres").run(&format!("CREATE DATABASE {name}"))?;
        Ok(self.database(&name))
    }
}

pub struct PostgresServer {
    pub reach: Postgres,
    process: Option<Process>,
    folder: TempDir,
}

/// Servers refuse to run as root.
pub(super) fn unprivileged(mut command: Command, folder: &Path) -> Command {
    if rustix::process::geteuid().is_root() {
        command.uid(NOBODY).gid(NOBODY);
    }
    command.current_dir(folder);
    command
}

/// Hands `path` to the user that servers run as.
pub(super) fn give(path: &Path, mode: u32) -> Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(path, Some(NOBODY), Some(NOBODY))?;
    }
    Ok(())
}

impl PostgresServer {
    /// Its defaults are far from what Trailgate pins, so that a setting which is not pinned shows.
    pub fn for_tests(installation: &Installation, more_settings: &str) -> Result<Self> {
        let settings = "fsync = off\nshared_buffers = 64MB\nmax_connections = 300\nmax_replication_slots = 80\nmax_wal_senders = 80\n\
                        timezone = 'Asia/Kathmandu'\ndatestyle = 'German, DMY'\nintervalstyle = sql_standard\n\
                        extra_float_digits = 0\nbytea_output = escape\n";
        Self::start(installation, &format!("{settings}{more_settings}"))
    }

    pub fn start(installation: &Installation, settings: &str) -> Result<Self> {
        let (folder, port) = (tempfile::Builder::new().prefix("trailgate-postgres-").tempdir_in("/tmp")?, free_port());
        let mut server = Self { reach: Postgres { installation: installation.clone(), port }, process: None, folder };
        give(server.folder.path(), 0o755)?;
        let password_file = server.write("password", PASSWORD)?;
        let mut initdb = unprivileged(installation.command("initdb"), server.folder());
        initdb.args([
            "--username=postgres",
            "--auth=scram-sha-256",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
            "data",
        ]);
        run(initdb.arg("--pwfile").arg(password_file))?;
        let sockets = server.folder().display();
        server.write(
            "data/postgresql.conf",
            &format!("listen_addresses = '127.0.0.1'\nport = {port}\nunix_socket_directories = '{sockets}'\nwal_level = logical\n{settings}\n"),
        )?;
        server.resume()?;
        Ok(server)
    }

    /// Holds its Unix socket, its log, and its data under `data`.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Writes a file that only the server's user can read.
    pub fn write(&self, name: &str, text: &str) -> Result<PathBuf> {
        let path = self.folder().join(name);
        fs::write(&path, text)?;
        give(&path, 0o600).map(|()| path)
    }

    /// `Signal::INT` is a clean stop, and `Signal::QUIT` is a crash.
    pub fn stop(&mut self, signal: Signal) -> Result<()> {
        self.process.take().map_or(Ok(()), |mut process| process.stop(signal).map(drop))
    }

    pub fn cpu_seconds(&self) -> Option<f64> {
        self.process.as_ref()?.cpu_seconds()
    }

    pub fn resume(&mut self) -> Result<()> {
        let log = self.folder().join("log");
        let mut postgres = unprivileged(self.reach.installation.command("postgres"), self.folder());
        let output = fs::File::options().create(true).append(true).open(&log)?;
        let process = self.process.insert(Process::spawn(postgres.args(["-D", "data"]).stderr(output))?);
        let mut probe = self.reach.installation.command("pg_isready");
        probe.args(["--host=127.0.0.1", "--username=postgres", &format!("--port={}", self.reach.port)]);
        crate::until("PostgreSQL is ready", || match process.exit()? {
            Some(_) => bail!("PostgreSQL did not start:\n{}", fs::read_to_string(&log)?),
            None => Ok(run(&mut probe).is_ok()),
        })
    }
}

impl Drop for PostgresServer {
    fn drop(&mut self) {
        if let Err(error) = self.stop(Signal::QUIT) {
            eprintln!("a PostgreSQL server did not stop: {error}");
        }
    }
}
