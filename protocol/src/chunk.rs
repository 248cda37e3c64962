//! The rows of a load, compressed a run at a time. A chunk ends with their count, as a little-endian `u32`.

use crate::encoding::{Compressor, Decompressor, FormatError, MAX_ROW_BYTES};
use crate::row::{Row, put_row};
use serde::{Deserialize, Serialize};

const FULL_BYTES: usize = 512 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    /// The same cells as in the stream.
    Cells,
    /// As the source's engine writes them, for a target that is of that engine and has the same types.
    Native,
}

#[derive(Default)]
pub struct ChunkWriter {
    rows: Vec<u8>,
    count: u32,
    compressor: Compressor,
}

impl ChunkWriter {
    /// Adds the row whose cells `fill` puts, and returns a chunk if that filled one.
    #[inline]
    pub fn push<E: From<FormatError>>(
        &mut self,
        fill: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<Option<Vec<u8>>, E> {
        let start = self.rows.len();
        put_row(&mut self.rows, fill)?;
        Ok(self.added(start)?)
    }

    /// As [`Self::push`], for a row in [`Form::Native`].
    #[inline]
    pub fn push_native(&mut self, row: &[u8]) -> Result<Option<Vec<u8>>, FormatError> {
        self.rows.extend_from_slice(row);
        self.added(self.rows.len() - row.len())
    }

    #[inline]
    fn added(&mut self, start: usize) -> Result<Option<Vec<u8>>, FormatError> {
        FormatError::check_size(self.rows.len() - start, MAX_ROW_BYTES)?;
        self.count += 1;
        if self.rows.len() < FULL_BYTES { Ok(None) } else { self.flush() }
    }

    pub fn flush(&mut self) -> Result<Option<Vec<u8>>, FormatError> {
        if self.rows.is_empty() {
            return Ok(None);
        }
        self.rows.extend(std::mem::take(&mut self.count).to_le_bytes());
        let packed = self.compressor.compress(&self.rows)?;
        self.rows.clear();
        self.rows.shrink_to(2 * FULL_BYTES);
        Ok(Some(packed))
    }
}

pub struct Chunk {
    rows: Vec<u8>,
    pub count: u64,
}

impl Chunk {
    pub fn unpack(packed: &[u8], decompressor: &mut Decompressor) -> Result<Self, FormatError> {
        let mut rows = decompressor.decompress(packed)?;
        let count = u32::from_le_bytes(*rows.last_chunk().ok_or(FormatError::Truncated)?);
        rows.truncate(rows.len() - size_of::<u32>());
        Ok(Self { rows, count: count.into() })
    }

    pub fn rows(&self, columns: usize) -> Result<Vec<Row<'_>>, FormatError> {
        let (mut rest, mut rows) = (self.rows.as_slice(), Vec::new());
        while !rest.is_empty() {
            rows.push(Row::take(&mut rest, columns)?);
        }
        Ok(rows)
    }

    pub fn native_rows(&self) -> &[u8] {
        &self.rows
    }
}
