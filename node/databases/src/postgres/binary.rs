//! Turns the usual text of the commonest types into their binary form, which the server reads twice as fast.
//!
//! Any other text is left for the server to read or to refuse, so nothing here decides what a value means.

use time::{Date, Month};

/// PostgreSQL counts days from 2000.
const EPOCH_JULIAN_DAY: i32 = 2_451_545;
const LONGEST_NUMERAL: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Binary {
    /// Text and bytes are their own binary form.
    Same,
    Boolean,
    Integer {
        bytes: usize,
    },
    Real,
    Double,
    Numeric,
    Date,
    Timestamp,
    Uuid,
    Jsonb,
}

impl Binary {
    /// For a type that is built in: its form, and the OID of its array.
    pub fn of(oid: u32) -> Option<(Self, u32)> {
        Some(match oid {
            16 => (Self::Boolean, 1000),
            17 => (Self::Same, 1001),
            20 => (Self::Integer { bytes: 8 }, 1016),
            21 => (Self::Integer { bytes: 2 }, 1005),
            23 => (Self::Integer { bytes: 4 }, 1007),
            25 => (Self::Same, 1009),
            114 => (Self::Same, 199),
            700 => (Self::Real, 1021),
            701 => (Self::Double, 1022),
            1042 => (Self::Same, 1014),
            1043 => (Self::Same, 1015),
            1082 => (Self::Date, 1182),
            1114 => (Self::Timestamp, 1115),
            1184 => (Self::Timestamp, 1185),
            1700 => (Self::Numeric, 1231),
            2950 => (Self::Uuid, 2951),
            3802 => (Self::Jsonb, 3807),
            _ => return None,
        })
    }

    /// Appends a length and a value, as COPY and arrays have them. After `None`, some of that may be there.
    #[inline]
    pub fn put(self, text: Option<&[u8]>, out: &mut Vec<u8>) -> Option<()> {
        let Some(text) = text else {
            out.extend((-1i32).to_be_bytes());
            return Some(());
        };
        let start = out.len();
        out.extend([0; 4]);
        match self {
            Self::Same => out.extend_from_slice(text),
            Self::Boolean => out.push(match text {
                b"t" | b"1" => 1,
                b"f" | b"0" => 0,
                _ => return None,
            }),
            Self::Integer { bytes } => {
                let value = text.strip_prefix(b"-").map_or_else(|| digits(text), |rest| Some(-digits(rest)?))?;
                matches!(value >> (8 * bytes - 1), 0 | -1)
                    .then(|| out.extend_from_slice(&value.to_be_bytes()[8 - bytes..]))?
            }
            // The server refuses what would overflow or vanish.
            Self::Real => {
                out.extend(parse::<f32>(text).filter(|value| value.is_normal() || text == b"0")?.to_be_bytes())
            }
            Self::Double => {
                out.extend(parse::<f64>(text).filter(|value| value.is_normal() || text == b"0")?.to_be_bytes())
            }
            Self::Numeric => put_numeric(text, out)?,
            Self::Date => out.extend(days(text)?.to_be_bytes()),
            Self::Timestamp => out.extend(micros(text)?.to_be_bytes()),
            Self::Uuid => {
                let &[ref a @ .., b'-', b0, b1, b2, b3, b'-', c0, c1, c2, c3, b'-', d0, d1, d2, d3, b'-'] =
                    text.get(..24)?
                else {
                    return None;
                };
                let (middle, mut bytes) = ([b0, b1, b2, b3, c0, c1, c2, c3, d0, d1, d2, d3], [0; 16]);
                hex::decode_to_slice(a, &mut bytes[..4]).ok()?;
                hex::decode_to_slice(middle, &mut bytes[4..10]).ok()?;
                hex::decode_to_slice(&text[24..], &mut bytes[10..]).ok()?;
                out.extend(bytes);
            }
            Self::Jsonb => {
                out.push(1);
                out.extend_from_slice(text);
            }
        }
        let length = i32::try_from(out.len() - start - 4).ok()?;
        out[start..start + 4].copy_from_slice(&length.to_be_bytes());
        Some(())
    }
}

fn parse<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

#[inline]
fn digits(text: &[u8]) -> Option<i64> {
    let next = |value: i64, byte: &u8| value.checked_mul(10)?.checked_add(char::from(*byte).to_digit(10)?.into());
    text.iter().try_fold(0, next).filter(|_| !text.is_empty())
}

#[inline]
fn days(text: &[u8]) -> Option<i32> {
    let [_, _, _, _, b'-', _, _, b'-', _, _] = text else { return None };
    let (year, month, day) = (digits(&text[..4]).filter(|year| *year > 0)?, digits(&text[5..7])?, digits(&text[8..])?);
    let date = Date::from_calendar_date(year as i32, Month::try_from(month as u8).ok()?, day as u8).ok()?;
    Some(date.to_julian_day() - EPOCH_JULIAN_DAY)
}

/// Every session is in UTC, so a time there and a time in no zone are the same number.
#[inline]
fn micros(text: &[u8]) -> Option<i64> {
    let text = text.strip_suffix(b"+00").or_else(|| text.strip_suffix(b"+00:00")).unwrap_or(text);
    let (date, time @ [b' ', _, _, b':', _, _, b':', _, _, decimals @ ..]) = text.split_at_checked(10)? else {
        return None;
    };
    let part = |at: usize, bound: i64| digits(&time[at..at + 2]).filter(|part| *part < bound);
    let seconds = ((i64::from(days(date)?) * 24 + part(1, 24)?) * 60 + part(4, 60)?) * 60 + part(7, 60)?;
    let fraction = match decimals {
        [] => 0,
        [b'.', decimals @ ..] => digits(decimals)?.checked_mul(10i64.pow(6u32.checked_sub(decimals.len() as u32)?))?,
        _ => return None,
    };
    Some(seconds * 1_000_000 + fraction)
}

/// A count of groups of four digits, the place of the first, a sign, a count of decimals, and the groups.
#[inline]
fn put_numeric(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let (sign, unsigned) = text.strip_prefix(b"-").map_or((0, text), |rest| (0x4000, rest));
    let (whole, decimals) = unsigned.split_at(unsigned.iter().position(|byte| *byte == b'.').unwrap_or(unsigned.len()));
    let decimals = decimals.get(1..).unwrap_or_default();
    let (wholes, fractions) = (whole.rchunks(4).rev(), decimals.chunks(4));
    let weight = wholes.len().checked_sub(1).filter(|_| text.len() <= LONGEST_NUMERAL)?;
    out.extend(
        [wholes.len() + fractions.len(), weight, sign, decimals.len()]
            .into_iter()
            .flat_map(|field| (field as u16).to_be_bytes()),
    );
    for (group, padding) in wholes.map(|group| (group, 0)).chain(fractions.map(|group| (group, 4 - group.len() as u32)))
    {
        out.extend((digits(group)? as u16 * 10u16.pow(padding)).to_be_bytes());
    }
    Some(())
}
