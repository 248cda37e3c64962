//! `run`.

use super::{Failure, Host, Outcome, progress::LoadBars};
use crate::identity::{self, Credentials, Holder};
use crate::node::Node;
use futures_util::future::join_all;
use std::io::IsTerminal;
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};
use trailgate_protocol::link::{self, Command};

/// Returns a future that ends at SIGTERM or Ctrl-C. Signals are caught from the call on.
pub(super) fn interrupted() -> Outcome<impl Future<Output = ()>> {
    let listen = |kind| signal(kind).map_err(|error| Failure::Usage(format!("cannot listen for signals: {error}")));
    // Unless it is caught, a write past a limit on file size kills the process instead of failing.
    drop(listen(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw()))?);
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

pub(super) async fn run(host: &Host, node: Option<String>) -> Outcome {
    let (names, interrupted) = (host.nodes(node.as_deref())?, interrupted()?);
    // With every node in this process, no certificate has to be carried anywhere.
    if node.is_none() && !identity::folder(&host.cluster).exists() {
        identity::write_missing(&host.cluster)?;
    }
    let mut prepared = Vec::new();
    for name in &names {
        prepared.push((Credentials::read(&host.cluster, &Holder::node(name))?, host.settings(name)?));
    }
    let mut nodes = Vec::new();
    for (credentials, settings) in prepared {
        nodes.push(Node::start(settings, credentials).await?);
    }
    tokio::select! {
        () = interrupted => {}
        outcome = watch(&nodes) => outcome?,
    }
    tracing::info!("stopping");
    join_all(nodes.into_iter().map(Node::stop)).await;
    Ok(())
}

/// Shows loads on a terminal. Nothing supervises a Manager, so without one the process must end.
async fn watch(nodes: &[Node]) -> Outcome {
    let (mut bars, is_terminal) = (LoadBars::default(), std::io::stderr().is_terminal());
    while nodes.iter().all(|node| node.commands.has_manager()) {
        for node in nodes.iter().filter(|_| is_terminal) {
            if let Ok(link::Outcome::Status(status)) = node.commands.run(Command::Status).await {
                bars.show(&status);
            }
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    Err(Failure::Finding("the node's manager has failed; nothing is lost, so start the node again".into()))
}
