use crate::{Trail, TrailError};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use trailgate_protocol::batch::{Batch, BatchId};
use trailgate_protocol::custody::Standing;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::position::{Checkpoint, History, Position};
use trailgate_protocol::record::{Action, Path as ChangePath};
use trailgate_protocol::row::{Cell, put_row};
use trailgate_protocol::schema::{Column, Kind, Table, TableName};

fn position(n: u64) -> Position {
    Position::new(format!("{n:08}"))
}

fn checkpoint(n: u64) -> Checkpoint {
    Checkpoint { history: History("h".into()), bookmark: position(n).into() }
}

fn started(folder: &Path) -> Arc<Trail> {
    let trail = Trail::open(folder).unwrap();
    trail.reset(Some(checkpoint(0))).unwrap();
    trail
}

/// Appends the transaction that ends at `n`, with a 40 KB row in each of `parts` batches and then its commit.
fn append(trail: &Arc<Trail>, n: u64, parts: usize) -> Vec<Batch> {
    let writer = trail.writer();
    let first = BatchId { epoch: n, sequence: writer.next_index().unwrap() };
    let mut cutter = Cutter::new(trail.standing().unwrap().reached, first, if parts == 0 { 1 << 20 } else { 1000 });
    let name = TableName { schema: "s".into(), name: "t".into(), in_default_schema: true };
    let columns = vec![Column { name: "c".into(), kind: Kind::Bytes, native_type: "blob".into() }];
    let table = cutter.describe(Table { columns, ..Table::named(name) });
    cutter.at(position(n).as_str(), 0, ChangePath::default()).unwrap();
    let mut random = fastrand::Rng::with_seed(n);
    for _ in 0..parts.max(1) {
        let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(40_000).collect();
        let put = |out: &mut Vec<u8>| {
            Cell::Bytes(&noise).put(out);
            Ok(())
        };
        cutter.row(table, Action::Insert, |out| put_row(out, put)).unwrap();
    }
    cutter.commit(position(n).as_str()).unwrap();
    cutter.cut_whole().unwrap();
    let batches = cutter.take_ready();
    batches.iter().for_each(|batch| writer.append(batch.clone()).unwrap());
    batches
}

fn ends_after(trail: &Arc<Trail>, n: u64) -> Result<Vec<u64>, TrailError> {
    let mut reader = trail.reader(&Standing::at(checkpoint(n)))?;
    let mut ends = Vec::new();
    while let Some(batch) = reader.read()? {
        ends.extend(batch.header().end.as_ref().map(|end| end.position.as_str().parse::<u64>().unwrap()));
    }
    Ok(ends)
}

fn segments(folder: &Path) -> Vec<PathBuf> {
    let mut all: Vec<_> = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    all.sort();
    all
}

/// Transactions 1 to 6, two to a segment, with the last two in the open one.
fn three_segments(folder: &Path) -> Arc<Trail> {
    let trail = started(folder);
    for n in 1..=6 {
        append(&trail, n, 0);
        if n == 2 || n == 4 {
            trail.seal_if_older(Duration::ZERO).unwrap();
        }
    }
    trail.writer().sync().unwrap();
    trail
}

#[test]
fn reads_from_any_position_after_reopening() {
    let folder = tempfile::tempdir().unwrap();
    let trail = three_segments(folder.path());
    assert_eq!(trail.sealed(), Some(position(4)));
    drop(trail);
    let trail = Trail::open(folder.path()).unwrap();
    for n in 0..=7 {
        assert_eq!(ends_after(&trail, n).unwrap(), (n + 1..=6).collect::<Vec<_>>());
    }
}

#[test]
fn purges_only_what_is_applied_and_old_enough() {
    let folder = tempfile::tempdir().unwrap();
    let trail = three_segments(folder.path());
    trail.purge(&position(4), Duration::from_secs(3600)).unwrap();
    assert_eq!(segments(folder.path()).len(), 3);
    trail.purge(&position(3), Duration::ZERO).unwrap();
    assert_eq!(segments(folder.path()).len(), 2);
    assert_eq!(ends_after(&trail, 2).unwrap(), [3, 4, 5, 6]);
    assert!(matches!(ends_after(&trail, 1), Err(TrailError::Gone(_))));
}

#[test]
fn a_fully_purged_trail_remembers_its_end_and_its_checkpoints() {
    let folder = tempfile::tempdir().unwrap();
    let trail = three_segments(folder.path());
    trail.set_checkpoint("route", Some(position(6)));
    trail.seal_if_older(Duration::ZERO).unwrap();
    trail.purge(&position(6), Duration::ZERO).unwrap();
    drop(trail);
    let trail = Trail::open(folder.path()).unwrap();
    assert_eq!(trail.standing().unwrap().reached.position(), &position(6));
    assert_eq!(trail.checkpoints()["route"], Some(position(6)));
    assert_eq!(segments(folder.path()).len(), 1);
}

#[test]
fn a_transaction_that_spans_segments_is_kept_whole_and_resumed_inside() {
    let folder = tempfile::tempdir().unwrap();
    let trail = started(folder.path());
    append(&trail, 1, 0);
    let parts = append(&trail, 2, 500);
    assert!(segments(folder.path()).len() > 1);
    assert!(segments(folder.path()).iter().all(|segment| segments(&segment.join("blobs")).is_empty()));
    trail.purge(&position(1), Duration::ZERO).unwrap();

    let first_part = |standing: &Standing| trail.reader(standing).unwrap().read().unwrap().unwrap().header().part;
    let mut standing = Standing::at(checkpoint(1));
    assert_eq!(first_part(&standing), 0);
    parts[..7].iter().for_each(|part| standing.accept(part.header()).unwrap());
    assert_eq!(first_part(&standing), 7);
    standing.last.as_mut().unwrap().0.epoch += 1;
    assert_eq!(first_part(&standing), 0, "parts cut in another epoch cannot be continued");
}

#[test]
fn a_torn_open_segment_is_cut_back_to_a_whole_batch() {
    for kept_bytes in [0, 10, 30_000, 60_000] {
        let folder = tempfile::tempdir().unwrap();
        drop(three_segments(folder.path()));
        let file = segments(folder.path())[2].join("db");
        std::fs::File::options().write(true).open(file).unwrap().set_len(kept_bytes).unwrap();
        let trail = Trail::open(folder.path()).unwrap();
        let ends = ends_after(&trail, 0).unwrap();
        assert!(ends == [1, 2, 3, 4] || ends == [1, 2, 3, 4, 5], "{ends:?}");
        append(&trail, 9, 0);
        assert_eq!(ends_after(&trail, 5).unwrap(), [9]);
    }
}

#[test]
fn a_flipped_byte_in_a_sealed_segment_is_reported_with_its_place() {
    let folder = tempfile::tempdir().unwrap();
    drop(three_segments(folder.path()));
    let segment = &segments(folder.path())[1];
    let mut bytes = std::fs::read(segment.join("db")).unwrap();
    bytes[50_000] ^= 1;
    std::fs::write(segment.join("db"), bytes).unwrap();
    match ends_after(&Trail::open(folder.path()).unwrap(), 0) {
        Err(TrailError::Damaged { path, .. }) => assert_eq!(&path, segment),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_deleted_segment_is_a_gap() {
    let folder = tempfile::tempdir().unwrap();
    drop(three_segments(folder.path()));
    std::fs::remove_dir_all(&segments(folder.path())[1]).unwrap();
    let trail = Trail::open(folder.path()).unwrap();
    assert!(matches!(ends_after(&trail, 0), Err(TrailError::Gone(_))));
    assert_eq!(ends_after(&trail, 4).unwrap(), [5, 6]);
}

#[test]
fn a_reset_ends_readers_and_writers() {
    let folder = tempfile::tempdir().unwrap();
    let trail = three_segments(folder.path());
    let (writer, mut reader) = (trail.writer(), trail.reader(&Standing::at(checkpoint(0))).unwrap());
    trail.reset(Some(checkpoint(3))).unwrap();
    assert!(matches!(reader.read(), Err(TrailError::Rewound)));
    assert!(matches!(writer.sync(), Err(TrailError::Rewound)));
}

#[test]
fn a_damaged_manifest_is_never_believed() {
    let folder = tempfile::tempdir().unwrap();
    drop(three_segments(folder.path()));
    let segment = &segments(folder.path())[1];
    let whole = std::fs::read(segment.join("manifest")).unwrap();
    for at in 0..whole.len() {
        let mut flipped = whole.clone();
        flipped[at] ^= 1 << (at % 8);
        for damaged in [&flipped, &whole[..at]] {
            std::fs::write(segment.join("manifest"), damaged).unwrap();
            assert!(matches!(crate::manifest::Manifest::read(segment), Err(TrailError::Damaged { .. })));
        }
    }
    assert!(matches!(ends_after(&Trail::open(folder.path()).unwrap(), 0), Err(TrailError::Gone(_))));
}
