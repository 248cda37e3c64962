//! What a disk can do to a trail. The node must be down.

use anyhow::{Result, bail};
use std::fs;
use std::path::{Path, PathBuf};
use trailgate_trail::failpoint::hooks;

fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

/// Takes all that is under `path` to be on the disk, as after a reboot.
pub fn settle(path: &Path, copies: &Path) -> Result<()> {
    if path.is_dir() {
        entries(path)?.iter().try_for_each(|entry| settle(entry, copies))?;
    }
    Ok(hooks::keep_synced(copies, path)?)
}

/// Puts every file and folder back as it was when last synced. What never was is empty, or gone.
pub fn cut_power(trail: &Path, copies: &Path) -> Result<()> {
    fn rebuild(path: &Path, identity: &str, copies: &Path) -> Result<()> {
        let synced = fs::read(copies.join(identity)).unwrap_or_default();
        if identity.starts_with('f') {
            return Ok(fs::write(path, synced)?);
        }
        fs::create_dir(path)?;
        let listing = String::from_utf8(synced)?;
        listing
            .lines()
            .filter_map(|line| line.split_once(' '))
            .try_for_each(|(identity, name)| rebuild(&path.join(name), identity, copies))
    }
    let identity = hooks::identity(trail)?;
    fs::remove_dir_all(trail)?;
    rebuild(trail, &identity, copies)?;
    fs::remove_dir_all(copies)?;
    settle(trail, copies)
}

/// Flips a bit in the last batch of the newest sealed segment that has one.
pub fn flip_byte(trail: &Path, random: &mut fastrand::Rng) -> Result<()> {
    const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
    for file in entries(trail)?
        .iter()
        .rev()
        .filter(|segment| trailgate_trail::is_sealed(segment))
        .map(|segment| segment.join("db"))
    {
        let mut bytes = fs::read(&file)?;
        if let Some(payload) = bytes.windows(4).rposition(|window| window == ZSTD_MAGIC) {
            bytes[payload + random.usize(..10)] ^= 1 << random.u8(..8);
            return Ok(fs::write(file, bytes)?);
        }
    }
    bail!("the trail has no sealed batch to damage")
}

pub fn ruin_open_segment(trail: &Path, random: &mut fastrand::Rng) -> Result<()> {
    let Some(segment) = entries(trail)?.pop().filter(|last| !trailgate_trail::is_sealed(last)) else { return Ok(()) };
    let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(4096).collect();
    Ok(fs::write(segment.join(["db", "conf"][random.usize(..2)]), noise)?)
}
