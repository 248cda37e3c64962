//! `skip`.

use super::{Failure, Host, Outcome, Routes, confirm, say};
use crate::link::Client;
use trailgate_config::Route;
use trailgate_protocol::fault::{Fault, printable};
use trailgate_protocol::link::{self, Command};
use trailgate_protocol::parked::Upcoming;
use trailgate_protocol::position::Position;

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    routes: Routes,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

/// The link would not outlast a person who thinks, so each question has a client of its own.
async fn ask(client: Client, route: &Route, confirmed: Option<Position>) -> Result<Upcoming, Fault> {
    let outcome = client.ask(&route.target_node, Command::Skip { route: route.id.clone(), confirmed }).await;
    client.close().await;
    match outcome? {
        link::Outcome::Upcoming(upcoming) => Ok(upcoming),
        _ => Err(Fault::transient("the node answered another question")),
    }
}

pub(super) async fn run(host: &Host, options: &Options) -> Outcome {
    let [route] = host.routes(&options.routes)?[..] else {
        return Err(Failure::Usage("Choose one route, with FLOW, --from and --to.".into()));
    };
    let Upcoming { position, committed_at, counts, first_changes } = ask(host.client()?, route, None).await?;
    say(printable(&format!("The next transaction of {} is at {position}, of {committed_at}:", route.id)));
    counts.iter().for_each(|count| say(format_args!("  {}", printable(count))));
    first_changes.iter().for_each(|change| say(format_args!("    {}", printable(change))));
    confirm("None of it will ever reach the target.", options.yes)?;
    ask(host.client()?, route, Some(position)).await?;
    say("It is skipped, and on record in `trailgate errors`.");
    Ok(())
}
