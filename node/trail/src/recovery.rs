//! What is made of a trail's folder after any kind of stop.
//!
//! | Found | Meaning | Done |
//! |---|---|---|
//! | no manifest | being made or removed | removed |
//! | a damaged manifest | its span is unknown | removed; a reader that needs it finds a gap |
//! | sealed | whole | kept, unopened |
//! | unsealed | the open segment | sealed at its last whole batch, or removed if it has none |

use crate::manifest::Manifest;
use crate::segment::{self, Segment};
use crate::{Checkpoints, TrailError};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[derive(Default)]
pub(crate) struct Recovered {
    pub sealed: BTreeMap<u64, Manifest>,
    pub last: Option<(u64, Manifest)>,
    pub checkpoints: Option<Checkpoints>,
    /// To be removed once a new open segment stands in for them.
    pub spent: Vec<PathBuf>,
}

pub(crate) fn recover(trail: &Path) -> Result<Recovered, TrailError> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir(trail).map_err(TrailError::io(trail))? {
        let name = entry.map_err(TrailError::io(trail))?.file_name();
        numbers.extend(name.to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    numbers.sort_unstable();

    let mut recovered = Recovered::default();
    for number in numbers {
        let folder = segment::folder_of(trail, number);
        let manifest = Manifest::read(&folder).or_else(|error| match error {
            TrailError::Damaged { .. } => {
                tracing::warn!("dropping a trail segment: {error}");
                Ok(None)
            }
            _ => Err(error),
        })?;
        let Some(mut manifest) = manifest else {
            segment::remove(&folder)?;
            continue;
        };
        if manifest.sealed_at.is_none() {
            match salvage(&folder, manifest.clone(), &mut recovered.checkpoints) {
                Ok(salvaged) => manifest = salvaged,
                Err(error) => tracing::warn!("the open trail segment is lost, and will be fetched again: {error}"),
            }
        }
        match manifest.sealed_at {
            Some(_) => drop(recovered.sealed.insert(number, manifest.clone())),
            None => recovered.spent.push(folder),
        }
        recovered.last = Some((number, manifest));
    }
    Ok(recovered)
}

fn salvage(
    folder: &Path,
    mut manifest: Manifest,
    checkpoints: &mut Option<Checkpoints>,
) -> Result<Manifest, TrailError> {
    let segment = Segment::open(folder.into())?;
    *checkpoints = segment.checkpoints().or(checkpoints.take());
    while segment.get(manifest.end.next).is_ok_and(|batch| manifest.end.accept(batch.header()).is_ok()) {}
    if manifest.end != manifest.start {
        segment.sync_all()?;
        manifest.sealed_at = Some(SystemTime::now());
        manifest.disk_bytes = segment.disk_bytes();
        manifest.write(folder)?;
    }
    Ok(manifest)
}
