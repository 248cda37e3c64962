//! Benchmarks. None of them is a test: they report times, and assert only that the tables end equal.

mod chart;
mod course;
mod latency;
mod layouts;
mod native;
mod race;
mod report;
mod rules;
mod shapes;
mod stand;
mod triggers;
mod wide;
mod workload;

use crate::database::Engine;
use crate::servers::{Installation, PostgresServer};
use anyhow::Result;
use report::Report;
use stand::Stand;
use std::path::PathBuf;
use std::time::Duration;
use workload::Workload;

#[derive(clap::Args)]
pub struct Options {
    /// By default, every backlog that has a native peer
    #[arg(value_enum)]
    names: Vec<Name>,
    /// Multiplies the size of each backlog
    #[arg(long, default_value_t = 1.0)]
    scale: f64,
    /// The median of this many is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: u64,
    /// The engines for latency, pairs, shapes and layouts. By default, all
    #[arg(long = "engine", value_enum, value_delimiter = ',')]
    engines: Vec<Engine>,
    /// Of the shapes and layouts, only those whose names hold this
    #[arg(long, default_value = "", hide_default_value = true)]
    only: String,
    /// Also write the results here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Draw the races with native replication here, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    Tpcb,
    Bulk,
    Scatter,
    Load,
    Mariadb,
    Mysql,
    /// From commit to visible at 1,000 transactions a second, and an idle node
    Latency,
    /// Every engine into every other
    Pairs,
    /// Tables of many shapes, each at two sizes
    Shapes,
    /// Peers, a broadcast, a bad link and a restart, each at two sizes
    Layouts,
    /// What a filter, computed columns and parked rows cost
    Rules,
    /// What Trailgate's triggers cost the application
    Triggers,
    /// The memory and CPU of a hub with 30 tills
    Hub,
}

/// What every benchmark is given.
struct Bench<'a> {
    binary: PathBuf,
    installation: &'a Installation,
    options: &'a Options,
    report: Report,
}

impl Bench<'_> {
    fn engines(&self) -> Vec<Engine> {
        if self.options.engines.is_empty() { Engine::ALL.into() } else { self.options.engines.clone() }
    }

    fn stand(&self, engines: &[Engine]) -> Result<Stand> {
        Stand::start(self.installation, engines)
    }

    fn scaled(&self, size: u64) -> u64 {
        (size as f64 * self.options.scale) as u64
    }
}

pub fn run(binary: PathBuf, installation: &Installation, options: &Options) -> Result<()> {
    let usual = [Name::Tpcb, Name::Bulk, Name::Scatter, Name::Load, Name::Mariadb, Name::Mysql];
    let bench = &mut Bench { binary, installation, options, report: Report::default() };
    for name in if options.names.is_empty() { &usual[..] } else { &options.names } {
        match name {
            Name::Tpcb => race::run(bench, "tpcb", Engine::Postgres, Workload::Tpcb),
            Name::Bulk => race::run(bench, "bulk", Engine::Postgres, Workload::Bulk),
            Name::Scatter => race::run(bench, "scatter", Engine::Postgres, Workload::Scatter),
            Name::Load => race::run(bench, "load", Engine::Postgres, Workload::Load),
            Name::Mariadb => race::run(bench, "mariadb", Engine::Mariadb, Workload::Writes),
            Name::Mysql => race::run(bench, "mysql", Engine::Mysql, Workload::Writes),
            Name::Latency => latency::run(bench),
            Name::Pairs => wide::pairs(bench),
            Name::Shapes => wide::shapes(bench),
            Name::Layouts => layouts::run(bench),
            Name::Rules => rules::run(bench),
            Name::Triggers => triggers::run(bench),
            Name::Hub => hub(bench),
        }?;
    }
    let results = bench.report.json();
    options.json.iter().try_for_each(|file| std::fs::write(file, format!("{results:#}\n")))?;
    Ok(options.chart.iter().try_for_each(|file| std::fs::write(file, chart::draw(&results)))?)
}

fn hub(bench: &mut Bench<'_>) -> Result<()> {
    let server = PostgresServer::start(bench.installation, "")?;
    let mut usage = crate::hub::play(bench.binary.clone(), &server.reach.create_database()?, 30, 300)?;
    let (node, idle) = (usage.nodes.node("hub")?, Duration::from_secs(20));
    let before = node.cpu_seconds();
    std::thread::sleep(idle);
    let idling = (idle, node.cpu_seconds().zip(before).map_or(f64::NAN, |(after, before)| after - before));
    for (what, (took, cpu)) in [
        ("loading 30 tills both ways", usage.starting),
        ("300 sales and 10 prices a second", usage.trading),
        ("idle", idling),
    ] {
        let seconds = took.as_secs_f64();
        let figures = [("seconds", seconds), ("cpu_percent", 100.0 * cpu / seconds), ("peak_mb", usage.peak_megabytes)];
        bench.report.add("hub", what, &figures);
    }
    Ok(())
}

/// The value below which this share of `values` lies.
fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values.get((values.len() as f64 * share) as usize).copied().unwrap_or(f64::NAN)
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}
