//! Values as SQL. The server would round, cut or reinterpret much that is refused here.

use super::Flavour;
use super::shape::{Form, Shape, as_listed};
use crate::binding::Binding;
use crate::sql::join;
use serde_json::value::RawValue;
use std::borrow::Cow;
use std::collections::BTreeMap;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::Kind;
use trailgate_protocol::temporal::duration;
use trailgate_protocol::value::{Misfit, Value};

#[derive(Debug, Clone)]
pub(super) struct Writing {
    pub shape: Shape,
    pub not_null: bool,
    /// Those that a `DOUBLE(M,D)` rounds to.
    pub decimals: Option<usize>,
    pub max_packet: usize,
}

pub(super) enum Stored<'c> {
    Null,
    Integer(i64),
    /// SQL that Trailgate wrote, or a numeral that it has checked.
    Sql(Cow<'c, str>),
    Text(Cow<'c, [u8]>),
    Bytes(Cow<'c, [u8]>),
}

pub(super) fn unescape(escaped: char) -> char {
    [('0', '\0'), ('n', '\n'), ('r', '\r'), ('Z', '\x1a')]
        .into_iter()
        .find(|(from, _)| *from == escaped)
        .map_or(escaped, |(_, to)| to)
}

/// Safe because every session is pinned to utf8mb4, and to backslashes being escapes.
#[inline]
pub(super) fn put_string(mut bytes: &[u8], out: &mut Vec<u8>) {
    out.push(b'\'');
    while let Some(at) = memchr::memchr3(b'\'', b'\\', 0, bytes) {
        out.extend_from_slice(&bytes[..at]);
        out.extend(if bytes[at] == 0 { *b"\\0" } else { [bytes[at]; 2] });
        bytes = &bytes[at + 1..];
    }
    out.extend_from_slice(bytes);
    out.push(b'\'');
}

pub(super) fn text(text: &str) -> String {
    let mut out = Vec::new();
    put_string(text.as_bytes(), &mut out);
    super::fields::lossy(&out)
}

impl Stored<'_> {
    #[inline]
    pub fn put(&self, out: &mut Vec<u8>) {
        match self {
            Stored::Null => out.extend_from_slice(b"NULL"),
            Stored::Integer(value) => out.extend_from_slice(itoa::Buffer::new().format(*value).as_bytes()),
            Stored::Sql(sql) => out.extend_from_slice(sql.as_bytes()),
            Stored::Text(text) => put_string(text, out),
            Stored::Bytes(bytes) => {
                out.extend_from_slice(b"_binary");
                put_string(bytes, out);
            }
        }
    }
}

/// MySQL reads any JSON number with a point as a double, and not always the nearest one. Built by
/// functions from SQL's numbers, a document keeps every digit.
fn json_sql(document: &RawValue, depth: u32) -> Option<String> {
    let (json, part) = (document.get(), |part: &RawValue| json_sql(part, depth + 1));
    Some(match json.bytes().next().filter(|_| depth <= 100)? {
        b'{' => {
            let members: BTreeMap<String, &RawValue> = serde_json::from_str(json).ok()?;
            let members = members.into_iter().map(|(key, value)| Some(format!("{}, {}", text(&key), part(value)?)));
            format!("JSON_OBJECT({})", members.collect::<Option<Vec<_>>>()?.join(", "))
        }
        b'[' => {
            let items: Vec<&RawValue> = serde_json::from_str(json).ok()?;
            format!("JSON_ARRAY({})", items.into_iter().map(part).collect::<Option<Vec<_>>>()?.join(", "))
        }
        b'"' => text(&serde_json::from_str::<String>(json).ok()?),
        b't' | b'f' | b'n' => format!("CAST('{json}' AS JSON)"),
        _ => {
            let (decimals, double) =
                (json.split_once('.').map_or(0, |(_, decimals)| decimals.len()), json.parse::<f64>().ok()?);
            match json.contains(['e', 'E'])
                || (decimals > 0 && (double.to_string() == json || format!("{double:?}") == json))
            {
                true => double.is_finite().then(|| format!("{double:e}"))?,
                false => {
                    (decimals <= 30 && json.bytes().filter(u8::is_ascii_digit).count() <= 65).then(|| json.into())?
                }
            }
        }
    })
}

fn json(document: Cow<'_, [u8]>, max_packet: usize) -> Result<Stored<'_>, Misfit> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let ends_number = |byte: &u8| {
        is_quoted ^= *byte == b'"' && !is_escaped;
        is_escaped = *byte == b'\\' && !is_escaped;
        is_quoted || !(byte.is_ascii_digit() || b".eE".contains(byte))
    };
    let is_delicate = |run: &[u8]| {
        let may_change =
            run.len() > 15 || run.iter().any(u8::is_ascii_alphabetic) || (run.contains(&b'.') && run.ends_with(b"0"));
        run.first().is_some_and(u8::is_ascii_digit) && may_change
    };
    if !document.split(ends_number).any(is_delicate) {
        return Ok(Stored::Text(document));
    }
    match serde_json::from_slice(&document).ok().and_then(|document| json_sql(document, 0)) {
        None => Err(Misfit("has a number or a depth that MySQL's JSON cannot hold")),
        Some(sql) if sql.len() > max_packet / 3 => {
            Err(Misfit("needs a larger max_allowed_packet to keep its numbers exact"))
        }
        Some(sql) => Ok(Stored::Sql(format!("CAST({sql} AS JSON)").into())),
    }
}

/// As the server reads it: in UTC, with no zone.
fn moment(text: &[u8], form: &Form) -> Result<Vec<u8>, Misfit> {
    let zone = text.iter().skip(10).position(|byte| b"+-Z".contains(byte)).map_or(text.len(), |at| at + 10);
    let (local, offset) = text.split_at(zone);
    let is_instant = matches!(form, Form::Timestamp(_)) && !local.starts_with(b"0000-00-00");
    if text.get(4) != Some(&b'-')
        || text.ends_with(b"BC")
        || (is_instant && !(&b"1970-01-01 00:00:01"[..]..b"2106").contains(&local))
    {
        Err(Misfit("is outside the years that the column holds"))
    } else if offset.iter().any(|byte| (b'1'..=b'9').contains(byte)) {
        Err(Misfit("is in a time zone other than UTC"))
    } else {
        Ok(local.into())
    }
}

/// An instant that is written with an offset, as UTC has it.
fn in_utc(text: &[u8]) -> Option<Value<'static>> {
    let text = str::from_utf8(text).ok()?;
    let (local, offset) = text.split_at(10 + text.get(10..)?.find(['+', '-'])?);
    let (clock, decimals) = local.split_at(local.find('.').unwrap_or(local.len()));
    let [year, month, day, hour, minute, ref second @ ..] =
        clock.split(['-', ' ', 'T', ':']).map(|part| part.parse().ok()).collect::<Option<Vec<u16>>>()?[..]
    else {
        return None;
    };
    let small = |number: u16| u8::try_from(number).ok();
    let date = time::Date::from_calendar_date(year.into(), small(month)?.try_into().ok()?, small(day)?).ok()?;
    let digits = format!("{:0<4}", offset[1..].replace(':', ""))
        .parse::<i64>()
        .ok()
        .filter(|digits| (1..2400).contains(digits))?;
    let ahead =
        time::Duration::minutes((digits / 100 * 60 + digits % 100) * if offset.starts_with('-') { -1 } else { 1 });
    let at = date
        .with_hms(small(hour)?, small(minute)?, small(second.first().copied().unwrap_or(0))?)
        .ok()?
        .checked_sub(ahead)?;
    Some(Value::Text(
        format!("{} {:02}:{:02}:{:02}{decimals}", at.date(), at.hour(), at.minute(), at.second()).into_bytes().into(),
    ))
}

fn is_rounded(value: f64, decimals: usize, form: &Form) -> bool {
    let rounded = format!("{value:.decimals$}");
    if *form == Form::Float { rounded.parse() != Ok(value as f32) } else { rounded.parse() != Ok(value) }
}

fn store<'c>(value: Value<'c>, writing: &Writing, is_own_moment: bool) -> Result<Stored<'c>, Misfit> {
    const TOO_LONG: Misfit = Misfit("is too long");
    let (form, kind) = (&writing.shape.form, writing.shape.kind());
    let is_label = |labels: &[String], label: &[u8]| labels.contains(&as_listed(&String::from_utf8_lossy(label)));
    let bytes = match if is_own_moment { value } else { value.fit(kind)? } {
        // A counter or a timestamp would take a value of its own.
        Value::Null if writing.not_null => return Err(Misfit("is not allowed")),
        Value::Null => return Ok(Stored::Null),
        Value::Integer(..=-1 | 1..=1900 | 2156..) if *form == Form::Year => return Err(Misfit("is out of range")),
        Value::Integer(value) => return Ok(Stored::Integer(value)),
        Value::Float(value) if writing.decimals.is_some_and(|decimals| is_rounded(value, decimals, form)) => {
            return Err(Misfit("would be rounded"));
        }
        Value::Float(value) if value.is_finite() => {
            return Ok(Stored::Sql(
                format!("{:e}", if *form == Form::Float { f64::from(value as f32) } else { value }).into(),
            ));
        }
        Value::Decimal(numeral) if !numeral.contains(['N', 'I']) => return Ok(Stored::Sql(numeral)),
        Value::Float(_) | Value::Decimal(_) => return Err(Misfit("is not a finite number")),
        Value::Text(text) => text,
        Value::Bytes(bytes) => bytes.into(),
    };
    match form {
        _ if bytes.len() > writing.max_packet => Err(Misfit("is larger than the server's max_allowed_packet")),
        Form::Date | Form::Datetime(_) | Form::Timestamp(_) => {
            moment(&bytes, form).map(|local| Stored::Text(local.into()))
        }
        Form::Time(_) if duration(&String::from_utf8_lossy(&bytes)).is_none_or(|(hours, _)| hours > 838) => {
            Err(Misfit("is out of range"))
        }
        Form::Json => json(bytes, writing.max_packet),
        Form::Enum(labels) if !is_label(labels, &bytes) => Err(Misfit("is not one of the labels")),
        Form::Set(labels)
            if !bytes.is_empty() && !bytes.split(|byte| *byte == b',').all(|label| is_label(labels, label)) =>
        {
            Err(Misfit("is not a list of the labels"))
        }
        Form::Binary(length) if bytes.len() < *length as usize => Err(Misfit("would be padded")),
        Form::Binary(length) | Form::Varbinary(length) if bytes.len() > *length as usize => Err(TOO_LONG),
        Form::Blob(width) if bytes.len() as u64 >> (8 * width) > 0 => Err(TOO_LONG),
        Form::Text(width) if writing.shape.charset.starts_with("utf8") && bytes.len() as u64 >> (8 * width) > 0 => {
            Err(TOO_LONG)
        }
        _ if kind == Kind::Bytes => Ok(Stored::Bytes(bytes)),
        _ if writing.shape.charset == "utf8mb3" && bytes.iter().any(|byte| *byte >= 0xf0) => {
            Err(Misfit("has a character that utf8mb3 lacks"))
        }
        _ => Ok(Stored::Text(bytes)),
    }
}

#[inline]
pub(super) fn encode<'c>(binding: &Binding<Writing>, column: usize, cell: Cell<'c>) -> Result<Stored<'c>, Fault> {
    let (source, target) = (binding.table.columns[column].kind, &binding.columns[column]);
    // Both servers hold dates that no calendar has.
    let is_own_moment = matches!(source, Kind::Date | Kind::Timestamp { .. } | Kind::Instant { .. })
        && source == target.column.kind
        && Flavour::is_kin(&binding.table.engine);
    match cell {
        Cell::Absent => Err(binding.absent(column)),
        _ => binding.fit(column, cell, |value| {
            let shifted = match (&value, source, target.column.kind) {
                (Value::Text(text), Kind::Instant { .. }, Kind::Timestamp { .. })
                | (Value::Text(text), _, Kind::Instant { .. })
                    if !text.ends_with(b"+00:00") =>
                {
                    in_utc(text)
                }
                _ => None,
            };
            store(shifted.unwrap_or(value), &target.engine, is_own_moment)
        }),
    }
}

/// Puts parameters `$1`, `$2` and so on into one of Trailgate's own statements.
pub(super) fn with_parameters(sql: &str, parameters: &[&str]) -> String {
    join(sql.split('$').enumerate(), "", |(nth, part)| {
        let (number, rest) = part.split_at(part.bytes().take_while(u8::is_ascii_digit).count());
        match number.parse::<usize>().ok().and_then(|number| parameters.get(number.checked_sub(1)?)).filter(|_| nth > 0)
        {
            Some(parameter) => text(parameter) + rest,
            None => part.into(),
        }
    })
}
