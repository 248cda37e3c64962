//! The byte-level building blocks of every format: bincode, zstd and varints, each with a bound.

use serde::{Serialize, de::DeserializeOwned};

/// The most that one bincode message may hold. The catalogue of a very large database is the biggest.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// The most that one changed row may take, its old and new images together.
pub const MAX_ROW_BYTES: usize = 512 << 20;
/// The most that a batch or a load chunk may hold: a full one, and then the largest row.
pub const MAX_PAYLOAD_BYTES: usize = MAX_ROW_BYTES + MAX_MESSAGE_BYTES;

const ZSTD_LEVEL: i32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("the data ends too early")]
    Truncated,
    #[error("the checksum does not match")]
    Checksum,
    #[error("format version {0} is not known to this release")]
    Version(u16),
    #[error("{bytes} bytes is past the limit of {limit}")]
    TooLarge { bytes: usize, limit: usize },
    #[error("malformed data: {0}")]
    Malformed(String),
}

impl FormatError {
    pub(crate) fn malformed(why: impl ToString) -> Self {
        Self::Malformed(why.to_string())
    }

    pub fn check_size(bytes: usize, limit: usize) -> Result<(), Self> {
        if bytes > limit { Err(Self::TooLarge { bytes, limit }) } else { Ok(()) }
    }
}

fn config() -> impl bincode::config::Config {
    bincode::config::standard().with_limit::<MAX_MESSAGE_BYTES>()
}

pub fn encode<T: Serialize>(value: &T) -> Result<Vec<u8>, FormatError> {
    let bytes = bincode::serde::encode_to_vec(value, config()).map_err(FormatError::malformed)?;
    FormatError::check_size(bytes.len(), MAX_MESSAGE_BYTES)?;
    Ok(bytes)
}

/// Decodes a value from the front of `bytes` and returns what follows it.
pub fn decode_prefix<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, &[u8]), FormatError> {
    let (value, used) = bincode::serde::decode_from_slice(bytes, config()).map_err(FormatError::malformed)?;
    Ok((value, &bytes[used..]))
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, FormatError> {
    match decode_prefix(bytes)? {
        (value, []) => Ok(value),
        _ => Err(FormatError::malformed("bytes follow the message")),
    }
}

/// Wraps `parts` for storage: a little-endian `u16` version, the parts, and a CRC-32 of all that.
pub fn seal(version: u16, parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(6 + parts.iter().map(|part| part.len()).sum::<usize>());
    bytes.extend(version.to_le_bytes());
    parts.iter().for_each(|part| bytes.extend_from_slice(part));
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// The contents of what [`seal`] made, if they are whole and of this version.
pub fn unseal(version: u16, bytes: &[u8]) -> Result<&[u8], FormatError> {
    let (covered, checksum) = bytes.split_last_chunk::<4>().ok_or(FormatError::Truncated)?;
    let (found, contents) = covered.split_first_chunk::<2>().ok_or(FormatError::Truncated)?;
    if crc32fast::hash(covered) != u32::from_le_bytes(*checksum) {
        return Err(FormatError::Checksum);
    }
    match u16::from_le_bytes(*found) {
        found if found == version => Ok(contents),
        found => Err(FormatError::Version(found)),
    }
}

/// A zstd context, kept because making one costs more than compressing a small batch.
#[derive(Default)]
pub struct Compressor(Option<zstd::bulk::Compressor<'static>>);

impl Compressor {
    pub fn compress(&mut self, raw: &[u8]) -> Result<Vec<u8>, FormatError> {
        FormatError::check_size(raw.len(), MAX_PAYLOAD_BYTES)?;
        let context = match &mut self.0 {
            Some(context) => context,
            unset => unset.insert(zstd::bulk::Compressor::new(ZSTD_LEVEL).map_err(FormatError::malformed)?),
        };
        context.compress(raw).map_err(FormatError::malformed)
    }
}

#[derive(Default)]
pub struct Decompressor(zstd::bulk::Decompressor<'static>);

impl Decompressor {
    pub fn decompress(&mut self, packed: &[u8]) -> Result<Vec<u8>, FormatError> {
        let size = zstd::zstd_safe::get_frame_content_size(packed).ok().flatten();
        let size = size.ok_or_else(|| FormatError::malformed("not a zstd frame that states its size"))?;
        let size = usize::try_from(size).unwrap_or(usize::MAX);
        FormatError::check_size(size, MAX_PAYLOAD_BYTES)?;
        self.0.decompress(packed, size).map_err(FormatError::malformed)
    }
}

#[inline]
pub(crate) fn put_varint(out: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

#[inline]
pub(crate) fn take_varint(input: &mut &[u8]) -> Result<u64, FormatError> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let [byte] = take_array(input)?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(FormatError::Truncated)
}

#[inline]
pub(crate) fn take<'a>(input: &mut &'a [u8], count: u64) -> Result<&'a [u8], FormatError> {
    usize::try_from(count).ok().and_then(|count| input.split_off(..count)).ok_or(FormatError::Truncated)
}

#[inline]
pub(crate) fn take_array<const N: usize>(input: &mut &[u8]) -> Result<[u8; N], FormatError> {
    let (head, rest) = input.split_first_chunk().ok_or(FormatError::Truncated)?;
    *input = rest;
    Ok(*head)
}

pub(crate) fn put_str(out: &mut Vec<u8>, text: &str) {
    put_varint(out, text.len() as u64);
    out.extend_from_slice(text.as_bytes());
}

pub(crate) fn take_str<'a>(input: &mut &'a [u8]) -> Result<&'a str, FormatError> {
    let length = take_varint(input)?;
    str::from_utf8(take(input, length)?).map_err(FormatError::malformed)
}
