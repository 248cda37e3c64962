//! Dates and timestamps, as microseconds since 1970 in UTC. The two ends of `i64` are the infinities.

use super::value::{Outcome, Type, Val, Why};
use bigdecimal::BigDecimal;
use time::{Date, Month, UtcDateTime};

const SECOND: i64 = 1_000_000;
pub(super) const DAY: i64 = 86_400 * SECOND;
/// Each in months and microseconds.
const UNITS: [(&str, i64, i64); 8] = [
    ("second", 0, SECOND),
    ("minute", 0, 60 * SECOND),
    ("hour", 0, 3600 * SECOND),
    ("day", 0, DAY),
    ("week", 0, 7 * DAY),
    ("month", 1, 0),
    ("quarter", 3, 0),
    ("year", 12, 0),
];

fn is_infinite(micros: i64) -> bool {
    micros == i64::MIN || micros == i64::MAX
}

fn calendar(micros: i64) -> Result<UtcDateTime, Why> {
    let at = UtcDateTime::from_unix_timestamp(micros.div_euclid(SECOND)).ok();
    at.filter(|at| at.year() >= 1).ok_or(Why("a date is outside the years 1 to 9999"))
}

fn start_of(date: Date) -> i64 {
    date.midnight().as_utc().unix_timestamp() * SECOND
}

pub(super) fn midnight(micros: i64) -> i64 {
    if is_infinite(micros) { micros } else { micros - micros.rem_euclid(DAY) }
}

/// `text` is numbers of two digits with colons between, or of a zone with none.
fn clock(text: &str) -> Option<i64> {
    let digits = text.replace(':', "");
    let is_whole = matches!(digits.len(), 2 | 4 | 6) && digits.bytes().all(|byte| byte.is_ascii_digit());
    let number: i64 = format!("{digits:0<6}").parse().ok().filter(|_| is_whole)?;
    let [hours, minutes, seconds] = [number / 10_000, number / 100 % 100, number % 100];
    (hours < 24 && minutes < 60 && seconds < 60).then_some(((hours * 60 + minutes) * 60 + seconds) * SECOND)
}

/// The reading, and how far its zone is ahead of UTC if it names one.
fn parts(text: &str) -> Option<(i64, Option<i64>)> {
    let (date, rest) = text.split_at_checked(10)?;
    let [year, month, day] = date.split('-').collect::<Vec<_>>()[..] else { return None };
    let year = year.parse().ok().filter(|number| *number > 0 && year.len() == 4)?;
    let date = start_of(
        Date::from_calendar_date(year, Month::try_from(month.parse::<u8>().ok()?).ok()?, day.parse().ok()?).ok()?,
    );
    let Some(rest) = rest.strip_prefix([' ', 'T', 't']) else { return rest.is_empty().then_some((date, None)) };
    let (time, zone) = rest.split_at(rest.find(['+', '-', 'Z', 'z', ' ']).unwrap_or(rest.len()));
    let (time, decimals) = time.split_once('.').unwrap_or((time, ""));
    let fraction: u32 = format!("{decimals:0<6}").parse().ok().filter(|_| decimals.len() <= 6)?;
    let ahead = match zone.trim().to_uppercase().as_str() {
        "" => None,
        "Z" | "UTC" => Some(0),
        zone => Some(zone.strip_prefix('+').map_or_else(|| Some(-clock(zone.strip_prefix('-')?)?), clock)?),
    };
    Some((date + clock(time).filter(|_| time.contains(':'))? + i64::from(fraction), ahead))
}

pub(super) fn parse(text: &str, to: Type) -> Option<i64> {
    match (text, parts(text), to) {
        ("infinity", ..) => Some(i64::MAX),
        ("-infinity", ..) => Some(i64::MIN),
        (_, parts, Type::Instant) => parts.map(|(reading, ahead)| reading - ahead.unwrap_or(0)),
        (_, parts, Type::Date) => parts.map(|(reading, _)| midnight(reading)),
        (_, parts, _) => parts.map(|(reading, _)| reading),
    }
}

/// An ISO 8601 time that names its zone, in microseconds since 1970.
pub fn parse_instant(text: &str) -> Option<i64> {
    parts(text.trim()).and_then(|(reading, ahead)| Some(reading - ahead?))
}

pub(super) fn show(micros: i64, of: Type) -> String {
    let Ok(at) = calendar(micros) else { return if micros > 0 { "infinity" } else { "-infinity" }.into() };
    if of == Type::Date {
        return at.date().to_string();
    }
    let decimals = format!(".{:06}", micros.rem_euclid(SECOND));
    let (decimals, zone) =
        (decimals.trim_end_matches('0').trim_end_matches('.'), if of == Type::Instant { "+00" } else { "" });
    format!("{} {:02}:{:02}:{:02}{decimals}{zone}", at.date(), at.hour(), at.minute(), at.second())
}

fn unit(word: &str) -> Option<(i64, i64)> {
    let word = word.to_lowercase();
    UNITS
        .iter()
        .find(|(name, ..)| *name == word.strip_suffix('s').unwrap_or(&word))
        .map(|&(_, months, micros)| (months, micros))
}

/// Whole numbers of units, such as `1 day 2 hours`.
pub(super) fn parse_interval(text: &str) -> Option<Val<'static>> {
    let (words, mut sum) = (text.split_whitespace().collect::<Vec<_>>(), (0i64, 0i64));
    for pair in words.chunks(2) {
        let (count, (months, micros)) = (i64::from(pair[0].parse::<i32>().ok()?), unit(pair.get(1)?)?);
        sum = (sum.0.checked_add(count * months)?, sum.1.checked_add(count.checked_mul(micros)?)?);
    }
    (!words.is_empty()).then_some(Val::Interval { months: sum.0, micros: sum.1 })
}

/// A day that the month lacks becomes its last.
pub(super) fn shift(at: i64, of: Type, months: i64, micros: i64) -> Outcome<'static> {
    if is_infinite(at) {
        return Ok(Val::Moment(at, of));
    }
    let date = calendar(at)?.date();
    let moved = || {
        let count = (i64::from(date.year()) * 12 + i64::from(u8::from(date.month())) - 1).checked_add(months)?;
        let (year, month) =
            (i32::try_from(count.div_euclid(12)).ok()?, Month::January.nth_next(count.rem_euclid(12) as u8));
        let date = Date::from_calendar_date(year, month, date.day().min(month.length(year))).ok()?;
        (start_of(date) + at.rem_euclid(DAY)).checked_add(micros)
    };
    let moved = moved().ok_or(Why::RANGE)?;
    calendar(moved).map(|_| Val::Moment(moved, of))
}

pub(super) fn days_between(a: i64, b: i64) -> Outcome<'static> {
    calendar(a).and(calendar(b)).map(|_| Val::Int((a - b) / DAY))
}

pub(super) fn truncate(word: &str, at: i64, of: Type) -> Outcome<'static> {
    let (months, micros) =
        unit(word).ok_or(Why("date_trunc takes second, minute, hour, day, week, month, quarter or year"))?;
    if is_infinite(at) {
        return Ok(Val::Moment(at, of));
    }
    let date = calendar(at)?.date();
    match months {
        // Weeks start on a Monday, and 1970 did on a Thursday.
        0 => Ok(Val::Moment(at - (at + 3 * DAY).rem_euclid(micros), of)),
        _ => shift(
            midnight(at) - i64::from(date.day() - 1) * DAY,
            of,
            -(i64::from(u8::from(date.month()) - 1) % months),
            0,
        ),
    }
}

pub(super) fn extract(field: &str, micros: i64, of: Type) -> Outcome<'static> {
    let (at, decimals) = (calendar(micros)?, if of == Type::Date { 0 } else { 6 });
    let month = i64::from(u8::from(at.month()));
    let (digits, scale) = match field.to_lowercase().as_str() {
        "year" => (at.year().into(), 0),
        "quarter" => ((month + 2) / 3, 0),
        "month" => (month, 0),
        "week" => (at.iso_week().into(), 0),
        "day" => (at.day().into(), 0),
        "dow" => (at.weekday().number_days_from_sunday().into(), 0),
        "doy" => (at.ordinal().into(), 0),
        "hour" => (at.hour().into(), 0),
        "minute" => (at.minute().into(), 0),
        "second" => (micros.rem_euclid(60 * SECOND), 6),
        "epoch" => (micros / 10i64.pow(6 - decimals), decimals.into()),
        _ => return Err(Why("extract takes year, quarter, month, week, day, dow, doy, hour, minute, second or epoch")),
    };
    Ok(BigDecimal::new(digits.into(), scale).into())
}
