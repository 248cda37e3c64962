//! SQLite's declared types, and what its columns do to the values put into them.

use rusqlite::types::ValueRef;
use std::borrow::Cow;
use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::Kind;
use trailgate_protocol::value::{Misfit, Value};

/// A double keeps any numeral of this many digits.
const DOUBLE_DIGITS: u16 = 15;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Affinity {
    None,
    Text,
    /// Also INTEGER, which stores alike.
    Numeric,
    Real,
}

/// SQLite enforces no length or precision, so the kind has none.
pub(super) fn classify(declared: &str, is_strict: bool) -> (Kind, Affinity) {
    let declared = declared.to_uppercase();
    let has = |words: &[&str]| words.iter().any(|word| declared.contains(word));
    let numeric = match declared.split('(').next().unwrap_or_default().trim() {
        _ if has(&["INT"]) => Kind::Integer { bits: 64, unsigned: false },
        _ if has(&["CHAR", "CLOB", "TEXT"]) => return (Kind::Text { max_chars: None }, Affinity::Text),
        _ if has(&["BLOB"]) => return (Kind::Bytes, Affinity::None),
        _ if has(&["REAL", "FLOA", "DOUB"]) => return (Kind::Float { bits: 64 }, Affinity::Real),
        "" => return (Kind::Any, Affinity::None),
        "ANY" if is_strict => return (Kind::Any, Affinity::None),
        "BOOL" | "BOOLEAN" => Kind::Boolean,
        "NUMERIC" | "DECIMAL" | "NUMBER" | "MONEY" => Kind::Decimal { limit: None },
        "DATE" => Kind::Date,
        "TIME" => Kind::Time { digits: 6 },
        "DATETIME" | "TIMESTAMP" => Kind::Timestamp { digits: 6 },
        "TIMESTAMPTZ" | "TIMESTAMP WITH TIME ZONE" => Kind::Instant { digits: 6 },
        "JSON" => Kind::Json,
        _ => Kind::Any,
    };
    (numeric, Affinity::Numeric)
}

/// The closest type that loses nothing of another engine's column.
pub(super) fn type_for(kind: Kind) -> String {
    match kind {
        Kind::Boolean => "BOOLEAN".into(),
        Kind::Integer { bits, unsigned } if bits < 64 || !unsigned => "INTEGER".into(),
        Kind::Float { .. } => "REAL".into(),
        Kind::Decimal { limit: Some((precision @ ..=DOUBLE_DIGITS, scale @ 0..=15)) } => {
            format!("NUMERIC({precision},{scale})")
        }
        Kind::Bytes => "BLOB".into(),
        Kind::Date => "DATE".into(),
        Kind::Time { .. } => "TIME".into(),
        Kind::Timestamp { .. } => "DATETIME".into(),
        Kind::Instant { .. } => "TIMESTAMPTZ".into(),
        Kind::Any => String::new(),
        Kind::Integer { .. }
        | Kind::Decimal { .. }
        | Kind::Text { .. }
        | Kind::Uuid
        | Kind::Json
        | Kind::Opaque
        | Kind::Duration { .. } => "TEXT".into(),
    }
}

#[inline]
pub(super) fn cell(value: ValueRef<'_>) -> Cell<'_> {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(value) => Cell::Integer(value),
        ValueRef::Real(value) => Cell::Real(value),
        ValueRef::Text(text) => Cell::Text(text),
        ValueRef::Blob(bytes) => Cell::Bytes(bytes),
    }
}

#[inline]
pub(super) fn sql_value<'v>(value: &'v Value<'_>) -> ValueRef<'v> {
    match value {
        Value::Null => ValueRef::Null,
        Value::Integer(value) => ValueRef::Integer(*value),
        Value::Float(value) => ValueRef::Real(*value),
        Value::Decimal(text) => ValueRef::Text(text.as_bytes()),
        Value::Text(text) => ValueRef::Text(text),
        Value::Bytes(bytes) => ValueRef::Blob(bytes),
    }
}

fn looks_numeric(text: &[u8]) -> bool {
    let text = text.trim_ascii();
    text.iter().all(|byte| byte.is_ascii_digit() || b"+-.eE".contains(byte))
        && str::from_utf8(text).is_ok_and(|text| text.parse::<f64>().is_ok())
}

/// The value as a column with this affinity would store it, if that loses nothing.
#[inline]
pub(super) fn store(value: Value<'_>, affinity: Affinity) -> Result<Value<'_>, Misfit> {
    let stored = match (affinity, value) {
        (_, value @ (Value::Null | Value::Bytes(_))) | (Affinity::Text, value @ Value::Text(_)) => value,
        (Affinity::Text, number) => number.fit(Kind::Text { max_chars: None })?,
        (Affinity::None, Value::Decimal(text)) => Value::Text(Cow::Owned(text.into_owned().into_bytes())),
        (Affinity::None, value) | (Affinity::Numeric, value @ Value::Integer(_)) => value,
        (_, Value::Text(text)) if !looks_numeric(&text) => Value::Text(text),
        (Affinity::Real, number) => number.fit(Kind::Float { bits: 64 })?,
        (Affinity::Numeric, number) => (number.clone().fit(Kind::Integer { bits: 64, unsigned: false }))
            .or_else(|_| number.fit(Kind::Float { bits: 64 }))
            .map_err(|_| Misfit("would be changed by being stored as a number"))?,
    };
    match stored {
        Value::Float(value) if value.is_nan() => Err(Misfit("would be stored as NULL")),
        // A typed column drops the sign of zero, which SQL does not tell apart either.
        Value::Float(value) if value == 0.0 && affinity == Affinity::Real => Ok(Value::Float(0.0)),
        stored => Ok(stored),
    }
}
