//! The demo's application: an ordinary program that writes to a SQLite file.

use rusqlite::{Connection, Result, types::Value};
use std::path::Path;
use std::time::Duration;
use trailgate_databases::Cancel;

pub const ACCOUNTS: i64 = 10_000;
const OPENING_BALANCE: i64 = 100;
pub const TOTAL: i64 = ACCOUNTS * OPENING_BALANCE;
pub const TABLES: [&str; 2] = ["accounts", "transfers"];

pub struct Bank(Connection);

impl Bank {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.execute_batch("PRAGMA synchronous = NORMAL")?;
        Ok(Self(connection))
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

    pub fn transfer_until(self, closing: &Cancel) -> Result<()> {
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
        let sql = "SELECT (SELECT count(*) FROM transfers), (SELECT sum(balance) FROM accounts)";
        self.0.query_row(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))
    }

    pub fn rows(&self, table: &str) -> Result<Vec<Vec<Value>>> {
        let columns = self.0.prepare(&format!("SELECT * FROM {table}"))?.column_count();
        let order = (1..=columns).map(|column| column.to_string()).collect::<Vec<_>>().join(", ");
        let mut select = self.0.prepare(&format!("SELECT * FROM {table} ORDER BY {order}"))?;
        select.query_map([], |row| (0..columns).map(|column| row.get(column)).collect())?.collect()
    }
}
