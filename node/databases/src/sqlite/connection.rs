//! Opening a file, and the one place that decides whether a SQLite error is an outage or a fault.

use rusqlite::{Connection, ErrorCode, OpenFlags, Params, Row, ffi};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use trailgate_protocol::encoding::FormatError;
use trailgate_protocol::fault::Fault;

const BUSY_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) type SqliteResult<T> = Result<T, SqliteError>;

#[derive(Debug)]
pub(super) struct SqliteError(pub Fault);

fn not_writable() -> Fault {
    Fault::definite("the SQLite file cannot be opened for writing")
        .remedy("let this user write to the file and its folder")
}

impl From<rusqlite::Error> for SqliteError {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::*;
        let definite = |what: &str, remedy: &str| Fault::definite(what).remedy(remedy);
        let clashes = [ffi::SQLITE_CONSTRAINT_PRIMARYKEY, ffi::SQLITE_CONSTRAINT_UNIQUE, ffi::SQLITE_CONSTRAINT_ROWID];
        let is_clash = error.sqlite_error().is_some_and(|error| clashes.contains(&error.extended_code.get()));
        let fault = match error.sqlite_error_code() {
            Some(DatabaseBusy | DatabaseLocked | FileLockingProtocolFailed | SchemaChanged) => {
                Fault::transient("another program has the SQLite file locked")
            }
            Some(DiskFull | SystemIoFailure | OutOfMemory) => {
                Fault::transient("the SQLite file cannot be read or written")
                    .remedy("check the disk and its free space")
            }
            Some(CannotOpen | ReadOnly | PermissionDenied) => not_writable(),
            Some(NotADatabase | DatabaseCorrupt) => {
                definite("the file is not a sound SQLite database", "check the URL's path")
            }
            Some(ConstraintViolation) if is_clash => crate::target::clash(&error),
            Some(ConstraintViolation | TypeMismatch | TooBig) => crate::target::refused_row(&error),
            _ => definite("SQLite refused a statement", "mend what the cause names"),
        };
        Self(fault.cause(error))
    }
}

impl From<Fault> for SqliteError {
    fn from(fault: Fault) -> Self {
        Self(fault)
    }
}

impl From<FormatError> for SqliteError {
    fn from(error: FormatError) -> Self {
        Self(error.into())
    }
}

impl From<SqliteError> for Fault {
    fn from(error: SqliteError) -> Self {
        error.0
    }
}

/// Empty for a file that is not there. Two hosts may well number a file alike, so the boot is part of it.
pub(super) fn identity(path: &Path) -> String {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    std::fs::metadata(path).map(|file| format!("{} {} {}", boot.trim(), file.dev(), file.ino())).unwrap_or_default()
}

/// An open database file.
pub(super) struct File {
    pub sql: Connection,
    pub path: PathBuf,
    inode: u64,
}

impl File {
    pub fn open(path: &Path) -> SqliteResult<Self> {
        if !path.is_file() {
            let what = format!("there is no SQLite file at {}", path.display());
            return Err(Fault::definite(what).remedy("correct the path in the URL").into());
        }
        Self::open_with(path, OpenFlags::empty())
    }

    pub fn create(path: &Path) -> SqliteResult<Self> {
        let file = Self::open_with(path, OpenFlags::SQLITE_OPEN_CREATE)?;
        file.use_wal()?;
        Ok(file)
    }

    fn open_with(path: &Path, flags: OpenFlags) -> SqliteResult<Self> {
        let sql = Connection::open_with_flags(
            path,
            flags | OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        sql.busy_timeout(BUSY_TIMEOUT)?;
        sql.execute_batch("PRAGMA synchronous = FULL; PRAGMA foreign_keys = OFF")?;
        Ok(Self { sql, path: path.into(), inode: std::fs::metadata(path).map_or(0, |metadata| metadata.ino()) })
    }

    /// A connection goes on using a file that was deleted or had another moved over it.
    pub fn check_in_place(&self) -> Result<(), Fault> {
        match std::fs::metadata(&self.path) {
            Ok(metadata) if metadata.ino() == self.inode => Ok(()),
            _ => Err(Fault::transient(format!("{} was removed or replaced", self.path.display()))),
        }
    }

    pub fn check_writable(&self) -> Result<(), Fault> {
        if self.sql.is_readonly("main").map_err(SqliteError::from)? { Err(not_writable()) } else { Ok(()) }
    }

    /// In any other mode, a reader blocks the application's writes.
    pub fn use_wal(&self) -> SqliteResult<()> {
        match self.value::<String>("PRAGMA journal_mode = WAL", [])?.as_str() {
            "wal" => Ok(()),
            _ => Err(Fault::definite("the SQLite file cannot be put in WAL mode")
                .remedy("move it to a local disk")
                .into()),
        }
    }

    pub fn run(&self, sql: &str) -> SqliteResult<()> {
        Ok(self.sql.execute_batch(sql)?)
    }

    pub fn value<T: rusqlite::types::FromSql>(&self, sql: &str, parameters: impl Params) -> SqliteResult<T> {
        Ok(self.sql.prepare_cached(sql)?.query_row(parameters, |row| row.get(0))?)
    }

    pub fn rows<T>(
        &self,
        sql: &str,
        parameters: impl Params,
        read: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> SqliteResult<Vec<T>> {
        Ok(self.sql.prepare_cached(sql)?.query_map(parameters, read)?.collect::<Result<_, _>>()?)
    }

    pub fn has(&self, name: &str) -> SqliteResult<bool> {
        self.value("SELECT EXISTS (SELECT 1 FROM main.sqlite_schema WHERE name = ?1)", [name])
    }

    pub fn schema_version(&self) -> SqliteResult<i64> {
        self.value("PRAGMA main.schema_version", [])
    }

    pub fn rollback(&self) -> SqliteResult<()> {
        if self.sql.is_autocommit() { Ok(()) } else { self.run("ROLLBACK") }
    }

    /// Runs `body` in a transaction that `begin` opens.
    pub fn within<T>(&self, begin: &str, body: impl FnOnce() -> SqliteResult<T>) -> SqliteResult<T> {
        self.run(begin)?;
        body().and_then(|value| self.run("COMMIT").map(|()| value)).or_else(|error| self.rollback().and(Err(error)))
    }
}

#[cfg(test)]
mod tests {
    /// The trail behind a commit is purged, so the commit must outlast a power cut.
    #[test]
    fn commits_are_synced() {
        let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
        for file in [super::File::create(&path).unwrap(), super::File::open(&path).unwrap()] {
            assert_eq!(file.value::<i64>("PRAGMA synchronous", []).unwrap(), 2, "2 is FULL");
        }
    }
}
