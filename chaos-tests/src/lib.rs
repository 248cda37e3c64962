//! Real node processes and real database servers, for tests and benchmarks.

pub mod bench;
pub mod chaos;
pub mod cluster;
pub mod compare;
pub mod database;
pub mod hub;
pub mod limits;
pub mod mesh;
pub mod mysql_session;
pub mod nodes;
pub mod process;
pub mod proxy;
pub mod servers;
pub mod workload;

use anyhow::{Result, bail};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// Generous, since the tests share a small machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Polls until `probe` finds something.
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    while started.elapsed() < PATIENCE {
        if let Some(found) = probe()? {
            return Ok(found);
        }
        std::thread::sleep((started.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(200)));
    }
    bail!("gave up waiting until {what}")
}

pub fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    eventually(what, || Ok(holds()?.then_some(())))
}

pub fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The `trailgate` that Cargo built with `profile`, in the target folder that this program is in.
pub fn trailgate_binary(profile: &str) -> Result<PathBuf> {
    let own = std::env::current_exe()?;
    match own.ancestors().skip(1).map(|folder| folder.join(profile).join("trailgate")).find(|path| path.is_file()) {
        Some(binary) => Ok(binary),
        None => bail!("trailgate is not built: run the tests with `cargo xtask test`"),
    }
}
