//! Hooks for the chaos tests. A release build has none of this: the functions there are empty.
//!
//! `TRAILGATE_FAILPOINTS` names a folder. A file in it that is named after a point makes the node crash
//! or panic there, once, or linger there for as long as the file stays. Each sync leaves a copy of
//! what it made durable under `synced`, from which a test rebuilds what a power cut would leave.

use std::path::Path;

/// A place where a test may crash the node, or make it panic.
#[inline(always)]
pub fn failpoint(_name: &str) {
    #[cfg(debug_assertions)]
    hooks::fire(_name);
}

/// Whether a test has asked for the behaviour `name`.
#[inline(always)]
pub fn is_forced(_name: &str) -> bool {
    #[cfg(debug_assertions)]
    return hooks::FOLDER.as_ref().is_some_and(|folder| folder.join(_name).exists());
    #[cfg(not(debug_assertions))]
    false
}

#[inline(always)]
pub(crate) fn note_synced(_path: &Path) {
    #[cfg(debug_assertions)]
    if let Some(folder) = &*hooks::FOLDER {
        // With no copy, a power cut loses more, so a test can only get harder.
        let _ = hooks::keep_synced(&folder.join("synced"), _path);
    }
}

#[cfg(debug_assertions)]
pub mod hooks {
    use std::os::unix::fs::MetadataExt;
    use std::path::{Path, PathBuf};
    use std::sync::LazyLock;
    use std::{fs, io};

    pub(super) static FOLDER: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os("TRAILGATE_FAILPOINTS").map(Into::into));

    pub(super) fn fire(name: &str) {
        let Some(file) = FOLDER.as_ref().map(|folder| folder.join(name)) else { return };
        let pause = || std::thread::sleep(std::time::Duration::from_millis(20));
        match fs::read(&file).as_deref() {
            Ok(b"panic") if fs::remove_file(&file).is_ok() => panic!("failpoint {name}"),
            Ok(b"crash") if fs::remove_file(&file).is_ok() => std::process::exit(99),
            Ok(b"slow") => pause(),
            Ok(b"hold") if fs::write(file.with_added_extension("reached"), "").is_ok() => {
                while file.exists() {
                    pause();
                }
            }
            _ => {}
        }
    }

    /// Names a file whatever it is renamed to, and apart from a later one that gets its inode.
    pub fn identity(path: &Path) -> io::Result<String> {
        let metadata = fs::metadata(path)?;
        let born =
            metadata.created().ok().and_then(|at| at.duration_since(std::time::UNIX_EPOCH).ok()).unwrap_or_default();
        Ok(format!("{}{}-{}", if metadata.is_dir() { 'd' } else { 'f' }, metadata.ino(), born.as_nanos()))
    }

    /// Keeps a file's bytes, or a folder's entries as lines of identity and name.
    pub fn keep_synced(copies: &Path, path: &Path) -> io::Result<()> {
        let copy = copies.join(identity(path)?);
        let draft = copy.with_extension(format!("{:?}", std::thread::current().id()));
        fs::create_dir_all(copies)?;
        if path.is_dir() {
            let line = |entry: fs::DirEntry| {
                Some(format!("{} {}\n", identity(&entry.path()).ok()?, entry.file_name().display()))
            };
            fs::write(&draft, fs::read_dir(path)?.flatten().filter_map(line).collect::<String>())?;
        } else {
            fs::copy(path, &draft)?;
        }
        fs::rename(draft, copy)
    }
}
