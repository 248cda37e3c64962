//! The tables of each benchmark, and the writes that make its backlog.

use crate::database::{Database, Engine};
use crate::process;
use crate::workload::series;
use anyhow::{Result, anyhow};
use std::io::Write;

const CLIENTS: u64 = 4;
const EVENTS: u64 = 2_000_000;
const BULK_ROWS: u64 = 100_000;
const WRITES_ROWS: u64 = 250_000;
const CREATE_EVENTS: &str =
    "CREATE TABLE events (id bigint PRIMARY KEY, at timestamptz, n integer, amount numeric, note text)";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Workload {
    Tpcb,
    /// Large transactions of inserts.
    Bulk,
    /// One-row updates, so spread out that few fold.
    Scatter,
    /// The first copy.
    Load,
    /// The transaction of sysbench's `oltp_write_only`, with uniform keys.
    Writes,
}

fn insert_events(first: u64, count: u64) -> String {
    format!(
        "INSERT INTO events SELECT n, clock_timestamp(), n % 1000, n % 100000 / 100.0::numeric(4, 1), md5(n::text) || md5((-n)::text) \
         FROM generate_series({first}, {first} + {count} - 1) n"
    )
}

fn digits(random: &mut fastrand::Rng, groups: usize) -> String {
    (0..groups).map(|_| format!("{:011}", random.u64(..100_000_000_000))).collect::<Vec<_>>().join("-")
}

/// Digits that hardly compress, in terms of the column `n`, in any engine. Each group takes up to 12 characters.
pub fn noise(groups: u64) -> String {
    let group = |nth: u64| format!("((n * 2654435761 % 1000003 + {nth}) * (n + 61803398874) % 99999999977)");
    (1..=groups).map(group).collect::<Vec<_>>().join(" || '-' || ")
}

fn table_rows(scale: f64) -> u64 {
    (WRITES_ROWS as f64 * scale.min(1.0)) as u64
}

fn pgbench(source: &Database, transactions: u64, more: &[&str]) -> Result<()> {
    let mut pgbench = source.client("pgbench")?;
    pgbench
        .env("PGOPTIONS", "-c synchronous_commit=off")
        .args(["--no-vacuum", "--protocol=prepared", "--jobs=2"])
        .args(more);
    process::run(pgbench.arg(format!("--client={CLIENTS}")).arg(format!("--transactions={}", transactions / CLIENTS)))
        .map(drop)
}

fn write_only(source: &Database, table_rows: u64, transactions: u64, seed: u64) -> Result<()> {
    let (mut session, mut random) = (source.session()?, fastrand::Rng::with_seed(seed));
    if source.engine() == Engine::Postgres {
        session.run("SET synchronous_commit = off")?;
    }
    for _ in 0..transactions {
        let [a, b, c] = [(); 3].map(|()| random.u8(1..=4));
        // Each client has keys of its own, so that none can deadlock with another.
        let [x, y, z, k] = [(); 4].map(|()| random.u64(..table_rows / CLIENTS) * CLIENTS + seed % CLIENTS + 1);
        let [first, second, pad] = [10, 10, 5].map(|groups| digits(&mut random, groups));
        session.run(&format!(
            "BEGIN; UPDATE sbtest{a} SET k = k + 1 WHERE id = {x}; UPDATE sbtest{b} SET c = '{first}' WHERE id = {y}; \
             DELETE FROM sbtest{c} WHERE id = {z}; INSERT INTO sbtest{c} VALUES ({z}, {k}, '{second}', '{pad}'); COMMIT"
        ))?;
    }
    Ok(())
}

impl Workload {
    pub fn tables(self) -> &'static [&'static str] {
        match self {
            Workload::Tpcb => &["pgbench_accounts", "pgbench_branches", "pgbench_tellers", "pgbench_history"],
            Workload::Writes => &["sbtest1", "sbtest2", "sbtest3", "sbtest4"],
            _ => &["events"],
        }
    }

    /// How many rows its backlog changes.
    pub fn rows(self, scale: f64) -> u64 {
        let rows = match self {
            Workload::Tpcb => 1_200_000,
            Workload::Bulk | Workload::Load => EVENTS,
            Workload::Scatter => 600_000,
            Workload::Writes => 240_000,
        };
        (rows as f64 * scale) as u64
    }

    /// Creates the tables, empty.
    pub fn create(self, database: &Database) -> Result<()> {
        match self {
            Workload::Tpcb => process::run(database.client("pgbench")?.args(["--initialize", "--init-steps=dtp"])).map(drop),
            Workload::Writes => self.tables().iter().try_for_each(|table| {
                database.run(&format!("CREATE TABLE {table} (id integer NOT NULL PRIMARY KEY, k int NOT NULL, c char(120) NOT NULL, pad char(60) NOT NULL)"))?;
 database.run(&format!("CREATE INDEX {table}_k ON {table} (k)"))
            }),
            _ => database.run(CREATE_EVENTS),
        }
    }

    pub fn fill(self, source: &Database, scale: f64) -> Result<()> {
        match self {
            Workload::Tpcb => process::run(source.client("pgbench")?.args(["--initialize", "--scale=10"])).map(drop),
            Workload::Bulk => Ok(()),
            Workload::Scatter => source.run(&insert_events(1, EVENTS)),
            Workload::Load => source.run(&insert_events(1, self.rows(scale))),
            Workload::Writes => self.tables().iter().try_for_each(|table| {
                let values = format!("n, n * 7919 % {}, {}, {}", table_rows(scale), noise(10), noise(5));
                source.run(&format!("INSERT INTO {table} SELECT {values} FROM {}", series(table_rows(scale))))
            }),
        }
    }

    pub fn build_backlog(self, source: &Database, scale: f64, round: u64) -> Result<()> {
        let rows = self.rows(scale);
        match self {
            Workload::Tpcb => pgbench(source, rows / 4, &[]),
            Workload::Load => Ok(()),
            Workload::Bulk => (0..rows)
                .step_by(BULK_ROWS as usize)
                .try_for_each(|done| source.run(&insert_events(round * rows + done, BULK_ROWS.min(rows - done)))),
            Workload::Scatter => {
                let mut script = tempfile::NamedTempFile::new()?;
                write!(
                    script,
                    "\\set id random(1, {EVENTS})\nUPDATE events SET n = n + 1, at = now() WHERE id = :id\n"
                )?;
                pgbench(source, rows, &[&format!("--file={}", script.path().display())])
            }
            Workload::Writes => std::thread::scope(|threads| {
                let client = |nth| {
                    threads
                        .spawn(move || write_only(source, table_rows(scale), rows / 4 / CLIENTS, round * CLIENTS + nth))
                };
                let clients: Vec<_> = (0..CLIENTS).map(client).collect();
                clients.into_iter().try_for_each(|client| client.join().map_err(|_| anyhow!("a client panicked"))?)
            }),
        }
    }

    /// The same for two databases only if they hold the same rows.
    pub fn digest(self, database: &Database) -> Result<Vec<String>> {
        let hash = if self == Workload::Writes {
            "crc32(concat_ws(' ', id, k, c, pad))"
        } else {
            "hashtextextended(t::text, 0)"
        };
        self.tables()
            .iter()
            .map(|table| database.show(&format!("SELECT count(*), sum({hash}) FROM {table} t")))
            .collect()
    }
}
