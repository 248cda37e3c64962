//! PostgreSQL's forms of a value, and of a row of COPY.

use super::error::{PgError, PgResult};
use trailgate_protocol::row::Cell;

pub(super) const BINARY_HEADER: &[u8] = b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0";
pub(super) const BINARY_TRAILER: &[u8] = b"\xff\xff";

/// The row in one message of a binary COPY, if it has one.
#[inline]
pub(super) fn binary_row(message: &[u8]) -> Option<&[u8]> {
    // No row starts like the header: its first two bytes would count more columns than a table can have.
    Some(message.strip_prefix(BINARY_HEADER).unwrap_or(message)).filter(|row| *row != BINARY_TRAILER)
}

/// Puts the cell for a value in the server's text form. The load and the stream both come through here.
#[inline]
pub(super) fn put_value(text: &[u8], is_bytes: bool, out: &mut Vec<u8>) -> PgResult<()> {
    if is_bytes {
        let bytes = text.strip_prefix(b"\\x").and_then(|digits| hex::decode(digits).ok());
        Cell::Bytes(&bytes.ok_or_else(|| PgError::unexpected("a bytea that is not in hex"))?).put(out);
    } else {
        Cell::Text(text).put(out);
    }
    Ok(())
}

/// Puts the cells of one line. `is_bytes` has an entry for each column.
#[inline]
pub(super) fn read_line(line: &[u8], is_bytes: &[bool], out: &mut Vec<u8>) -> PgResult<()> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let has_escapes = memchr::memchr(b'\\', line).is_some();
    let (mut ends, mut start) = (memchr::memchr_iter(b'\t', line).chain([line.len()]), 0);
    for &is_bytes in is_bytes {
        let end = ends.next().ok_or_else(|| PgError::unexpected("a row with too few columns"))?;
        match &line[start..end] {
            b"\\N" => Cell::Null.put(out),
            field if has_escapes && field.contains(&b'\\') => put_value(&unescape(field), is_bytes, out)?,
            field => put_value(field, is_bytes, out)?,
        }
        start = end + 1;
    }
    Ok(())
}

fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut text = Vec::with_capacity(field.len());
    while let Some(at) = memchr::memchr(b'\\', field).filter(|at| at + 1 < field.len()) {
        text.extend_from_slice(&field[..at]);
        text.push(match field[at + 1] {
            b'b' => 8,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 11,
            b'f' => 12,
            b'r' => b'\r',
            other => other,
        });
        field = &field[at + 2..];
    }
    text.extend_from_slice(field);
    text
}

/// Appends one field of a line.
#[inline]
pub(super) fn write_field(value: Option<&[u8]>, is_bytes: bool, out: &mut Vec<u8>) {
    let is_special = |byte: u8| (byte == b'\\') | (byte == b'\t') | (byte == b'\n') | (byte == b'\r');
    match value {
        None => out.extend_from_slice(b"\\N"),
        Some(bytes) if is_bytes => {
            out.extend_from_slice(b"\\\\x");
            let start = out.len();
            out.resize(start + 2 * bytes.len(), 0);
            // The room is exactly right, which is all that can go wrong.
            let _ = hex::encode_to_slice(bytes, &mut out[start..]);
        }
        // Without an early exit, this loop is vectorised.
        Some(text) if !text.iter().fold(false, |found, &byte| found | is_special(byte)) => out.extend_from_slice(text),
        Some(text) => text.iter().for_each(|&byte| match byte {
            b'\\' => out.extend_from_slice(b"\\\\"),
            b'\t' => out.extend_from_slice(b"\\t"),
            b'\n' => out.extend_from_slice(b"\\n"),
            b'\r' => out.extend_from_slice(b"\\r"),
            _ => out.push(byte),
        }),
    }
}
