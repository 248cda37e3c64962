//! Removes one cluster's objects from a file.

use super::connection::{File, SqliteResult};
use super::{OWN_PREFIX, cluster_prefix};
use crate::sql::quote;
use std::path::Path;

pub(super) fn run(path: &Path, cluster: &str) -> SqliteResult<bool> {
    if !path.exists() {
        return Ok(false);
    }
    let file = File::open(path)?;
    let objects = |prefix: &str| {
        let sql = "SELECT type, name FROM sqlite_schema WHERE type IN ('trigger', 'table') AND instr(name, ?1) = 1 ORDER BY type DESC";
        file.rows(sql, [prefix], |row| Ok((row.get::<_, String>(0)?, row.get::<_, String>(1)?)))
    };
    let has_found = !objects(&cluster_prefix(cluster))?.is_empty();
    let had_other_mode = file.within("BEGIN IMMEDIATE", || {
        let mut had_other_mode = false;
        for (kind, name) in objects(&cluster_prefix(cluster))? {
            if kind == "table" && name.ends_with("_capture") {
                had_other_mode |= file.value::<bool>(
                    &format!("SELECT EXISTS (SELECT 1 FROM {} WHERE original_journal_mode <> 'wal')", quote(&name)),
                    [],
                )?;
            }
            file.run(&format!("DROP {kind} {}", quote(&name)))?;
        }
        Ok(had_other_mode && objects(OWN_PREFIX)?.is_empty())
    })?;
    // Leaving WAL mode takes sole use of the file. With the application connected it stays, which is harmless.
    if had_other_mode && file.value::<String>("PRAGMA journal_mode = DELETE", []).is_err() {
        tracing::warn!("{} is in use, so it stays in WAL mode", path.display());
    }
    Ok(has_found)
}
