//! PostgreSQL as a source.

use super::connection::{Connection, Purpose};
use super::error::{PgError, PgResult};
use super::setup::Setup;
use super::types::Types;
use super::{Lsn, capture_name, log, recipe, snapshot};
use crate::net::Endpoint;
use crate::sql::quote;
use crate::{Cancel, Findings, LogSink, Origin, Snapshot, Source, SourceScope, Survey};
use serde::Deserialize;
use std::sync::Arc;
use trailgate_protocol::chunk::Form;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::{History, Position};
use trailgate_protocol::schema::{Table, TableName};

/// Cheap, and different after any change to a table's definition or to a publication.
const CATALOG_VERSION: &str = "
SELECT concat_ws(' ', (SELECT sum(hashtext(xmin::text || oid)) FROM pg_class WHERE relpersistence <> 't'),
    (SELECT sum(hashtext(a.xmin::text || attrelid)) FROM pg_attribute a JOIN pg_class c ON c.oid = attrelid
     WHERE attrelid >= 16384 AND relpersistence <> 't'),
    (SELECT sum(hashtext(xmin::text)) FROM pg_index), (SELECT sum(hashtext(xmin::text)) FROM pg_namespace),
    (SELECT sum(hashtext(xmin::text)) FROM pg_enum), (SELECT sum(hashtext(xmin::text)) FROM pg_inherits),
    (SELECT sum(hashtext(xmin::text)) FROM pg_publication), (SELECT sum(hashtext(xmin::text)) FROM pg_publication_rel))";

pub(super) struct PostgresSource {
    connection: Connection,
    scope: SourceScope,
    name: String,
    /// The catalogue's version at the last refresh, and what that returned.
    refreshed: Option<(String, Vec<TableName>)>,
}

impl PostgresSource {
    pub fn connect(endpoint: &Arc<Endpoint>, scope: &SourceScope, cancel: &Cancel) -> PgResult<Self> {
        let mut connection = Connection::open(endpoint, Purpose::Queries, cancel)?;
        // Only what is flushed gets decoded, and a synchronous standby need not be waited for.
        connection.run("SET synchronous_commit = local")?;
        Ok(Self {
            connection,
            scope: scope.clone(),
            name: capture_name(&scope.cluster, &scope.database),
            refreshed: None,
        })
    }

    fn setup(&mut self) -> Setup<'_> {
        Setup { connection: &mut self.connection, scope: &self.scope, name: &self.name }
    }

    fn problems(&mut self) -> PgResult<Vec<Fault>> {
        #[derive(Deserialize)]
        struct Server {
            wal_level: String,
            is_standby: bool,
            may_create: bool,
            free_slots: i64,
        }
        let sql = "SELECT current_setting('wal_level') AS wal_level, pg_is_in_recovery() AS is_standby, \
                   has_database_privilege(current_database(), 'CREATE') AS may_create, \
                   current_setting('max_replication_slots')::int - (SELECT count(*) FROM pg_replication_slots) AS free_slots";
        let (endpoint, cancel) = (self.connection.wire.endpoint.clone(), self.connection.wire.cancel.clone());
        let (role, database) = (quote(&endpoint.user), quote(&endpoint.database));
        let (is_new, mut problems) = (self.setup().history()?.is_none(), Vec::new());
        let mut problem = |applies: bool, what: String, remedy: String| {
            problems.extend(applies.then(|| Fault::definite(what).remedy(remedy)));
        };
        for server in self.connection.structs::<Server>(sql, &[])? {
            problem(server.is_standby, "the source is a standby".into(), "point the URL at the primary".into());
            problem(
                server.wal_level != "logical",
                format!("wal_level is {}, and capture needs logical", server.wal_level),
                "run ALTER SYSTEM SET wal_level = logical, and restart the server".into(),
            );
            problem(
                is_new && server.free_slots < 2,
                "capture needs a free replication slot, and a load needs a second".into(),
                "raise max_replication_slots with ALTER SYSTEM, and restart the server".into(),
            );
            problem(
                is_new && !server.may_create,
                "the role may not create a publication".into(),
                format!("run GRANT CREATE ON DATABASE {database} TO {role}"),
            );
        }
        match Connection::open(&endpoint, Purpose::Replication, &cancel) {
            Err(error) if error.has_code("42501") => {
                problem(true, "the role may not read the log".into(), format!("run ALTER ROLE {role} REPLICATION"));
            }
            Err(error) => problems.push(error.into()),
            Ok(_) => {}
        }
        Ok(problems)
    }
}

impl Source for PostgresSource {
    fn check(&mut self) -> Result<Findings, Fault> {
        let mut problems = self.problems()?;
        if self.history()?.is_some() {
            problems.extend(self.setup().confirmed().err().map(Fault::from));
        }
        Ok(Findings { problems, sql: self.setup().sql()? })
    }

    fn identity(&mut self) -> Result<String, Fault> {
        Ok(self.connection.identity()?)
    }

    fn survey(&mut self) -> Result<Survey, Fault> {
        let (names, relations) = self.setup().wanted().map_err(PgError::or_dropped)?;
        let (mut survey, mut types) = (Survey { names, ..Survey::default() }, Types::default());
        let mut recipes = recipe::recipes(&mut self.connection, relations.iter().map(|table| table.oid))
            .map_err(PgError::or_dropped)?;
        for relation in relations {
            let name = relation.table_name();
            let barred = relation.bars_whole_rows().filter(|_| (self.scope.needs_old_rows)(&name));
            let barred = barred.map(|cause| {
                crate::source::cannot_capture(&name, cause, "do without `where`, `set`, `key` and `history`, or ")
            });
            match (relation.refusal(&self.connection).or(barred), recipes.remove(&relation.oid)) {
                (Some(fault), _) => survey.refused.push((name, fault)),
                (None, Some(recipe)) => {
                    survey.tables.push(relation.definition(&mut self.connection, &mut types, recipe)?)
                }
                // Dropped since it was listed.
                (None, None) => {}
            }
        }
        Ok(survey)
    }

    fn history(&mut self) -> Result<Option<History>, Fault> {
        Ok(self.setup().history()?)
    }

    fn set_up(&mut self) -> Result<Origin, Fault> {
        match self.problems()?.into_iter().next() {
            Some(problem) => Err(problem),
            None => Ok(self.setup().run()?),
        }
    }

    fn abandon_history(&mut self) -> Result<(), Fault> {
        if self.history()?.is_some() {
            self.connection.execute("UPDATE trailgate.captures SET history = NULL WHERE name = $1", &[&self.name])?;
        }
        Ok(self.setup().drop_slot()?)
    }

    fn refresh(&mut self) -> Result<Vec<TableName>, Fault> {
        let version = self.connection.value(CATALOG_VERSION, &[])?.unwrap_or_default();
        let captured = match self.refreshed.take() {
            Some((seen, captured)) if seen == version => captured,
            _ => self.setup().refresh()?,
        };
        Ok(self.refreshed.insert((version, captured)).1.clone())
    }

    fn now(&mut self) -> Result<Position, Fault> {
        // A transaction of our own, so that capture has something to arrive at.
        let sql = format!(
            "INSERT INTO trailgate.notices (capture) VALUES ('{0}'); \
             DELETE FROM trailgate.notices WHERE capture = '{0}'; SELECT pg_current_wal_insert_lsn()",
            self.name
        );
        let lsn = self.connection.run(&sql)?.into_iter().flatten().flatten().next().unwrap_or_default();
        Ok(Lsn::parse(&lsn)?.position())
    }

    fn snapshot(&mut self) -> Result<Arc<dyn Snapshot>, Fault> {
        let wire = &self.connection.wire;
        let snapshot = snapshot::PostgresSnapshot::take(&wire.endpoint, &wire.cancel, &self.scope.cluster)?;
        // A load is over when the applier passes the snapshot, which on a quiet source needs a push.
        self.now()?;
        Ok(Arc::new(snapshot))
    }

    fn preview(&mut self, table: &Table, emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>) -> Result<(), Fault> {
        self.connection.run("BEGIN")?;
        let name = super::qualified(&table.name.schema, &table.name.name);
        Ok(snapshot::copy(&mut self.connection, table, &name, Form::Cells, emit)?)
    }

    fn read_log(&mut self, cutter: &mut Cutter, sink: &mut dyn LogSink) -> Result<(), Fault> {
        Ok(log::read(self.setup(), cutter, sink)?)
    }
}
