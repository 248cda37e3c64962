//! Child processes that never outlive the test that started them.

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit};
use std::process::{Child, Command, ExitStatus};

/// Killed when dropped.
pub struct Process(Child);

/// Runs `command` to its end, and returns its standard output.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Runs `command` with its output on this terminal.
pub fn show(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    ensure!(command.status().with_context(|| format!("cannot run {program}"))?.success(), "{program} failed");
    Ok(())
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Ok(Self(command.spawn().with_context(|| format!("cannot run {command:?}"))?))
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        ensure!(self.exit()?.is_none(), "process {} has already ended", self.id());
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    /// Makes writes fail that would take a file past `bytes`, much as a full disk does.
    pub fn limit_file_size(&self, bytes: Option<u64>) -> Result<()> {
        Ok(prlimit(Some(Pid::from_child(&self.0)), Resource::Fsize, Rlimit { current: bytes, maximum: None })
            .map(drop)?)
    }

    pub fn exit(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.0.try_wait()?)
    }

    pub fn stop(&mut self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        crate::eventually("a process ends", || self.exit())
    }

    /// The most memory that it has had at once. Only Linux says.
    pub fn peak_megabytes(&self) -> Option<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        let kibibytes: f64 =
            status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.trim().strip_suffix(" kB")?.parse().ok()?;
        Some(kibibytes * 1024.0 / 1e6)
    }

    /// With that of its children, ended or not.
    pub fn cpu_seconds(&self) -> Option<f64> {
        let seconds = |id: &str| {
            let stat = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
            let ticks = stat.rsplit_once(") ")?.1.split(' ').skip(11).take(4).map(|ticks| ticks.parse::<f64>().ok());
            Some(ticks.sum::<Option<f64>>()? / 100.0)
        };
        let id = self.id().to_string();
        let children = std::fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap_or_default();
        Some(children.split_whitespace().filter_map(seconds).sum::<f64>() + seconds(&id)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}
