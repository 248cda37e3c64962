//! A node's data folder: one process at a time, one cluster, private to its owner.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::RouteId;
use trailgate_protocol::parked::Until;
use trailgate_protocol::status::ActorId;

const FORMAT_VERSION: u16 = 1;
const RECORD: &str = "node.json";
const LOCK: &str = "lock";
const TRAILS: &str = "trails";

#[derive(Serialize, Deserialize)]
struct Record {
    format: u16,
    cluster: String,
    node: String,
    stopped: BTreeSet<ActorId>,
    #[serde(default)]
    retired: BTreeSet<String>,
    /// By route.
    #[serde(default)]
    until: BTreeMap<String, Until>,
}

pub struct DataDir {
    folder: PathBuf,
    cluster: String,
    node: String,
    _lock: File,
}

fn unusable(folder: &Path) -> impl Fn(io::Error) -> Fault {
    move |error| {
        Fault::definite(format!("the data folder {} cannot be used", folder.display()))
            .cause(error)
            .remedy("check its permissions and free space, or set the node's `data_dir`")
    }
}

impl DataDir {
    pub fn open(folder: &Path, cluster: &str, node: &str) -> Result<Self, Fault> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder.join(TRAILS)).map_err(unusable(folder))?;
        let lock = File::create(folder.join(LOCK)).map_err(unusable(folder))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => {
                Fault::definite(format!("another process is using the data folder {}", folder.display()))
                    .remedy("stop it, or give each node a `data_dir` of its own")
            }
            TryLockError::Error(error) => unusable(folder)(error),
        })?;
        let data_dir = Self { folder: folder.into(), cluster: cluster.into(), node: node.into(), _lock: lock };
        match data_dir.record()? {
            None => data_dir.save(|_| {})?,
            Some(record) if record.cluster != cluster => {
                // Going on would set everything up a second time, and leave the first slot to fill the source's disk.
                return Err(Fault::definite(format!(
                    "the data folder {} belongs to another cluster",
                    folder.display()
                ))
                .cause(format!("it has the id {}, and this cluster has {cluster}", record.cluster))
                .remedy(format!(
                    "if the certificates were made anew, put id = \"{}\" at the top of the cluster file",
                    record.cluster
                )));
            }
            Some(record) if record.node != node => {
                let what = format!("the data folder {} belongs to node {}", folder.display(), record.node);
                return Err(Fault::definite(what).remedy("give each node a `data_dir` of its own"));
            }
            Some(_) => {}
        }
        Ok(data_dir)
    }

    fn record(&self) -> Result<Option<Record>, Fault> {
        let path = self.folder.join(RECORD);
        let bytes = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            outcome => outcome.map_err(unusable(&self.folder))?,
        };
        let record = serde_json::from_slice::<Record>(&bytes).ok().filter(|record| record.format == FORMAT_VERSION);
        let unreadable = || Fault::definite(format!("{} is damaged, or from a newer release", path.display()));
        record.map(Some).ok_or_else(|| {
            unreadable()
                .remedy("upgrade Trailgate, or delete the file: it says only which actors are stopped, are to stop, or are retired")
        })
    }

    pub fn trail(&self, name: &str) -> PathBuf {
        self.folder.join(TRAILS).join(name)
    }

    pub fn stopped_actors(&self) -> Result<BTreeSet<ActorId>, Fault> {
        Ok(self.record()?.map(|record| record.stopped).unwrap_or_default())
    }

    pub fn save_stopped_actors(&self, stopped: &BTreeSet<ActorId>) -> Result<(), Fault> {
        self.save(|record| record.stopped.clone_from(stopped))
    }

    pub fn retired(&self) -> Result<BTreeSet<String>, Fault> {
        Ok(self.record()?.map(|record| record.retired).unwrap_or_default())
    }

    pub fn save_retired(&self, retired: &BTreeSet<String>) -> Result<(), Fault> {
        self.save(|record| record.retired.clone_from(retired))
    }

    pub fn until(&self, route: &RouteId) -> Result<Option<Until>, Fault> {
        Ok(self.record()?.and_then(|mut record| record.until.remove(&route.key())))
    }

    pub fn save_until(&self, route: &RouteId, until: Option<Until>) -> Result<(), Fault> {
        self.save(|record| {
            record.until.remove(&route.key());
            record.until.extend(until.map(|until| (route.key(), until)));
        })
    }

    fn save(&self, change: impl FnOnce(&mut Record)) -> Result<(), Fault> {
        let (cluster, node, (stopped, retired, until)) = (self.cluster.clone(), self.node.clone(), Default::default());
        let mut record =
            self.record()?.unwrap_or(Record { format: FORMAT_VERSION, cluster, node, stopped, retired, until });
        change(&mut record);
        let save = || {
            let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
            draft.write_all(&serde_json::to_vec_pretty(&record)?)?;
            draft.as_file().sync_all()?;
            draft.persist(self.folder.join(RECORD))?;
            File::open(&self.folder)?.sync_all()
        };
        save().map_err(unusable(&self.folder))
    }

    /// Removes what Trailgate put here, and the folder if that was all.
    pub fn remove(self) -> Result<(), Fault> {
        fs::remove_dir_all(self.folder.join(TRAILS))
            .and_then(|()| [RECORD, LOCK].iter().try_for_each(|name| fs::remove_file(self.folder.join(name))))
            .map_err(unusable(&self.folder))?;
        match fs::remove_dir(&self.folder) {
            Err(error) if error.kind() != ErrorKind::DirectoryNotEmpty => Err(unusable(&self.folder)(error)),
            _ => Ok(()),
        }
    }
}
