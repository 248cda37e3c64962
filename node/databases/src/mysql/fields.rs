//! Reads the fields of a packet or an event, never past its end.

use super::error::{MyError, MyResult};

#[derive(Clone, Copy, Default)]
pub(super) struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    #[inline]
    pub fn take(&mut self, count: usize) -> MyResult<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| MyError::unreadable("a message that ends too soon"))
    }

    #[inline]
    pub fn byte(&mut self) -> MyResult<u8> {
        Ok(self.take(1)?[0])
    }

    #[inline]
    pub fn little(&mut self, bytes: usize) -> MyResult<u64> {
        Ok(self.take(bytes)?.iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    #[inline]
    pub fn big(&mut self, bytes: usize) -> MyResult<u64> {
        Ok(self.take(bytes)?.iter().fold(0, |value, byte| value << 8 | u64::from(*byte)))
    }

    #[inline]
    pub fn signed(&mut self, bytes: usize) -> MyResult<i64> {
        let spare = 64 - 8 * bytes.clamp(1, 8);
        Ok((self.little(bytes)? << spare) as i64 >> spare)
    }

    /// The protocol's length-encoded integer.
    #[inline]
    pub fn packed(&mut self) -> MyResult<u64> {
        match self.byte()? {
            0xfc => self.little(2),
            0xfd => self.little(3),
            0xfe => self.little(8),
            small => Ok(small.into()),
        }
    }

    #[inline]
    pub fn string(&mut self) -> MyResult<&'a [u8]> {
        let length = self.packed()?;
        self.take(length as usize)
    }

    /// Bytes whose length comes first, in `bytes` bytes.
    #[inline]
    pub fn sized(&mut self, bytes: usize) -> MyResult<&'a [u8]> {
        let length = self.little(bytes)?;
        self.take(length as usize)
    }

    /// A value of a result's row.
    #[inline]
    pub fn nullable(&mut self) -> MyResult<Option<&'a [u8]>> {
        if self.0.first() == Some(&0xfb) { self.byte().map(|_| None) } else { self.string().map(Some) }
    }

    /// Reads one item after another, to the end.
    pub fn all<T>(mut self, mut item: impl FnMut(&mut Self) -> MyResult<T>) -> MyResult<Vec<T>> {
        std::iter::from_fn(|| (!self.0.is_empty()).then(|| item(&mut self))).collect()
    }
}

#[inline]
pub(super) fn has_bit(bitmap: &[u8], index: usize) -> bool {
    bitmap.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
}

pub(super) fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}
