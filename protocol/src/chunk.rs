//! The rows of a load: the same cells as in the stream, compressed a run at a time.

use crate::encoding::{Compressor, Decompressor, FormatError, MAX_ROW_BYTES};
use crate::row::{Row, put_row};

const FULL_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct ChunkWriter {
    rows: Vec<u8>,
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
        FormatError::check_size(self.rows.len() - start, MAX_ROW_BYTES)?;
        if self.rows.len() < FULL_BYTES { Ok(None) } else { Ok(self.flush()?) }
    }

    pub fn flush(&mut self) -> Result<Option<Vec<u8>>, FormatError> {
        if self.rows.is_empty() {
            return Ok(None);
        }
        let packed = self.compressor.compress(&self.rows)?;
        self.rows.clear();
        self.rows.shrink_to(2 * FULL_BYTES);
        Ok(Some(packed))
    }
}

pub struct Chunk(Vec<u8>);

impl Chunk {
    pub fn unpack(packed: &[u8], decompressor: &mut Decompressor) -> Result<Self, FormatError> {
        decompressor.decompress(packed).map(Self)
    }

    pub fn rows(&self, columns: usize) -> Result<Vec<Row<'_>>, FormatError> {
        let (mut rest, mut rows) = (self.0.as_slice(), Vec::new());
        while !rest.is_empty() {
            rows.push(Row::take(&mut rest, columns)?);
        }
        Ok(rows)
    }
}
