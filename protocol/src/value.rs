//! The type model between engines: a cell is read as a [`Value`], and fitted exactly to its target or refused.
//!
//! Dates, times, UUIDs and JSON are text in their standard forms. Booleans are 0 and 1.

use crate::decimal::Numeral;
use crate::row::Cell;
use crate::schema::Kind;
use crate::temporal::{Moment, duration};
use std::borrow::Cow;

#[derive(Debug, Clone, PartialEq)]
pub enum Value<'a> {
    Null,
    Integer(i64),
    Float(f64),
    /// A plain numeral, `NaN`, `Infinity` or `-Infinity`.
    Decimal(Cow<'a, str>),
    Text(Cow<'a, [u8]>),
    Bytes(&'a [u8]),
}

/// Why a value does not fit, to follow the value in a message.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Misfit(pub &'static str);

fn is_special(text: &str) -> bool {
    matches!(text, "NaN" | "Infinity" | "-Infinity")
}

/// The shortest numeral that reads back as `value`.
pub fn float_numeral(value: f64) -> String {
    match value {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ => value.to_string(),
    }
}

impl<'a> Value<'a> {
    /// Reads a cell of a source column. Text that is not of the column's kind stays text.
    #[inline]
    pub fn read(cell: Cell<'a>, kind: Kind) -> Self {
        match cell {
            Cell::Null | Cell::Absent => Value::Null,
            Cell::Integer(value) => Value::Integer(value),
            Cell::Real(value) => Value::Float(value),
            Cell::Bytes(bytes) => Value::Bytes(bytes),
            Cell::Text(text) => Self::parse(text, kind).unwrap_or(Value::Text(text.into())),
        }
    }

    #[inline]
    fn parse(text: &'a [u8], kind: Kind) -> Option<Self> {
        let utf8 = || str::from_utf8(text).ok();
        match kind {
            Kind::Boolean if text == b"t" || text == b"true" => Some(Value::Integer(1)),
            Kind::Boolean if text == b"f" || text == b"false" => Some(Value::Integer(0)),
            Kind::Integer { .. } => utf8()?.parse().ok().map(Value::Integer),
            Kind::Float { bits: 32 } => utf8()?.parse::<f32>().ok().map(|value| Value::Float(value.into())),
            Kind::Float { .. } => utf8()?.parse().ok().map(Value::Float),
            Kind::Decimal { .. } => utf8()
                .filter(|text| is_special(text) || Numeral::parse(text).is_some())
                .map(|text| Value::Decimal(text.into())),
            // An offset of hours alone is not read by every engine's date functions.
            Kind::Instant { .. } if text.ends_with(b"+00") => Some(Value::Text([text, b":00"].concat().into())),
            _ => None,
        }
    }

    /// This value as a column of `kind` would hold it, if that loses nothing.
    #[inline]
    pub fn fit(self, kind: Kind) -> Result<Self, Misfit> {
        match (kind, self) {
            (_, Value::Null) => Ok(Value::Null),
            (Kind::Any, value) | (Kind::Bytes, value @ (Value::Bytes(_) | Value::Text(_))) => Ok(value),
            (Kind::Bytes, _) => Err(Misfit("is a number, not bytes")),
            (_, Value::Bytes(_)) => Err(Misfit("is binary data")),
            (Kind::Boolean, value) => value.integer_within(0, 1).map_err(|_| Misfit("is neither true nor false")),
            (Kind::Integer { bits, unsigned: true }, value) => value.integer_within(0, (1 << bits.min(64)) - 1),
            (Kind::Integer { bits, .. }, value) => {
                let bound = 1 << (bits.clamp(1, 64) - 1);
                value.integer_within(-bound, bound - 1)
            }
            (Kind::Float { bits }, value) => value.float(bits),
            (Kind::Decimal { limit }, value) => value.decimal(limit),
            (Kind::Text { max_chars }, value) => value.text(max_chars),
            (Kind::Opaque, value) => value.text(None),
            (Kind::Json, value) => value
                .text_that(Misfit("is not JSON"), |text| serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()),
            (Kind::Uuid, value) => value.text_that(Misfit("is not a UUID"), |text| {
                let digits = || text.bytes().filter(|byte| !b"-{}".contains(byte));
                digits().count() == 32 && digits().all(|byte| byte.is_ascii_hexdigit())
            }),
            (Kind::Duration { digits }, value) => value
                .text_that(Misfit("is not a duration that the column keeps"), |text| {
                    duration(text).is_some_and(|(_, decimals)| decimals <= digits.into())
                }),
            (Kind::Date | Kind::Time { .. } | Kind::Timestamp { .. } | Kind::Instant { .. }, value) => {
                value.check_moment(kind).map(|()| value)
            }
        }
    }

    /// The value's digits, if it is a number or text that spells one in the usual way.
    fn numeral(self) -> Result<Cow<'a, str>, Misfit> {
        // Text such as 007 is a code: as a number it would read back differently.
        let is_usual = |text: &str| {
            let digits = text.trim_start_matches('-');
            let padded = digits.starts_with('0') && digits != "0" && !digits.starts_with("0.");
            is_special(text) || (Numeral::parse(text).is_some() && !padded)
        };
        match self {
            Value::Integer(value) => Ok(itoa::Buffer::new().format(value).to_owned().into()),
            Value::Float(value) => Ok(float_numeral(value).into()),
            Value::Decimal(text) => Ok(text),
            Value::Text(text) => match str::from_utf8(&text) {
                Ok(text) if is_usual(text) => Ok(text.to_owned().into()),
                _ => Err(Misfit("is text, not a number")),
            },
            Value::Null | Value::Bytes(_) => Err(Misfit("is not a number")),
        }
    }

    #[inline]
    fn integer_within(self, least: i128, most: i128) -> Result<Self, Misfit> {
        let number = match self {
            Value::Integer(value) => value.into(),
            Value::Float(value) if value.fract() == 0.0 => value as i128,
            other => {
                Numeral::parse(&other.numeral()?).and_then(Numeral::integer).ok_or(Misfit("is not a whole number"))?
            }
        };
        if !(least..=most).contains(&number) {
            return Err(Misfit("is out of range"));
        }
        Ok(i64::try_from(number).map_or_else(|_| Value::Decimal(number.to_string().into()), Value::Integer))
    }

    fn float(self, bits: u8) -> Result<Self, Misfit> {
        const ROUNDED: Misfit = Misfit("would be rounded");
        let wide = match self {
            Value::Float(value) => value,
            other => {
                let text = other.numeral()?;
                let value: f64 = text.parse().map_err(|_| ROUNDED)?;
                let reads_back = is_special(&text) || Numeral::parse(&float_numeral(value)) == Numeral::parse(&text);
                reads_back.then_some(value).ok_or(ROUNDED)?
            }
        };
        let narrow = wide as f32;
        let survives =
            bits > 32 || wide.is_nan() || f64::from(narrow) == wide || narrow.to_string().parse() == Ok(wide);
        survives.then_some(Value::Float(wide)).ok_or(ROUNDED)
    }

    fn decimal(self, limit: Option<(u16, i16)>) -> Result<Self, Misfit> {
        let text = self.numeral()?;
        match (limit, Numeral::parse(&text)) {
            (Some((precision, scale)), Some(numeral)) if !numeral.fits(precision, scale) => {
                Err(Misfit("has more digits than the column keeps"))
            }
            _ => Ok(Value::Decimal(text)),
        }
    }

    #[inline]
    fn text(self, max_chars: Option<u32>) -> Result<Self, Misfit> {
        let bytes = match self {
            Value::Text(bytes) => bytes,
            number => number.numeral()?.into_owned().into_bytes().into(),
        };
        let text = str::from_utf8(&bytes).map_err(|_| Misfit("is not valid UTF-8"))?;
        match max_chars.map(|most| most as usize) {
            Some(most) if text.len() > most && text.chars().count() > most => Err(Misfit("is too long")),
            _ => Ok(Value::Text(bytes)),
        }
    }

    fn text_that(self, otherwise: Misfit, is_right: impl FnOnce(&str) -> bool) -> Result<Self, Misfit> {
        match self.text(None)? {
            Value::Text(text) if str::from_utf8(&text).is_ok_and(is_right) => Ok(Value::Text(text)),
            _ => Err(otherwise),
        }
    }

    /// Text without its NUL characters and any bytes that are not UTF-8, and no longer than `kind` allows.
    pub fn cut(self, kind: Kind) -> Self {
        let (Value::Text(text), Kind::Text { max_chars }) = (&self, kind) else { return self };
        let kept = text.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).filter(|c| *c != '\0');
        Value::Text(
            kept.take(max_chars.map_or(usize::MAX, |most| most as usize)).collect::<String>().into_bytes().into(),
        )
    }

    /// A time with no zone is taken to be in UTC, and the other way round.
    fn check_moment(&self, kind: Kind) -> Result<(), Misfit> {
        let text = if let Value::Text(text) = self { str::from_utf8(text).ok() } else { None };
        let moment = text.and_then(Moment::parse).ok_or(Misfit("is not an ISO 8601 date or time"))?;
        let (wants_date, digits) = match kind {
            Kind::Time { digits } => (false, digits),
            Kind::Timestamp { digits } | Kind::Instant { digits } => (true, digits),
            _ => (true, 0),
        };
        if moment.is_impossible {
            Err(Misfit("has a month, a day or an hour that is out of range"))
        } else if moment.has_date != wants_date {
            Err(Misfit(if wants_date { "has no date" } else { "has a date" }))
        } else if kind == Kind::Date && moment.has_time {
            Err(Misfit("has a time of day"))
        } else if moment.digits > digits.into() {
            Err(Misfit("has more decimals of a second than the column keeps"))
        } else if moment.has_offset && !matches!(kind, Kind::Instant { .. }) {
            Err(Misfit("has a time zone, which the column does not keep"))
        } else {
            Ok(())
        }
    }
}
