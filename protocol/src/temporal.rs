//! Recognises ISO 8601 dates and times.
//!
//! Servers accept far more than this, and quietly make something of it: `now`, `01/02/2024`, a zone that
//! they then ignore, a seventh decimal that they round. Whether a day exists is left for them to say.

/// Which parts a date or a time has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Moment {
    pub has_date: bool,
    /// It has a time of day other than midnight.
    pub has_time: bool,
    /// Decimals of a second, less trailing zeros.
    pub digits: usize,
    /// It names an offset other than UTC's.
    pub has_offset: bool,
}

fn number(text: &mut &str, lengths: std::ops::RangeInclusive<usize>) -> Option<u32> {
    let (digits, rest) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    *text = rest;
    lengths.contains(&digits.len()).then(|| digits.parse().ok())?
}

fn field(text: &mut &str, separator: char) -> Option<u32> {
    *text = text.strip_prefix(separator)?;
    number(text, 2..=2)
}

impl Moment {
    pub fn parse(text: &str) -> Option<Self> {
        if matches!(text, "infinity" | "-infinity") {
            return Some(Self { has_date: true, ..Self::default() });
        }
        let mut rest = text.strip_suffix(" BC").unwrap_or(text);
        let mut moment = Self { has_date: rest.as_bytes().get(2) != Some(&b':'), ..Self::default() };
        if moment.has_date {
            number(&mut rest, 4..=7)?;
            field(&mut rest, '-')?;
            field(&mut rest, '-')?;
            if rest.is_empty() {
                return Some(moment);
            }
            rest = rest.strip_prefix([' ', 'T'])?;
        }
        let (hour, minute) = (number(&mut rest, 2..=2)?, field(&mut rest, ':')?);
        let second = if rest.starts_with(':') { field(&mut rest, ':')? } else { 0 };
        // Servers roll these over into the next minute or day.
        if second > 59 || (moment.has_date && hour > 23) {
            return None;
        }
        if let Some(decimals) = rest.strip_prefix('.') {
            rest = decimals.trim_start_matches(|c: char| c.is_ascii_digit());
            moment.digits = decimals[..decimals.len() - rest.len()].trim_end_matches('0').len();
        }
        moment.has_time = hour + minute + second > 0 || moment.digits > 0;
        if !matches!(rest, "" | "Z") {
            let offset = rest.strip_prefix(['+', '-']).filter(|offset| offset.len() >= 2)?;
            offset.bytes().all(|byte| byte.is_ascii_digit() || byte == b':').then_some(())?;
            moment.has_offset = offset.bytes().any(|byte| !matches!(byte, b'0' | b':'));
        }
        Some(moment)
    }
}
