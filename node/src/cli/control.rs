//! `start` and `stop`.

use super::wait::actors_of;
use super::{Failure, Host, Outcome, Routes, say};
use std::collections::{BTreeMap, BTreeSet};
use trailgate_protocol::link::Command;
use trailgate_protocol::status::ActorId;

#[derive(clap::Args)]
pub(super) struct Actors {
    #[command(flatten)]
    routes: Routes,
    /// Only this actor. Capture serves every route from its database, and while it is stopped the source keeps its log
    #[arg(long, ignore_case = true, value_parser = ["capture", "pump", "collector", "applier"])]
    actor: Option<String>,
}

pub(super) async fn start(host: &Host, actors: &Actors) -> Outcome {
    send(host, actors, true, Command::Start, "started").await
}

/// Capture goes on unless it is named: other routes need it, and so does the source, to free its log.
pub(super) async fn stop(host: &Host, actors: &Actors) -> Outcome {
    send(host, actors, false, Command::Stop, "stopped").await
}

async fn send(
    host: &Host,
    chosen: &Actors,
    with_capture: bool,
    command: fn(Vec<ActorId>) -> Command,
    done: &str,
) -> Outcome {
    let is_chosen = |actor: &ActorId| match &chosen.actor {
        Some(role) => actor.role().eq_ignore_ascii_case(role),
        None => with_capture || actor.route().is_some(),
    };
    let (routes, client, mut failures) = (host.routes(&chosen.routes)?, host.client()?, Vec::new());
    // The answers say which databases are retired.
    let statuses = client.statuses().await;
    let wanted: BTreeSet<ActorId> =
        routes.into_iter().filter(|route| client.is_live(&route.id)).flat_map(actors_of).filter(is_chosen).collect();
    let mut by_node: BTreeMap<&str, Vec<ActorId>> = BTreeMap::new();
    for (node, actor) in host.cluster.actors().into_iter().filter(|(_, actor)| wanted.contains(actor)) {
        by_node.entry(node).or_default().push(actor);
    }
    for (node, actors) in by_node {
        let reply = match statuses.get(node) {
            Some(Err(unreachable)) => Err(unreachable.clone()),
            _ => client.ask(node, command(actors.clone())).await,
        };
        match reply {
            Ok(_) => actors.iter().for_each(|actor| say(format_args!("{done} the {actor}"))),
            Err(fault) => failures.push(format!("nothing was {done} on node {node}: {fault}")),
        }
    }
    client.close().await;
    if failures.is_empty() { Ok(()) } else { Err(Failure::Finding(failures.join("\n"))) }
}
