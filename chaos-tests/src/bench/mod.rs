//! How fast a backlog drains, beside PostgreSQL's own logical replication in the same run.
//!
//! Both replicators are stopped while the backlog is built, so both drain the very same log. Each is
//! timed from its start until a last marker row shows on its target, and then the tables are compared.

mod triggers;

use crate::cluster::{Cluster, EAST, WEST};
use crate::database::Database;
use crate::process;
use crate::servers::{Installation, PostgresServer};
use anyhow::{Result, ensure};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const SETTINGS: &str =
    "shared_buffers = 2GB\nmax_wal_size = 16GB\ncheckpoint_timeout = 1h\nwal_retrieve_retry_interval = 10ms\n";
const ROWS_PER_TRANSACTION: u64 = 4;
const CLIENTS: u64 = 4;
const TABLES: [&str; 5] = ["pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history", "marker"];

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_enum, default_value_t = Name::Tpcb)]
    name: Name,
    /// The size of each backlog
    #[arg(long, default_value_t = 300_000)]
    transactions: u64,
    /// The median of this many is reported
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..))]
    rounds: u64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Name {
    Tpcb,
    /// What Trailgate's triggers cost the application
    Triggers,
    /// The memory and CPU of a hub with 30 tills
    Hub,
}

pub fn run(binary: PathBuf, installation: &Installation, options: &Options) -> Result<()> {
    match options.name {
        Name::Tpcb => tpcb(binary, installation, options),
        Name::Triggers => triggers::run(&binary, installation, options.rounds),
        Name::Hub => hub(binary, installation),
    }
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

struct Bench {
    source: Database,
    native_target: Database,
    cluster: Cluster,
}

/// Each poll is a query of its own: a snapshot held open on the target would slow its writer down.
fn time_until_marker(target: &Database, marker: u64, start: impl FnOnce() -> Result<()>) -> Result<f64> {
    let mut session = target.session()?;
    session.run("CHECKPOINT")?;
    let started = Instant::now();
    start()?;
    while session.rows(&format!("SELECT FROM marker WHERE id = {marker}"))?.is_empty() {
        ensure!(started.elapsed() < Duration::from_secs(3600), "the marker never arrived");
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(started.elapsed().as_secs_f64())
}

fn digest(database: &Database) -> Result<Vec<String>> {
    TABLES
        .iter()
        .map(|table| database.show(&format!("SELECT count(*), sum(hashtextextended(t::text, 0)) FROM {table} t")))
        .collect()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Bench {
    fn set_up(binary: PathBuf, from: &PostgresServer, to: &PostgresServer) -> Result<Self> {
        let (source, native_target, target) =
            (from.reach.create_database()?, to.reach.create_database()?, to.reach.create_database()?);
        process::run(source.client("pgbench")?.args(["--initialize", "--scale=10"]))?;
        for empty in [&native_target, &target] {
            process::run(empty.client("pgbench")?.args(["--initialize", "--init-steps=dtp"]))?;
        }
        [&source, &native_target, &target]
            .iter()
            .try_for_each(|each| each.run("CREATE TABLE marker (id bigint PRIMARY KEY)"))?;
        let mut cluster = Cluster::with_binary(binary, &source, &target, "")?;
        cluster.start_both()?;
        cluster.wait()?;
        [EAST, WEST].iter().try_for_each(|node| cluster.stop(node))?;

        source.run(&format!("CREATE PUBLICATION native FOR TABLE {}", TABLES.join(", ")))?;
        let streaming = if to.reach.installation.version >= 16 { "parallel" } else { "on" };
        let options = format!("binary = true, streaming = {streaming}");
        native_target.run(&format!(
            "CREATE SUBSCRIPTION native CONNECTION '{}' PUBLICATION native WITH ({options})",
            source.url()
        ))?;
        let copying = "SELECT count(*) FROM pg_subscription_rel WHERE srsubstate <> 'r'";
        crate::until("native replication has copied the tables", || Ok(native_target.number(copying)? == 0))?;
        let bench = Self { source, native_target, cluster };
        bench.stop_native().map(|()| bench)
    }

    fn stop_native(&self) -> Result<()> {
        self.native_target.run("ALTER SUBSCRIPTION native DISABLE")?;
        crate::until("the subscriber is gone", || {
            Ok(self.source.number("SELECT count(*) FROM pg_replication_slots WHERE active")? == 0)
        })
    }

    fn build_backlog(&mut self, transactions: u64, marker: u64) -> Result<()> {
        self.catch_slots_up()?;
        [&self.native_target, &self.cluster.target].iter().try_for_each(|target| target.run("VACUUM ANALYZE"))?;
        let mut pgbench = self.source.client("pgbench")?;
        pgbench.env("PGOPTIONS", "-c synchronous_commit=off").args(["--no-vacuum", "--protocol=prepared", "--jobs=2"]);
        process::run(
            pgbench.arg(format!("--client={CLIENTS}")).arg(format!("--transactions={}", transactions / CLIENTS)),
        )?;
        self.source.run(&format!("INSERT INTO marker VALUES ({marker})"))?;
        self.source.run("VACUUM ANALYZE")?;
        self.source.run("CHECKPOINT")
    }

    /// A slot's restart position trails what it has confirmed. Left alone, each replicator would decode
    /// the earlier rounds again before it began on this one.
    fn catch_slots_up(&mut self) -> Result<()> {
        for _ in 0..2 {
            self.source.run("CHECKPOINT")?;
            self.cluster.start_both()?;
            self.cluster.wait()?;
            [EAST, WEST].iter().try_for_each(|node| self.cluster.stop(node))?;
            self.source.run("SELECT pg_replication_slot_advance('native', pg_current_wal_lsn())")?;
        }
        Ok(())
    }

    fn time_native(&self, marker: u64) -> Result<f64> {
        let seconds = time_until_marker(&self.native_target, marker, || {
            self.native_target.run("ALTER SUBSCRIPTION native ENABLE")
        })?;
        ensure!(digest(&self.source)? == digest(&self.native_target)?, "native replication's tables differ");
        self.stop_native().map(|()| seconds)
    }

    /// Also returns a line about the two nodes, and the higher of their memory peaks.
    fn time_trailgate(&mut self, marker: u64) -> Result<(f64, String, f64)> {
        let seconds = time_until_marker(&self.cluster.target.clone(), marker, || self.cluster.start_both())?;
        let (mut usage, mut peak) = (String::new(), 0.0);
        for name in [EAST, WEST] {
            let node = self.cluster.node(name)?;
            let (megabytes, cpu) = (node.peak_megabytes().unwrap_or(f64::NAN), node.cpu_seconds().unwrap_or(f64::NAN));
            usage += &format!("   {megabytes:>4.0} MB {cpu:>4.1} s");
            peak = megabytes.max(peak);
        }
        ensure!(digest(&self.source)? == digest(&self.cluster.target)?, "Trailgate's tables differ");
        [EAST, WEST].iter().try_for_each(|node| self.cluster.stop(node))?;
        Ok((seconds, usage, peak))
    }
}

fn tpcb(binary: PathBuf, installation: &Installation, options: &Options) -> Result<()> {
    let rows = options.transactions * ROWS_PER_TRANSACTION;
    println!(
        "tpcb on PostgreSQL {}: a backlog of {} transactions, {rows} rows",
        installation.version, options.transactions
    );
    let (from, to) = (PostgresServer::start(installation, SETTINGS)?, PostgresServer::start(installation, SETTINGS)?);
    let mut bench = Bench::set_up(binary, &from, &to)?;
    println!("round   native  trailgate   ratio      source node      target node");
    let (mut natives, mut ours, mut peak) = (Vec::new(), Vec::new(), 0.0);
    for round in 1..=options.rounds {
        bench.build_backlog(options.transactions, round)?;
        // Whoever goes second finds the log in the page cache, so they take turns.
        let first = (round % 2 == 1).then(|| bench.time_native(round)).transpose()?;
        let (seconds, usage, megabytes) = bench.time_trailgate(round)?;
        let native = first.map_or_else(|| bench.time_native(round), Ok)?;
        println!("{round:>5} {native:>6.2} s {seconds:>8.2} s {:>6.2}x{usage}", native / seconds);
        natives.push(native);
        ours.push(seconds);
        peak = megabytes.max(peak);
    }
    let (native, seconds) = (median(natives), median(ours));
    println!(
        "median: {:.2}x native, {:.0} rows a second, at most {peak:.0} MB in a node; all tables equal",
        native / seconds,
        rows as f64 / seconds
    );
    Ok(())
}
