//! Joins each change of a shared table to the version that follows it in the log.
//!
//! A row's version is written right after the row, except that COPY writes up to a thousand rows and
//! then their versions. So the changes wait here in order, and never many.

use super::error::PgResult;
use std::collections::VecDeque;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::peers::UNVERSIONED;
use trailgate_protocol::record::{Action, TableId};
use trailgate_protocol::row::Cell;

const MOST_ROWS: usize = 2000;
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Pairing {
    waiting: VecDeque<(TableId, Action, Vec<u8>)>,
    bytes: usize,
    /// Those of the oldest waiting change so far.
    versions: String,
}

impl Pairing {
    /// `rows` are the change's packed images.
    pub fn change(&mut self, table: TableId, action: Action, rows: Vec<u8>, cutter: &mut Cutter) -> PgResult<()> {
        if self.waiting.len() >= MOST_ROWS || self.bytes > MOST_BYTES {
            self.give_up(cutter)?;
        }
        self.bytes += rows.len();
        self.waiting.push_back((table, action, rows));
        Ok(())
    }

    /// `cells` are a row of a version table. With no change waiting, it is the work of a load or a purge.
    pub fn version(&mut self, cells: &[Cell<'_>], cutter: &mut Cutter) -> PgResult<()> {
        let Some((_, action, _)) = self.waiting.front() else { return Ok(()) };
        let text = |at: usize| match cells.get(at) {
            Some(Cell::Text(text)) => str::from_utf8(text).unwrap_or(UNVERSIONED),
            Some(Cell::Null) => "",
            _ => UNVERSIONED,
        };
        self.versions.extend([text(0), " ", text(1), " ", text(2), " ", text(3), " ", text(4)]);
        // An update that buries a key has moved the row, and the new key's version comes next.
        if matches!(action, Action::Update | Action::UpdateFrom) && text(5) != "0" {
            self.versions.push(';');
            return Ok(());
        }
        self.put_oldest(cutter)
    }

    fn put_oldest(&mut self, cutter: &mut Cutter) -> PgResult<()> {
        let Some((table, action, rows)) = self.waiting.pop_front() else { return Ok(()) };
        self.bytes -= rows.len();
        cutter.versioned_row(&self.versions, table, action, move |out| {
            out.extend_from_slice(&rows);
            Ok(())
        })?;
        self.versions.clear();
        Ok(())
    }

    /// Something else has come, so the waiting changes have no versions. They say so, which stops the peers.
    #[inline]
    pub fn give_up(&mut self, cutter: &mut Cutter) -> PgResult<()> {
        while !self.waiting.is_empty() {
            self.versions = UNVERSIONED.into();
            self.put_oldest(cutter)?;
        }
        Ok(())
    }
}
