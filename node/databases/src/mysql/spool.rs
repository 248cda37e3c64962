//! Holds a transaction's events until its end, on disk if they are many.

use super::error::{MyError, MyResult};
use super::fields::Fields;
use std::io::{Read, Seek, Write};
use tempfile::SpooledTempFile;
use trailgate_protocol::fault::Fault;

const HELD_IN_MEMORY: usize = 8 << 20;
const HELD_WHILE_PREPARED: u64 = 64 << 10;

/// Events, each as its type, its length and its body. Row events have lost their version and their compression.
pub(super) struct Spool {
    file: SpooledTempFile,
    pub bytes: u64,
}

impl Default for Spool {
    fn default() -> Self {
        Self { file: SpooledTempFile::new(HELD_IN_MEMORY), bytes: 0 }
    }
}

fn no_room(error: std::io::Error) -> MyError {
    Fault::transient("a large transaction cannot be kept until its end")
        .cause(error)
        .remedy("make room in the folder for temporary files, or set TMPDIR")
        .into()
}

impl Spool {
    pub fn push(&mut self, kind: u8, parts: &[&[u8]]) -> MyResult<()> {
        let length = parts.iter().map(|part| part.len()).sum::<usize>() as u64;
        self.bytes += 8 + length;
        [&(length << 8 | u64::from(kind)).to_le_bytes()[..]]
            .iter()
            .chain(parts)
            .try_for_each(|part| self.file.write_all(part))
            .map_err(no_room)
    }

    pub fn cut_to(&mut self, bytes: u64) -> MyResult<()> {
        self.bytes = bytes;
        self.file.seek(std::io::SeekFrom::Start(bytes)).map(drop).map_err(no_room)
    }

    /// For events that may have to wait long.
    pub fn put_aside(mut self) -> MyResult<Self> {
        if self.bytes > HELD_WHILE_PREPARED {
            self.file.roll().map_err(no_room)?;
        }
        Ok(self)
    }

    pub fn replay(mut self, mut each: impl FnMut(u8, Fields<'_>) -> MyResult<()>) -> MyResult<()> {
        self.file.rewind().map_err(no_room)?;
        let (mut head, mut body) = ([0; 8], Vec::new());
        while self.bytes > 0 {
            self.file.read_exact(&mut head).map_err(no_room)?;
            body.resize((u64::from_le_bytes(head) >> 8) as usize, 0);
            self.file.read_exact(&mut body).map_err(no_room)?;
            self.bytes -= 8 + body.len() as u64;
            each(head[0], Fields(&body))?;
        }
        Ok(())
    }
}
