//! The demo's application: an ordinary program that writes to a SQLite file.

use super::failed;
use crate::cli::Outcome;
use rusqlite::{Connection, Result, types::Value};
use std::path::Path;
use std::thread::JoinHandle;
use std::time::Duration;
use trailgate_databases::Cancel;

pub const ACCOUNTS: i64 = 10_000;
const OPENING_BALANCE: i64 = 100;
pub const TOTAL: i64 = ACCOUNTS * OPENING_BALANCE;
/// Each with its columns.
pub const TABLES: [(&str, &str); 2] = [("accounts", "id, balance"), ("transfers", "payer, payee, amount")];

/// A file, and the condition that picks this bank's rows in it.
pub struct Bank(Connection, String);

/// Moves money on a thread of its own, until finished or dropped.
pub struct Teller {
    thread: JoinHandle<Result<()>>,
    closes: Box<dyn Send>,
}

impl Teller {
    pub fn start(bank: Bank) -> Self {
        let closing = Cancel::default();
        Self { closes: Box::new(closing.on_drop()), thread: std::thread::spawn(move || bank.transfer_until(&closing)) }
    }

    pub fn finish(self) -> Outcome {
        drop(self.closes);
        self.thread.join().map_err(|_| failed("the teller panicked"))?.map_err(failed)
    }
}

impl Bank {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.execute_batch("PRAGMA synchronous = NORMAL")?;
        Ok(Self(connection, "1".into()))
    }

    pub fn only(self, condition: &str) -> Self {
        Self(self.0, condition.into())
    }

    pub fn run(&self, sql: &str) -> Result<()> {
        self.0.execute_batch(sql)
    }

    /// Transfers have no key, so one that was applied twice would show.
    pub fn found(path: &Path) -> Result<Self> {
        let bank = Self::open(path)?;
        bank.0.execute_batch(&format!(
            "PRAGMA journal_mode = WAL;
             CREATE TABLE accounts (id INTEGER PRIMARY KEY, balance INTEGER NOT NULL);
             CREATE TABLE transfers (payer INTEGER, payee INTEGER, amount INTEGER);
             WITH RECURSIVE ids (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < {ACCOUNTS})
             INSERT INTO accounts SELECT id, {OPENING_BALANCE} FROM ids"
        ))?;
        Ok(bank)
    }

    fn transfer_until(self, closing: &Cancel) -> Result<()> {
        while closing.pause(Duration::from_micros(200)) {
            let (payer, payee, amount) =
                (fastrand::i64(1..=ACCOUNTS), fastrand::i64(1..=ACCOUNTS), fastrand::i64(1..50));
            self.0.execute_batch("BEGIN IMMEDIATE")?;
            let mut add = self.0.prepare_cached("UPDATE accounts SET balance = balance + ?2 WHERE id = ?1")?;
            add.execute([payer, -amount])?;
            add.execute([payee, amount])?;
            self.0.prepare_cached("INSERT INTO transfers VALUES (?1, ?2, ?3)")?.execute([payer, payee, amount])?;
            self.0.execute_batch("COMMIT")?;
        }
        Ok(())
    }

    /// The number of transfers, and all the money.
    pub fn summary(&self) -> Result<(i64, i64)> {
        let sql = format!(
            "SELECT (SELECT count(*) FROM transfers WHERE {0}), (SELECT sum(balance) FROM accounts WHERE {0})",
            self.1
        );
        self.0.query_row(&sql, [], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    pub fn rows(&self, table: &str, columns: &str) -> Result<Vec<Vec<Value>>> {
        let mut select =
            self.0.prepare(&format!("SELECT {columns} FROM {table} WHERE {} ORDER BY {columns}", self.1))?;
        let count = select.column_count();
        select.query_map([], |row| (0..count).map(|column| row.get(column)).collect())?.collect()
    }

    /// `expression` for each row, on one line.
    pub fn show(&self, table: &str, expression: &str) -> Result<String> {
        self.0.query_row(&format!("SELECT group_concat({expression}, ' | ' ORDER BY id) FROM {table}"), [], |row| {
            row.get(0)
        })
    }
}
