//! What a server has executed, in its own terms, and as a position.
//!
//! A position is `gtid:COUNT:SET`. Sets are not ordered as text, but the count of their transactions is.
//! A transaction's changes lie at `gtid:COUNT+SET`, with the count after it and the set before it, from
//! which it can be read again.

use super::Flavour;
use super::connection::Connection;
use super::error::MyResult;
use std::collections::BTreeMap;
use std::fmt::{self, Write};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::position::Position;

/// A server's UUID, and a tag or nothing.
type Writer = (String, String);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Gtid {
    Mysql { writer: Writer, number: u64 },
    Mariadb { domain: u64, server: u64, sequence: u64 },
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Executed {
    /// MySQL's inclusive ranges, ascending and with gaps between.
    ranges: BTreeMap<Writer, Vec<(u64, u64)>>,
    /// MariaDB's last server and sequence number in each domain.
    domains: BTreeMap<u64, (u64, u64)>,
}

pub(super) fn uuid(bytes: &[u8]) -> String {
    let mut text = hex::encode(bytes);
    [8, 13, 18, 23].into_iter().filter(|_| bytes.len() == 16).for_each(|at| text.insert(at, '-'));
    text
}

fn insert(ranges: &mut Vec<(u64, u64)>, (first, last): (u64, u64)) {
    let start = ranges.partition_point(|(_, end)| end.saturating_add(1) < first);
    let end = ranges.partition_point(|(start, _)| *start <= last.saturating_add(1)).max(start);
    let merged = ranges[start..end].iter().fold((first, last), |all, one| (all.0.min(one.0), all.1.max(one.1)));
    ranges.splice(start..end, [merged]);
}

impl Executed {
    /// Reads either server's form, or a position.
    pub fn parse(text: &str) -> Result<Self, Fault> {
        let set = if text.starts_with("gtid:") { text.get(26..) } else { Some(text) };
        let read = |set: &str| {
            let mut executed = Self::default();
            for item in set.split(',').map(str::trim).filter(|item| !item.is_empty()) {
                let Some((uuid, parts)) = item.split_once(':') else {
                    let [domain, server, sequence] =
                        item.split('-').map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>()?[..]
                    else {
                        return None;
                    };
                    executed.domains.insert(domain, (server, sequence));
                    continue;
                };
                let mut writer = (uuid.to_lowercase(), String::new());
                for part in parts.split(':') {
                    let (first, last) = part.split_once('-').unwrap_or((part, part));
                    match first.parse().ok().zip(last.parse().ok()).filter(|(first, last)| first <= last) {
                        Some(range) => insert(executed.ranges.entry(writer.clone()).or_default(), range),
                        None => writer.1 = part.into(),
                    }
                }
            }
            Some(executed)
        };
        set.and_then(read).ok_or_else(|| Fault::broken_history(format!("{text} is not a position in a binlog")))
    }

    pub fn now(connection: &mut Connection) -> MyResult<Self> {
        let variable = if connection.flavour == Flavour::Mysql { "gtid_executed" } else { "gtid_binlog_pos" };
        let [set] = connection.row(&format!("SELECT @@global.{variable}"))?;
        Ok(Self::parse(&set)?)
    }

    /// What came before the oldest binlog that the server still has.
    pub fn purged(connection: &mut Connection) -> MyResult<Self> {
        let [set] = match connection.flavour {
            Flavour::Mysql => connection.row("SELECT @@global.gtid_purged")?,
            Flavour::Mariadb => {
                let oldest = connection.column("SHOW BINARY LOGS")?.into_iter().next().unwrap_or_default();
                connection.row(&format!("SELECT binlog_gtid_pos({}, 4)", super::literal::text(&oldest)))?
            }
        };
        Ok(Self::parse(&set)?)
    }

    pub fn count(&self) -> u64 {
        let ranges = self.ranges.values().flatten().map(|(first, last)| (last - first).saturating_add(1));
        ranges.chain(self.domains.values().map(|(_, sequence)| *sequence)).fold(0, u64::saturating_add)
    }

    pub fn add(&mut self, gtid: &Gtid) -> Result<(), Fault> {
        let before = self.count();
        match gtid {
            Gtid::Mysql { writer, number } => match self.ranges.get_mut(writer) {
                Some(ranges) => insert(ranges, (*number, *number)),
                None => drop(self.ranges.insert(writer.clone(), vec![(*number, *number)])),
            },
            Gtid::Mariadb { domain, server, sequence } => drop(self.domains.insert(*domain, (*server, *sequence))),
        }
        let backwards = || {
            Fault::broken_history(format!(
                "the binlog's GTIDs repeat or go backwards, at {self}; on MariaDB, gtid_strict_mode prevents that"
            ))
        };
        if self.count() > before { Ok(()) } else { Err(backwards()) }
    }

    pub fn position(&self) -> Position {
        Position::new(format!("gtid:{:020}:{self}", self.count()))
    }

    /// Where the changes of the transaction that led here from the boundary `before` lie.
    pub fn changes_after(&self, before: &Position) -> String {
        format!("gtid:{:020}+{}", self.count(), before.as_str().get(26..).unwrap_or_default())
    }

    /// After this boundary, and before anything else.
    pub fn just_after(&self) -> Position {
        Position::new(format!("gtid:{:020}", self.count() + 1))
    }

    /// As MySQL's dump command takes it. Only a server that has tags understands the form that has them.
    pub fn encode(&self) -> Vec<u8> {
        let (has_tags, count) = (self.ranges.keys().any(|(_, tag)| !tag.is_empty()), self.ranges.len() as u64);
        let mut bytes = if has_tags { 1 << 56 | count << 8 | 1 } else { count }.to_le_bytes().to_vec();
        for ((uuid, tag), ranges) in &self.ranges {
            bytes.extend(hex::decode(uuid.replace('-', "")).unwrap_or_default());
            bytes.extend(has_tags.then_some((tag.len() as u8) << 1).into_iter().chain(tag.bytes()));
            let bounds = ranges.iter().flat_map(|(first, last)| [*first, last.saturating_add(1)]);
            bytes.extend([ranges.len() as u64].into_iter().chain(bounds).flat_map(u64::to_le_bytes));
        }
        bytes
    }
}

impl fmt::Display for Executed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut comma = "";
        for ((uuid, tag), ranges) in &self.ranges {
            write!(f, "{}{uuid}", std::mem::replace(&mut comma, ","))?;
            if !tag.is_empty() {
                f.write_char(':').and_then(|()| f.write_str(tag))?;
            }
            ranges.iter().try_for_each(|(first, last)| write!(f, ":{first}-{last}"))?;
        }
        self.domains.iter().try_for_each(|(domain, (server, sequence))| {
            write!(f, "{}{domain}-{server}-{sequence}", std::mem::replace(&mut comma, ","))
        })
    }
}
