//! One segment: a small sled database of batches.
//!
//! sled's `flush` does not reach the disk on Linux, and values that it moves to blob files are never
//! synced at all. So batches are stored in pieces too small to become blobs, and the database file is
//! synced here.

use crate::manifest::FILE_NAME;
use crate::{Checkpoints, TrailError, disk};
use std::fs::{self, File};
use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use trailgate_protocol::batch::Batch;
use trailgate_protocol::encoding;

/// sled keeps up to 17 values in a page, and makes a blob of a page that is over a quarter of its segment size.
const PIECE_BYTES: usize = 4 << 10;
const CACHE_BYTES: u64 = 2 << 20;
const SLED_SEGMENT_BYTES: usize = 512 << 10;
const CHECKPOINTS_KEY: &[u8] = b"checkpoints";
const CHECKPOINTS_VERSION: u16 = 1;

pub(crate) struct Segment {
    folder: PathBuf,
    database: sled::Db,
    file: File,
}

pub(crate) fn folder_of(trail: &Path, number: u64) -> PathBuf {
    trail.join(format!("{number:012}"))
}

/// The manifest goes first, so that a crash leaves a folder which is known to be rubbish.
pub(crate) fn remove(folder: &Path) -> Result<(), TrailError> {
    for outcome in [fs::remove_file(folder.join(FILE_NAME)), fs::remove_dir_all(folder)] {
        match outcome {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(TrailError::io(folder)(error)),
            _ => {}
        }
    }
    Ok(())
}

fn piece_key(index: u64, piece: u32) -> [u8; 13] {
    let mut key = [b'b'; 13];
    key[1..9].copy_from_slice(&index.to_be_bytes());
    key[9..].copy_from_slice(&piece.to_be_bytes());
    key
}

/// sled puts off freeing pages until the same thread has put off many more, which for an idle one is never.
fn free_pages() {
    crossbeam_epoch::pin().flush();
}

impl Segment {
    pub fn open(folder: PathBuf) -> Result<Self, TrailError> {
        let config = sled::Config::new()
            .path(&folder)
            .cache_capacity(CACHE_BYTES)
            .segment_size(SLED_SEGMENT_BYTES)
            .flush_every_ms(None);
        // sled's background threads hold its file lock for a moment after the last handle is dropped.
        let patience = Instant::now() + Duration::from_secs(5);
        let database = loop {
            // sled asserts on some kinds of damage instead of reporting them.
            let opened = catch_unwind(AssertUnwindSafe(|| config.open()));
            match opened.unwrap_or_else(|_| Err(sled::Error::Unsupported("sled cannot read it".into()))) {
                Err(sled::Error::Io(error)) if error.kind() == ErrorKind::Other && Instant::now() < patience => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                outcome => break outcome.map_err(TrailError::sled(&folder))?,
            }
        };
        let file = File::open(folder.join("db")).map_err(TrailError::io(&folder))?;
        Ok(Self { folder, database, file })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn put(&self, index: u64, batch: &Batch) -> Result<(), TrailError> {
        for (piece, bytes) in (0..).zip(batch.bytes().chunks(PIECE_BYTES)) {
            self.database.insert(piece_key(index, piece), bytes).map_err(TrailError::sled(&self.folder))?;
        }
        free_pages();
        Ok(())
    }

    pub fn get(&self, index: u64) -> Result<Batch, TrailError> {
        let mut bytes = Vec::new();
        for piece in 0.. {
            let found = self.database.get(piece_key(index, piece)).map_err(TrailError::sled(&self.folder))?;
            bytes.extend_from_slice(found.as_deref().unwrap_or_default());
            if found.is_none_or(|found| found.len() < PIECE_BYTES) {
                break;
            }
        }
        free_pages();
        Batch::decode(bytes.into()).map_err(|error| match TrailError::format(&self.folder)(error) {
            TrailError::Damaged { path, why } => TrailError::Damaged { path, why: format!("batch {index}: {why}") },
            other => other,
        })
    }

    pub fn put_checkpoints(&self, checkpoints: &Checkpoints) -> Result<(), TrailError> {
        let bytes = encoding::encode(checkpoints).map_err(TrailError::format(&self.folder))?;
        let sealed = encoding::seal(CHECKPOINTS_VERSION, &[&bytes]);
        self.database.insert(CHECKPOINTS_KEY, sealed).map(drop).map_err(TrailError::sled(&self.folder))
    }

    pub fn checkpoints(&self) -> Option<Checkpoints> {
        let bytes = self.database.get(CHECKPOINTS_KEY).ok()??;
        encoding::unseal(CHECKPOINTS_VERSION, &bytes).and_then(encoding::decode).ok()
    }

    pub fn sync(&self) -> Result<(), TrailError> {
        self.database.flush().map_err(TrailError::sled(&self.folder))?;
        disk::sync_file(&self.file, &self.folder.join("db"))
    }

    /// As [`Self::sync`], and also the small files without which sled would not open the database again.
    pub fn sync_all(&self) -> Result<(), TrailError> {
        self.database.flush().map_err(TrailError::sled(&self.folder))?;
        disk::sync_tree(&self.folder)
    }

    /// A trail is read once, so it should not push a database's pages out of the system's cache.
    pub fn leave_cache(&self) {
        // This is only advice.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
    }

    pub fn disk_bytes(&self) -> u64 {
        self.file.metadata().map_or(0, |metadata| metadata.len())
    }
}
