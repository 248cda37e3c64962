//! The one error type that crosses actors, nodes and commands: what happened, where, and what to do.

use crate::custody::CustodyError;
use crate::encoding::FormatError;
use crate::gate::Break;
use serde::{Deserialize, Serialize};
use std::fmt;

/// What it takes to go on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Recovery {
    /// An outage: Trailgate tries again by itself, for ever.
    Retry,
    /// A fault in the data or the set-up: mend it and start the route.
    Start,
    /// The target can no longer be brought up to date from the log: copy it again.
    Resync,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Details {
    pub recovery: Recovery,
    pub what: String,
    pub table: Option<String>,
    pub key: Option<String>,
    pub column: Option<String>,
    pub cause: Option<String>,
    pub position: Option<String>,
    pub remedy: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault(Box<Details>);

macro_rules! facts {
    ($($field:ident),*) => {$(
        /// Sets this fact, unless code nearer to the fault already has.
        pub fn $field(mut self, text: impl ToString) -> Self {
            self.0.$field.get_or_insert_with(|| text.to_string());
            self
        }
    )*};
}

impl Fault {
    pub fn new(recovery: Recovery, what: impl Into<String>) -> Self {
        let (table, key, column, cause, position, remedy) = Default::default();
        Self(Box::new(Details { recovery, what: what.into(), table, key, column, cause, position, remedy }))
    }

    pub fn transient(what: impl Into<String>) -> Self {
        Self::new(Recovery::Retry, what)
    }

    pub fn definite(what: impl Into<String>) -> Self {
        Self::new(Recovery::Start, what)
    }

    pub fn broken_history(cause: impl ToString) -> Self {
        Self::new(Recovery::Resync, "history does not continue from the saved position").cause(cause)
    }

    pub fn schema_changed(table: impl ToString, how: impl ToString) -> Self {
        Self::new(Recovery::Resync, "a table's schema changed, and schema changes are not followed")
            .table(table)
            .cause(how)
            .remedy("make the same change on the target, or drop the table there to have it created again")
    }

    facts!(table, key, column, cause, position, remedy);

    /// Replaces the remedy, for a caller that knows better.
    pub fn instead(mut self, remedy: &str) -> Self {
        self.0.remedy = Some(remedy.into());
        self
    }

    pub fn details(&self) -> &Details {
        &self.0
    }

    pub fn is_transient(&self) -> bool {
        self.0.recovery == Recovery::Retry
    }

    /// The fault on several lines. `then` is the command that gets going again, where there is one.
    pub fn report(&self, then: Option<&str>) -> String {
        let next = match (&self.0.remedy, then) {
            (Some(remedy), Some(then)) => Some(format!("{remedy}; then: {then}")),
            (remedy, then) => remedy.clone().or(then.map(String::from)),
        };
        let Details { table, key, column, cause, position, .. } = &*self.0;
        let facts = [
            ("table", table),
            ("key", key),
            ("column", column),
            ("cause", cause),
            ("position", position),
            ("next", &next),
        ];
        let mut report = printable(&self.0.what);
        for (label, fact) in facts {
            if let Some(fact) = fact {
                report += &format!("\n  {label:<9} {}", printable(fact));
            }
        }
        report
    }
}

/// Names and values come from users' data, and must not steer a terminal or forge a line of a log.
pub fn printable(text: &str) -> String {
    text.chars().flat_map(|c| if c.is_control() { c.escape_debug().collect() } else { vec![c] }).collect()
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.report(None))
    }
}

impl std::error::Error for Fault {}

impl From<FormatError> for Fault {
    fn from(error: FormatError) -> Self {
        match error {
            FormatError::TooLarge { .. } => Self::new(Recovery::Resync, "a row or a message is too large")
                .cause(error)
                .remedy("make the row smaller, or leave its table out with `except`"),
            FormatError::Version(_) => Self::definite("this data was written by a newer Trailgate")
                .cause(error)
                .remedy("upgrade Trailgate on this host"),
            _ => Self::new(Recovery::Resync, "captured data cannot be read").cause(error),
        }
    }
}

impl From<Break> for Fault {
    fn from(error: Break) -> Self {
        Self::broken_history(error)
    }
}

impl From<CustodyError> for Fault {
    fn from(error: CustodyError) -> Self {
        match error {
            CustodyError::OtherHistory | CustodyError::Break(_) => Self::broken_history(error),
            CustodyError::StrayPart(_) | CustodyError::Overacknowledged { .. } => {
                Self::transient("the stream of batches lost its place").cause(error)
            }
        }
    }
}
