//! What the functions on text do. Places and lengths count characters, from one.

use super::value::Why;

const MAX_PADDED_CHARS: i64 = 1 << 20;

fn count(text: &str) -> i64 {
    text.chars().count() as i64
}

/// The characters from the place `from` up to the place `to`.
fn between(text: &str, from: i64, to: i64) -> String {
    text.chars().take(to.saturating_sub(1).max(0) as usize).skip(from.saturating_sub(1).max(0) as usize).collect()
}

pub(super) fn substring(text: &str, from: i64, length: Option<i64>) -> Result<String, Why> {
    match length {
        Some(..0) => Err(Why("a substring's length is negative")),
        _ => Ok(between(text, from, length.map_or(i64::MAX, |length| from.saturating_add(length)))),
    }
}

/// A negative length takes all but that many.
pub(super) fn left(text: &str, length: i64) -> String {
    between(text, 1, if length < 0 { count(text) + length } else { length }.saturating_add(1))
}

pub(super) fn right(text: &str, length: i64) -> String {
    between(text, if length < 0 { length.saturating_neg() } else { count(text) - length }.saturating_add(1), i64::MAX)
}

pub(super) fn position(text: &str, part: &str) -> i64 {
    text.find(part).map_or(0, |at| count(&text[..at]) + 1)
}

/// The padding that brings `text` to `length`, and what of `text` fits.
pub(super) fn pad(text: &str, length: i64, filler: &str) -> Result<[String; 2], Why> {
    if length > MAX_PADDED_CHARS {
        return Err(Why::RANGE);
    }
    let padding = filler.chars().cycle().take(length.saturating_sub(count(text)).max(0) as usize).collect();
    Ok([padding, left(text, length.max(0))])
}

pub(super) fn split_part(text: &str, separator: &str, place: i64) -> Result<String, Why> {
    let parts: Vec<&str> = if separator.is_empty() { vec![text] } else { text.split(separator).collect() };
    let index = match place {
        0 => return Err(Why("split_part counts from 1, or back from -1")),
        1.. => place - 1,
        _ => parts.len() as i64 + place,
    };
    Ok(usize::try_from(index).ok().and_then(|index| parts.get(index)).copied().unwrap_or_default().into())
}

/// Stars for all but the last `kept` characters. A text that short is all stars, so that no mask shows a whole value.
pub(super) fn mask(text: &str, kept: i64) -> String {
    let hidden = if (0..count(text)).contains(&kept) { count(text) - kept } else { i64::MAX };
    text.chars().zip(0..).map(|(c, nth)| if nth < hidden { '*' } else { c }).collect()
}

pub(super) fn is_like(text: &str, pattern: &str, escape: &str) -> Result<bool, Why> {
    // After a mismatch, the latest `%` takes one more character.
    let (mut text, mut pattern, mut retry) = (text.chars(), pattern.chars(), None);
    loop {
        let (wanted, is_escaped) = match pattern.next() {
            Some(c) if escape.starts_with(c) => {
                (Some(pattern.next().ok_or(Why("a LIKE pattern ends with its escape"))?), true)
            }
            other => (other, false),
        };
        if wanted == Some('%') && !is_escaped {
            retry = Some((text.clone(), pattern.clone()));
            continue;
        }
        match (wanted, text.next(), &mut retry) {
            (None, None, _) => return Ok(true),
            (Some(wanted), Some(found), _) if wanted == found || (wanted == '_' && !is_escaped) => {}
            (_, Some(_), Some((later, rest))) => {
                later.next();
                (text, pattern) = (later.clone(), rest.clone());
            }
            _ => return Ok(false),
        }
    }
}
