//! `conflicts`.

use super::{Failure, Host, Outcome, say};
use futures_util::future::join_all;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use trailgate_protocol::fault::{Fault, printable};
use trailgate_protocol::link::{self, Command};
use trailgate_protocol::peers::{ConflictRecord, Conflicts};

#[derive(clap::Args)]
pub(super) struct Options {
    /// The flow; by default, every flow of peers
    flow: Option<String>,
    /// Only those that this peer has on record
    #[arg(long, value_name = "DATABASE")]
    to: Option<String>,
    /// How many of the newest to show for each peer
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u32).range(..=trailgate_databases::KEPT_CONFLICTS as i64))]
    limit: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// One peer's record, or why it could not be read.
struct Record<'c> {
    flow: &'c str,
    database: &'c str,
    conflicts: Result<Conflicts, Fault>,
}

pub(super) async fn run(host: &Host, options: &Options) -> Outcome {
    let routes = host.cluster.choose(options.flow.as_deref(), None, options.to.as_deref())?;
    let peers = routes.iter().filter(|route| route.peering.is_some());
    let peers: BTreeSet<(&str, &str, &str)> =
        peers.map(|route| (&*route.id.flow, &*route.id.to, &*route.target_node)).collect();
    if peers.is_empty() {
        return Err(Failure::Usage("Only a flow of `peers` has conflicts, and none was chosen.".into()));
    }
    let client = &host.client()?;
    client.statuses().await;
    let asked = peers.into_iter().filter(|(_, database, _)| !client.retired().contains(*database)).map(
        |(flow, database, node)| async move {
            let command = Command::Conflicts { flow: flow.into(), database: database.into(), limit: options.limit };
            let conflicts = client.ask(node, command).await.and_then(|outcome| match outcome {
                link::Outcome::Conflicts(conflicts) => Ok(conflicts),
                _ => Err(Fault::transient("the node answered another question")),
            });
            Record { flow, database, conflicts }
        },
    );
    let records = join_all(asked).await;
    client.close().await;
    if options.json {
        say(format_args!("{:#}", json!({ "peers": records.iter().map(Record::json).collect::<Vec<_>>() })));
    } else {
        say(records.iter().map(Record::text).collect::<Vec<_>>().join("\n\n"));
    }
    if records.iter().all(|record| record.conflicts.is_ok()) { Ok(()) } else { Err(Failure::Reported(1)) }
}

pub(super) fn describe(conflict: &ConflictRecord) -> String {
    let ConflictRecord {
        detected_at,
        table,
        key,
        kind,
        winner,
        local_version,
        local_row,
        incoming_version,
        incoming_row,
    } = conflict;
    let side = |label: &str, version: &str, row: &Option<String>| {
        format!(
            "\n  {label:<9} {}\n            {}",
            printable(version),
            printable(row.as_deref().unwrap_or("(deleted)"))
        )
    };
    printable(&format!("{detected_at}  {kind} in {table}, {key}: {winner} won"))
        + &side("local", local_version, local_row)
        + &side("incoming", incoming_version, incoming_row)
}

impl Record<'_> {
    fn text(&self) -> String {
        let Conflicts { totals, latest } = match &self.conflicts {
            Ok(conflicts) => conflicts,
            Err(fault) => return format!("flow {}, at {}: not read: {fault}", self.flow, self.database),
        };
        let counts: Vec<String> = totals.iter().map(|(kind, total)| format!("{total} {}", printable(kind))).collect();
        let counts = if counts.is_empty() { "no conflicts".into() } else { counts.join(", ") };
        let heading = format!("flow {}, at {}: {counts}", self.flow, self.database);
        [heading].into_iter().chain(latest.iter().map(describe)).collect::<Vec<_>>().join("\n")
    }

    fn json(&self) -> Value {
        let conflict = |conflict: &ConflictRecord| {
            let mut value = json!(conflict);
            for (name, row) in [("local_row", &conflict.local_row), ("incoming_row", &conflict.incoming_row)] {
                value[name] = row.as_deref().and_then(|row| serde_json::from_str(row).ok()).unwrap_or_default();
            }
            value
        };
        let known = self.conflicts.as_ref().ok();
        json!({
            "flow": self.flow,
            "database": self.database,
            "totals": known.map(|known| known.totals.iter().cloned().collect::<std::collections::BTreeMap<_, _>>()),
            "conflicts": known.map(|known| known.latest.iter().map(conflict).collect::<Vec<_>>()),
            "fault": self.conflicts.as_ref().err(),
        })
    }
}
