//! What nodes and commands say to each other.
//!
//! A connection opens with a [`Hello`] each way on its first stream. Every later stream starts with one
//! [`Request`], and each reply on it is a `Result<_, Fault>`. A frame is a big-endian `u32` length and a
//! bincode message; a batch or a chunk follows the message that announces it, as a frame of its own.

use crate::chunk::Form;
use crate::custody::Standing;
use crate::fault::Fault;
use crate::parked::{Lot, Until, Upcoming};
use crate::peers::{Conflicts, Positions};
use crate::position::{Checkpoint, Position};
use crate::schema::{Definition, Table, TableName};
use crate::status::{ActorId, NodeStatus};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The first message each way. Its layout is the same in every version.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub oldest_version: u16,
    pub newest_version: u16,
    /// New with each process, so that connections to its predecessor can be closed at once.
    pub incarnation: u64,
}

impl Hello {
    pub fn new(incarnation: u64) -> Self {
        Self { oldest_version: 1, newest_version: 1, incarnation }
    }

    /// The newest version that both ends speak.
    pub fn negotiate(&self, theirs: &Hello) -> Result<u16, Fault> {
        let version = self.newest_version.min(theirs.newest_version);
        if version >= self.oldest_version.max(theirs.oldest_version) {
            return Ok(version);
        }
        let range = |hello: &Hello| format!("{} to {}", hello.oldest_version, hello.newest_version);
        Err(Fault::transient("the two ends share no link version")
            .cause(format!("this end speaks {}, and the other {}", range(self), range(theirs)))
            .remedy("upgrade the older Trailgate"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RouteId {
    pub flow: String,
    pub from: String,
    pub to: String,
}

impl RouteId {
    pub fn touches(&self, database: &str) -> bool {
        self.from == database || self.to == database
    }

    /// Names the route in stored data and in folder names. No name of a flow or database holds a dot.
    pub fn key(&self) -> String {
        format!("{}.{}.{}", self.flow, self.from, self.to)
    }
}

impl fmt::Display for RouteId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "flow {}, {} to {}", self.flow, self.from, self.to)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// From a route's target node to its source node. `terms` are the flow's tables and rules as the
    /// asking node reads them, since the two must agree.
    Route { route: RouteId, terms: String, request: RouteRequest },
    /// From an operator. The reply is an [`Outcome`].
    Command(Command),
    /// From an operator, for a node that has a link to this one. Three frames are passed on: that node's
    /// challenge, the operator's [`SignedCommand`], and the [`Outcome`].
    Relay { node: String },
    /// From the node that passes on a [`Request::Relay`].
    Relayed,
}

/// Proves that a relayed command is an operator's, and not the relaying node's own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedCommand {
    pub command: Command,
    pub certificate: Vec<u8>,
    /// Over the node's name, its challenge and the command.
    pub signature: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RouteRequest {
    /// The replies are [`Feed`]s, and acknowledgements flow the other way.
    Follow { standing: Standing, applied: Position },
    /// The reply is a [`Catalog`].
    Catalog { start: Start },
    /// The reply is a [`SnapshotHandle`], which is good for as long as this stream is open.
    Snapshot,
    /// The replies are [`Feed`]s, each announcing a chunk of rows.
    Copy { snapshot: u64, table: Box<Table>, form: Form },
    /// Between peers. The reply is a [`PeerStanding`].
    Standing { with_now: bool },
    /// From a group's seed, for tables that it lacks: share these. The reply is empty.
    Share { tables: Vec<TableName> },
    /// Between peers. The replies are [`Feed`]s, each announcing a batch that the source's node has
    /// collected from the peer `lost`, and that a trail at `standing` lacks.
    Relay { lost: String, standing: Standing },
}

/// Where a route is to start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    /// It has a checkpoint already.
    Known,
    /// At the trail's end, since a load will cover all before.
    Head,
    /// Where the trail has been kept from for it, since the source's node first ran it.
    Kept,
}

/// Where one peer is in its group.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerStanding {
    /// Its residue class of generated ids, once it has one.
    pub number: Option<u8>,
    /// It is not waiting to be loaded.
    pub is_seeded: bool,
    /// The peers that the group began with, if this one began it.
    pub founders: Vec<String>,
    /// Those that it shares.
    pub tables: Vec<TableName>,
    /// How far it has applied each other peer's changes.
    pub applied: Positions,
    /// Past all that it had written when `applied` was read.
    pub now: Option<Checkpoint>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Feed {
    /// The request is accepted.
    Start,
    /// The next frame is data.
    Data,
    /// There is no more, and nothing was left out.
    End,
}

/// The tables of one route.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    /// Lets the target see whether it is the source itself.
    pub source_identity: String,
    /// Where a fresh route starts. The source's trail is kept from here.
    pub start: Checkpoint,
    pub tables: Vec<Definition>,
    /// Between peers: the version table of each of `tables`.
    pub versions: Vec<Table>,
    /// Between peers: the flow's other tables, which only the seed can have shared.
    pub unshared: Vec<TableName>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotHandle {
    pub id: u64,
    /// The snapshot holds exactly the changes up to here.
    pub position: Position,
    /// Between peers: for each table, how far the snapshot holds the other peers' changes.
    pub applied: Vec<(TableName, Positions)>,
    /// Between peers: the highest time of a tombstone that was purged.
    pub floor: i64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    Status,
    Start(Vec<ActorId>),
    Stop(Vec<ActorId>),
    /// Asks for a position past everything that this source has committed so far.
    Now {
        database: String,
    },
    /// On a source's node: start a new history if the old one is broken.
    MendCapture {
        database: String,
    },
    /// On a target's node: copy these tables again, or all of them if none is named.
    Resync {
        routes: Vec<RouteId>,
        tables: Vec<String>,
    },
    /// On a peer's node: give up what the route's source has written so far to these tables, or to all.
    PassOver {
        route: RouteId,
        tables: Vec<String>,
    },
    /// On a peer's node: the newest conflicts on record.
    Conflicts {
        flow: String,
        database: String,
        limit: u32,
    },
    /// On a target's node: stop collecting from the route's lost source, and fetch what that sent to the
    /// peers `via`. The reply is [`Outcome::Collected`], unless the target awaits a load.
    CatchUp {
        route: RouteId,
        via: Vec<String>,
    },
    /// Give up every route from or to this database, for good.
    Retire {
        database: String,
    },
    /// On a target's node: start the route, and apply all before this point with no delay. `None` lifts the point.
    StartUntil {
        route: RouteId,
        until: Option<Until>,
    },
    /// On a target's node. The reply to each of these three is what is parked afterwards.
    Parked {
        route: RouteId,
        limit: u32,
    },
    Retry {
        route: RouteId,
    },
    /// With no ids, every change.
    Discard {
        route: RouteId,
        ids: Vec<i64>,
    },
    /// On a target's node: show the next transaction, and pass over it if it is at `confirmed`.
    Skip {
        route: RouteId,
        confirmed: Option<Position>,
    },
    /// Stop every actor, and remove all that Trailgate keeps in this node's databases and trails.
    Teardown,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Done,
    Status(NodeStatus),
    Now(Checkpoint),
    Conflicts(Conflicts),
    Parked(Lot),
    Upcoming(Upcoming),
    /// Where a collected trail ends, and the furthest that a load of one of its tables has gone.
    Collected([Position; 2]),
}
