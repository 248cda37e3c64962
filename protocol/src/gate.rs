//! Lets each change through once, and only on the history that earlier changes came from.
//!
//! A stream may start again from any earlier boundary, cut into different batches. What lies at or
//! before the last boundary passed is dropped. That alone would be unsafe: a source restored from a
//! backup writes new changes at old positions, and they would be dropped too. So a stream that starts
//! again must arrive at that boundary by way of the same last change.

use crate::position::{Bookmark, Position, Stamp};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Break {
    #[error("changes are missing between {have} and {offered}")]
    Gap { have: Position, offered: Position },
    #[error("the source's log no longer leads to {at} by the same changes, as after a restore from a backup")]
    Diverged { at: Position },
}

#[derive(Debug, Clone)]
pub struct Gate {
    passed: Bookmark,
    /// The stream's latest stamp.
    seen: Option<Stamp>,
    /// Where the stream started, for as long as it is behind `passed`.
    replaying_from: Option<Position>,
}

impl Gate {
    pub fn new(passed: Bookmark) -> Self {
        Self { seen: passed.last.clone(), passed, replaying_from: None }
    }

    /// The furthest boundary so far.
    pub fn passed(&self) -> &Bookmark {
        &self.passed
    }

    /// Whether the stream has yet to show that it arrives where the last one left off.
    pub fn is_replaying(&self) -> bool {
        self.replaying_from.is_some()
    }

    /// The stream starts, or starts again, just after `after`.
    pub fn enter(&mut self, after: &Bookmark) -> Result<(), Break> {
        if after.position > self.passed.position {
            return Err(Break::Gap { have: self.passed.position.clone(), offered: after.position.clone() });
        }
        self.seen.clone_from(&after.last);
        self.replaying_from = Some(after.position.clone());
        if after.position == self.passed.position { self.arrive() } else { Ok(()) }
    }

    /// Whether the changes that lie at `position` are new.
    #[inline]
    pub fn admit(&mut self, position: &str, unix_micros: i64) -> Result<bool, Break> {
        let is_new = position > self.passed.position.as_str();
        if is_new {
            self.arrive()?;
        }
        let seen = self.seen.get_or_insert_default();
        seen.at.set(position);
        seen.unix_micros = unix_micros;
        Ok(is_new)
    }

    /// The stream reaches a boundary. Returns whether it is a new one.
    #[inline]
    pub fn commit(&mut self, position: &str) -> Result<bool, Break> {
        if position < self.passed.position.as_str() {
            return Ok(false);
        }
        self.arrive()?;
        let is_new = position != self.passed.position.as_str();
        self.passed.position.set(position);
        if let Some(seen) = &self.seen {
            let last = self.passed.last.get_or_insert_default();
            last.at.set(seen.at.as_str());
            last.unix_micros = seen.unix_micros;
        }
        Ok(is_new)
    }

    #[inline]
    fn arrive(&mut self) -> Result<(), Break> {
        let (Some(start), Some(expected)) = (self.replaying_from.take(), &self.passed.last) else { return Ok(()) };
        let agrees = match &self.seen {
            Some(seen) => seen == expected,
            None => start >= expected.at,
        };
        if agrees { Ok(()) } else { Err(Break::Diverged { at: self.passed.position.clone() }) }
    }
}
