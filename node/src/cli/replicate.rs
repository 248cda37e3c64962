//! `replicate`: a cluster of one node and one route, made up from two URLs.

use super::progress::LoadBars;
use super::run::interrupted;
use super::status::Statuses;
use super::teardown::tear_down_here;
use super::{Failure, Host, Outcome, confirm, resync, say, wait};
use crate::identity::{Authority, Holder};
use crate::link::Client;
use crate::manager::DataDir;
use crate::node::Node;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use trailgate_config::{Cluster, Pattern};
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::status::{ActorId, State};

const NODE: &str = "local";

#[derive(clap::Args)]
pub(super) struct Options {
    /// The database's URL, as the cluster file would have it
    source_url: String,
    /// The same; a SQLite file is created if it is missing
    target_url: String,
    /// Exit when caught up. The next run goes on from there
    #[arg(long)]
    once: bool,
    /// Only these tables, such as orders,sales.*
    #[arg(long, value_delimiter = ',', value_name = "PATTERNS")]
    tables: Vec<String>,
    /// Not these tables
    #[arg(long, value_delimiter = ',', value_name = "PATTERNS")]
    except: Vec<String>,
    /// What to do about rows that are already there
    #[arg(long, default_value = "empty", ignore_case = true, value_parser = ["empty", "replace", "merge", "none"])]
    load: String,
    /// Where to keep the trails; by default, under ~/.local/state/trailgate
    #[arg(long, value_name = "FOLDER")]
    data_dir: Option<PathBuf>,
    /// First copy every table again, replacing the target's rows
    #[arg(long)]
    resync: bool,
    /// Remove what an earlier run set up, and exit
    #[arg(long, conflicts_with_all = ["once", "resync"])]
    teardown: bool,
    /// Do not ask before --resync or --teardown
    #[arg(long)]
    yes: bool,
}

fn advise(_: &Cluster, _: &ActorId, fault: &Fault) -> Option<String> {
    match fault.details().recovery {
        Recovery::Retry => None,
        Recovery::Start => Some("run this command again".into()),
        Recovery::Resync => Some("run this command again with --resync".into()),
    }
}

fn usage(error: impl ToString) -> Failure {
    Failure::Usage(error.to_string())
}

/// The same two databases make the same cluster, so a later run finds what an earlier one set up.
fn host(options: &Options, folder: &Path) -> Outcome<(Host, String)> {
    let label = |which: &str, url: &str| {
        let database =
            trailgate_databases::open(&url.into(), folder).map_err(|fault| usage(format!("{which}: {fault}")))?;
        Ok::<_, Failure>(database.label())
    };
    let labels = [label("source", &options.source_url)?, label("target", &options.target_url)?];
    let id = hex::encode(&ring::digest::digest(&ring::digest::SHA256, labels.join("\n").as_bytes()).as_ref()[..6]);
    let state = std::env::var_os("XDG_STATE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    let data_dir = options.data_dir.clone().or_else(|| Some(state?.join("trailgate").join(&id)));
    let data_dir = data_dir.ok_or_else(|| usage("there is no home folder to keep the trails in: pass --data-dir"))?;
    options.tables.iter().chain(&options.except).try_for_each(|pattern| Pattern::parse(pattern).map(drop))?;

    // JSON's strings and arrays are also TOML's.
    let text = |text: &str| serde_json::json!(text);
    let tables = if options.tables.is_empty() {
        String::new()
    } else {
        format!("tables = {}", serde_json::json!(options.tables))
    };
    let file = format!(
        "id = '{id}'\nnodes.{NODE} = {{ address = '127.0.0.1:0', data_dir = {} }}\n\
         databases.source = {{ node = '{NODE}', url = {} }}\ndatabases.target = {{ node = '{NODE}', url = {} }}\n\
         [flows.replicate]\nfrom = 'source'\nto = 'target'\nload = {}\nexcept = {}\n{tables}",
        text(&data_dir.to_string_lossy()),
        text(&options.source_url),
        text(&options.target_url),
        text(&options.load),
        serde_json::json!(options.except),
    );
    Ok((Host { cluster: Arc::new(Cluster::parse("arguments", &file, folder.into())?) }, id))
}

pub(super) async fn run(options: Options) -> Outcome {
    let (host, id) = host(&options, &std::env::current_dir().map_err(usage)?)?;
    if options.teardown {
        confirm(
            "This ends replication, and removes Trailgate's objects and trails. Your tables and rows stay.",
            options.yes,
        )?;
        if !tear_down_here(&host, NODE, &id, Some(DataDir::open(&host.cluster.data_dir(NODE)?, &id, NODE)?))? {
            let hint = "Spell the hosts, users and paths as the earlier run did, from the same folder.";
            return Err(Failure::Finding(format!(
                "nothing was set up for these two URLs, so nothing was removed.\n{hint}"
            )));
        }
        say("Torn down.");
        return Ok(());
    }
    if options.resync {
        confirm(
            "This deletes the rows of every replicated table in the target, and copies the source's.",
            options.yes,
        )?;
    } else {
        // Nothing is set up on the source for a target that cannot take its tables.
        super::check::require_sound(&host, &id)?;
    }
    let (interrupted, authority) = (interrupted()?, Authority::generate()?);
    let settings = crate::node::Settings { advise, ..host.settings(NODE)? };
    let node = Node::start(settings, authority.credentials(&Holder::node(NODE))?).await?;
    let addresses = node.local_address.map(|address| (NODE.to_owned(), address.to_string())).into_iter().collect();
    let client = Client::new(host.cluster.clone(), addresses, authority.credentials(&Holder::Operator)?)?;
    let outcome = tokio::select! {
        outcome = follow(&client, &options) => outcome,
        () = interrupted => if options.once { Err(Failure::Finding("interrupted before the target caught up".into())) } else { Ok(()) },
    };
    node.stop().await;
    eprintln!("The source keeps its changes for the next run. If there will be none, run this again with --teardown.");
    outcome
}

async fn follow(client: &Client, options: &Options) -> Outcome {
    let routes: Vec<_> = client.cluster.routes.iter().collect();
    let statuses = || async { Statuses::of_all(client).await };
    for route in routes.iter().filter(|_| options.resync) {
        // Capture is mended only once it has found out whether it needs to be.
        let capture = ActorId::Capture(route.id.from.clone());
        while statuses()
            .await
            .of(&capture)
            .is_none_or(|status| !matches!(status.state, State::Stopped | State::Running))
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        resync::one_way(client, &[route], &[]).await?;
    }
    wait::caught_up(client, &routes, None, advise).await?;
    let applier = statuses()
        .await
        .nodes
        .into_values()
        .flatten()
        .flat_map(|node| node.actors)
        .next_back()
        .map(|(_, status)| status);
    let (changes, load) = applier.map(|applier| (applier.changes, applier.load)).unwrap_or_default();
    let rows: u64 = load.iter().map(|table| table.rows).sum();
    say(format_args!("Caught up: copied {rows} rows in {} tables, and applied {changes} changes.", load.len()));
    if options.once {
        return Ok(());
    }
    say("Following the source. Press Ctrl-C to stop.");
    let mut bars = LoadBars::default();
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let statuses = statuses().await;
        statuses.nodes.values().flatten().for_each(|node| bars.show(node));
        wait::check_running(&statuses, &routes, advise)?;
    }
}
