//! The demo's cluster: one of the example files, and a process for each of its nodes.

use super::failed;
use crate::cli::{Host, Outcome, Routes, host, say, wait};
use crate::link::Client;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_secs(60);
/// As the example files have it.
const ADDRESS: &str = "\"127.0.0.1:7809\"";

/// Killed when dropped.
struct NodeProcess(Child);

impl Drop for NodeProcess {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub(super) struct Stage {
    pub client: Client,
    host: Host,
    folder: PathBuf,
    nodes: BTreeMap<String, NodeProcess>,
}

pub(super) fn free_port() -> Outcome<u16> {
    Ok(std::net::UdpSocket::bind("127.0.0.1:0").and_then(|socket| socket.local_addr()).map_err(failed)?.port())
}

impl Stage {
    /// The one node that has an address listens on `port`, and is reached through `through` if that is given.
    pub fn new(folder: &Path, example: &str, port: u16, through: Option<u16>) -> Outcome<Self> {
        let (config, address) = (folder.join("cluster.toml"), through.unwrap_or(port));
        let text = example.replace(ADDRESS, &format!("\"127.0.0.1:{address}\"\nlisten = \"127.0.0.1:{port}\""));
        std::fs::write(&config, text).map_err(failed)?;
        let host = Host::read(&config)?;
        crate::identity::write_missing(&host.cluster)?;
        Ok(Self { client: host.client()?, host, folder: folder.into(), nodes: BTreeMap::new() })
    }

    pub fn start(&mut self, name: &str) -> Outcome {
        let log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.folder.join(format!("{name}.log")))
            .map_err(failed)?;
        let mut command = Command::new(std::env::current_exe().map_err(failed)?);
        let child = command
            .args(["run", "--node", name])
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stderr(log)
            .spawn()
            .map_err(failed)?;
        say(format_args!("   node {name} is process {}", child.id()));
        self.nodes.insert(name.into(), NodeProcess(child));
        Ok(())
    }

    pub async fn start_all(&mut self) -> Outcome {
        self.host.nodes(None)?.iter().try_for_each(|name| self.start(name))?;
        self.wait().await
    }

    pub fn kill(&mut self, name: &str) {
        self.nodes.remove(name);
    }

    pub async fn wait(&self) -> Outcome {
        wait::caught_up(&self.client, &self.host.routes(&Routes::default())?, Some(PATIENCE), host::advise).await
    }
}
