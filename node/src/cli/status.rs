//! `status`.

use super::host::advise;
use super::{Failure, Host, Outcome, say};
use crate::link::Client;
use comfy_table::{Table, presets};
use serde_json::json;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};
use trailgate_config::Route;
use trailgate_protocol::fault::{Fault, printable};
use trailgate_protocol::status::{ActorId, ActorStatus, NodeStatus, State};

/// What every node said, or why it said nothing.
pub(super) struct Statuses<'a> {
    pub client: &'a Client,
    pub nodes: BTreeMap<String, Result<NodeStatus, Fault>>,
}

impl<'a> Statuses<'a> {
    pub async fn of_all(client: &'a Client) -> Self {
        Self { client, nodes: client.statuses().await }
    }

    /// Those that are not retired, each with its node.
    fn actors(&self) -> Vec<(&'a str, ActorId)> {
        let retired = self.client.retired();
        self.client
            .cluster
            .actors()
            .into_iter()
            .filter(|(_, actor)| !retired.iter().any(|name| actor.touches(name)))
            .collect()
    }

    /// `None` if its node cannot be reached.
    pub fn of(&self, actor: &ActorId) -> Option<&ActorStatus> {
        let mut all = self.nodes.values().flatten().flat_map(|node| &node.actors);
        all.find(|(id, _)| id == actor).map(|(_, status)| status)
    }

    /// What is wrong with `actor`, if anything. `then` gives the command that gets it going again.
    pub fn trouble(&self, actor: &ActorId, then: crate::manager::Advise) -> Option<String> {
        let status = self.of(actor)?;
        let by_operator = (status.state == State::Stopped).then(|| Fault::definite("an operator stopped it"));
        let fault = status.fault.clone().or(by_operator)?;
        Some(format!(
            "{actor}, {}: {}",
            status.state,
            fault.report(then(&self.client.cluster, actor, &fault).as_deref())
        ))
    }

    /// Says so if `actor` has parked changes.
    pub fn parked(&self, actor: &ActorId) -> Option<String> {
        let (count, route) = (self.of(actor).map(|status| status.parked).filter(|count| *count > 0)?, actor.route()?);
        Some(format!(
            "{route} has parked {count} changes; see: trailgate errors {} --from {} --to {}",
            route.flow, route.from, route.to
        ))
    }

    pub fn unreachable(&self) -> impl Iterator<Item = String> {
        self.unreachable_for(&self.client.cluster.routes)
    }

    /// The same, among the nodes of `routes`.
    pub fn unreachable_for<'r>(&self, routes: impl IntoIterator<Item = &'r Route>) -> impl Iterator<Item = String> {
        let needed: BTreeSet<String> =
            routes.into_iter().flat_map(|route| [route.source_node.clone(), route.target_node.clone()]).collect();
        let nodes = self.nodes.iter().filter(move |(node, _)| needed.contains(*node));
        nodes.filter_map(|(node, status)| Some(format!("node {node}, unreachable: {}", status.as_ref().err()?)))
    }

    /// How much older the newest change that `actor` has handled is than the newest that was captured.
    fn lag(&self, actor: &ActorId) -> Option<Duration> {
        let (own, capture) = (self.of(actor)?, self.of(&ActorId::Capture(actor.route()?.from.clone()))?);
        if own.history.is_none() || own.history != capture.history {
            return None;
        }
        if own.position >= capture.position {
            return Some(Duration::ZERO);
        }
        Some(Duration::from_micros(
            capture.commit_unix_micros?.saturating_sub(own.commit_unix_micros?).try_into().unwrap_or(0),
        ))
    }

    fn table(&self) -> String {
        let mut table = Table::new();
        table
            .load_style(presets::NOTHING)
            .set_header(["NODE", "ACTOR", "ROUTE", "STATE", "POSITION", "LAG", "CHANGES", "TRAIL"]);
        for (node, actor) in self.actors() {
            let route = match &actor {
                ActorId::Capture(database) => database.clone(),
                ActorId::Pump(r) | ActorId::Collector(r) | ActorId::Applier(r) => {
                    format!("{}: {} > {}", r.flow, r.from, r.to)
                }
            };
            let mut row = vec![node.to_owned(), actor.role().into(), route];
            match self.of(&actor) {
                None => row.push("unreachable".into()),
                Some(status) => row.extend([
                    match (status.state, status.load.iter().filter(|table| table.done).count()) {
                        (State::Loading, done) if done < status.load.len() => {
                            format!("loading {done}/{}", status.load.len())
                        }
                        (state, _) if status.parked > 0 => format!("{state}, {} parked", status.parked),
                        (state, _) => state.to_string(),
                    },
                    status.position.as_ref().map(|position| printable(position.as_str())).unwrap_or_default(),
                    self.lag(&actor).map(|lag| format!("{:.1} s", lag.as_secs_f64())).unwrap_or_default(),
                    status.changes.to_string(),
                    if status.trail_bytes > 0 {
                        bytesize::ByteSize(status.trail_bytes).display().si().to_string()
                    } else {
                        String::new()
                    },
                ]),
            }
            table.add_row(row);
        }
        table.trim_fmt()
    }

    fn json(&self) -> serde_json::Value {
        let nodes = self.nodes.iter().map(|(name, status)| {
            json!({
                "name": name,
                "reachable": status.is_ok(),
                "version": status.as_ref().ok().map(|status| &status.version),
                "link_bytes": status.as_ref().ok().map(|status| status.link_bytes),
                "fault": status.as_ref().err(),
            })
        });
        let actors = self.actors().into_iter().map(|(node, actor)| {
            let (status, route) = (self.of(&actor), actor.route());
            let fault = status.and_then(|status| status.fault.as_ref());
            let committed = status.and_then(|status| u64::try_from(status.commit_unix_micros?).ok());
            let committed = committed.map(|micros| UNIX_EPOCH + Duration::from_micros(micros)).filter(|time| time.elapsed().is_ok());
            json!({
                "node": node,
                "role": actor.role(),
                "flow": route.map(|route| &route.flow),
                "from": if let ActorId::Capture(database) = &actor { Some(database) } else { route.map(|route| &route.from) },
                "to": route.map(|route| &route.to),
                "state": status.map_or("unreachable".into(), |status| status.state.to_string()),
                "position": status.map(|status| &status.position),
                "last_commit": committed.map(|time| humantime::format_rfc3339_micros(time).to_string()),
                "lag_seconds": self.lag(&actor).map(|lag| lag.as_secs_f64()),
                "changes": status.map(|status| status.changes),
                "parked": status.map(|status| status.parked),
                "trail_bytes": status.map(|status| status.trail_bytes),
                "load": status.map(|status| &status.load),
                "fault": fault,
                "next": fault.and_then(|fault| advise(&self.client.cluster, &actor, fault)),
            })
        });
        json!({ "nodes": nodes.collect::<Vec<_>>(), "actors": actors.collect::<Vec<_>>(), "retired": self.client.retired() })
    }
}

pub(super) async fn run(host: &Host, as_json: bool) -> Outcome {
    let client = host.client()?;
    let statuses = Statuses::of_all(&client).await;
    client.close().await;
    let actors = statuses.actors();
    if as_json {
        say(format_args!("{:#}", statuses.json()));
    } else {
        say(statuses.table());
        client
            .retired()
            .iter()
            .for_each(|name| say(format_args!("\n{name} is retired, and can be taken out of the cluster file")));
        let troubles = actors
            .iter()
            .flat_map(|(_, actor)| statuses.trouble(actor, advise).into_iter().chain(statuses.parked(actor)));
        statuses.unreachable().chain(troubles).for_each(|trouble| say(format_args!("\n{trouble}")));
    }
    let is_well = actors.iter().all(|(_, actor)| {
        statuses.of(actor).is_some_and(|status| status.state != State::Stopped && status.parked == 0)
    });
    if is_well { Ok(()) } else { Err(Failure::Reported(1)) }
}
