//! Recognises ISO 8601 dates and times.
//!
//! Servers accept far more than this, and quietly make something of it: `now`, `01/02/2024`, a zone that
//! they then ignore, a seventh decimal that they round.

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
    /// No calendar has its day, or no clock its hour.
    pub is_impossible: bool,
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

fn days_in(year: u32, month: u32) -> u32 {
    match month {
        2 => 28 + u32::from(year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400))),
        4 | 6 | 9 | 11 => 30,
        1..=12 => 31,
        _ => 0,
    }
}

/// The whole hours of a duration such as `-838:59:59.5`, and its decimals of a second less trailing zeros.
pub fn duration(text: &str) -> Option<(u32, usize)> {
    let (mut rest, decimals) =
        text.strip_prefix('-').unwrap_or(text).split_once('.').unwrap_or((text.trim_start_matches('-'), ""));
    let (hours, minutes, seconds) = (number(&mut rest, 2..=9)?, field(&mut rest, ':')?, field(&mut rest, ':')?);
    let is_whole = rest.is_empty() && minutes.max(seconds) < 60 && decimals.bytes().all(|byte| byte.is_ascii_digit());
    is_whole.then_some((hours, decimals.trim_end_matches('0').len()))
}

impl Moment {
    pub fn parse(text: &str) -> Option<Self> {
        if matches!(text, "infinity" | "-infinity") {
            return Some(Self { has_date: true, ..Self::default() });
        }
        let (mut rest, is_bc) = text.strip_suffix(" BC").map_or((text, false), |rest| (rest, true));
        let mut moment = Self { has_date: rest.as_bytes().get(2) != Some(&b':'), ..Self::default() };
        if moment.has_date {
            let (year, month, day) = (number(&mut rest, 4..=7)?, field(&mut rest, '-')?, field(&mut rest, '-')?);
            moment.is_impossible = year == 0 || !(1..=days_in(year - u32::from(is_bc), month)).contains(&day);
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
        moment.is_impossible |= minute > 59 || (hour, minute + second, moment.digits) > (24, 0, 0);
        moment.has_time = hour + minute + second > 0 || moment.digits > 0;
        if !matches!(rest, "" | "Z") {
            let offset = rest.strip_prefix(['+', '-']).filter(|offset| offset.len() >= 2)?;
            offset.bytes().all(|byte| byte.is_ascii_digit() || byte == b':').then_some(())?;
            moment.has_offset = offset.bytes().any(|byte| !matches!(byte, b'0' | b':'));
        }
        Some(moment)
    }
}
