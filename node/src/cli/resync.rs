//! `resync`.

use super::status::Statuses;
use super::wait::actors_of;
use super::{Failure, Host, Outcome, Routes, confirm, say};
use crate::link::Client;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use trailgate_config::{Pattern, Route};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{self, Command};
use trailgate_protocol::status::State;

/// For a capture that has just been mended to come up.
const PATIENCE: Duration = Duration::from_secs(30);

const SETTLE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(mut_arg("flow", |flow| flow.required(true).help("The flow")))]
pub(super) struct Options {
    #[command(flatten)]
    routes: Routes,
    /// Only this table; may be given more than once
    #[arg(long, value_name = "NAME")]
    table: Vec<String>,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

pub(super) async fn run(host: &Host, options: &Options) -> Outcome {
    let mut routes = host.routes(&options.routes)?;
    options.table.iter().try_for_each(|table| Pattern::parse(table).map(drop))?;
    let is_peers = routes.iter().any(|route| route.peering.is_some());
    if is_peers && options.routes.from.is_none() {
        return Err(Failure::Usage("Between peers, name the one whose rows are to stand: --from DATABASE.".into()));
    }
    let targets: BTreeSet<&str> = routes.iter().map(|route| route.id.to.as_str()).collect();
    let targets = targets.into_iter().collect::<Vec<_>>().join(", ");
    let tables = if options.table.is_empty() { "every table of the flow".into() } else { options.table.join(", ") };
    let loss = match routes.iter().any(|route| route.mappings.keep_past_rows()) {
        _ if is_peers => " Writes on them that a stopped route has not delivered are lost.",
        true => {
            " A history or an archive keeps its rows, but will never get the changes that have not yet been applied to it."
        }
        false => "",
    };
    confirm(&format!("This deletes the rows of {tables} in {targets}, and copies the source's.{loss}"), options.yes)?;

    let client = host.client()?;
    client.statuses().await;
    routes.retain(|route| client.is_live(&route.id));
    // A route back that is about to stop must be seen to have stopped.
    for route in routes.iter().filter(|_| is_peers) {
        let back = host.cluster.choose(Some(&route.id.flow), Some(&route.id.to), Some(&route.id.from))?;
        drop(super::wait::caught_up(&client, &back, Some(SETTLE), super::host::advise).await);
    }
    let statuses = Statuses::of_all(&client).await;
    if is_peers {
        peers(&statuses, &routes, &options.table).await?
    } else {
        one_way(&client, &routes, &options.table).await?
    }
    routes
        .iter()
        .for_each(|route| say(format_args!("{} is being copied again; `trailgate wait` follows it", route.id)));
    client.close().await;
    Ok(())
}

/// Gets the source's end of `route` going, with a new history if all is to be copied and the old one is broken.
async fn revive(client: &Client, route: &Route, tables: &[String]) -> Result<(), Fault> {
    if tables.is_empty() {
        client.ask(&route.source_node, Command::MendCapture { database: route.id.from.clone() }).await?;
    }
    client.ask(&route.source_node, Command::Start(actors_of(route)[..2].into())).await.map(drop)
}

pub(super) async fn one_way(client: &Client, routes: &[&Route], tables: &[String]) -> Result<(), Fault> {
    let mut by_target: BTreeMap<(&str, &str), Vec<_>> = BTreeMap::new();
    for route in routes {
        revive(client, route, tables).await?;
        by_target.entry((&route.target_node, &route.id.to)).or_default().push(route.id.clone());
    }
    for ((node, _), routes) in by_target {
        client.ask(node, Command::Resync { routes, tables: tables.into() }).await?;
    }
    Ok(())
}

/// Repeats a command through outages, for a while.
pub(super) async fn insist(client: &Client, node: &str, command: Command) -> Result<link::Outcome, Fault> {
    let started = Instant::now();
    loop {
        match client.ask(node, command.clone()).await {
            Err(fault) if fault.is_transient() && started.elapsed() < PATIENCE => {
                tokio::time::sleep(Duration::from_millis(100)).await
            }
            outcome => return outcome,
        }
    }
}

/// `routes` lead from the giver to the takers. What a taker wrote is kept where its route back still runs.
async fn peers(statuses: &Statuses<'_>, routes: &[&Route], tables: &[String]) -> Outcome {
    let (client, Some(first)) = (statuses.client, routes.first()) else { return Ok(()) };
    let (flow, giver) = (&first.id.flow, &first.id.from);
    let live = || client.cluster.routes.iter().filter(|route| route.id.flow == *flow && client.is_live(&route.id));
    let is_taker = |peer: &String| routes.iter().any(|route| route.id.to == *peer);
    let is_broken = |route: &Route| {
        actors_of(route).iter().any(|actor| {
            statuses.of(actor).is_some_and(|status| status.state == State::Stopped && status.fault.is_some())
        })
    };
    if let Some(trouble) = statuses.unreachable_for(live()).next() {
        return Err(Failure::Finding(format!("every peer must be reachable, or else retired\n{trouble}")));
    }
    let broken: Vec<&Route> =
        live().filter(|route| route.id.to == *giver && is_taker(&route.id.from) && is_broken(route)).collect();
    if let (Some(route), Some(spared)) =
        (broken.first(), live().find(|route| route.id.from == *giver && !is_taker(&route.id.to)))
    {
        return Err(Failure::Usage(format!(
            "{} is stopped, so {giver} and {} may have different shares of its changes.\nLeave out --to, to copy {giver} to all the others.",
            route.id, spared.id.to
        )));
    }
    for route in live().filter(|route| is_taker(&route.id.from) || is_taker(&route.id.to)) {
        revive(client, route, tables).await?;
    }
    for route in broken {
        insist(client, &route.target_node, Command::PassOver { route: route.id.clone(), tables: tables.into() })
            .await?;
    }
    for route in routes {
        client
            .ask(&route.target_node, Command::Resync { routes: vec![route.id.clone()], tables: tables.into() })
            .await?;
    }
    Ok(())
}
