//! A database as an application sees it, through drivers that share no code with Trailgate's.

use crate::mysql_session;
use crate::process::run;
use crate::servers::{self, Mysql, PASSWORD, Postgres};
use anyhow::{Context, Result, bail};
use mysql::prelude::Queryable;
use rusqlite::types::ValueRef;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use tempfile::TempDir;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Engine {
    Postgres,
    Sqlite,
    Mysql,
    Mariadb,
}

impl Engine {
    pub const ALL: [Engine; 4] = [Engine::Postgres, Engine::Sqlite, Engine::Mysql, Engine::Mariadb];

    pub fn is_mysql_family(self) -> bool {
        matches!(self, Engine::Mysql | Engine::Mariadb)
    }

    /// An empty database.
    pub fn create(self) -> Result<Database> {
        match self {
            Engine::Postgres => servers::shared()?.create_database(),
            Engine::Mysql | Engine::Mariadb => servers::shared_mysql(self)?.create_database(),
            Engine::Sqlite => {
                let folder = Arc::new(tempfile::Builder::new().prefix("trailgate-sqlite-").tempdir()?);
                let database = Database::Sqlite { path: folder.path().join("data.db"), _folder: folder };
                database.run("PRAGMA user_version = 1").map(|()| database)
            }
        }
    }
}

#[derive(Debug, Clone)]
pub enum Database {
    Postgres { server: Postgres, name: String },
    Sqlite { path: PathBuf, _folder: Arc<TempDir> },
    Mysql { server: Mysql, name: String },
}

/// Each value as text, and `None` for NULL.
pub type Row = Vec<Option<String>>;

pub enum Session {
    Postgres(Box<postgres::Client>),
    Sqlite(rusqlite::Connection),
    Mysql(mysql::Conn),
}

impl Session {
    pub fn run(&mut self, sql: &str) -> Result<()> {
        let outcome = match self {
            Session::Postgres(client) => client.batch_execute(sql).map_err(anyhow::Error::from),
            Session::Sqlite(connection) => connection.execute_batch(sql).map_err(anyhow::Error::from),
            Session::Mysql(connection) => mysql_session::rows(connection, sql).map(drop),
        };
        outcome.with_context(|| format!("in: {sql:.300}"))
    }

    /// Prepares a statement whose one parameter is `$1`, and runs it for each of `values`.
    pub fn repeat(&mut self, sql: &str, mut values: impl Iterator<Item = i64>) -> Result<()> {
        match self {
            Session::Postgres(client) => {
                let statement = client.prepare(sql)?;
                Ok(values.try_for_each(|value| client.execute(&statement, &[&value]).map(drop))?)
            }
            Session::Sqlite(connection) => {
                let mut statement = connection.prepare(sql)?;
                Ok(values.try_for_each(|value| statement.execute([value]).map(drop))?)
            }
            Session::Mysql(connection) => {
                let (statement, uses) = (connection.prep(sql.replace("$1", "?"))?, sql.matches("$1").count());
                Ok(values.try_for_each(|value| connection.exec_drop(&statement, vec![value; uses]))?)
            }
        }
    }

    pub fn rows(&mut self, sql: &str) -> Result<Vec<Row>> {
        match self {
            Session::Postgres(client) => {
                let messages = client.simple_query(sql).with_context(|| format!("in: {sql:.300}"))?;
                let rows = messages.iter().filter_map(|message| match message {
                    postgres::SimpleQueryMessage::Row(row) => {
                        Some((0..row.len()).map(|at| row.get(at).map(String::from)).collect())
                    }
                    _ => None,
                });
                Ok(rows.collect())
            }
            Session::Sqlite(connection) => {
                let text = |value: ValueRef<'_>| match value {
                    ValueRef::Null => None,
                    ValueRef::Integer(number) => Some(number.to_string()),
                    ValueRef::Real(number) => Some(number.to_string()),
                    ValueRef::Text(text) => Some(String::from_utf8_lossy(text).into()),
                    ValueRef::Blob(bytes) => Some(format!("\\x{}", hex::encode(bytes))),
                };
                let mut select = connection.prepare(sql)?;
                let columns = select.column_count();
                let rows = select.query_map([], |row| (0..columns).map(|at| row.get_ref(at).map(text)).collect())?;
                Ok(rows.collect::<Result<_, _>>()?)
            }
            Session::Mysql(connection) => {
                mysql_session::rows(connection, sql).with_context(|| format!("in: {sql:.300}"))
            }
        }
    }

    /// The rows as `a|b` and sorted, with a space between them.
    pub fn show(&mut self, sql: &str) -> Result<String> {
        let line = |row: Row| {
            row.into_iter().map(|value| value.unwrap_or_else(|| "NULL".into())).collect::<Vec<_>>().join("|")
        };
        let mut lines: Vec<String> = self.rows(sql)?.into_iter().map(line).collect();
        lines.sort();
        Ok(lines.join(" "))
    }
}

impl Database {
    pub fn engine(&self) -> Engine {
        match self {
            Database::Postgres { .. } => Engine::Postgres,
            Database::Sqlite { .. } => Engine::Sqlite,
            Database::Mysql { server, .. } => server.engine,
        }
    }

    pub fn url(&self) -> String {
        match self {
            Database::Postgres { server, name } => {
                format!("postgres://postgres:{PASSWORD}@127.0.0.1:{}/{name}", server.port)
            }
            Database::Sqlite { path, .. } => format!("sqlite:{}", path.display()),
            Database::Mysql { server, name } => {
                let scheme = if server.engine == Engine::Mysql { "mysql" } else { "mariadb" };
                format!("{scheme}://root:{PASSWORD}@127.0.0.1:{}/{name}", server.port)
            }
        }
    }

    pub fn path(&self) -> Result<&Path> {
        let Database::Sqlite { path, .. } = self else { bail!("only SQLite has a path") };
        Ok(path)
    }

    pub fn session(&self) -> Result<Session> {
        let (mut session, settings) = match self {
            Database::Postgres { .. } => (
                Session::Postgres(Box::new(postgres::Client::connect(&self.url(), postgres::NoTls)?)),
                "SET timezone = 'UTC'; SET datestyle = 'ISO, YMD'; SET intervalstyle = postgres; SET extra_float_digits = 3; SET bytea_output = hex",
            ),
            Database::Sqlite { path, .. } => (
                Session::Sqlite(rusqlite::Connection::open(path)?),
                "PRAGMA busy_timeout = 60000; PRAGMA synchronous = OFF",
            ),
            Database::Mysql { server, name } => return mysql_session::connect(server, name).map(Session::Mysql),
        };
        session.run(settings).map(|()| session)
    }

    pub fn run(&self, sql: &str) -> Result<()> {
        self.session()?.run(sql)
    }

    pub fn show(&self, sql: &str) -> Result<String> {
        self.session()?.show(sql)
    }

    pub fn number(&self, sql: &str) -> Result<i64> {
        Ok(self.show(sql)?.parse()?)
    }

    /// One of PostgreSQL's client programs, aimed at this database.
    pub fn client(&self, program: &str) -> Result<Command> {
        let Database::Postgres { server, name } = self else { bail!("{program} is for PostgreSQL") };
        let mut command = server.installation.command(program);
        command.envs([
            ("PGHOST", "127.0.0.1"),
            ("PGUSER", "postgres"),
            ("PGPORT", &server.port.to_string()),
            ("PGDATABASE", name),
        ]);
        Ok(command)
    }

    pub fn run_script(&self, script: &Path) -> Result<()> {
        match self {
            Database::Postgres { .. } => {
                run(self.client("psql")?.args(["-qX", "--set=ON_ERROR_STOP=1", "--file"]).arg(script)).map(drop)
            }
            Database::Sqlite { .. } => self.run(&std::fs::read_to_string(script)?),
            Database::Mysql { server, name } => {
                run(server.client()?.arg(name).stdin(std::fs::File::open(script)?)).map(drop)
            }
        }
    }

    /// The user's tables, as they are named in a query.
    pub fn tables(&self) -> Result<Vec<String>> {
        let sql = match self.engine() {
            Engine::Postgres => {
                "SELECT CASE nspname WHEN 'public' THEN '' ELSE quote_ident(nspname) || '.' END || '\"' || replace(relname, '\"', '\"\"') || '\"' \
                 FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p') AND NOT relispartition \
                 AND nspname NOT IN ('pg_catalog', 'information_schema', 'trailgate') ORDER BY 1"
            }
            Engine::Sqlite => {
                "SELECT '\"' || replace(name, '\"', '\"\"') || '\"' FROM sqlite_schema \
                 WHERE type = 'table' AND name NOT LIKE 'sqlite%' AND name NOT GLOB '_trailgate_*' ORDER BY 1"
            }
            Engine::Mysql | Engine::Mariadb => {
                "SELECT '\"' || replace(table_name, '\"', '\"\"') || '\"' FROM information_schema.tables \
                 WHERE table_schema = database() AND table_type <> 'VIEW' AND left(table_name, 11) <> '_trailgate_'"
            }
        };
        let mut tables: Vec<String> = self.session()?.rows(sql)?.into_iter().flatten().flatten().collect();
        tables.sort();
        Ok(tables)
    }

    /// The name of one of Trailgate's tables in SQLite or MySQL, such as `changes`, ready for a query.
    pub fn own_table(&self, name: &str) -> Result<String> {
        if self.engine().is_mysql_family() {
            return self.show(&format!(
                "SELECT '\"' || table_name || '\"' FROM information_schema.tables \
                 WHERE table_schema = database() AND table_name RLIKE '^_trailgate_.*_{name}$'"
            ));
        }
        self.show(&format!("SELECT name FROM sqlite_schema WHERE name GLOB '_trailgate_*_{name}'"))
    }

    /// A position that a running capture of this database will reach at once, past all that is committed.
    pub fn log_end(&self) -> Result<String> {
        match self.engine() {
            Engine::Postgres => {
                let lsn = self.show(
                    "INSERT INTO trailgate.notices (capture) VALUES ('test') RETURNING pg_current_wal_insert_lsn()",
                )?;
                let (high, low) = lsn.split_once('/').context("not an LSN")?;
                Ok(format!("lsn:{high:0>8}/{low:0>8}"))
            }
            Engine::Sqlite => {
                self.show(&format!("SELECT format('change:%019d', max(id)) FROM {}", self.own_table("changes")?))
            }
            engine => {
                let set = self.show(if engine == Engine::Mysql {
                    "SELECT @@global.gtid_executed"
                } else {
                    "SELECT @@gtid_binlog_pos"
                })?;
                let (notices, id) = (self.own_table("notices")?, fastrand::i64(1..));
                self.run(&format!(
                    "BEGIN; INSERT INTO {notices} (id, kind, name, body) VALUES ({id}, 'now', '', ''); \
                     DELETE FROM {notices} WHERE id = {id}; COMMIT"
                ))?;
                Ok(format!("gtid:{:020}", mysql_session::count_gtids(engine, &set)? + 1))
            }
        }
    }

    /// How many objects of Trailgate's it holds.
    pub fn trailgate_objects(&self) -> Result<i64> {
        self.number(match self.engine() {
            Engine::Postgres => {
                "SELECT (SELECT count(*) FROM pg_namespace WHERE nspname = 'trailgate') + (SELECT count(*) FROM pg_publication) \
                 + (SELECT count(*) FROM pg_replication_slots WHERE database = current_database())"
            }
            Engine::Sqlite => "SELECT count(*) FROM sqlite_schema WHERE name GLOB '*_trailgate_*'",
            Engine::Mysql | Engine::Mariadb => {
                "SELECT count(*) FROM (SELECT table_name AS name FROM information_schema.tables WHERE table_schema = database() \
                 UNION ALL SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = database() \
                 UNION ALL SELECT routine_name FROM information_schema.routines WHERE routine_schema = database()) AS o \
                 WHERE left(name, 11) = '_trailgate_'"
            }
        })
    }

    /// Leaves the server only a fresh binlog file, so it is not for a shared one.
    pub fn purge_binlog(&self) -> Result<()> {
        let mut session = self.session()?;
        let files = session.rows("FLUSH BINARY LOGS; SHOW BINARY LOGS")?;
        let newest = files.last().and_then(|file| file[0].clone()).context("there is no binlog")?;
        // A file stays while a reader that has died is still thought to be in it, or recovery would need it.
        crate::until("the binlog is purged", || {
            session.run(&format!("PURGE BINARY LOGS TO '{newest}'"))?;
            Ok(session.rows("SHOW BINARY LOGS")?.len() == 1)
        })
    }

    /// A shared server has only so many slots, and each keeps its log.
    pub fn drop_slots(&self) -> Result<()> {
        let slots = "FROM pg_replication_slots WHERE database = current_database()";
        let drop_all = format!(
            "SELECT pg_terminate_backend(active_pid, 5000) {slots} AND active; SELECT pg_drop_replication_slot(slot_name) {slots}"
        );
        if self.engine() == Engine::Postgres { self.run(&drop_all) } else { Ok(()) }
    }
}
