//! `teardown`.

use super::{Failure, Host, Outcome, confirm, say};
use crate::identity;
use crate::link::Client;
use crate::manager::DataDir;
use trailgate_protocol::link::Command;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Only this node's databases; by default, those of every node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

pub(super) async fn run(host: &Host, options: &Options) -> Outcome {
    let (nodes, cluster_id) = (host.nodes(options.node.as_deref())?, identity::cluster_id(&host.cluster)?);
    confirm(
        "This ends replication, and removes Trailgate's objects and trails. Your tables and rows stay.",
        options.yes,
    )?;
    // A node's own host need not have the operator's certificate.
    let client = host.client().ok();
    let mut failures = Vec::new();
    for node in &nodes {
        match tear_down(host, client.as_ref(), node, &cluster_id).await {
            Ok(()) => say(format_args!("node {node} is torn down")),
            Err(failure) => failures.push(format!("node {node} is not torn down: {failure}")),
        }
    }
    if let Some(client) = client {
        client.close().await;
    }
    if failures.is_empty() {
        return Ok(());
    }
    let hint = "A node that is not running is torn down from its own host, with --node.";
    Err(Failure::Finding(format!("{}\n{hint}", failures.join("\n"))))
}

async fn tear_down(host: &Host, client: Option<&Client>, node: &str, cluster_id: &str) -> Outcome {
    let folder = host.cluster.data_dir(node)?;
    // Whoever holds the data folder knows that the node is not running, and keeps it from starting.
    let held = folder.exists().then(|| DataDir::open(&folder, cluster_id, node));
    if let (false, Some(client)) = (matches!(held, Some(Ok(_))), client)
        && client.ask(node, Command::Status).await.is_ok()
    {
        return Ok(client.ask(node, Command::Teardown).await.map(drop)?);
    }
    tear_down_here(host, node, cluster_id, held.transpose()?).map(drop)
}

/// Returns whether the databases held anything of this cluster's.
pub(super) fn tear_down_here(host: &Host, node: &str, cluster_id: &str, data_dir: Option<DataDir>) -> Outcome<bool> {
    let mut has_found = false;
    for (name, database) in host.databases_of(node)? {
        has_found |= database.teardown(cluster_id, &name)?;
    }
    Ok(data_dir.map_or(Ok(()), DataDir::remove).map(|()| has_found)?)
}
