//! `wait`.

use super::progress::LoadBars;
use super::status::Statuses;
use super::{Failure, Host, Outcome, Routes, host, say};
use crate::link::Client;
use crate::manager::Advise;
use futures_util::future::join_all;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};
use trailgate_config::Route;
use trailgate_protocol::link::{self, Command};
use trailgate_protocol::position::Checkpoint;
use trailgate_protocol::status::{ActorId, State};

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    routes: Routes,
    /// Give up after this long; by default, never
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn seconds(text: &str) -> Result<Duration, String> {
    text.trim()
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or_else(|| "give a number of seconds".into())
}

pub(super) fn actors_of(route: &Route) -> [ActorId; 4] {
    let id = || route.id.clone();
    [ActorId::Capture(route.id.from.clone()), ActorId::Pump(id()), ActorId::Collector(id()), ActorId::Applier(id())]
}

pub(super) async fn run(host: &Host, options: &Options) -> Outcome {
    let (client, routes) = (host.client()?, host.routes(&options.routes)?);
    let outcome = caught_up(&client, &routes, options.timeout, host::advise).await;
    client.close().await;
    match (options.json, outcome) {
        (true, outcome) => {
            say(
                serde_json::json!({ "caught_up": outcome.is_ok(), "reason": outcome.as_ref().err().map(Failure::to_string) }),
            );
            outcome.map_err(|_| Failure::Reported(1))
        }
        (false, outcome) => outcome.inspect(|()| say("Every target is caught up.")),
    }
}

/// Fails if any actor of `routes` is stopped.
pub(super) fn check_running(statuses: &Statuses<'_>, routes: &[&Route], advise: Advise) -> Outcome {
    let mut actors = routes.iter().flat_map(|route| actors_of(route));
    match actors.find(|actor| statuses.of(actor).is_some_and(|status| status.state == State::Stopped)) {
        Some(stopped) => Err(Failure::Finding(statuses.trouble(&stopped, advise).unwrap_or_default())),
        None => Ok(()),
    }
}

/// The collector must be running too: that shows the source has agreed that the target's position is its own.
fn has_reached(statuses: &Statuses<'_>, route: &Route, goal: &Checkpoint) -> bool {
    let [.., collector, applier] =
        actors_of(route).map(|actor| statuses.of(&actor).filter(|status| status.state == State::Running));
    collector
        .and(applier)
        .is_some_and(|a| a.history.as_ref() == Some(&goal.history) && a.position.as_ref() >= Some(goal.position()))
}

/// Each round takes every change one route further, so there are as many as the longest way has routes.
pub(super) async fn caught_up(
    client: &Client,
    routes: &[&Route],
    timeout: Option<Duration>,
    advise: Advise,
) -> Outcome {
    let (routes, obstacles) =
        (client.cluster.with_upstream(routes.to_vec()), RefCell::new(vec!["no node has answered".to_owned()]));
    let rounds = async {
        let mut bars = LoadBars::default();
        for hop in 1..=routes.iter().map(|route| route.place.hops).max().unwrap_or(0) {
            let further = routes.iter().copied().filter(|route| route.place.hops >= hop).collect();
            round(client, further, advise, &mut bars, &obstacles).await?;
        }
        let statuses = Statuses::of_all(client).await;
        let parked: Vec<String> =
            routes.iter().filter_map(|route| statuses.parked(&ActorId::Applier(route.id.clone()))).collect();
        if parked.is_empty() {
            Ok(())
        } else {
            Err(Failure::Finding(format!("all else is caught up, but {}", parked.join("\n"))))
        }
    };
    let outcome = tokio::time::timeout(timeout.unwrap_or(Duration::MAX), rounds).await;
    outcome.unwrap_or_else(|_| Err(Failure::Finding(format!("time ran out\n\n{}", obstacles.borrow().join("\n\n")))))
}

/// Returns once each route has applied what its source has now. Meanwhile `obstacles` says why not.
async fn round(
    client: &Client,
    mut behind: Vec<&Route>,
    advise: Advise,
    bars: &mut LoadBars,
    obstacles: &RefCell<Vec<String>>,
) -> Outcome {
    let (started, mut goals) = (Instant::now(), BTreeMap::<String, Checkpoint>::new());
    loop {
        let statuses = Statuses::of_all(client).await;
        behind.retain(|route| client.is_live(&route.id));
        statuses.nodes.values().flatten().for_each(|node| bars.show(node));
        check_running(&statuses, &behind, advise)?;
        // A resync may have started a new history since the goal was set.
        goals.retain(|database, goal| {
            let history = statuses.of(&ActorId::Capture(database.clone())).and_then(|capture| capture.history.as_ref());
            history.is_none_or(|history| *history == goal.history)
        });
        behind.retain(|route| !goals.get(&route.id.from).is_some_and(|goal| has_reached(&statuses, route, goal)));
        if behind.is_empty() {
            return Ok(());
        }
        let actors: BTreeSet<ActorId> = behind.iter().flat_map(|route| actors_of(route)).collect();
        let troubles = actors.iter().filter_map(|actor| statuses.trouble(actor, advise));
        let reasons: Vec<String> = statuses.unreachable_for(behind.iter().copied()).chain(troubles).collect();
        let still_behind = behind.iter().map(|route| match route.delay.is_zero() {
            true => format!("{} is still behind", route.id),
            false => {
                format!("{} is still behind, and has a delay of {}", route.id, humantime::format_duration(route.delay))
            }
        });
        obstacles.replace(if reasons.is_empty() { still_behind.collect() } else { reasons });

        let is_due = |route: &&&Route| {
            !goals.contains_key(&route.id.from) && matches!(statuses.nodes.get(&route.source_node), Some(Ok(_)))
        };
        let due: BTreeSet<_> = behind.iter().filter(is_due).map(|route| (&route.source_node, &route.id.from)).collect();
        let asked =
            due.iter().map(|(node, database)| client.ask(node, Command::Now { database: database.to_string() }));
        for ((_, database), reply) in due.iter().zip(join_all(asked).await) {
            match reply {
                Ok(link::Outcome::Now(goal)) => drop(goals.insert(database.to_string(), goal)),
                Ok(_) => {}
                Err(fault) => obstacles.borrow_mut().push(fault.to_string()),
            }
        }
        tokio::time::sleep((started.elapsed() / 20).clamp(Duration::from_millis(5), Duration::from_millis(200))).await;
    }
}
