//! Rows as packed bytes, read through borrowed views.
//!
//! A row is a little-endian `u32` length and then its cells. A cell is a varint, `length << 2 | tag`,
//! and then that many bytes. Tag 0 is NULL (length 0), absent (the varint is 4, and no bytes follow)
//! or a big-endian double (length 8); 1 is text; 2 is bytes; 3 is a shortest big-endian integer.
//! Equal values have equal bytes, and small non-negative numbers sort in numeric order.

use crate::encoding::{FormatError, put_varint, take, take_array, take_varint};
use std::{borrow::Cow, fmt};

const NULL: u64 = 0;
const ABSENT: u64 = 4;
const REAL: u64 = 8 << 2;
const TEXT: u64 = 1;
const BYTES: u64 = 2;
const INTEGER: u64 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    Null,
    /// The log left this column out, and the row keeps the value that it has.
    Absent,
    Integer(i64),
    Real(f64),
    /// Meant to be UTF-8, which not every engine enforces.
    Text(&'a [u8]),
    Bytes(&'a [u8]),
}

impl<'a> Cell<'a> {
    #[inline]
    pub fn put(self, out: &mut Vec<u8>) {
        let mut tagged = |tag: u64, bytes: &[u8]| {
            put_varint(out, (bytes.len() as u64) << 2 | tag);
            out.extend_from_slice(bytes);
        };
        match self {
            Cell::Null => tagged(NULL, &[]),
            Cell::Absent => tagged(ABSENT, &[]),
            Cell::Integer(value) => tagged(INTEGER, &value.to_be_bytes()[value.leading_zeros() as usize / 8..]),
            Cell::Real(value) => tagged(0, &value.to_be_bytes()),
            Cell::Text(text) => tagged(TEXT, text),
            Cell::Bytes(bytes) => tagged(BYTES, bytes),
        }
    }

    #[inline]
    fn take(input: &mut &'a [u8]) -> Result<Self, FormatError> {
        let head = take_varint(input)?;
        Ok(match (head & 3, head) {
            (TEXT, _) => Cell::Text(take(input, head >> 2)?),
            (BYTES, _) => Cell::Bytes(take(input, head >> 2)?),
            (INTEGER, _) if head >> 2 <= 8 => {
                Cell::Integer(take(input, head >> 2)?.iter().fold(0, |value, byte| value << 8 | i64::from(*byte)))
            }
            (_, NULL) => Cell::Null,
            (_, ABSENT) => Cell::Absent,
            (_, REAL) => Cell::Real(f64::from_be_bytes(take_array(input)?)),
            _ => return Err(FormatError::malformed("unknown kind of cell")),
        })
    }

    /// Whether the two are stored alike. Unlike `==`, this tells 0.0 from -0.0.
    #[inline]
    pub fn is(self, other: Cell<'_>) -> bool {
        match (self, other) {
            (Cell::Real(a), Cell::Real(b)) => a.to_bits() == b.to_bits(),
            _ => self == other,
        }
    }

    /// The whole value for a person to read, with bytes in hex. `None` if there is no value.
    pub fn to_text(self) -> Option<String> {
        match self {
            Cell::Null | Cell::Absent => None,
            Cell::Text(text) => Some(String::from_utf8_lossy(text).into()),
            Cell::Bytes(bytes) => Some(format!("\\x{}", hex::encode(bytes))),
            number => Some(number.to_string()),
        }
    }

    #[inline]
    pub fn is_absent(self) -> bool {
        matches!(self, Cell::Absent)
    }
}

/// For messages: short, and safe to print.
impl fmt::Display for Cell<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_BYTES: usize = 60;
        let cut = |bytes: &[u8]| (bytes.len().min(SHOWN_BYTES), if bytes.len() > SHOWN_BYTES { "..." } else { "" });
        match *self {
            Cell::Null => f.write_str("NULL"),
            Cell::Absent => f.write_str("(unchanged)"),
            Cell::Integer(value) => write!(f, "{value}"),
            Cell::Real(value) => write!(f, "{value:?}"),
            Cell::Text(text) => {
                let (shown, more) = cut(text);
                write!(f, "'{}{more}'", String::from_utf8_lossy(&text[..shown]).escape_debug())
            }
            Cell::Bytes(bytes) => {
                let (shown, more) = cut(bytes);
                write!(f, "x'{}{more}'", hex::encode(&bytes[..shown]))
            }
        }
    }
}

/// Appends one row, whose cells `fill` puts.
#[inline]
pub fn put_row<E>(out: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>) -> Result<(), E>) -> Result<(), E> {
    let start = out.len();
    out.extend([0; 4]);
    fill(out)?;
    // A row too long for this field is refused by the size limit of whatever holds it.
    let length = u32::try_from(out.len() - start - 4).unwrap_or(u32::MAX);
    out[start..start + 4].copy_from_slice(&length.to_le_bytes());
    Ok(())
}

/// The cells of one row, known to be well formed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Row<'a>(&'a [u8]);

impl<'a> Row<'a> {
    /// Takes a row from `input`, checking that it has exactly `columns` cells.
    #[inline]
    pub fn take(input: &mut &'a [u8], columns: usize) -> Result<Self, FormatError> {
        let length = u32::from_le_bytes(take_array(input)?);
        let bytes = take(input, length.into())?;
        let mut rest = bytes;
        for _ in 0..columns {
            Cell::take(&mut rest)?;
        }
        if rest.is_empty() { Ok(Row(bytes)) } else { Err(FormatError::malformed("a row has too many cells")) }
    }

    pub fn put(self, out: &mut Vec<u8>) {
        out.extend((self.0.len() as u32).to_le_bytes());
        out.extend_from_slice(self.0);
    }

    #[inline]
    pub fn cells(self) -> impl Iterator<Item = Cell<'a>> {
        let mut rest = self.0;
        std::iter::from_fn(move || if rest.is_empty() { None } else { Cell::take(&mut rest).ok() })
    }

    /// Equal rows have equal bytes.
    #[inline]
    pub fn packed(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn is_complete(self) -> bool {
        !self.cells().any(Cell::is_absent)
    }

    /// The packed cells of `columns`, which must ascend; `None` if any of them is absent.
    #[inline]
    pub fn key(self, columns: &[usize]) -> Option<Cow<'a, [u8]>> {
        let (mut rest, mut next) = (self.0, 0);
        let (mut run_start, mut earlier_runs) = (0, Vec::new());
        for (nth, &column) in columns.iter().enumerate() {
            let offset = |rest: &[u8]| self.0.len() - rest.len();
            if column > next && nth > 0 {
                earlier_runs.extend_from_slice(&self.0[run_start..offset(rest)]);
            }
            for _ in next..column {
                Cell::take(&mut rest).ok()?;
                run_start = offset(rest);
            }
            Cell::take(&mut rest).ok().filter(|cell| !cell.is_absent())?;
            next = column + 1;
        }
        let run = &self.0[run_start..self.0.len() - rest.len()];
        if earlier_runs.is_empty() {
            return Some(Cow::Borrowed(run));
        }
        earlier_runs.extend_from_slice(run);
        Some(Cow::Owned(earlier_runs))
    }

    /// This row with one more cell.
    #[inline]
    pub fn with(self, cell: Cell<'_>) -> RowBuf<'static> {
        let mut bytes = Vec::with_capacity(self.0.len() + 16);
        bytes.extend_from_slice(self.0);
        cell.put(&mut bytes);
        RowBuf(Cow::Owned(bytes))
    }

    /// This row with its absent cells taken from `earlier`.
    #[inline]
    pub fn over(self, earlier: Row<'_>) -> RowBuf<'a> {
        if self.is_complete() {
            return self.into();
        }
        self.cells().zip(earlier.cells()).map(|(new, old)| if new.is_absent() { old } else { new }).collect()
    }
}

/// A row that is borrowed from its batch until it has to be changed.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RowBuf<'a>(Cow<'a, [u8]>);

impl RowBuf<'_> {
    #[inline]
    pub fn into_owned(self) -> RowBuf<'static> {
        RowBuf(Cow::Owned(self.0.into_owned()))
    }

    #[inline]
    pub fn row(&self) -> Row<'_> {
        Row(&self.0)
    }
}

impl<'a> From<Row<'a>> for RowBuf<'a> {
    #[inline]
    fn from(row: Row<'a>) -> Self {
        Self(Cow::Borrowed(row.0))
    }
}

impl<'c> FromIterator<Cell<'c>> for RowBuf<'_> {
    fn from_iter<I: IntoIterator<Item = Cell<'c>>>(cells: I) -> Self {
        let mut bytes = Vec::new();
        cells.into_iter().for_each(|cell| cell.put(&mut bytes));
        Self(Cow::Owned(bytes))
    }
}
