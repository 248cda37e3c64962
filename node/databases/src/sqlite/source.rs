//! SQLite as a source.

use super::connection::{File, SqliteResult, identity};
use super::setup::Setup;
use super::snapshot::SqliteSnapshot;
use super::{log, position, table_name};
use crate::{Cancel, Findings, LogSink, Origin, Snapshot, Source, SourceScope, Survey};
use std::path::Path;
use std::sync::Arc;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::{History, Position};
use trailgate_protocol::schema::TableName;

pub(super) struct SqliteSource {
    file: File,
    scope: SourceScope,
    cancel: Cancel,
    /// What the last refresh returned, and the schema version that it holds for.
    refreshed: Option<(Vec<TableName>, i64)>,
}

impl SqliteSource {
    pub fn open(path: &Path, scope: &SourceScope, cancel: &Cancel) -> SqliteResult<Self> {
        Ok(Self { file: File::open(path)?, scope: scope.clone(), cancel: cancel.clone(), refreshed: None })
    }

    fn setup(&self) -> Setup<'_> {
        Setup::new(&self.file, &self.scope)
    }
}

impl Source for SqliteSource {
    fn check(&mut self) -> Result<Findings, Fault> {
        Ok(Findings { problems: self.file.check_writable().err().into_iter().collect(), sql: self.setup().sql()? })
    }

    fn identity(&mut self) -> Result<String, Fault> {
        Ok(identity(&self.file.path))
    }

    fn survey(&mut self) -> Result<Survey, Fault> {
        let setup = self.setup();
        Ok(setup.file.within("BEGIN", || {
            let (names, relations) = setup.wanted()?;
            let mut survey = Survey { names, ..Survey::default() };
            let mut recipes = super::catalog::recipes(setup.file)?;
            for relation in relations {
                let recipe = recipes.remove(&relation.name.to_ascii_lowercase()).unwrap_or_default();
                match relation.refusal() {
                    Some(fault) => survey.refused.push((table_name(&relation.name), fault)),
                    None => survey.tables.push(relation.definition(setup.file, recipe)?),
                }
            }
            Ok(survey)
        })?)
    }

    fn history(&mut self) -> Result<Option<History>, Fault> {
        Ok(self.setup().history()?)
    }

    fn set_up(&mut self) -> Result<Origin, Fault> {
        Ok(self.setup().run()?)
    }

    fn abandon_history(&mut self) -> Result<(), Fault> {
        if self.history()?.is_some() {
            self.file.run(&format!("UPDATE {}capture SET history = NULL", self.setup().prefix))?;
        }
        Ok(())
    }

    fn refresh(&mut self) -> Result<Vec<TableName>, Fault> {
        let version = self.file.schema_version()?;
        let refreshed =
            self.refreshed.take().filter(|(_, seen)| *seen == version).map_or_else(|| self.setup().refresh(), Ok)?;
        Ok(self.refreshed.insert(refreshed).0.clone())
    }

    fn now(&mut self) -> Result<Position, Fault> {
        Ok(position(self.setup().span()?.1))
    }

    fn snapshot(&mut self) -> Result<Arc<dyn Snapshot>, Fault> {
        Ok(Arc::new(SqliteSnapshot::take(File::open(&self.file.path)?, &self.scope)?))
    }

    fn preview(
        &mut self,
        table: &trailgate_protocol::schema::Table,
        emit: &mut dyn FnMut(Vec<u8>) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        Ok(super::snapshot::copy(&self.file, table, emit)?)
    }

    fn read_log(&mut self, cutter: &mut Cutter, sink: &mut dyn LogSink) -> Result<(), Fault> {
        Ok(log::read(&self.setup(), &self.cancel, cutter, sink)?)
    }
}
