//! Bounded memory and disk, at sizes that are too slow for the tests. It runs a release build.

use crate::cluster::{Cluster, EAST, WEST};
use crate::database::{Database, Engine};
use crate::servers::{Installation, PostgresServer};
use crate::until;
use crate::workload::series;
use anyhow::{Context, Result, ensure};
use std::path::Path;
use std::time::Instant;

const NODE_MEGABYTES: f64 = 150.0;
/// What a node may use beyond that, in copies of its largest row.
const ROW_COPIES: f64 = 5.0;
const VALUE_MEGABYTES: u64 = 100;
const BACKLOG_MEGABYTES: u64 = 5000;

struct Run {
    cluster: Cluster,
    started: Instant,
}

impl Run {
    fn start(binary: &Path, source: &Database, target: &Database) -> Result<Self> {
        let bytes = if source.engine() == Engine::Postgres { "bytea" } else { "BLOB" };
        source.run(&format!("CREATE TABLE t (id integer PRIMARY KEY, v bigint, data {bytes})"))?;
        let mut cluster = Cluster::with_binary(binary.into(), source, target, "")?;
        cluster.start_both().and_then(|()| cluster.wait())?;
        Ok(Self { cluster, started: Instant::now() })
    }

    fn finish(mut self, what: &str, largest_row_megabytes: u64) -> Result<()> {
        self.cluster.command(&["wait", "--timeout", "1800"])?.expect(0, &[]).with_context(|| self.cluster.logs())?;
        let seconds = self.started.elapsed().as_secs();
        let digest = match self.cluster.source.engine() {
            Engine::Postgres => "SELECT count(*), sum(v), sum(hashtext(md5(data))) FROM t",
            _ => "SELECT count(*), sum(v), sum(length(data)), max(hex(substr(data, -64))) FROM t",
        };
        ensure!(self.cluster.source.show(digest)? == self.cluster.target.show(digest)?, "{what}: the tables differ");
        let mut peak = |node: &str| self.cluster.node(node)?.peak_megabytes().context("only Linux reports memory");
        let (east, west, allowed) =
            (peak(EAST)?, peak(WEST)?, NODE_MEGABYTES + ROW_COPIES * largest_row_megabytes as f64);
        println!(
            "{:?}, {what}: {seconds} s; the nodes peaked at {east:.0} MB and {west:.0} MB",
            self.cluster.source.engine()
        );
        ensure!(east.max(west) < allowed, "that is over {allowed} MB");
        let data = self.cluster.path("data");
        until("the trails' disk is given back", || Ok(disk_megabytes(&data)? < 5))
    }
}

fn disk_megabytes(folder: &Path) -> Result<u64> {
    // It complains of segments that are purged under it, and still gives the total.
    let listing = std::process::Command::new("du").arg("-sm").arg(folder).output()?.stdout;
    Ok(String::from_utf8(listing)?.split_whitespace().next().context("du said nothing")?.parse()?)
}

/// An expression for this many megabytes that do not compress.
fn noise(source: &Database, megabytes: u64) -> Result<String> {
    if source.engine() == Engine::Sqlite {
        return Ok(format!("randomblob({megabytes} * 1000000)"));
    }
    source.run("ALTER TABLE t ALTER data SET STORAGE EXTERNAL")?;
    Ok(format!("(SELECT string_agg(sha512(int8send(g)), '') FROM generate_series(1, {megabytes} * 15625) g)"))
}

pub fn run(binary: &Path, installation: &Installation) -> Result<()> {
    for engine in [Engine::Postgres, Engine::Sqlite] {
        // Servers of their own for each case, so that each gives its disk back.
        let case = |play: &dyn Fn(Run) -> Result<()>| {
            let start = || PostgresServer::start(installation, "fsync = off\nshared_buffers = 512MB");
            let servers = (engine == Engine::Postgres).then(|| anyhow::Ok([start()?, start()?])).transpose()?;
            let create = |side: usize| {
                servers.as_ref().map_or_else(|| engine.create(), |servers| servers[side].reach.create_database())
            };
            play(Run::start(binary, &create(0)?, &create(1)?)?)
        };
        case(&|run| {
            run.cluster.source.run(&format!("INSERT INTO t SELECT n, n, NULL FROM {}", series(5_000_000)))?;
            run.finish("one transaction of 5 million rows", 0)
        })?;
        case(&|run| {
            let source = &run.cluster.source;
            source.run(&format!("INSERT INTO t VALUES (1, 1, {})", noise(source, VALUE_MEGABYTES)?))?;
            run.finish("one value of 100 MB", VALUE_MEGABYTES)
        })?;
        if engine == Engine::Postgres {
            case(&backlog)?;
        }
    }
    Ok(())
}

fn backlog(mut run: Run) -> Result<()> {
    const ROW_BYTES: u64 = 1000;
    const MEGABYTES_PER_TRANSACTION: u64 = 20;
    run.cluster.stop(WEST)?;
    let (source, rows) = (run.cluster.source.clone(), MEGABYTES_PER_TRANSACTION * 1_000_000 / ROW_BYTES);
    source.run(&format!(
        "CREATE UNLOGGED TABLE trailgate.noise AS SELECT n, \
         (SELECT substr(string_agg(sha512(int8send(n * 16 + g)), ''), 1, {ROW_BYTES}) FROM generate_series(0, 15) g) AS data FROM generate_series(1, {rows}) n"
    ))?;
    for nth in 0..BACKLOG_MEGABYTES / MEGABYTES_PER_TRANSACTION {
        source.run(&format!("INSERT INTO t SELECT n + {nth} * {rows}, n, data FROM trailgate.noise"))?;
    }
    let retained = "SELECT (pg_current_wal_lsn() - min(restart_lsn))::int8 / 1000000 FROM pg_replication_slots";
    (0..10)
        .find_map(|_| {
            until("the source's log is let go with the target down", || Ok(source.number(retained)? < 100)).ok()
        })
        .context("the log stays pinned")?;
    println!(
        "with the target down, the source retains {} MB of log, and its trail takes {} MB",
        source.number(retained)?,
        disk_megabytes(&run.cluster.path("data"))?
    );
    run.cluster.start(WEST)?;
    run.finish("a backlog of 5 GB", 0)
}
