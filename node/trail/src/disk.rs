//! Every sync of the trail goes through here.

use crate::TrailError;
use crate::failpoint::note_synced;
use std::fs::File;
use std::path::Path;

pub(crate) fn sync_file(file: &File, path: &Path) -> Result<(), TrailError> {
    file.sync_data().map(|()| note_synced(path)).map_err(TrailError::io(path))
}

/// Syncs a file, or a folder's entries.
pub(crate) fn sync(path: &Path) -> Result<(), TrailError> {
    File::open(path).and_then(|opened| opened.sync_all()).map(|()| note_synced(path)).map_err(TrailError::io(path))
}

/// Syncs a folder and all that is in it.
pub(crate) fn sync_tree(path: &Path) -> Result<(), TrailError> {
    if path.is_dir() {
        for entry in std::fs::read_dir(path).map_err(TrailError::io(path))? {
            sync_tree(&entry.map_err(TrailError::io(path))?.path())?;
        }
    }
    sync(path)
}
