//! Two PostgreSQL peers and one of another engine write to the same few keys, through kills and partitions.

use super::server::Server;
use super::traffic::persist;
use crate::database::{Database, Engine};
use crate::mesh::Mesh;
use crate::mysql_session::{DEADLOCK, error_code};
use crate::proxy::Weather;
use crate::servers::{Installation, PostgresServer};
use crate::workload::{Background, series};
use anyhow::{Context, Result, ensure};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

const DUPLICATE_ENTRY: u16 = 1062;
const KEYS: usize = 50;
const NAMES: [&str; 3] = ["a", "b", "c"];
/// For the flow's section.
pub const RULES: &str =
    "table.accounts.delta = ['balance']\ntable.bids.conflict = 'max:amount'\ntable.claims.conflict = 'prefer:b'";

/// Applications for any number of peers, and what they have added to each account.
#[derive(Clone, Default)]
pub struct Bank(Arc<Mutex<Vec<(usize, i64)>>>);

/// Inserts, deletes and moves rows among the same keys, in a table whose value is `column`.
fn churn(engine: Engine, table: &str, column: &str, random: &mut fastrand::Rng) -> String {
    let (key, other, value) = (random.usize(1..=KEYS), random.usize(1..=KEYS), random.u32(..1_000_000));
    match random.u8(..8) {
        0 | 1 => format!("DELETE FROM {table} WHERE id = {key}"),
        // MySQL lets no subquery read the table that is being updated.
        2 if engine.is_mysql_family() => format!("UPDATE {table} SET id = {other} WHERE id = {key}"),
        2 => format!(
            "UPDATE {table} SET id = {other} WHERE id = {key} AND NOT EXISTS (SELECT 1 FROM {table} WHERE id = {other})"
        ),
        _ if engine.is_mysql_family() => {
            format!("INSERT INTO {table} VALUES ({key}, {value}) ON DUPLICATE KEY UPDATE {column} = {value}")
        }
        _ => format!(
            "INSERT INTO {table} VALUES ({key}, {value}) ON CONFLICT (id) DO UPDATE SET {column} = excluded.{column}"
        ),
    }
}

impl Bank {
    pub fn schema() -> String {
        format!(
            "CREATE TABLE accounts (id integer PRIMARY KEY, balance bigint NOT NULL, teller integer);
             CREATE TABLE notes (id integer PRIMARY KEY, v integer); CREATE TABLE claims (id integer PRIMARY KEY, v integer);
             CREATE TABLE bids (id integer PRIMARY KEY, amount integer); INSERT INTO accounts SELECT n, 0, 0 FROM {}",
            series(KEYS as u64)
        )
    }

    pub fn teller(&self, peer: &Database, seed: u64) -> Background {
        let (added, mut random, number) = (self.0.clone(), fastrand::Rng::with_seed(seed), seed % 1000);
        let engine = peer.engine();
        persist(peer, Duration::from_millis(5), move |session| {
            let (first, second, amount) = (random.usize(1..KEYS), KEYS - random.usize(..5), random.i64(-99..100));
            let add = |key: usize| {
                format!("UPDATE accounts SET balance = balance + ({amount}), teller = {number} WHERE id = {key}")
            };
            match session.run(&format!("BEGIN; {}; {}; COMMIT", add(first.min(second)), add(first.max(second)))) {
                // InnoDB picks a deadlock's victim by itself, and rolls all of it back.
                Err(error) if error_code(&error) == Some(DEADLOCK) => return Ok(()),
                outcome => outcome?,
            }
            added.lock().unwrap_or_else(PoisonError::into_inner).extend([(first, amount), (second, amount)]);
            let (table, column) = [("notes", "v"), ("claims", "v"), ("bids", "amount")][random.usize(..3)];
            match session.run(&churn(engine, table, column, &mut random)) {
                // A key that was free when the statement looked may have arrived from another peer since.
                Err(error) if format!("{error:?}").contains("duplicate key") => Ok(()),
                Err(error) if matches!(error_code(&error), Some(DUPLICATE_ENTRY | DEADLOCK)) => Ok(()),
                outcome => outcome,
            }
        })
    }

    /// Fails unless each balance is the exact sum of what every teller added.
    pub fn audit(&self, peer: &Database) -> Result<()> {
        let mut sums = [0; KEYS];
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().for_each(|(key, amount)| sums[key - 1] += amount);
        let balances = peer.session()?.rows("SELECT balance FROM accounts ORDER BY id")?;
        let balances: Vec<i64> =
            balances.into_iter().flatten().flatten().map(|text| text.parse()).collect::<Result<_, _>>()?;
        ensure!(balances == sums, "the balances are {balances:?}, but the tellers added {sums:?}");
        Ok(())
    }
}

/// Returns what happened, in words.
fn disturb(
    mesh: &mut Mesh,
    round: usize,
    random: &mut fastrand::Rng,
    write: &dyn Fn(u64) -> Result<()>,
) -> Result<String> {
    let mut names = NAMES;
    random.shuffle(&mut names);
    let [one, two, three] = names;
    let what = match round % 6 {
        0 => mesh.kill(one).map(|()| format!("{one} killed"))?,
        1 => (mesh.cut(&[(one, two), (one, three)]), format!("{one} cut off")).1,
        2 => mesh.kill(one).and_then(|()| mesh.kill(two)).map(|()| format!("{one} and {two} killed"))?,
        3 => (mesh.cut(&[(one, two)]), format!("{one} cut from {two} alone")).1,
        4 => {
            let point =
                ["applier.before_commit", "applier.after_commit", "capture.after_store", "collector.after_sync"]
                    [random.usize(..4)];
            mesh.set_failpoint(one, point, "crash")?;
            crate::until("the node has crashed", || Ok(mesh.node(one)?.exit()?.is_some()))?;
            format!("{one} crashed at {point}")
        }
        _ => {
            let weather =
                Weather { loss: [0.1; 2], duplication: 0.1, jitter: Duration::from_millis(20), ..Weather::default() };
            mesh.proxies().for_each(|proxy| proxy.set(weather));
            mesh.cut(&[(one, three)]);
            mesh.kill(two).map(|()| format!("bad links, {one} cut from {three}, and {two} killed"))?
        }
    };
    write(random.u64(20..150))?;
    mesh.cut(&[]);
    mesh.proxies().for_each(|proxy| proxy.set(Weather::default()));
    for name in NAMES {
        if mesh.node(name)?.exit()?.is_some() {
            mesh.start(name)?;
        }
    }
    Ok(what)
}

/// Plays rounds for as long as `go_on` says, and returns how many. Every second one begins before the last has healed.
pub fn play(installation: &Installation, engine: Engine, seed: u64, go_on: impl Fn(usize) -> bool) -> Result<usize> {
    let servers = [PostgresServer::for_tests(installation, "")?, PostgresServer::for_tests(installation, "")?];
    let (other, _server) = Server::start(installation, engine)?;
    let peers = [servers[0].reach.database("postgres"), other, servers[1].reach.database("postgres")];
    peers[0].run(&Bank::schema())?;
    if engine == Engine::Sqlite {
        peers[1].run("PRAGMA journal_mode = WAL")?;
    }
    let mut mesh = Mesh::new(
        &NAMES.into_iter().zip(&peers).collect::<Vec<_>>(),
        &format!("[flows.main]\npeers = {NAMES:?}\n{RULES}"),
    )?;
    mesh.pin_binary()?;
    // This has tombstones purged all the while, too.
    NAMES.iter().try_for_each(|name| mesh.set_failpoint(name, "seal_often", "").map(drop))?;
    mesh.start_all().and_then(|()| mesh.wait())?;

    let (bank, mut random, mut rounds) = (Bank::default(), fastrand::Rng::with_seed(seed), 0);
    while go_on(rounds) {
        let tellers: Vec<Background> = peers.iter().map(|peer| bank.teller(peer, random.u64(..))).collect();
        let write = |count: u64| tellers.iter().try_for_each(|teller| teller.let_run(count));
        let mut round = |round: usize| write(20).and_then(|()| disturb(&mut mesh, round, &mut random, &write));
        let what = format!("{}, then {}", round(rounds)?, round(rounds + 1)?);
        let ended = write(20).and_then(|()| tellers.into_iter().try_for_each(Background::finish)).and_then(|()| {
            mesh.converge()?;
            bank.audit(&peers[0]).and_then(|()| mesh.is_silent())
        });
        ended.with_context(|| format!("with seed {seed}, after {what}; the logs are in {}", mesh.keep().display()))?;
        println!("{what}: converged");
        rounds += 2;
    }
    ensure!(!mesh.conflicts("a")?.is_empty(), "the peers never wrote to one key at the same time");
    Ok(rounds)
}
