//! Reads one value, from the binlog or from a query, into the same cell either way.

use super::charset::Charsets;
use super::error::{MyError, MyResult};
use super::fields::Fields;
use super::json::Json;
use super::shape::{Form, Shape};
use crate::sql::quote;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr};
use trailgate_protocol::row::Cell;

pub(super) struct Values {
    pub charsets: Charsets,
    text: Vec<u8>,
}

/// Groups of nine digits take four bytes, and what is left over at either end takes these.
const DECIMAL_BYTES: [usize; 10] = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4];

pub(super) fn decimal(fields: &mut Fields<'_>, precision: u8, scale: u8, out: &mut Vec<u8>) -> MyResult<()> {
    let (whole, scale) = (usize::from(precision.saturating_sub(scale)), usize::from(scale));
    let groups = [whole % 9].into_iter().chain(std::iter::repeat_n(9, whole / 9 + scale / 9)).chain([scale % 9]);
    let (is_negative, mut digits) =
        (fields.0.first().is_some_and(|first| first & 0x80 == 0), Vec::with_capacity(whole + scale));
    for (nth, count) in groups.filter(|count| *count > 0).enumerate() {
        let bits = 8 * DECIMAL_BYTES[count];
        let flips = if is_negative { (1 << bits) - 1 } else { 0 } ^ u64::from(nth == 0) << (bits - 1);
        write!(digits, "{:0count$}", fields.big(bits / 8)? ^ flips)?;
    }
    let (whole, fraction) = digits.split_at(whole);
    out.extend((is_negative && digits.iter().any(|digit| *digit != b'0')).then_some(b'-'));
    out.extend(whole.iter().position(|digit| *digit != b'0').map_or(&b"0"[..], |first| &whole[first..]));
    out.extend((scale > 0).then_some(&b'.').into_iter().chain(fraction));
    Ok(())
}

pub(super) fn time(is_negative: bool, packed: u64, out: &mut Vec<u8>) -> MyResult<()> {
    let sign = if is_negative { "-" } else { "" };
    Ok(write!(out, "{sign}{:02}:{:02}:{:02}", packed >> 12 & 0x3ff, packed >> 6 & 63, packed & 63)?)
}

pub(super) fn datetime(packed: u64, out: &mut Vec<u8>) -> MyResult<()> {
    let months = packed >> 22 & 0x1_ffff;
    write!(out, "{:04}-{:02}-{:02} ", months / 13, months % 13, packed >> 17 & 31)?;
    time(false, packed & 0x1_ffff, out)
}

/// Two decimals to a byte.
fn decimals(fraction: u64, bytes: usize, out: &mut Vec<u8>) -> MyResult<()> {
    if fraction > 0 { Ok(write!(out, ".{fraction:00$}", 2 * bytes)?) } else { Ok(()) }
}

/// Less trailing zeros, and with its zone if it is an instant.
fn finish_moment(form: &Form, text: &mut Vec<u8>) {
    if text.contains(&b'.') {
        while text.pop_if(|last| *last == b'0').is_some() {}
        text.pop_if(|last| *last == b'.');
    }
    if let Form::Timestamp(_) = form {
        text.extend(b"+00");
    }
}

#[inline]
pub(super) fn put(cell: Cell<'_>, out: &mut Vec<u8>) -> MyResult<()> {
    cell.put(out);
    Ok(())
}

fn unsigned(value: u64, out: &mut Vec<u8>) -> MyResult<()> {
    let mut digits = itoa::Buffer::new();
    put(i64::try_from(value).map_or_else(|_| Cell::Text(digits.format(value).as_bytes()), Cell::Integer), out)
}

/// MariaDB shortens even a single zero group, which the standard form does not.
fn inet6(address: Ipv6Addr) -> String {
    let groups = address.segments();
    if let ([0, 0, 0, 0, 0, 0, 1..=0xffff, _], Some(v4)) | ([0, 0, 0, 0, 0, 0xffff, ..], Some(v4)) =
        (groups, address.to_ipv4())
    {
        return format!("::{}{v4}", if groups[5] == 0 { "" } else { "ffff:" });
    }
    let text = address.to_string();
    match groups.iter().position(|group| *group == 0).filter(|_| !text.contains("::")) {
        Some(zero) => [&groups[..zero], &groups[zero + 1..]]
            .map(|part| crate::sql::join(part, ":", |group| format!("{group:x}")))
            .join("::"),
        None => text,
    }
}

/// What to select so that [`Values::selected`] loses nothing. A bare FLOAT is printed with six digits.
pub(super) fn selection(name: &str, shape: &Shape) -> String {
    match shape.form {
        Form::Float | Form::Double => format!("{} * 1e0", quote(name)),
        Form::Bit(_) => format!("CAST({} AS UNSIGNED)", quote(name)),
        _ => quote(name),
    }
}

impl Values {
    pub fn new(charsets: Charsets) -> Self {
        Self { charsets, text: Vec::new() }
    }

    /// Puts the cell for a value that a query gave, in the character set `charset`.
    #[inline]
    pub fn selected(&mut self, form: &Form, charset: &str, value: Option<&[u8]>, out: &mut Vec<u8>) -> MyResult<()> {
        let Some(bytes) = value else { return put(Cell::Null, out) };
        let numeral = || str::from_utf8(bytes).unwrap_or_default();
        match form {
            Form::Integer { unsigned: false, .. } => {
                Cell::Integer(numeral().parse().map_err(MyError::unreadable)?).put(out)
            }
            Form::Integer { .. } | Form::Year | Form::Bit(_) => {
                unsigned(numeral().parse().map_err(MyError::unreadable)?, out)?
            }
            Form::Float => {
                Cell::Real(f64::from(numeral().parse::<f64>().map_err(MyError::unreadable)? as f32)).put(out)
            }
            Form::Double => Cell::Real(numeral().parse().map_err(MyError::unreadable)?).put(out),
            Form::Decimal(..) => {
                let filled = bytes.windows(2).take_while(|pair| pair[0] == b'0' && pair[1] != b'.').count();
                Cell::Text(&bytes[filled..]).put(out);
            }
            Form::Time(_) | Form::Datetime(_) | Form::Timestamp(_) => {
                bytes.clone_into(&mut self.text);
                finish_moment(form, &mut self.text);
                Cell::Text(&self.text).put(out);
            }
            Form::Binary(_) | Form::Varbinary(_) | Form::Blob(_) | Form::Geometry(_) => Cell::Bytes(bytes).put(out),
            _ => Cell::Text(self.charsets.decode(charset, bytes, &mut self.text)?).put(out),
        }
        Ok(())
    }

    /// Puts the cell for a value in a row event. `width` is how many bytes its length or its label's number takes.
    #[inline]
    pub fn logged(&mut self, shape: &Shape, width: usize, fields: &mut Fields<'_>, out: &mut Vec<u8>) -> MyResult<()> {
        let text = &mut self.text;
        text.clear();
        let mut padded = |length: usize| {
            fields.sized(width).map(|bytes| [bytes, &vec![0; length.saturating_sub(bytes.len())]].concat())
        };
        match &shape.form {
            // The binlog leaves out trailing zero bytes.
            Form::Binary(length) => return put(Cell::Bytes(&padded(*length as usize)?), out),
            Form::Uuid => text.extend(super::gtid::uuid(&padded(16)?).bytes()),
            Form::Inet4 => write!(text, "{}", Ipv4Addr::from_bits(Fields(&padded(4)?).big(4)? as u32))?,
            Form::Inet6 => text.extend(
                inet6(Ipv6Addr::from_bits(padded(16)?.iter().fold(0, |bits, byte| bits << 8 | u128::from(*byte))))
                    .bytes(),
            ),
            Form::Integer { bits, unsigned: false } => {
                return put(Cell::Integer(fields.signed(usize::from(bits / 8))?), out);
            }
            Form::Integer { bits, .. } => return unsigned(fields.little(usize::from(bits / 8))?, out),
            Form::Year => {
                return unsigned(fields.little(1).map(|year| if year == 0 { 0 } else { 1900 + year })?, out);
            }
            Form::Bit(bits) => return unsigned(fields.big(usize::from(bits.div_ceil(8)))?, out),
            Form::Float => return put(Cell::Real(f32::from_bits(fields.little(4)? as u32).into()), out),
            Form::Double => return put(Cell::Real(f64::from_bits(fields.little(8)?)), out),
            Form::Varbinary(_) | Form::Blob(_) | Form::Geometry(_) => {
                return put(Cell::Bytes(fields.sized(width)?), out);
            }
            Form::Char(_) | Form::Varchar(_) | Form::Text(_) | Form::JsonText => {
                return put(Cell::Text(self.charsets.decode(&shape.charset, fields.sized(width)?, text)?), out);
            }
            Form::Decimal(precision, scale) => decimal(fields, *precision, *scale, text)?,
            Form::Date => {
                let packed = fields.little(3)?;
                write!(text, "{:04}-{:02}-{:02}", packed >> 9, packed >> 5 & 15, packed & 31)?;
            }
            Form::Time(digits) | Form::Datetime(digits) | Form::Timestamp(digits) => {
                moment(&shape.form, usize::from(digits.div_ceil(2).min(3)), fields, text)?;
                finish_moment(&shape.form, text);
            }
            // Zero stands for a label that was not in the list, and reads as empty.
            Form::Enum(labels) => text.extend(
                labels.get((fields.little(width)? as usize).wrapping_sub(1)).map_or("", String::as_str).bytes(),
            ),
            Form::Set(labels) => {
                let bits = fields.little(width)?;
                for (_, label) in labels.iter().take(64).enumerate().filter(|(bit, _)| bits >> bit & 1 == 1) {
                    text.extend((!text.is_empty()).then_some(b',').into_iter().chain(label.bytes()));
                }
            }
            Form::Json => Json::parse(fields.sized(width)?)?.print(text),
        }
        put(Cell::Text(text), out)
    }
}

/// `bytes` is what the fraction of a second takes.
fn moment(form: &Form, bytes: usize, fields: &mut Fields<'_>, text: &mut Vec<u8>) -> MyResult<()> {
    match form {
        // One signed number, so a negative time's fraction counts down from the next second.
        Form::Time(_) => {
            let signed = fields.big(3 + bytes)? as i64 - (0x80_0000 << (8 * bytes));
            time(signed < 0, signed.unsigned_abs() >> (8 * bytes), text)?;
            return decimals(signed.unsigned_abs() & ((1 << (8 * bytes)) - 1), bytes, text);
        }
        Form::Datetime(_) => datetime(fields.big(5)?, text)?,
        _ if fields.0.iter().take(4 + bytes).all(|byte| *byte == 0) => datetime(fields.big(4)?, text)?,
        _ => {
            let at = time::UtcDateTime::from_unix_timestamp(fields.big(4)? as i64).map_err(MyError::unreadable)?;
            write!(text, "{} {:02}:{:02}:{:02}", at.date(), at.hour(), at.minute(), at.second())?;
        }
    }
    decimals(fields.big(bytes)?, bytes, text)
}
