//! Peers must agree on which keys are the same, or one would hold two rows where another holds one.

use crate::fault::{Fault, Recovery};
use crate::record::name_row;
use crate::row::{Cell, Row};
use crate::schema::{Definition, Kind, Table};

/// Refuses a key that `given` compares otherwise than this peer's table does, or will once `engine` has created it.
pub fn check_keys(given: &Definition, own: Option<&Definition>, engine: &str) -> Result<(), Fault> {
    let (table, is_foreign) = (&given.table, given.table.engine != engine);
    for &at in &table.key {
        let (column, theirs) = (&table.columns[at], given.traits.get(at).and_then(|traits| traits.equality.as_ref()));
        let refuse = |cause: String, remedy: &str| {
            Err(Fault::definite("peers would not agree on which keys are equal")
                .table(&table.name)
                .column(&column.name)
                .cause(cause)
                .remedy(remedy))
        };
        let ours = match own {
            Some(own) => own.table.column(&column.name).and_then(|at| own.traits.get(at)?.equality.as_ref()),
            None => theirs.filter(|_| !is_foreign),
        };
        if theirs != ours {
            let [theirs, ours] =
                [theirs, ours].map(|rule| rule.map_or("byte for byte".into(), |rule| format!("as {rule}")));
            return refuse(
                format!("one peer compares it {theirs}, and another {ours}"),
                "give it a binary collation on every peer, and a type that does not pad",
            );
        }
        let is_plain = match column.kind {
            Kind::Decimal { limit } => limit.is_some_and(|(_, scale)| scale == 0),
            Kind::Float { .. } | Kind::Json | Kind::Opaque | Kind::Any => false,
            _ => true,
        };
        if is_foreign && !is_plain {
            return refuse(
                format!("engines compare values of type {} differently", column.native_type),
                "key the table by integers, text, UUIDs or times",
            );
        }
    }
    Ok(())
}

/// The key columns in which this peer would store another's text in a spelling of its own.
#[derive(Debug, Default)]
pub struct Spellings(Vec<(usize, Kind)>);

/// In `shape`, `9` is a digit and `f` a hex digit in lower case.
fn has_shape(text: &[u8], shape: &str) -> bool {
    let fits = |(byte, wanted): (&u8, u8)| match wanted {
        b'9' => byte.is_ascii_digit(),
        b'f' => matches!(byte, b'0'..=b'9' | b'a'..=b'f'),
        _ => *byte == wanted,
    };
    text.len() == shape.len() && text.iter().zip(shape.bytes()).all(fits)
}

/// The one spelling that is allowed, as a shape and as an example.
fn spelling(kind: Kind) -> Option<(&'static str, &'static str)> {
    Some(match kind {
        Kind::Uuid => ("ffffffff-ffff-ffff-ffff-ffffffffffff", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        Kind::Date => ("9999-99-99", "2030-01-31"),
        Kind::Time { .. } => ("99:99:99", "23:59:01.5"),
        Kind::Timestamp { .. } => ("9999-99-99 99:99:99", "2030-01-31 23:59:01.5"),
        Kind::Instant { .. } => ("9999-99-99 99:99:99", "2030-01-31 23:59:01.5+00:00"),
        _ => return None,
    })
}

fn is_spelt_so(mut text: &[u8], kind: Kind, shape: &str) -> bool {
    if let Kind::Instant { .. } = kind {
        let Some(local) = text.strip_suffix(b"+00:00").or(text.strip_suffix(b"+00")) else { return false };
        text = local;
    }
    match text.split_at_checked(shape.len()) {
        Some((start, [])) => has_shape(start, shape),
        Some((start, [b'.', decimals @ .., b'1'..=b'9'])) => {
            has_shape(start, shape) && decimals.iter().all(u8::is_ascii_digit)
        }
        _ => false,
    }
}

impl Spellings {
    /// Whether every spelling is allowed.
    pub fn are_free(&self) -> bool {
        self.0.is_empty()
    }

    /// `given` describes the rows that will come.
    pub fn new(given: &Table, own: &Table) -> Self {
        let own_kind = |&at: &usize| Some((at, own.columns[own.column(&given.columns[at].name)?].kind));
        let foreign = given.key.iter().filter(|_| given.engine != own.engine);
        Self(foreign.filter_map(own_kind).filter(|(_, kind)| spelling(*kind).is_some()).collect())
    }

    #[inline]
    pub fn check(&self, given: &Table, row: Row<'_>) -> Result<(), Fault> {
        for &(at, kind) in &self.0 {
            let (Some(Cell::Text(text)), Some((shape, example))) = (row.cells().nth(at), spelling(kind)) else {
                continue;
            };
            if !is_spelt_so(text, kind, shape) {
                return Err(Fault::new(Recovery::Resync, "a key is spelt in a way that this peer would change")
                    .table(&given.name)
                    .key(name_row(given, row))
                    .column(&given.columns[at].name)
                    .remedy(format!("on the peer that wrote it, spell such keys like {example}")));
            }
        }
        Ok(())
    }
}
