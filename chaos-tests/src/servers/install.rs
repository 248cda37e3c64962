//! Finds PostgreSQL's programs, and installs what is missing.

use crate::process::{run, show};
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const VERSIONS: RangeInclusive<u32> = 15..=18;

#[derive(Debug, Clone)]
pub struct Installation {
    pub version: u32,
    pub bin: PathBuf,
}

impl Installation {
    pub fn at(bin: PathBuf) -> Option<Self> {
        let is_whole = ["initdb", "psql", "pgbench"].iter().all(|program| bin.join(program).exists());
        let banner = run(Command::new(bin.join("postgres")).arg("--version")).ok().filter(|_| is_whole)?;
        let version = banner.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?.parse().ok()?;
        VERSIONS.contains(&version).then_some(Self { version, bin })
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(self.bin.join(program));
        command.env("PGPASSWORD", super::PASSWORD);
        command
    }
}

/// A server that root starts runs as another user, who must be able to read its programs.
pub(super) fn cache() -> PathBuf {
    let cache = match std::env::home_dir() {
        Some(home) if !rustix::process::geteuid().is_root() => home.join(".cache"),
        _ => "/var/cache".into(),
    };
    cache.join("trailgate-test")
}

fn conda_prefix(version: u32) -> PathBuf {
    cache().join(format!("postgres-{version}"))
}

fn find() -> BTreeMap<u32, Installation> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let usual = VERSIONS.flat_map(|version| {
        let system =
            ["/usr/lib/postgresql/", "/usr/pgsql-", "/opt/homebrew/opt/postgresql@", "/usr/local/opt/postgresql@"];
        system.map(|start| PathBuf::from(format!("{start}{version}"))).into_iter().chain([conda_prefix(version)])
    });
    let folders = std::env::split_paths(&path).chain(usual.map(|prefix| prefix.join("bin")));
    folders.filter_map(Installation::at).map(|found| (found.version, found)).collect()
}

pub(super) fn has(program: &str) -> bool {
    run(Command::new(program).arg("--version")).is_ok()
}

pub(super) fn conda() -> Option<&'static str> {
    ["micromamba", "mamba", "conda"].into_iter().find(|program| has(program))
}

pub(super) fn create_with_conda(conda: &str, prefix: &Path, packages: &[&str]) -> Result<()> {
    let mut create = Command::new(conda);
    create.args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    show(create.arg(prefix).args(packages))
}

pub(super) fn as_root(words: &[&str]) -> Result<()> {
    let mut command = Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    show(command.arg("DEBIAN_FRONTEND=noninteractive").args(words))
}

fn install_system_package() -> Result<()> {
    if has("apt-get") {
        as_root(&["apt-get", "update"])?;
        as_root(&["apt-get", "install", "--yes", "postgresql"])
    } else if has("dnf") {
        as_root(&["dnf", "install", "--assumeyes", "postgresql-server", "postgresql-contrib"])
    } else if has("brew") {
        show(Command::new("brew").args(["install", &format!("postgresql@{}", VERSIONS.end())]))
    } else {
        Ok(())
    }
}

/// Each of `wanted` that can be had, oldest first. That is all of them where there is a conda client,
/// and otherwise the one that the system packages.
pub fn provide(wanted: RangeInclusive<u32>) -> Result<Vec<Installation>> {
    if let Some(conda) = conda() {
        let found = find();
        for version in wanted.filter(|version| !found.contains_key(version)) {
            eprintln!("Installing PostgreSQL {version} from conda-forge into {}", conda_prefix(version).display());
            create_with_conda(conda, &conda_prefix(version), &[&format!("postgresql={version}")])?;
        }
    } else if find().is_empty() {
        eprintln!("Installing this system's PostgreSQL package");
        install_system_package()?;
    }
    let found = find();
    ensure!(
        !found.is_empty(),
        "no PostgreSQL {VERSIONS:?} could be installed: install one, or micromamba, and run this again"
    );
    Ok(found.into_values().collect())
}
