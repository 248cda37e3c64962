//! `start` and `stop`.

use super::wait::actors_of;
use super::{Failure, Host, Outcome, Routes, say};
use std::collections::{BTreeMap, BTreeSet};
use trailgate_config::parse_instant;
use trailgate_protocol::fault::printable;
use trailgate_protocol::link::Command;
use trailgate_protocol::parked::Until;
use trailgate_protocol::position::Position;
use trailgate_protocol::status::ActorId;

#[derive(clap::Args)]
pub(super) struct Actors {
    #[command(flatten)]
    routes: Routes,
    /// Only this actor. Capture serves every route from its database, and while it is stopped the source keeps its log
    #[arg(long, ignore_case = true, value_parser = ["capture", "pump", "collector", "applier"])]
    actor: Option<String>,
}

#[derive(clap::Args)]
pub(super) struct Start {
    #[command(flatten)]
    actors: Actors,
    /// Apply all before this time or position with no delay, and then stop; `never` lifts that
    #[arg(long, value_name = "TIME|POSITION", conflicts_with = "actor")]
    until: Option<String>,
}

async fn set_until(host: &Host, routes: &Routes, text: &str) -> Outcome {
    let (routes, client) = (host.routes(routes)?, host.client()?);
    let (until, told) = match parse_instant(text) {
        Some(micros) => (Some(Until::UnixMicros(micros)), format!("will stop before {}", crate::clock::show(micros))),
        None if text.eq_ignore_ascii_case("never") => (None, "has no point to stop at".into()),
        None => (Some(Until::Position(Position::new(text))), format!("will stop before {}", printable(text))),
    };
    let mut outcome = Ok(());
    for route in routes {
        let command = Command::StartUntil { route: route.id.clone(), until: until.clone() };
        match client.ask(&route.target_node, command).await {
            Ok(_) => say(format_args!("{} {told}", route.id)),
            Err(fault) => outcome = outcome.and(Err(fault.into())),
        }
    }
    client.close().await;
    outcome
}

pub(super) async fn start(host: &Host, Start { actors, until }: &Start) -> Outcome {
    if let Some(until) = until {
        set_until(host, &actors.routes, until.trim()).await?;
    }
    // Those appliers are started already, and a start would lift the point from one that has reached it.
    let is_usual = |actor: &ActorId| until.is_none() || !matches!(actor, ActorId::Applier(_));
    send(host, actors, is_usual, Command::Start, "started").await
}

/// Capture goes on unless it is named: other routes need it, and so does the source, to free its log.
pub(super) async fn stop(host: &Host, actors: &Actors) -> Outcome {
    send(host, actors, |actor| actor.route().is_some(), Command::Stop, "stopped").await
}

async fn send(
    host: &Host,
    chosen: &Actors,
    is_usual: impl Fn(&ActorId) -> bool,
    command: fn(Vec<ActorId>) -> Command,
    done: &str,
) -> Outcome {
    let is_chosen = |actor: &ActorId| match &chosen.actor {
        Some(role) => actor.role().eq_ignore_ascii_case(role),
        None => is_usual(actor),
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
