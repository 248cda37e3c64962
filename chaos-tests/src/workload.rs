//! Applications that write to a source, and readers that watch a target, while a test does its work.

use crate::database::{Database, Engine, Session};
use anyhow::{Result, anyhow, ensure};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

/// Repeats a step on a thread of its own, until finished.
pub struct Background {
    is_over: Arc<AtomicBool>,
    rounds: Arc<AtomicU64>,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Background {
    /// `pace` leaves the machine to the nodes between steps.
    pub fn start(pace: Duration, mut step: impl FnMut() -> Result<()> + Send + 'static) -> Self {
        let (is_over, rounds) = (Arc::new(AtomicBool::new(false)), Arc::new(AtomicU64::new(0)));
        let (over, done) = (is_over.clone(), rounds.clone());
        let thread = std::thread::spawn(move || {
            while !over.load(Ordering::Relaxed) {
                step()?;
                done.fetch_add(1, Ordering::Relaxed);
                std::thread::sleep(pace);
            }
            Ok(())
        });
        Self { is_over, rounds, thread: Some(thread) }
    }

    /// Runs the statements that `next` makes up, over one connection.
    pub fn writing(
        database: &Database,
        seed: u64,
        mut next: impl FnMut(&mut fastrand::Rng) -> String + Send + 'static,
    ) -> Result<Self> {
        let (mut session, mut random) = (database.session()?, fastrand::Rng::with_seed(seed));
        Ok(Self::start(Duration::from_millis(2), move || session.run(&next(&mut random))))
    }

    /// Returns when `count` more steps are done, or the thread has failed.
    pub fn let_run(&self, count: u64) -> Result<()> {
        let goal = self.rounds.load(Ordering::Relaxed) + count;
        let has_ended = || self.thread.as_ref().is_none_or(JoinHandle::is_finished);
        crate::until("the workload gets on", || Ok(self.rounds.load(Ordering::Relaxed) >= goal || has_ended()))
    }

    pub fn finish(mut self) -> Result<()> {
        self.is_over.store(true, Ordering::Relaxed);
        self.thread.take().map_or(Ok(()), |thread| thread.join().map_err(|_| anyhow!("the workload panicked"))?)?;
        ensure!(self.rounds.load(Ordering::Relaxed) > 0, "the workload never ran");
        Ok(())
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}

/// The numbers from 1 to `count`, as the column `n`, in any engine.
pub fn series(count: u64) -> String {
    format!("(WITH RECURSIVE s (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM s WHERE n < {count}) SELECT n FROM s) AS s")
}

/// Money moves between accounts, and each transfer is logged in a table with no key. The total is wrong
/// if a transaction is torn, and the log if one is lost or doubled.
pub struct Bank {
    pub accounts: u64,
}

impl Bank {
    const OPENING_BALANCE: u64 = 1000;

    pub fn found(&self, database: &Database) -> Result<()> {
        if database.engine() == Engine::Sqlite {
            database.run("PRAGMA journal_mode = WAL")?;
        }
        database.run(&format!(
            "CREATE TABLE accounts (id integer PRIMARY KEY, balance bigint NOT NULL, holder text);
             CREATE TABLE transfers (payer integer, payee integer, amount integer);
             INSERT INTO accounts SELECT n, {}, 'holder number ' || n FROM {}",
            Self::OPENING_BALANCE,
            series(self.accounts)
        ))
    }

    pub fn transfer(accounts: u64, random: &mut fastrand::Rng) -> String {
        let (a, b, amount) = (random.u64(1..=accounts), random.u64(1..=accounts), random.i32(-99..100));
        // In key order, so that two tellers cannot deadlock.
        let (payer, payee) = (a.min(b), a.max(b));
        format!(
            "BEGIN; UPDATE accounts SET balance = balance - ({amount}) WHERE id = {payer}; \
             UPDATE accounts SET balance = balance + ({amount}) WHERE id = {payee}; \
             INSERT INTO transfers VALUES ({payer}, {payee}, {amount}); COMMIT"
        )
    }

    pub fn teller(&self, database: &Database, seed: u64) -> Result<Background> {
        let accounts = self.accounts;
        Background::writing(database, seed, move |random| Self::transfer(accounts, random))
    }

    pub fn audit(accounts: u64, session: &mut Session) -> Result<()> {
        let total = session.show("SELECT sum(balance) FROM accounts")?;
        ensure!(total == (accounts * Self::OPENING_BALANCE).to_string(), "the target's accounts add up to {total}");
        Ok(())
    }

    /// Checks the target's total over and over. Start it after the load.
    pub fn auditor(&self, target: &Database) -> Result<Background> {
        let (accounts, mut session) = (self.accounts, target.session()?);
        Ok(Background::start(Duration::from_millis(20), move || Self::audit(accounts, &mut session)))
    }
}
