//! MySQL's binary JSON, printed exactly as the server prints it, so that a load and the binlog agree.

use super::error::{MyError, MyResult};
use super::fields::{Fields, lossy};
use super::values;
use base64::Engine;
use std::io::Write;

/// The server allows 100.
const MAX_DEPTH: u32 = 150;

pub(super) enum Json {
    /// In the server's order: shorter keys first.
    Object(Vec<(String, Json)>),
    Array(Vec<Json>),
    /// As it is printed.
    Scalar(Vec<u8>),
}

fn malformed() -> MyError {
    MyError::unreadable("a JSON document that is not well formed")
}

fn quoted(text: &[u8]) -> Vec<u8> {
    serde_json::to_vec(&String::from_utf8_lossy(text)).unwrap_or_default()
}

/// The shortest digits that read back, with an exponent only where the server writes one.
fn double(value: f64) -> String {
    let (scientific, plain) = (format!("{value:e}"), value.to_string());
    let exponent: i32 = scientific.rsplit('e').next().and_then(|exponent| exponent.parse().ok()).unwrap_or(0);
    match plain.contains('.') {
        true if exponent >= -15 && plain.len() <= 34 => plain,
        false if exponent < 15 => plain + ".0",
        _ => scientific,
    }
}

fn sized<'a>(fields: &mut Fields<'a>) -> MyResult<&'a [u8]> {
    let mut length = 0;
    for shift in (0..35).step_by(7) {
        let byte = fields.byte()?;
        length |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            break;
        }
    }
    fields.take(length)
}

/// A value of one of SQL's types, which JSON has no word for.
fn opaque(sql_type: u8, mut data: Fields<'_>) -> MyResult<Vec<u8>> {
    let mut out = Vec::new();
    match sql_type {
        246 => {
            let (precision, scale) = (data.byte()?, data.byte()?);
            return values::decimal(&mut data, precision, scale, &mut out).map(|()| out);
        }
        7 | 10..=12 => {
            let packed = data.signed(8)?;
            let (whole, micros) = (packed.unsigned_abs() >> 24, packed.unsigned_abs() & 0xff_ffff);
            if sql_type == 11 {
                values::time(packed < 0, whole, &mut out)?
            } else {
                values::datetime(whole, &mut out)?
            }
            if sql_type == 10 { out.truncate(10) } else { write!(out, ".{micros:06}")? }
        }
        253 => out.extend(data.0),
        _ => {
            let lines: Vec<String> =
                data.0.chunks(57).map(|line| base64::engine::general_purpose::STANDARD.encode(line)).collect();
            write!(out, "base64:type{sql_type}:{}", lines.join("\n"))?;
        }
    }
    Ok(quoted(&out))
}

enum Leg {
    Key(String),
    Index(usize),
    /// `[last-1]` is 1.
    FromLast(usize),
}

impl Leg {
    fn index(text: &str) -> Option<Self> {
        match text.strip_prefix("last") {
            Some("") => Some(Leg::FromLast(0)),
            Some(back) => back.strip_prefix('-')?.parse().ok().map(Leg::FromLast),
            None => text.parse().ok().map(Leg::Index),
        }
    }

    fn within(self, parent: &Json) -> Self {
        match (self, parent) {
            (Leg::FromLast(back), Json::Array(items)) => Leg::Index(items.len().saturating_sub(back.saturating_add(1))),
            (leg, _) => leg,
        }
    }
}

fn legs(path: &str) -> Option<Vec<Leg>> {
    let (mut rest, mut legs) = (path.strip_prefix('$')?, Vec::new());
    while !rest.is_empty() {
        let (leg, length) = if let Some((index, _)) = rest.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (Leg::index(index)?, index.len() + 2)
        } else if rest.starts_with(".\"") {
            let mut strings = serde_json::Deserializer::from_str(&rest[1..]).into_iter::<String>();
            (Leg::Key(strings.next()?.ok()?), strings.byte_offset() + 1)
        } else {
            let key = rest.strip_prefix('.')?.split(['.', '[']).next()?;
            (Leg::Key(key.into()), key.len() + 1)
        };
        legs.push(leg);
        rest = rest.get(length..)?;
    }
    Some(legs)
}

impl Json {
    /// An empty value is what a NOT NULL column gets in place of none, and reads as null.
    pub fn parse(bytes: &[u8]) -> MyResult<Self> {
        bytes.split_first().map_or(Ok(Json::Scalar("null".into())), |(kind, data)| Self::read(*kind, data, 0))
    }

    fn read(kind: u8, data: &[u8], depth: u32) -> MyResult<Self> {
        let mut fields = Fields(data);
        Ok(Json::Scalar(match kind {
            0..=3 if depth < MAX_DEPTH => {
                return Self::read_container(kind < 2, if kind % 2 == 1 { 4 } else { 2 }, data, depth);
            }
            4 => (*["null", "true", "false"].get(usize::from(fields.byte()?)).ok_or_else(malformed)?).into(),
            5 | 7 | 9 => fields.signed(1 << ((kind - 3) / 2))?.to_string().into(),
            6 | 8 | 10 => fields.little(1 << ((kind - 4) / 2))?.to_string().into(),
            11 => double(f64::from_bits(fields.little(8)?)).into(),
            12 => quoted(sized(&mut fields)?),
            15 => opaque(fields.byte()?, Fields(sized(&mut fields)?))?,
            _ => return Err(malformed()),
        }))
    }

    /// A document that was changed in place has gaps, so every offset is followed.
    fn read_container(is_object: bool, width: usize, data: &[u8], depth: u32) -> MyResult<Self> {
        let (mut header, at) = (Fields(data), |offset: u64| data.get(offset as usize..).ok_or_else(malformed));
        let (count, _bytes) = (header.little(width)?, header.little(width)?);
        let mut key = |_| Ok(lossy(Fields(at(header.little(width)?)?).take(header.little(2)? as usize)?));
        let keys: Vec<String> = (0..if is_object { count } else { 0 }).map(&mut key).collect::<MyResult<_>>()?;
        let values = (0..count).map(|_| {
            let (kind, slot) = (header.byte()?, header.take(width)?);
            let is_inline = matches!(kind, 4..=6) || (width == 4 && matches!(kind, 7 | 8));
            Self::read(kind, if is_inline { slot } else { at(Fields(slot).little(width)?)? }, depth + 1)
        });
        let values: Vec<Json> = values.collect::<MyResult<_>>()?;
        Ok(if is_object { Json::Object(keys.into_iter().zip(values).collect()) } else { Json::Array(values) })
    }

    /// Applies the steps that the binlog has in place of a partly updated document.
    pub fn update(&mut self, mut steps: Fields<'_>) -> MyResult<()> {
        const INSERT: u8 = 1;
        const REMOVE: u8 = 2;
        while !steps.0.is_empty() {
            let (operation, mut legs) = (steps.byte()?, legs(&lossy(steps.string()?)).ok_or_else(malformed)?);
            let value = if operation == REMOVE { None } else { Some(Self::parse(steps.string()?)?) };
            let last = legs.pop();
            let parent = legs.into_iter().try_fold(&mut *self, |parent, leg| match (leg.within(parent), parent) {
                (Leg::Key(key), Json::Object(members)) => {
                    members.iter_mut().find(|(name, _)| *name == key).map(|(_, value)| value)
                }
                (Leg::Index(index), Json::Array(items)) => items.get_mut(index),
                // A value that is no array counts as an array of itself.
                (Leg::Index(0) | Leg::FromLast(0), parent) => Some(parent),
                _ => None,
            });
            let parent = parent.ok_or_else(malformed)?;
            let last = last.map(|leg| leg.within(parent));
            match (parent, last, value) {
                (Json::Object(members), Some(Leg::Key(key)), value) => {
                    members.retain(|(name, _)| *name != key);
                    let at = members.partition_point(|(name, _)| (name.len(), name) < (key.len(), &key));
                    members.splice(at..at, value.map(|value| (key, value)));
                }
                (Json::Array(items), Some(Leg::Index(index)), Some(value)) if operation == INSERT => {
                    items.insert(index.min(items.len()), value)
                }
                (Json::Array(items), Some(Leg::Index(index)), value) if index < items.len() => {
                    drop(items.splice(index..=index, value))
                }
                (whole, None | Some(Leg::Index(0) | Leg::FromLast(0)), Some(value)) if operation != INSERT => {
                    *whole = value
                }
                _ => return Err(malformed()),
            }
        }
        Ok(())
    }

    pub fn print(&self, out: &mut Vec<u8>) {
        let comma = |nth: usize| if nth > 0 { &b", "[..] } else { b"" };
        match self {
            Json::Scalar(text) => out.extend(text),
            Json::Array(items) => {
                out.push(b'[');
                for (nth, item) in items.iter().enumerate() {
                    out.extend(comma(nth));
                    item.print(out);
                }
                out.push(b']');
            }
            Json::Object(members) => {
                out.push(b'{');
                for (nth, (key, value)) in members.iter().enumerate() {
                    out.extend([comma(nth), &quoted(key.as_bytes()), b": "].concat());
                    value.print(out);
                }
                out.push(b'}');
            }
        }
    }
}
