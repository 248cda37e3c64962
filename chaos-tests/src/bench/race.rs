//! How fast a backlog drains, beside the database's own replication in the same run.
//!
//! Both replicators are stopped while the backlog is built, so both drain the very same log. Each is
//! timed from its start until a last marker row shows on its target, and then the tables are compared.

use super::native::Native;
use super::workload::Workload;
use super::{Options, median};
use crate::cluster::{Cluster, EAST, WEST};
use crate::database::{Database, Engine};
use crate::servers::{Installation, MysqlServer, PostgresServer};
use anyhow::{Result, ensure};
use serde_json::{Value, json};
use std::path::Path;
use std::time::{Duration, Instant};

const POSTGRES: &str =
    "shared_buffers = 2GB\nmax_wal_size = 16GB\ncheckpoint_timeout = 1h\nwal_retrieve_retry_interval = 10ms\n";
const MARKER: &str = "CREATE TABLE marker (id bigint PRIMARY KEY)";

struct Race {
    workload: Workload,
    native: Native,
    cluster: Cluster,
}

struct Round {
    native: f64,
    seconds: f64,
    /// For the source's node and the target's: CPU seconds, and peak megabytes.
    usage: [[f64; 2]; 2],
}

/// Each poll is a query of its own: a snapshot held open on the target would slow its writer down.
fn time_until(target: &Database, found: &str, start: impl FnOnce() -> Result<()>) -> Result<f64> {
    if target.engine() == Engine::Postgres {
        target.run("CHECKPOINT")?;
    }
    let (mut session, started) = (target.session().ok(), Instant::now());
    start()?;
    // The table, or even the database, may not be there yet.
    while !session.as_mut().is_some_and(|session| session.rows(found).is_ok_and(|rows| !rows.is_empty())) {
        ensure!(started.elapsed() < Duration::from_secs(3600), "the marker never arrived");
        std::thread::sleep(Duration::from_millis(10));
        session = session.or_else(|| target.session().ok());
    }
    Ok(started.elapsed().as_secs_f64())
}

impl Race {
    /// Neither replicator has run.
    fn new(binary: &Path, workload: Workload, source: &Database, [native, target]: [Database; 2]) -> Result<Self> {
        if source.engine() == Engine::Postgres {
            workload.create(&native).and_then(|()| native.run(MARKER))?;
        }
        let native = Native::new(source, native, &[workload.tables(), &["marker"]].concat())?;
        Ok(Self { workload, native, cluster: Cluster::with_binary(binary.into(), source, &target, "")? })
    }

    fn time_native(&self, found: &str) -> Result<f64> {
        let seconds = time_until(&self.native.target, found, || self.native.start())?;
        self.native.stop()?;
        ensure!(
            self.workload.digest(&self.cluster.source)? == self.workload.digest(&self.native.target)?,
            "native replication's tables differ"
        );
        Ok(seconds)
    }

    /// Whoever goes second finds the log in the page cache, so they take turns.
    fn time(&mut self, found: &str, round: u64) -> Result<Round> {
        let first = (round % 2 == 1).then(|| self.time_native(found)).transpose()?;
        let (seconds, mut usage) =
            (time_until(&self.cluster.target.clone(), found, || self.cluster.start_both())?, [[f64::NAN; 2]; 2]);
        for (name, usage) in [EAST, WEST].into_iter().zip(&mut usage) {
            let node = self.cluster.node(name)?;
            *usage = [node.cpu_seconds(), node.peak_megabytes()].map(|figure| figure.unwrap_or(f64::NAN));
        }
        self.stop_when_caught_up()?;
        ensure!(
            self.workload.digest(&self.cluster.source)? == self.workload.digest(&self.cluster.target)?,
            "Trailgate's tables differ"
        );
        Ok(Round { native: first.map_or_else(|| self.time_native(found), Ok)?, seconds, usage })
    }

    fn stop_when_caught_up(&mut self) -> Result<()> {
        self.cluster.wait()?;
        [EAST, WEST].iter().try_for_each(|node| self.cluster.stop(node))
    }

    fn drain(&mut self, scale: f64, round: u64) -> Result<Round> {
        let source = self.cluster.source.clone();
        let tidy = |databases: &[&Database]| {
            databases
                .iter()
                .filter(|database| database.engine() == Engine::Postgres)
                .try_for_each(|database| database.run("VACUUM ANALYZE").and_then(|()| database.run("CHECKPOINT")))
        };
        // A slot's restart position trails what it has confirmed. Left alone, each replicator would decode
        // the earlier rounds again before it began on this one.
        for _ in (0..2).filter(|_| round > 0 && source.engine() == Engine::Postgres) {
            source.run("CHECKPOINT")?;
            self.cluster.start_both().and_then(|()| self.stop_when_caught_up())?;
            source.run("SELECT pg_replication_slot_advance('native', pg_current_wal_lsn())")?;
        }
        tidy(&[&self.native.target, &self.cluster.target])?;
        if round > 0 {
            self.workload.build_backlog(&source, scale, round)?;
        }
        source.run(&format!("INSERT INTO marker VALUES ({round})"))?;
        tidy(&[&source])?;
        self.time(&format!("SELECT 1 FROM marker WHERE id = {round}"), round)
    }
}

fn rounds(
    binary: &Path,
    workload: Workload,
    source: &Database,
    targets: impl Fn() -> Result<[Database; 2]>,
    options: &Options,
) -> Result<Vec<Round>> {
    workload.create(source).and_then(|()| workload.fill(source, options.scale)).and_then(|()| source.run(MARKER))?;
    let new = || Race::new(binary, workload, source, targets()?);
    if workload == Workload::Load {
        source.run("VACUUM ANALYZE")?;
        let load = |round: u64| {
            let mut race = new()?;
            let timed = race.time("SELECT 1 FROM events WHERE id = 1", round)?;
            race.cluster.run(&["teardown", "--yes"])?;
            race.native.remove().map(|()| timed)
        };
        return (1..=options.rounds).map(load).collect();
    }
    let mut race = new()?;
    // The first copy, which is not timed here.
    race.drain(options.scale, 0)?;
    (1..=options.rounds).map(|round| race.drain(options.scale, round)).collect()
}

/// Prints the results, and returns them.
pub fn run(binary: &Path, installation: &Installation, workload: Workload, options: &Options) -> Result<Value> {
    let rows = workload.rows(options.scale);
    println!("{workload:?}: {rows} rows");
    let rounds = if let Workload::Writes(engine) = workload {
        let sizes =
            ["--innodb-buffer-pool-size=2G", "--loose-innodb-redo-log-capacity=1G", "--loose-innodb-log-file-size=1G"];
        // The target syncs, and keeps a binlog or not, as its engine does by default.
        let defaults = [
            "--innodb-flush-log-at-trx-commit=1",
            if engine == Engine::Mysql { "--sync-binlog=1" } else { "--skip-log-bin" },
        ];
        let (from, to) = (
            MysqlServer::for_tests(engine, &sizes)?,
            MysqlServer::for_tests(engine, &[&sizes[..], &defaults].concat())?,
        );
        from.reach.database("mysql").run("CREATE DATABASE shop CHARACTER SET utf8mb4")?;
        rounds(
            binary,
            workload,
            &from.reach.database("shop"),
            || Ok([to.reach.database("shop"), to.reach.create_database()?]),
            options,
        )?
    } else {
        let (from, to) =
            (PostgresServer::start(installation, POSTGRES)?, PostgresServer::start(installation, POSTGRES)?);
        rounds(
            binary,
            workload,
            &from.reach.create_database()?,
            || Ok([to.reach.create_database()?, to.reach.create_database()?]),
            options,
        )?
    };
    println!("  native  trailgate   ratio     source node     target node");
    for Round { native, seconds, usage } in &rounds {
        let nodes = usage.map(|[cpu, megabytes]| format!("  {cpu:>4.1} s {megabytes:>4.0} MB")).concat();
        println!("{native:>6.2} s {seconds:>8.2} s {:>6.2}x{nodes}", native / seconds);
    }
    let middle = |figure: &dyn Fn(&Round) -> f64| median(rounds.iter().map(figure).collect());
    let (native, seconds) = (middle(&|round| round.native), middle(&|round| round.seconds));
    println!("median: {:.2}x native, {:.0} rows a second; all tables equal\n", native / seconds, rows as f64 / seconds);
    let node = |nth: usize| json!({ "cpu_seconds": middle(&|round| round.usage[nth][0]), "peak_megabytes": middle(&|round| round.usage[nth][1]) });
    Ok(json!({
        "workload": format!("{workload:?}"), "rows": rows, "native_seconds": native, "seconds": seconds, "ratio": native / seconds,
        "source_node": node(0), "target_node": node(1),
    }))
}
