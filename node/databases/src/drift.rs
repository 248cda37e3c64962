//! Notices schema changes, by comparing a source's tables with the record that capture keeps of them.
//!
//! The record is in the source, and moves in the same transaction as the notices that go into its log.
//! So a change made while no node was running is still found, and is reported exactly once.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Table, TableName};

const FORMAT_VERSION: u16 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Capturing {
    Yes,
    /// It was captured once, and no flow wants it now.
    LeftOut,
    Refused,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    format: u16,
    pub table: Table,
    pub capturing: Capturing,
    /// Facts that must not change, each under the words that say it has.
    pub marks: BTreeMap<String, String>,
    /// The table's files and its columns' catalogue rows. Either may change alone, but together they
    /// may mean that values were rewritten without being logged.
    pub rewrite_signs: [String; 2],
}

impl Entry {
    pub fn new(table: Table, capturing: Capturing) -> Self {
        Self { format: FORMAT_VERSION, table, capturing, marks: BTreeMap::new(), rewrite_signs: Default::default() }
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub fn from_json(json: &str) -> Result<Self, Fault> {
        let entry = serde_json::from_str::<Self>(json).ok().filter(|entry| entry.format == FORMAT_VERSION);
        entry.ok_or_else(crate::ledger::unreadable_record)
    }

    fn how_changed(&self, now: &Entry, still_logged: bool) -> Option<String> {
        let changed_mark = || self.marks.iter().find(|(words, value)| now.marks.get(*words) != Some(value));
        let rewritten = self.rewrite_signs.iter().zip(&now.rewrite_signs).all(|(before, after)| before != after);
        match (self.capturing, now.capturing) {
            (Capturing::Yes, Capturing::Yes) => (self.table.difference(&now.table))
                .or_else(|| (self.table.key != now.table.key).then(|| "its key was dropped".into()))
                .or_else(|| changed_mark().map(|(words, _)| words.clone()))
                .or_else(|| rewritten.then(|| "it was rewritten, which may have changed its values".into()))
                .or_else(|| {
                    (!still_logged).then(|| "it was rebuilt, or some of its changes may not have been logged".into())
                }),
            (Capturing::Yes, _) => Some("its changes can no longer be captured".into()),
            (_, Capturing::Yes) => Some("its changes went uncaptured for a time".into()),
            _ => None,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Notice {
    Added,
    Changed(String),
}

#[derive(Debug)]
pub(crate) struct Drift {
    pub name: TableName,
    /// What to record now, if anything.
    pub entry: Option<Entry>,
    pub notices: Vec<Notice>,
}

/// `present` has each wanted table, and whether the database is logging its changes.
pub(crate) fn compare(
    mut recorded: BTreeMap<TableName, Entry>,
    present: Vec<(Entry, bool)>,
    wants: &dyn Fn(&TableName) -> bool,
) -> Vec<Drift> {
    let mut drifts = Vec::new();
    for (now, is_logged) in present {
        let name = now.table.name.clone();
        let before = recorded.remove(&name);
        let mut notices: Vec<_> =
            before.iter().filter_map(|b| b.how_changed(&now, is_logged)).map(Notice::Changed).collect();
        if before.as_ref().is_none_or(|before| before.capturing != now.capturing) {
            notices.push(Notice::Added);
        }
        if !notices.is_empty() || before.as_ref() != Some(&now) {
            drifts.push(Drift { name, entry: Some(now), notices });
        }
    }
    for (name, before) in recorded {
        if wants(&name) {
            drifts.push(Drift {
                name,
                entry: None,
                notices: vec![Notice::Changed("it was dropped or renamed".into())],
            });
        } else if before.capturing != Capturing::LeftOut {
            let entry = Some(Entry::new(Table::named(name.clone()), Capturing::LeftOut));
            drifts.push(Drift { name, entry, notices: Vec::new() });
        }
    }
    drifts
}
