//! `start`, `stop` and `resync`.

use super::wait::actors_of;
use super::{Failure, Host, Outcome, Routes, confirm, say};
use crate::link::Client;
use std::collections::{BTreeMap, BTreeSet};
use trailgate_config::{Pattern, Route};
use trailgate_protocol::fault::Fault;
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

#[derive(clap::Args)]
#[command(mut_arg("flow", |flow| flow.required(true).help("The flow")))]
pub(super) struct Resync {
    #[command(flatten)]
    routes: Routes,
    /// Only this table; may be given more than once
    #[arg(long, value_name = "NAME")]
    table: Vec<String>,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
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
    let wanted: BTreeSet<ActorId> =
        host.routes(&chosen.routes)?.into_iter().flat_map(actors_of).filter(is_chosen).collect();
    let mut by_node: BTreeMap<&str, Vec<ActorId>> = BTreeMap::new();
    for (node, actor) in host.cluster.actors().into_iter().filter(|(_, actor)| wanted.contains(actor)) {
        by_node.entry(node).or_default().push(actor);
    }
    let (client, mut failures) = (host.client()?, Vec::new());
    for (node, actors) in by_node {
        match client.ask(node, command(actors.clone())).await {
            Ok(_) => actors.iter().for_each(|actor| say(format_args!("{done} the {actor}"))),
            Err(fault) => failures.push(format!("nothing was {done} on node {node}: {fault}")),
        }
    }
    client.close().await;
    if failures.is_empty() { Ok(()) } else { Err(Failure::Finding(failures.join("\n"))) }
}

pub(super) async fn resync(host: &Host, options: &Resync) -> Outcome {
    let routes = host.routes(&options.routes)?;
    options.table.iter().try_for_each(|table| Pattern::parse(table).map(drop))?;
    let targets = routes.iter().map(|route| route.id.to.as_str()).collect::<Vec<_>>().join(", ");
    let tables = if options.table.is_empty() { "every table of the flow".into() } else { options.table.join(", ") };
    confirm(&format!("This deletes the rows of {tables} in {targets}, and copies the source's."), options.yes)?;
    let client = host.client()?;
    for route in routes {
        resync_route(&client, route, &options.table).await?;
        say(format_args!("{} is being copied again; `trailgate wait` follows it", route.id));
    }
    client.close().await;
    Ok(())
}

pub(super) async fn resync_route(client: &Client, route: &Route, tables: &[String]) -> Result<(), Fault> {
    if tables.is_empty() {
        client.ask(&route.source_node, Command::MendCapture { database: route.id.from.clone() }).await?;
    }
    client.ask(&route.source_node, Command::Start(actors_of(route).into())).await?;
    client.ask(&route.target_node, Command::Resync { route: route.id.clone(), tables: tables.into() }).await.map(drop)
}
