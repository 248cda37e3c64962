//! The types and values of expressions, and the casts between them.

use super::{decimal, moment};
use bigdecimal::{BigDecimal, ToPrimitive};
use std::borrow::Cow;
use std::cmp::Ordering;
use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::Kind;
use trailgate_protocol::value::float_numeral;

/// Why an expression has no value. It never shows one, since that may be of a column which must not leave the host.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Why(pub &'static str);

impl Why {
    pub const ABSENT: Why = Why("the source's log does not hold the whole row");
    pub(super) const RANGE: Why = Why("a result is out of range");
    pub(super) const TYPE: Why = Why("a value is not of its column's type");
}

pub(super) type Outcome<'a> = Result<Val<'a>, Why>;

/// Of two numbers or two moments, the later type holds both.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Type {
    Null,
    /// Text in quotes, which takes the type that its place calls for.
    Literal,
    Boolean,
    Integer,
    Decimal,
    Float,
    Text,
    Bytes,
    Date,
    Timestamp,
    Instant,
    Interval,
}

impl Type {
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Boolean => Type::Boolean,
            Kind::Integer { bits: 64.., unsigned: true } | Kind::Decimal { .. } => Type::Decimal,
            Kind::Integer { .. } => Type::Integer,
            Kind::Float { .. } => Type::Float,
            Kind::Bytes => Type::Bytes,
            Kind::Date => Type::Date,
            Kind::Timestamp { .. } => Type::Timestamp,
            Kind::Instant { .. } => Type::Instant,
            _ => Type::Text,
        }
    }

    /// `None` for what no column can be made of.
    pub fn kind(self) -> Option<Kind> {
        Some(match self {
            Type::Null | Type::Interval => return None,
            Type::Boolean => Kind::Boolean,
            Type::Integer => Kind::Integer { bits: 64, unsigned: false },
            Type::Decimal => Kind::Decimal { limit: None },
            Type::Float => Kind::Float { bits: 64 },
            Type::Literal | Type::Text => Kind::Text { max_chars: None },
            Type::Bytes => Kind::Bytes,
            Type::Date => Kind::Date,
            Type::Timestamp => Kind::Timestamp { digits: 6 },
            Type::Instant => Kind::Instant { digits: 6 },
        })
    }

    pub fn is_number(self) -> bool {
        (Type::Integer..=Type::Float).contains(&self)
    }

    pub fn is_moment(self) -> bool {
        (Type::Date..=Type::Instant).contains(&self)
    }

    /// Whether a value becomes `other` with no CAST.
    pub fn widens_to(self, other: Type) -> bool {
        let is_kin = (self.is_number() && other.is_number()) || (self.is_moment() && other.is_moment());
        self == other || self <= Type::Literal || (is_kin && self < other)
    }

    pub fn casts_to(self, other: Type) -> bool {
        let is_truth = matches!((self, other), (Type::Boolean, Type::Integer) | (Type::Integer, Type::Boolean));
        let is_textual = [self, other].contains(&Type::Text) && ![self, other].contains(&Type::Interval);
        self.widens_to(other) || other.widens_to(self) || is_truth || is_textual
    }

    pub fn name(self) -> &'static str {
        match self {
            Type::Null => "NULL",
            Type::Literal | Type::Text => "text",
            Type::Boolean => "true or false",
            Type::Integer => "a whole number",
            Type::Decimal => "a decimal number",
            Type::Float => "a floating-point number",
            Type::Bytes => "bytes",
            Type::Date => "a date",
            Type::Timestamp | Type::Instant => "a timestamp",
            Type::Interval => "an interval",
        }
    }
}

#[derive(Debug, Clone)]
pub(super) enum Val<'a> {
    Null,
    Bool(bool),
    Int(i64),
    Dec(Cow<'a, BigDecimal>),
    Float(f64),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// Microseconds since 1970, and which of the three types it is.
    Moment(i64, Type),
    Interval {
        months: i64,
        micros: i64,
    },
}

impl From<BigDecimal> for Val<'_> {
    fn from(number: BigDecimal) -> Self {
        Val::Dec(Cow::Owned(number))
    }
}

impl From<String> for Val<'_> {
    fn from(text: String) -> Self {
        Val::Text(text.into())
    }
}

impl<'a> Val<'a> {
    /// A cell of a column whose type is `of`. SQLite may hold anything there, and nothing is rounded to fit.
    #[inline]
    pub fn read(cell: Cell<'a>, of: Type) -> Outcome<'a> {
        match (cell, of) {
            (Cell::Null, _) => Ok(Val::Null),
            (Cell::Absent, _) => Err(Why::ABSENT),
            (_, Type::Null) => Ok(Val::Bool(true)),
            (Cell::Bytes(bytes) | Cell::Text(bytes), Type::Bytes) => Ok(Val::Bytes(bytes.into())),
            (Cell::Text(text), _) => {
                str::from_utf8(text).ok().and_then(|text| Self::parse(text.into(), of)).ok_or(Why::TYPE)
            }
            (Cell::Integer(number), _) if Type::Integer.casts_to(of) => Val::Int(number).cast(of),
            (Cell::Real(number), Type::Float) => Ok(Val::Float(number)),
            (Cell::Real(number), _) => Self::parse(float_numeral(number).into(), of).ok_or(Why::TYPE),
            _ => Err(Why::TYPE),
        }
    }

    #[inline]
    fn parse(text: Cow<'a, str>, to: Type) -> Option<Self> {
        match to {
            Type::Integer => text.trim().parse().ok().map(Val::Int),
            Type::Decimal => decimal::parse(text.trim()).map(Val::from),
            Type::Float => text.trim().parse().ok().map(Val::Float),
            Type::Boolean => {
                let is_among = |words: [&str; 6]| words.iter().any(|word| text.trim().eq_ignore_ascii_case(word));
                let is_true = is_among(["t", "true", "1", "y", "yes", "on"]);
                (is_true || is_among(["f", "false", "0", "n", "no", "off"])).then_some(Val::Bool(is_true))
            }
            Type::Bytes => match text.strip_prefix("\\x") {
                Some(digits) => hex::decode(digits).ok().map(|bytes| Val::Bytes(bytes.into())),
                None => Some(Val::Bytes(text.into_owned().into_bytes().into())),
            },
            Type::Date | Type::Timestamp | Type::Instant => {
                moment::parse(text.trim(), to).map(|micros| Val::Moment(micros, to))
            }
            Type::Interval => moment::parse_interval(&text),
            Type::Null | Type::Literal | Type::Text => Some(Val::Text(text)),
        }
    }

    #[inline]
    pub fn cast(self, to: Type) -> Outcome<'a> {
        Ok(match (self, to) {
            (Val::Null, _) => Val::Null,
            (Val::Text(text), _) => {
                Self::parse(text, to).ok_or(Why("a text cannot be read as the type that it is cast to"))?
            }
            (other, Type::Text) => other.text().into_owned().into(),
            (Val::Bool(truth), Type::Integer) => Val::Int(truth.into()),
            (Val::Int(number), Type::Boolean) => Val::Bool(number != 0),
            (Val::Int(number), Type::Decimal) => BigDecimal::from(number).into(),
            (Val::Int(number), Type::Float) => Val::Float(number as f64),
            (Val::Dec(number), Type::Integer) => Val::Int(decimal::round(&number, 0).to_i64().ok_or(Why::RANGE)?),
            (Val::Dec(number), Type::Float) => Val::Float(number.to_plain_string().parse().map_err(|_| Why::RANGE)?),
            (Val::Float(number), Type::Integer) => Val::Int(number.round_ties_even().to_i64().ok_or(Why::RANGE)?),
            (Val::Float(number), Type::Decimal) => decimal::of_float(number).ok_or(Why::RANGE)?.into(),
            (Val::Moment(micros, _), Type::Date) => Val::Moment(moment::midnight(micros), to),
            (Val::Moment(micros, _), _) => Val::Moment(micros, to),
            (same, _) => same,
        })
    }

    /// Rounds or cuts to the size that `kind` has, as a CAST does.
    pub fn limit(self, kind: Kind) -> Outcome<'a> {
        match (self, kind) {
            (Val::Dec(number), Kind::Decimal { limit: Some((precision, scale)) }) => {
                let rounded = decimal::round(&number, scale.into());
                (rounded.digits() <= precision.into()).then(|| rounded.into()).ok_or(Why::RANGE)
            }
            (Val::Text(text), Kind::Text { max_chars: Some(most) }) => {
                Ok(text.chars().take(most as usize).collect::<String>().into())
            }
            (Val::Int(number), Kind::Integer { bits, .. }) if !matches!(number >> (bits - 1), 0 | -1) => {
                Err(Why::RANGE)
            }
            (Val::Float(number), Kind::Float { bits: 32 }) => Ok(Val::Float((number as f32).into())),
            (other, _) => Ok(other),
        }
    }

    pub fn text(&self) -> Cow<'_, str> {
        match self {
            Val::Text(text) => Cow::Borrowed(text),
            Val::Null | Val::Interval { .. } => "".into(),
            Val::Bool(truth) => truth.to_string().into(),
            Val::Int(number) => number.to_string().into(),
            Val::Dec(number) => number.to_plain_string().into(),
            Val::Float(number) => float_numeral(*number).into(),
            Val::Bytes(bytes) => format!("\\x{}", hex::encode(bytes)).into(),
            Val::Moment(micros, of) => moment::show(*micros, *of).into(),
        }
    }

    #[inline]
    pub fn put(&self, out: &mut Vec<u8>) {
        match self {
            Val::Null => Cell::Null.put(out),
            Val::Bool(truth) => Cell::Integer((*truth).into()).put(out),
            Val::Int(number) => Cell::Integer(*number).put(out),
            Val::Float(number) => Cell::Real(*number).put(out),
            Val::Bytes(bytes) => Cell::Bytes(bytes).put(out),
            other => Cell::Text(other.text().as_bytes()).put(out),
        }
    }

    #[inline]
    pub fn borrowed(&self) -> Val<'_> {
        match self {
            Val::Dec(number) => Val::Dec(Cow::Borrowed(number)),
            Val::Text(text) => Val::Text(Cow::Borrowed(text)),
            Val::Bytes(bytes) => Val::Bytes(Cow::Borrowed(bytes)),
            other => other.clone(),
        }
    }

    /// `None` if either is NULL. Otherwise the two are of one type.
    #[inline]
    pub fn compare(&self, other: &Val<'_>) -> Option<Ordering> {
        Some(match (self, other) {
            (Val::Bool(a), Val::Bool(b)) => a.cmp(b),
            (Val::Int(a), Val::Int(b)) | (Val::Moment(a, _), Val::Moment(b, _)) => a.cmp(b),
            (Val::Dec(a), Val::Dec(b)) => a.cmp(b),
            // NaN equals itself, and is above every number.
            (Val::Float(a), Val::Float(b)) => a.partial_cmp(b).unwrap_or(a.is_nan().cmp(&b.is_nan())),
            (Val::Text(a), Val::Text(b)) => a.cmp(b),
            (Val::Bytes(a), Val::Bytes(b)) => a.cmp(b),
            _ => return None,
        })
    }

    #[inline]
    pub fn is_null(&self) -> bool {
        matches!(self, Val::Null)
    }

    #[inline]
    pub fn is(&self, truth: bool) -> bool {
        matches!(self, Val::Bool(own) if *own == truth)
    }

    pub fn int(&self) -> Result<i64, Why> {
        if let Val::Int(number) = self { Ok(*number) } else { Err(Why::TYPE) }
    }
}
