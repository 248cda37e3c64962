//! SQLite as a source.

use super::connection::{File, SqliteResult, identity};
use super::setup::Setup;
use super::snapshot::SqliteSnapshot;
use super::{cluster_prefix, log, position, table_name};
use crate::{Cancel, Findings, LogSink, Origin, Snapshot, Source, SourceScope, Survey};
use std::path::Path;
use std::sync::Arc;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::{History, Position};
use trailgate_protocol::schema::TableName;

pub(super) struct SqliteSource {
    setup: Setup,
    cancel: Cancel,
    /// What the last refresh returned, and the schema version that it holds for.
    refreshed: Option<(Vec<TableName>, i64)>,
}

fn open_setup(path: &Path, scope: &SourceScope) -> SqliteResult<Setup> {
    let prefix = format!("{}{}_", cluster_prefix(&scope.cluster), scope.database.replace('-', "_").to_lowercase());
    Ok(Setup { file: File::open(path)?, scope: scope.clone(), prefix })
}

impl SqliteSource {
    pub fn open(path: &Path, scope: &SourceScope, cancel: &Cancel) -> SqliteResult<Self> {
        Ok(Self { setup: open_setup(path, scope)?, cancel: cancel.clone(), refreshed: None })
    }
}

impl Source for SqliteSource {
    fn check(&mut self) -> Result<Findings, Fault> {
        Ok(Findings { problems: self.setup.file.check_writable().err().into_iter().collect(), sql: self.setup.sql()? })
    }

    fn identity(&mut self) -> Result<String, Fault> {
        Ok(identity(&self.setup.file.path))
    }

    fn survey(&mut self) -> Result<Survey, Fault> {
        let setup = &self.setup;
        Ok(setup.file.within("BEGIN", || {
            let (names, relations) = setup.wanted()?;
            let mut survey = Survey { names, ..Survey::default() };
            for relation in relations {
                match relation.refusal() {
                    Some(fault) => survey.refused.push((table_name(&relation.name), fault)),
                    None => survey.tables.push(relation.definition(&setup.file)?),
                }
            }
            Ok(survey)
        })?)
    }

    fn history(&mut self) -> Result<Option<History>, Fault> {
        Ok(self.setup.history()?)
    }

    fn set_up(&mut self) -> Result<Origin, Fault> {
        Ok(self.setup.run()?)
    }

    fn abandon_history(&mut self) -> Result<(), Fault> {
        if self.history()?.is_some() {
            self.setup.file.run(&format!("UPDATE {}capture SET history = NULL", self.setup.prefix))?;
        }
        Ok(())
    }

    fn refresh(&mut self) -> Result<Vec<TableName>, Fault> {
        let version = self.setup.file.schema_version()?;
        let refreshed =
            self.refreshed.take().filter(|(_, seen)| *seen == version).map_or_else(|| self.setup.refresh(), Ok)?;
        Ok(self.refreshed.insert(refreshed).0.clone())
    }

    fn now(&mut self) -> Result<Position, Fault> {
        Ok(position(self.setup.span()?.1))
    }

    fn snapshot(&mut self) -> Result<Arc<dyn Snapshot>, Fault> {
        Ok(Arc::new(SqliteSnapshot::take(open_setup(&self.setup.file.path, &self.setup.scope)?)?))
    }

    fn read_log(&mut self, cutter: &mut Cutter, sink: &mut dyn LogSink) -> Result<(), Fault> {
        Ok(log::read(&self.setup, &self.cancel, cutter, sink)?)
    }
}
