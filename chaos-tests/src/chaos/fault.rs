//! What can go wrong, and when.

use crate::cluster::{EAST, WEST};
use crate::database::Engine;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Load,
    Stream,
    /// The target's node has just come back to a backlog.
    CatchUp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Source,
    Target,
}

impl Side {
    pub fn node(self) -> &'static str {
        [EAST, WEST][self as usize]
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Loss,
    Delay,
    Duplication,
    Reordering,
    /// Nothing reaches this side.
    OneWay(Side),
    Partition,
    Flapping,
    NewAddress,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Kill(Side),
    Pause(Side),
    Panic(Side, &'static str),
    /// The process ends at this failpoint, and the power goes with it.
    CrashAt(Side, &'static str),
    PowerLoss(Side),
    Link(Link),
    DatabaseCrash(Side),
    DatabaseRestart(Side),
    HalfOpen(Side),
    LostCommitReply,
    /// An application on the target takes locks in the other order.
    Deadlock,
    SecondApplier,
    FullDisk(Side),
    FlippedByte(Side),
    RuinedOpenSegment(Side),
    DeletedDataFolder(Side),
    SecondProcess(Side),
    /// The slot is dropped, the binlog purged, or the change table emptied.
    LogLost,
    SlotMadeAgain,
    Restored(Side),
}

/// What the promises allow once a fault is healed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Heals,
    /// It may have destroyed the only copy of some changes. If it did, the route must say so.
    MayStop,
    Stops,
}

const SOURCE_POINTS: [&str; 4] =
    ["capture.after_store", "capture.before_release", "pump.after_send", "pump.after_acknowledgement"];
const TARGET_POINTS: [&str; 7] = [
    "collector.before_sync",
    "collector.after_sync",
    "collector.after_acknowledgement",
    "applier.before_commit",
    "applier.after_commit",
    "load.before_commit",
    "load.after_commit",
];
const TRAIL_POINTS: [&str; 4] =
    ["trail.before_seal_sync", "trail.after_seal_sync", "trail.after_seal", "trail.after_purge"];

impl Fault {
    fn all() -> Vec<Fault> {
        use {self::Link::*, Fault::*, Side::*};
        let mut faults = vec![LostCommitReply, Deadlock, SecondApplier, LogLost, SlotMadeAgain];
        faults.extend(
            [Loss, Delay, Duplication, Reordering, OneWay(Source), OneWay(Target), Partition, Flapping, NewAddress]
                .map(Link),
        );
        faults.extend(["capture.after_store", "pump.after_send"].map(|point| Panic(Source, point)));
        faults.extend(
            ["collector.before_sync", "applier.before_commit", "load.before_commit"].map(|point| Panic(Target, point)),
        );
        faults.extend(SOURCE_POINTS.map(|point| CrashAt(Source, point)));
        faults.extend(TARGET_POINTS.map(|point| CrashAt(Target, point)));
        for side in [Source, Target] {
            let kinds = [Kill, Pause, PowerLoss, DatabaseCrash, DatabaseRestart, HalfOpen, FullDisk, FlippedByte];
            faults.extend(
                kinds
                    .into_iter()
                    .chain([RuinedOpenSegment, DeletedDataFolder, SecondProcess, Restored])
                    .map(|kind| kind(side)),
            );
            faults.extend(TRAIL_POINTS.map(|point| CrashAt(side, point)));
            faults.push(Panic(side, "manager.report"));
        }
        faults
    }

    fn can_happen(self, engines: [Engine; 2], phase: Phase) -> bool {
        let has_server = |side: Side| engines[side as usize] != Engine::Sqlite;
        match self {
            Fault::DatabaseCrash(side) | Fault::DatabaseRestart(side) | Fault::HalfOpen(side) => has_server(side),
            Fault::LostCommitReply => has_server(Side::Target),
            Fault::SlotMadeAgain => engines[0] == Engine::Postgres,
            Fault::Panic(_, point) | Fault::CrashAt(_, point) => !point.starts_with("load.") || phase == Phase::Load,
            _ => true,
        }
    }

    pub fn every_round(engines: [Engine; 2]) -> Vec<(Fault, Phase)> {
        let rounds = Self::all()
            .into_iter()
            .flat_map(|fault| [Phase::Load, Phase::Stream, Phase::CatchUp].map(|phase| (fault, phase)));
        rounds.filter(|(fault, phase)| fault.can_happen(engines, *phase)).collect()
    }

    pub fn ending(self, phase: Phase) -> Ending {
        match self {
            Fault::LogLost | Fault::SlotMadeAgain => Ending::Stops,
            Fault::FlippedByte(Side::Source) if phase != Phase::Load => Ending::Stops,
            // Only while streaming is the target sure to have changes that the backup lacks.
            Fault::Restored(Side::Source) if phase == Phase::Stream => Ending::Stops,
            Fault::Restored(_) | Fault::FlippedByte(Side::Source) | Fault::DeletedDataFolder(Side::Source) => {
                Ending::MayStop
            }
            _ => Ending::Heals,
        }
    }
}
