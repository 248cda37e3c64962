//! Real node processes for any cluster file, in a temporary folder, driven through the commands that users have.

use crate::process::Process;
use crate::{PATIENCE, eventually};
use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tempfile::TempDir;

pub struct Nodes {
    pub binary: PathBuf,
    nodes: BTreeMap<String, Process>,
    folder: TempDir,
}

/// What a command did.
#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    /// Both of its outputs.
    pub text: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Result<Self> {
        let output = command.stdin(Stdio::null()).output()?;
        let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
        let text = format!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
        Ok(Self { status: output.status.code().context("the command was killed")?, stdout, text })
    }

    /// Fails unless it ended with `status` and said all of `words`.
    pub fn expect(self, status: i32, words: &[&str]) -> Result<Self> {
        let is_expected = self.status == status && words.iter().all(|word| self.text.contains(word));
        ensure!(
            is_expected,
            "expected status {status} and {words:?}, but got status {} and:\n{}",
            self.status,
            self.text
        );
        Ok(self)
    }
}

impl Nodes {
    /// Writes the cluster file and its certificates, and starts nothing.
    pub fn new(binary: PathBuf, file: &str) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("trailgate-cluster-").tempdir()?;
        let nodes = Self { binary, nodes: BTreeMap::new(), folder };
        fs::write(nodes.path("cluster.toml"), file)?;
        nodes.command(&["certs"])?.expect(0, &[]).map(|_| nodes)
    }

    /// A long soak must not have its program rebuilt under it.
    pub fn pin_binary(&mut self) -> Result<()> {
        let own = self.path("trailgate");
        fs::hard_link(&self.binary, &own).or_else(|_| fs::copy(&self.binary, &own).map(drop))?;
        self.binary = own;
        Ok(())
    }

    pub fn kill_all(&mut self) {
        self.nodes.clear();
    }

    /// Runs a command that must succeed.
    pub fn run(&self, arguments: &[&str]) -> Result<Ran> {
        self.command(arguments)?.expect(0, &[]).with_context(|| self.logs())
    }

    /// Every actor, as `status --json` has it.
    pub fn actors(&self) -> Result<Vec<Value>> {
        let mut status: Value = serde_json::from_str(&self.command(&["status", "--json"])?.stdout)?;
        Ok(serde_json::from_value(status["actors"].take())?)
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Changes the cluster file, which nodes read when they start.
    pub fn edit(&self, from: &str, to: &str) -> Result<()> {
        let text = fs::read_to_string(self.path("cluster.toml"))?;
        ensure!(text.contains(from), "the cluster file has no {from}");
        Ok(fs::write(self.path("cluster.toml"), text.replacen(from, to, 1))?)
    }

    pub fn trailgate(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .current_dir(self.folder.path())
            .env("XDG_STATE_HOME", self.path("state"))
            .env("HOME", self.folder.path());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Result<Ran> {
        Ran::of(self.trailgate().args(arguments))
    }

    /// The folder through which a debug build of `node` is told where to fail.
    pub fn failpoints(&self, node: &str) -> PathBuf {
        self.path(format!("failpoints-{node}"))
    }

    /// Returns the file, whose removal takes the failpoint back.
    pub fn set_failpoint(&self, node: &str, point: &str, action: &str) -> Result<PathBuf> {
        let (draft, file) = (self.failpoints(node).join("draft"), self.failpoints(node).join(point));
        fs::create_dir_all(self.failpoints(node))?;
        Ok(fs::write(&draft, action).and_then(|()| fs::rename(draft, &file)).map(|()| file)?)
    }

    /// Leaves the folder, with the nodes' logs and trails, for someone to look at.
    pub fn keep(&mut self) -> &Path {
        self.folder.disable_cleanup(true);
        self.folder.path()
    }

    pub fn start(&mut self, node: &str) -> Result<()> {
        self.start_with(node, &[])
    }

    pub fn start_with(&mut self, node: &str, variables: &[(&str, &str)]) -> Result<()> {
        let log = fs::File::options().create(true).append(true).open(self.path(format!("{node}.log")))?;
        let mut run = self.trailgate();
        run.env("TRAILGATE_FAILPOINTS", self.failpoints(node));
        self.nodes.remove(node);
        self.nodes.insert(
            node.into(),
            Process::spawn(run.args(["run", "--node", node]).envs(variables.iter().copied()).stderr(log))?,
        );
        Ok(())
    }

    pub fn node(&mut self, node: &str) -> Result<&mut Process> {
        self.nodes.get_mut(node).with_context(|| format!("node {node} is not running"))
    }

    pub fn kill(&mut self, node: &str) -> Result<()> {
        self.node(node)?.stop(Signal::KILL).map(drop)
    }

    pub fn stop(&mut self, node: &str) -> Result<()> {
        let status = self.node(node)?.stop(Signal::TERM)?;
        ensure!(status.success(), "node {node} ended with {status}\n{}", self.logs());
        Ok(())
    }

    pub fn logs(&self) -> String {
        let log = |node: &String| {
            format!("--- {node}\n{}", fs::read_to_string(self.path(format!("{node}.log"))).unwrap_or_default())
        };
        self.nodes.keys().map(log).collect()
    }

    pub fn run_wait(&self) -> Result<Ran> {
        self.command(&["wait", "--timeout", &PATIENCE.as_secs().to_string()])
    }

    pub fn wait(&self) -> Result<()> {
        self.run_wait()?.expect(0, &[]).map(drop).with_context(|| self.logs())
    }

    /// Fails unless the route stops with a message that has all of `words`.
    pub fn stops(&self, words: &[&str]) -> Result<()> {
        self.run_wait()?.expect(1, words)?.expect(1, &["stopped"]).map(drop)
    }

    /// The first actor in this role, as `status --json` has it.
    pub fn actor(&self, role: &str) -> Result<Value> {
        self.actors()?.into_iter().find(|actor| actor["role"] == role).context("no such actor")
    }

    pub fn await_state(&self, role: &str, state: &str) -> Result<Value> {
        let found = eventually(&format!("the {role} is {state}"), || {
            Ok(Some(self.actor(role)?).filter(|actor| actor["state"] == state))
        });
        found.with_context(|| self.logs())
    }
}
