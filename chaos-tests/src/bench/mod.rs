//! Benchmarks. None of them is a test: they report times, and assert only that the tables end equal.

mod native;
mod race;
mod triggers;
mod workload;

use crate::servers::{Installation, PostgresServer};
use anyhow::Result;
use std::path::PathBuf;
use std::time::Duration;
use workload::Workload;

#[derive(clap::Args)]
pub struct Options {
    /// By default, every workload that has a native peer
    #[arg(value_enum)]
    names: Vec<Name>,
    /// Multiplies the size of each backlog
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// The median of this many is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: u64,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    Tpcb,
    Bulk,
    Scatter,
    Load,
    Mariadb,
    Mysql,
    /// What Trailgate's triggers cost the application
    Triggers,
    /// The memory and CPU of a hub with 30 tills
    Hub,
}

pub fn run(binary: PathBuf, installation: &Installation, options: &Options) -> Result<()> {
    use crate::database::Engine;
    let (usual, mut results) =
        ([Name::Tpcb, Name::Bulk, Name::Scatter, Name::Load, Name::Mariadb, Name::Mysql], Vec::new());
    for name in if options.names.is_empty() { &usual[..] } else { &options.names } {
        let mut race =
            |workload: Workload| race::run(&binary, installation, workload, options).map(|result| results.push(result));
        match name {
            Name::Tpcb => race(Workload::Tpcb),
            Name::Bulk => race(Workload::Bulk),
            Name::Scatter => race(Workload::Scatter),
            Name::Load => race(Workload::Load),
            Name::Mariadb => race(Workload::Writes(Engine::Mariadb)),
            Name::Mysql => race(Workload::Writes(Engine::Mysql)),
            Name::Triggers => triggers::run(&binary, installation, options.rounds),
            Name::Hub => hub(binary.clone(), installation),
        }?;
    }
    options.json.iter().try_for_each(|file| Ok(std::fs::write(file, serde_json::to_vec_pretty(&results)?)?))
}

fn hub(binary: PathBuf, installation: &Installation) -> Result<()> {
    let server = PostgresServer::start(installation, "")?;
    let mut usage = crate::hub::play(binary, &server.reach.create_database()?, 30, 300)?;
    let (node, idle) = (usage.nodes.node("hub")?, Duration::from_secs(20));
    let before = node.cpu_seconds();
    std::thread::sleep(idle);
    let idling = (idle, node.cpu_seconds().zip(before).map_or(f64::NAN, |(after, before)| after - before));
    for (what, (took, cpu)) in [
        ("loading 30 tills both ways", usage.starting),
        ("300 sales and 10 prices a second", usage.trading),
        ("idle", idling),
    ] {
        println!("{what:<34} {took:>6.1?}, with the hub at {:.1}% of a core", 100.0 * cpu / took.as_secs_f64());
    }
    println!("the hub peaked at {:.0} MB; all tables equal", usage.peak_megabytes);
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
