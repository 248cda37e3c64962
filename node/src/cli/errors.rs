//! `errors`.

use super::{Failure, Host, Outcome, Routes, confirm, say};
use crate::link::Client;
use serde_json::json;
use trailgate_config::Route;
use trailgate_protocol::fault::{Fault, printable};
use trailgate_protocol::link::{self, Command};
use trailgate_protocol::parked::{Lot, Parked};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub(super) struct Options {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    list: List,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the parked changes and the skipped transactions; this is the default
    List(List),
    /// Apply the parked changes again, in order
    Retry(Routes),
    /// Give up parked changes for good
    Discard(Discard),
}

#[derive(clap::Args)]
struct List {
    #[command(flatten)]
    routes: Routes,
    /// How many of the oldest to show for each route
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(..=1000))]
    limit: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Discard {
    #[command(flatten)]
    routes: Routes,
    /// The changes to give up; by default, all of them
    #[arg(long = "id", value_name = "ID", value_delimiter = ',')]
    ids: Vec<i64>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

async fn ask(client: &Client, route: &Route, command: Command) -> Result<Lot, Fault> {
    match client.ask(&route.target_node, command).await? {
        link::Outcome::Parked(lot) => Ok(lot),
        _ => Err(Fault::transient("the node answered another question")),
    }
}

fn describe(Parked { id, state, table, key, operation, position, committed_at, row, error }: &Parked) -> String {
    let subject =
        [table, key].into_iter().filter(|part| !part.is_empty()).map(|part| format!(", {part}")).collect::<String>();
    let facts = [("at", &format!("{position}, {committed_at}")), ("values", row), ("error", error)];
    let facts: String = facts.iter().map(|(label, fact)| format!("\n  {label:<7} {}", printable(fact))).collect();
    printable(&format!("{id}  {} {operation}{subject}", state.name())) + &facts
}

fn summary(route: &Route, lot: &Result<Lot, Fault>) -> String {
    match lot {
        Ok(lot) => {
            let heading = format!("{}: {} parked", route.id, lot.total);
            [heading].into_iter().chain(lot.oldest.iter().map(describe)).collect::<Vec<_>>().join("\n\n")
        }
        Err(fault) => format!("{}: {fault}", route.id),
    }
}

pub(super) async fn run(host: &Host, options: Options) -> Outcome {
    let action = options.action.unwrap_or(Action::List(options.list));
    let (Action::List(List { routes, .. }) | Action::Retry(routes) | Action::Discard(Discard { routes, .. })) = &action;
    let routes: Vec<&Route> = host.routes(routes)?.into_iter().filter(|route| route.peering.is_none()).collect();
    match &action {
        _ if routes.is_empty() => {
            return Err(Failure::Usage("Only a one-way flow parks changes, and none was chosen.".into()));
        }
        Action::Discard(Discard { ids, .. }) if routes.len() > 1 && !ids.is_empty() => {
            return Err(Failure::Usage("Each route has ids of its own: choose one with FLOW, --from and --to.".into()));
        }
        Action::Discard(Discard { ids, yes, .. }) => {
            let which = if ids.is_empty() { "Every parked change".into() } else { format!("The changes {ids:?}") };
            confirm(&format!("{which} will never reach the target."), *yes)?;
        }
        _ => {}
    }
    let (client, mut lots) = (host.client()?, Vec::new());
    // The answers say which databases are retired.
    client.statuses().await;
    for route in routes.into_iter().filter(|route| client.is_live(&route.id)) {
        let command = match (&action, route.id.clone()) {
            (Action::List(list), route) => Command::Parked { route, limit: list.limit },
            (Action::Retry(_), route) => Command::Retry { route },
            (Action::Discard(discard), route) => Command::Discard {
                route,
                ids: discard.ids.iter().copied().collect::<std::collections::BTreeSet<_>>().into_iter().collect(),
            },
        };
        lots.push((route, ask(&client, route, command).await));
    }
    client.close().await;
    if matches!(action, Action::List(List { json: true, .. })) {
        let each = lots.iter().map(|(Route { id, .. }, lot)| {
            let (lot, fault) = (lot.as_ref().ok(), lot.as_ref().err());
            json!({ "flow": id.flow, "from": id.from, "to": id.to, "parked": lot.map(|lot| lot.total), "changes": lot.map(|lot| &lot.oldest), "fault": fault })
        });
        say(format_args!("{:#}", json!({ "routes": each.collect::<Vec<_>>() })));
    } else {
        say(lots.iter().map(|(route, lot)| summary(route, lot)).collect::<Vec<_>>().join("\n\n"));
    }
    let is_well = |lot: &Lot| lot.total == 0 || matches!(action, Action::Discard(_));
    if lots.iter().all(|(_, lot)| lot.as_ref().is_ok_and(is_well)) { Ok(()) } else { Err(Failure::Reported(1)) }
}
