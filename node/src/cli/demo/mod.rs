//! `demo`: real nodes on the example cluster files, writes that never stop, faults, and a comparison of every row.

mod bank;
mod one_way;
mod peers;
mod stage;

use super::{Failure, Outcome, run, say};
use std::time::Instant;

#[derive(clap::Args)]
pub(super) struct Options {
    /// The shape of the cluster
    #[arg(long, value_enum, ignore_case = true, default_value_t = Topology::OneWay)]
    topology: Topology,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Topology {
    OneWay,
    Broadcast,
    Consolidation,
    ActiveActive,
}

fn failed(error: impl ToString) -> Failure {
    Failure::Finding(format!("the demo failed: {}", error.to_string()))
}

pub(super) async fn run(options: &Options) -> Outcome {
    let (folder, started) =
        (tempfile::Builder::new().prefix("trailgate-demo-").tempdir().map_err(failed)?, Instant::now());
    let show = async {
        match options.topology {
            Topology::OneWay => one_way::single(folder.path()).await,
            Topology::Broadcast => one_way::broadcast(folder.path()).await,
            Topology::Consolidation => one_way::consolidation(folder.path()).await,
            Topology::ActiveActive => peers::show(folder.path()).await,
        }
    };
    let outcome = tokio::select! {
        outcome = show => outcome,
        () = run::interrupted()? => return Err(Failure::Finding("interrupted".into())),
    };
    outcome.inspect_err(|_| eprintln!("The nodes' logs are kept in {}", folder.keep().display()))?;
    say(format_args!("\nThe copies match: nothing lost, nothing twice. That took {:.1?}.", started.elapsed()));
    Ok(())
}
