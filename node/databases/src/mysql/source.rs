//! MySQL and MariaDB as a source.
//!
//! The binlog has every table and every schema change, so set-up is one row that names the history. The
//! server keeps its binlog for a time of its own choosing, and cannot be asked to wait.

use super::connection::Connection;
use super::error::{MyResult, NO_SUCH_TABLE};
use super::gtid::Executed;
use super::handshake::SQL_MODE;
use super::snapshot::{self, MysqlSnapshot};
use super::{Flavour, OWN_PREFIX, catalog, grants, log, notice, own_name};
use crate::source::{new_history, set_up_is_gone};
use crate::sql::quote;
use crate::{Findings, LogSink, Origin, Snapshot, Source, SourceScope, Survey};
use std::collections::HashMap;
use std::sync::Arc;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::{History, Position};
use trailgate_protocol::schema::{Recipe, Table, TableName};

const FORMAT_VERSION: &str = "1";
/// Each with the value that capture needs. Those that a server does not have are not needed there.
const SETTINGS: [(&str, &str); 7] = [
    ("log_bin", "ON"),
    ("binlog_format", "ROW"),
    ("binlog_row_metadata", "FULL"),
    ("enforce_gtid_consistency", "ON"),
    ("gtid_mode", "ON"),
    // Otherwise a power cut can keep a transaction in the tables, and take it out of the binlog.
    ("sync_binlog", "1"),
    ("binlog_order_commits", "ON"),
];

pub(super) struct MysqlSource {
    pub connection: Connection,
    pub scope: SourceScope,
}

fn remedy(flavour: Flavour, name: &str, value: &str) -> String {
    match (name, flavour) {
        ("log_bin", _) => "put log_bin in the server's option file, and restart it".into(),
        ("gtid_mode", _) => {
            "run SET PERSIST gtid_mode = OFF_PERMISSIVE, then the same with ON_PERMISSIVE and with ON".into()
        }
        (_, Flavour::Mysql) => format!("run SET PERSIST {name} = {value}"),
        (_, Flavour::Mariadb) => format!(
            "run SET GLOBAL {name} = {value}, put the same in the option file, and have the application reconnect"
        ),
    }
}

impl MysqlSource {
    fn captures(&self) -> String {
        quote(&own_name(&self.scope.cluster, "captures"))
    }

    fn create_statements(&self) -> [String; 2] {
        let notices = quote(&own_name(&self.scope.cluster, "notices"));
        [
            format!(
                "CREATE TABLE IF NOT EXISTS {notices} (id bigint PRIMARY KEY, kind text, name text, body text) CHARACTER SET utf8mb4"
            ),
            format!(
                "CREATE TABLE IF NOT EXISTS {} (id int PRIMARY KEY, format text, history text, origin longtext, marker bigint)",
                self.captures()
            ),
        ]
    }

    /// The history, and what had been executed when it began.
    fn record(&mut self) -> MyResult<Option<(History, Executed)>> {
        match self
            .connection
            .rows(&format!("SELECT format, history, origin FROM {}", self.captures()))
            .map(|mut rows| rows.pop())
        {
            Ok(Some([format, history, origin])) if format == FORMAT_VERSION => {
                Ok(Some((History(history), Executed::parse(&origin)?)))
            }
            Ok(Some(_)) => Err(crate::ledger::unreadable_record().into()),
            Err(error) if !error.has_code(&[NO_SUCH_TABLE, 1142]) => Err(error),
            _ => Ok(None),
        }
    }

    fn problems(&mut self) -> MyResult<Vec<Fault>> {
        let connection = &mut self.connection;
        // Without REFERENCES, the catalogue hides the foreign keys that cascade.
        let own = ["SELECT", "REFERENCES", "CREATE", "INSERT", "UPDATE", "DELETE", "DROP"];
        let mut problems = grants::lacking(connection, &["REPLICATION SLAVE", "REPLICATION CLIENT"], &own)?;
        let may_ask = problems.is_empty();
        let settings: HashMap<String, String> =
            connection.rows("SHOW GLOBAL VARIABLES")?.into_iter().map(|[name, value]| (name, value)).collect();
        let mut problem = |what: String, remedy: String| problems.push(Fault::definite(what).remedy(remedy));
        for (name, needed) in SETTINGS {
            if let Some(value) = settings.get(name).filter(|value| *value != needed) {
                problem(
                    format!("{name} is {value}, and capture needs {needed}"),
                    remedy(connection.flavour, name, needed),
                );
            }
        }
        let is = |name: &str, value: &str| settings.get(name).is_some_and(|set| set == value);
        if is("lower_case_table_names", "2") {
            problem(
                "lower_case_table_names is 2, so the binlog and the catalogue may spell names differently".into(),
                "use a server that has 0 or 1".into(),
            );
        }
        if is("log_slave_updates", "OFF")
            && settings.get("gtid_slave_pos").map_or(is("read_only", "ON"), |applied| !applied.is_empty())
        {
            problem(
                "the source is a replica that does not log what it applies".into(),
                "put log_slave_updates in its option file, and restart it".into(),
            );
        }
        if may_ask {
            let filters =
                connection.rows("SHOW BINARY LOG STATUS").or_else(|_| connection.rows("SHOW MASTER STATUS"))?;
            let names = |list: &str| list.split(',').any(|name| name == connection.database);
            if filters.iter().any(|[_, _, only, ignored]| names(ignored) || (!only.is_empty() && !names(only))) {
                problem(
                    "the server keeps this database out of its binlog".into(),
                    "change binlog_do_db or binlog_ignore_db, and restart it".into(),
                );
            }
        }
        Ok(problems)
    }
}

impl Source for MysqlSource {
    fn check(&mut self) -> Result<Findings, Fault> {
        let sql = if self.record()?.is_none() {
            [format!("SET sql_mode = '{SQL_MODE}'; USE {}", quote(&self.connection.database))]
                .into_iter()
                .chain(self.create_statements())
                .collect()
        } else {
            Vec::new()
        };
        Ok(Findings { problems: self.problems()?, sql })
    }

    fn identity(&mut self) -> Result<String, Fault> {
        Ok(self.connection.identity()?)
    }

    fn survey(&mut self) -> Result<Survey, Fault> {
        let mut survey = Survey::default();
        for relation in catalog::relations(&mut self.connection, None)?
            .into_iter()
            .filter(|relation| !relation.name.name.starts_with(OWN_PREFIX))
        {
            survey.names.push(relation.name.clone());
            match relation.refusal() {
                _ if !(self.scope.wants)(&relation.name) => {}
                Some(refusal) => survey.refused.push((relation.name.clone(), refusal)),
                None => match self.connection.row(&format!("SHOW CREATE TABLE {}", quote(&relation.name.name))) {
                    Ok([_, create]) => survey
                        .tables
                        .push(relation.definition(Recipe { before_rows: vec![create], ..Recipe::default() })),
                    Err(error) if error.has_code(&[NO_SUCH_TABLE]) => {}
                    Err(error) => return Err(error.into()),
                },
            }
        }
        Ok(survey)
    }

    fn history(&mut self) -> Result<Option<History>, Fault> {
        Ok(self.record()?.map(|(history, _)| history))
    }

    fn set_up(&mut self) -> Result<Origin, Fault> {
        if let Some(problem) = self.problems()?.into_iter().next() {
            return Err(problem);
        }
        if self.record()?.is_none() {
            self.connection.run(&self.create_statements().join("; "))?;
            let (origin, History(history)) = (Executed::now(&mut self.connection)?, new_history());
            self.connection.run(&format!(
                "INSERT IGNORE INTO {} VALUES (1, '{FORMAT_VERSION}', '{history}', '{origin}', 0)",
                self.captures()
            ))?;
        }
        let (history, origin) = self.record()?.ok_or_else(set_up_is_gone)?;
        let oldest = origin.position().max(Executed::purged(&mut self.connection)?.position());
        // MySQL sends a transaction a moment before it counts it as executed, and ours commits after any such.
        self.now()?;
        Ok(Origin { history, oldest, newest: Executed::now(&mut self.connection)?.position() })
    }

    fn abandon_history(&mut self) -> Result<(), Fault> {
        Ok(self.record()?.map_or(Ok(()), |_| self.connection.run(&format!("DELETE FROM {}", self.captures())))?)
    }

    fn refresh(&mut self) -> Result<Vec<TableName>, Fault> {
        Ok(catalog::names(&mut self.connection)?.into_iter().filter(|name| (self.scope.wants)(name)).collect())
    }

    fn now(&mut self) -> Result<Position, Fault> {
        let executed = Executed::now(&mut self.connection)?;
        self.connection.run(&format!("BEGIN; {}; COMMIT", notice::sql(&self.scope.cluster, notice::NOW, "", "")))?;
        Ok(executed.just_after())
    }

    fn snapshot(&mut self) -> Result<Arc<dyn Snapshot>, Fault> {
        let snapshot = MysqlSnapshot::take(&mut self.connection, &self.scope.cluster)?;
        // A load is over when the applier passes the snapshot, which on a quiet source needs a push.
        self.now()?;
        Ok(Arc::new(snapshot))
    }

    fn preview(&mut self, table: &Table, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault> {
        Ok(snapshot::copy(&mut self.connection, table, emit)?)
    }

    fn read_log(&mut self, cutter: &mut Cutter, sink: &mut dyn LogSink) -> Result<(), Fault> {
        Ok(log::read(&mut self.connection, &self.scope, cutter, sink)?)
    }
}
