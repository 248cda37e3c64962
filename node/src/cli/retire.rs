//! `retire`.
//!
//! A lost peer may have sent more to one survivor than to another. So they first fetch from each other
//! what they lack, and apply it. Only then are its routes given up.

use super::host::advise;
use super::resync::insist;
use super::status::Statuses;
use super::{Failure, Host, Outcome, confirm, say};
use crate::link::Client;
use std::time::Duration;
use trailgate_config::Route;
use trailgate_protocol::fault::Recovery;
use trailgate_protocol::link::{self, Command};
use trailgate_protocol::position::Position;
use trailgate_protocol::status::{ActorId, State};

#[derive(clap::Args)]
pub(super) struct Options {
    /// As the cluster file names it; name all that are lost
    #[arg(required = true, value_name = "DATABASE")]
    databases: Vec<String>,
    /// Do not ask first
    #[arg(long)]
    yes: bool,
}

pub(super) async fn run(host: &Host, options: &Options) -> Outcome {
    let (cluster, lost, names) = (&host.cluster, &options.databases, options.databases.join(", "));
    lost.iter().try_for_each(|name| cluster.database(name).map(drop))?;
    confirm(
        &format!("This ends every route from and to {names}, for good. What it has not sent is lost."),
        options.yes,
    )?;
    let client = host.client()?;
    client.leave_out(lost.iter().cloned());
    let statuses = Statuses::of_all(&client).await;
    let retired = client.retired();
    let touched: Vec<&Route> =
        cluster.routes.iter().filter(|route| lost.iter().any(|name| route.id.touches(name))).collect();
    if let Some(trouble) = statuses.unreachable_for(touched.iter().copied()).next() {
        return Err(Failure::Finding(format!("nothing was done: every survivor must be reachable\n{trouble}")));
    }

    let mut leaving: Vec<&Route> = touched.iter().copied().filter(|route| !retired.contains(&route.id.to)).collect();
    leaving.sort_by_key(|route| (&route.id.flow, &route.id.from));
    for routes in leaving.chunk_by(|a, b| (&a.id.flow, &a.id.from) == (&b.id.flow, &b.id.from)) {
        drain(&client, routes).await?;
    }
    for (node, name) in statuses.nodes.keys().flat_map(|node| lost.iter().map(move |name| (node, name))) {
        if touched.iter().any(|route| route.source_node == *node || route.target_node == *node) {
            insist(&client, node, Command::Retire { database: name.clone() }).await?;
        }
    }
    client.close().await;
    say(format_args!("Retired {names}. Take it out of the cluster file when you next restart the nodes."));
    Ok(())
}

/// `routes` are those of one flow from one lost database.
async fn drain(client: &Client, routes: &[&Route]) -> Outcome {
    let mut ends: Vec<(&Route, [Position; 2])> = Vec::new();
    for route in routes {
        insist(client, &route.target_node, Command::Start(vec![ActorId::Applier(route.id.clone())])).await?;
    }
    // A first pass stops every collector, so that the second finds trails that no longer grow.
    for is_relaying in [false, true] {
        ends.clear();
        for &route in routes {
            let others = routes.iter().filter(|other| is_relaying && route.peering.is_some() && other.id != route.id);
            let command =
                Command::CatchUp { route: route.id.clone(), via: others.map(|other| other.id.to.clone()).collect() };
            if let link::Outcome::Collected(end) = insist(client, &route.target_node, command).await? {
                ends.push((route, end));
            }
        }
    }
    let mut applied: Vec<(&Route, Position)> = Vec::new();
    for (route, [end, loaded]) in ends {
        let position = await_applier(client, route, &end).await?;
        say(format_args!("{} has applied what {} sent, up to {position}", route.id.to, route.id.from));
        applied.extend(route.peering.is_some().then_some((route, position.max(loaded))));
    }
    let Some((giver, furthest)) = applied.iter().max_by_key(|(_, position)| position) else { return Ok(()) };
    for (route, _) in applied.iter().filter(|(_, position)| position < furthest) {
        let id = link::RouteId { from: giver.id.to.clone(), ..route.id.clone() };
        say(format_args!(
            "{} lacks changes that no trail still holds, and will be copied again from {}",
            id.to, id.from
        ));
        insist(client, &route.target_node, Command::Resync { routes: vec![id], tables: Vec::new() }).await?;
    }
    Ok(())
}

/// Returns how far it got: to `end`, or to a change that only a copy from the lost database could get it past.
async fn await_applier(client: &Client, route: &Route, end: &Position) -> Outcome<Position> {
    let applier = ActorId::Applier(route.id.clone());
    loop {
        let statuses = Statuses::of_all(client).await;
        let trouble =
            || statuses.trouble(&applier, advise).or_else(|| statuses.unreachable().next()).unwrap_or_default();
        let not_yet =
            || Failure::Finding(format!("nothing is retired yet: mend this, and run the command again\n{}", trouble()));
        let status = statuses.of(&applier).ok_or_else(not_yet)?;
        let position = status.position.clone().unwrap_or_default();
        match status.fault.as_ref().filter(|_| status.state == State::Stopped) {
            _ if position >= *end => return Ok(position),
            Some(fault) if fault.details().recovery == Recovery::Resync => {
                say(format_args!("the rest of {} is given up: {fault}", route.id));
                return Ok(position);
            }
            Some(_) => return Err(not_yet()),
            None => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
