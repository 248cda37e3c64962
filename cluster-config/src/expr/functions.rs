//! Every operator and function that needs all of its arguments: what it takes, what it gives, and what it does.

use super::node::Run;
use super::value::Type::{self, Boolean, Date, Decimal, Float, Instant, Integer, Interval, Text, Timestamp};
use super::value::{Outcome, Val, Why};
use super::{decimal, moment, text};
use bigdecimal::{BigDecimal, RoundingMode};
use std::cmp::Ordering;

const BY_ZERO: Why = Why("a number is divided by zero");

/// One form of a function. Of those with one name, the first that takes the arguments is used.
pub(super) struct Form {
    pub names: &'static [&'static str],
    pub takes: &'static [Type],
    /// How many of those may be left out.
    pub optional: usize,
    pub gives: Type,
    pub run: Run,
}

const fn form(names: &'static [&'static str], takes: &'static [Type], gives: Type, run: Run) -> Form {
    Form { names, takes, optional: 0, gives, run }
}

/// The last argument may be left out.
const fn loose(names: &'static [&'static str], takes: &'static [Type], gives: Type, run: Run) -> Form {
    Form { optional: 1, ..form(names, takes, gives, run) }
}

fn whole(values: &[Val<'_>], work: fn(i64, i64) -> Option<i64>) -> Outcome<'static> {
    let (a, b) = (values[0].int()?, values.get(1).map_or(Ok(1), Val::int)?);
    work(a, b).map(Val::Int).ok_or(if b == 0 { BY_ZERO } else { Why::RANGE })
}

fn exact(values: &[Val<'_>], work: fn(&BigDecimal, &BigDecimal) -> Option<BigDecimal>) -> Outcome<'static> {
    let (Val::Dec(a), Some(Val::Dec(b))) = (&values[0], values.last()) else { return Err(Why::TYPE) };
    work(a, b).map(Val::from).ok_or(BY_ZERO)
}

fn inexact(values: &[Val<'_>], work: fn(f64, f64) -> f64) -> Outcome<'static> {
    let (&Val::Float(a), Some(&Val::Float(b))) = (&values[0], values.last()) else { return Err(Why::TYPE) };
    let result = Some(work(a, b)).filter(|result| result.is_finite() || !a.is_finite() || !b.is_finite());
    result.map(Val::Float).ok_or(if b == 0.0 { BY_ZERO } else { Why::RANGE })
}

fn rescaled(values: &[Val<'_>], mode: RoundingMode) -> Outcome<'static> {
    let Val::Dec(number) = &values[0] else { return Err(Why::TYPE) };
    Ok(decimal::rescale(number, values.get(1).map_or(Ok(0), Val::int)?, mode).into())
}

fn wider(a: &BigDecimal, b: &BigDecimal) -> i64 {
    decimal::scale(a).max(decimal::scale(b))
}

fn shifted(values: &[Val<'_>], sign: i64) -> Outcome<'static> {
    match *values {
        [Val::Moment(at, of), Val::Interval { months, micros }] => {
            moment::shift(at, of, months.saturating_mul(sign), micros.saturating_mul(sign))
        }
        [Val::Moment(at, of), Val::Int(days)] => moment::shift(at, of, 0, days.saturating_mul(sign * moment::DAY)),
        [Val::Moment(a, _), Val::Moment(b, _)] => moment::days_between(a, b),
        _ => Err(Why::TYPE),
    }
}

fn of_moment(values: &[Val<'_>], work: fn(&str, i64, Type) -> Outcome<'static>) -> Outcome<'static> {
    let &[ref word, Val::Moment(at, of)] = values else { return Err(Why::TYPE) };
    work(&word.text(), at, of)
}

fn text_or(values: &[Val<'_>], nth: usize, usual: &str) -> String {
    values.get(nth).map_or(usual.into(), |value| value.text().into())
}

fn trimmed(values: &[Val<'_>], [start, end]: [bool; 2]) -> Outcome<'static> {
    let (text, unwanted) = (values[0].text(), text_or(values, 1, " "));
    let rest = text.trim_start_matches(|c| start && unwanted.contains(c));
    Ok(rest.trim_end_matches(|c| end && unwanted.contains(c)).to_owned().into())
}

fn padded(values: &[Val<'_>]) -> Result<[String; 2], Why> {
    text::pad(&values[0].text(), values[1].int()?, &text_or(values, 2, " "))
}

/// From 1 to the number of ranges. A value falls in the same range for ever, and from every engine.
fn hash_range(values: &[Val<'_>]) -> Outcome<'static> {
    let digest = ring::digest::digest(&ring::digest::SHA256, values[0].text().as_bytes());
    let number = digest.as_ref().iter().take(4).fold(0, |number, byte| number << 8 | i64::from(*byte));
    Some(values[1].int()?).filter(|ranges| *ranges > 0).map(|ranges| Val::Int(1 + number % ranges)).ok_or(Why::RANGE)
}

pub(super) const FORMS: &[Form] = &[
    form(&["+"], &[Integer, Integer], Integer, |v| whole(v, i64::checked_add)),
    form(&["-"], &[Integer, Integer], Integer, |v| whole(v, i64::checked_sub)),
    form(&["*"], &[Integer, Integer], Integer, |v| whole(v, i64::checked_mul)),
    form(&["/"], &[Integer, Integer], Integer, |v| whole(v, i64::checked_div)),
    form(&["%", "mod"], &[Integer, Integer], Integer, |v| whole(v, |a, b| (b != 0).then(|| a.wrapping_rem(b)))),
    form(&["-"], &[Integer], Integer, |v| whole(v, |a, _| a.checked_neg())),
    form(&["abs"], &[Integer], Integer, |v| whole(v, |a, _| a.checked_abs())),
    form(&["+"], &[Decimal, Decimal], Decimal, |v| exact(v, |a, b| Some((a + b).with_scale(wider(a, b))))),
    form(&["-"], &[Decimal, Decimal], Decimal, |v| exact(v, |a, b| Some((a - b).with_scale(wider(a, b))))),
    form(&["*"], &[Decimal, Decimal], Decimal, |v| {
        exact(v, |a, b| Some(decimal::round(&(a * b), decimal::scale(a) + decimal::scale(b))))
    }),
    form(&["/"], &[Decimal, Decimal], Decimal, |v| exact(v, decimal::divide)),
    form(&["%", "mod"], &[Decimal, Decimal], Decimal, |v| exact(v, decimal::remainder)),
    form(&["-"], &[Decimal], Decimal, |v| exact(v, |a, _| Some(-a))),
    form(&["abs"], &[Decimal], Decimal, |v| exact(v, |a, _| Some(a.abs()))),
    loose(&["round"], &[Decimal, Integer], Decimal, |v| rescaled(v, RoundingMode::HalfUp)),
    loose(&["trunc"], &[Decimal, Integer], Decimal, |v| rescaled(v, RoundingMode::Down)),
    form(&["floor"], &[Decimal], Decimal, |v| rescaled(v, RoundingMode::Floor)),
    form(&["ceil", "ceiling"], &[Decimal], Decimal, |v| rescaled(v, RoundingMode::Ceiling)),
    form(&["+"], &[Float, Float], Float, |v| inexact(v, |a, b| a + b)),
    form(&["-"], &[Float, Float], Float, |v| inexact(v, |a, b| a - b)),
    form(&["*"], &[Float, Float], Float, |v| inexact(v, |a, b| a * b)),
    form(&["/"], &[Float, Float], Float, |v| inexact(v, |a, b| a / b)),
    form(&["-"], &[Float], Float, |v| inexact(v, |a, _| -a)),
    form(&["abs"], &[Float], Float, |v| inexact(v, |a, _| a.abs())),
    form(&["round"], &[Float], Float, |v| inexact(v, |a, _| a.round_ties_even())),
    form(&["trunc"], &[Float], Float, |v| inexact(v, |a, _| a.trunc())),
    form(&["floor"], &[Float], Float, |v| inexact(v, |a, _| a.floor())),
    form(&["ceil", "ceiling"], &[Float], Float, |v| inexact(v, |a, _| a.ceil())),
    form(&["-"], &[Date, Date], Integer, |v| shifted(v, -1)),
    form(&["+"], &[Date, Integer], Date, |v| shifted(v, 1)),
    form(&["-"], &[Date, Integer], Date, |v| shifted(v, -1)),
    form(&["+"], &[Timestamp, Interval], Timestamp, |v| shifted(v, 1)),
    form(&["-"], &[Timestamp, Interval], Timestamp, |v| shifted(v, -1)),
    form(&["+"], &[Instant, Interval], Instant, |v| shifted(v, 1)),
    form(&["-"], &[Instant, Interval], Instant, |v| shifted(v, -1)),
    form(&["extract"], &[Text, Date], Decimal, |v| of_moment(v, moment::extract)),
    form(&["extract"], &[Text, Instant], Decimal, |v| of_moment(v, moment::extract)),
    form(&["date_trunc"], &[Text, Timestamp], Timestamp, |v| of_moment(v, moment::truncate)),
    form(&["date_trunc"], &[Text, Instant], Instant, |v| of_moment(v, moment::truncate)),
    form(&["not"], &[Boolean], Boolean, |v| Ok(Val::Bool(v[0].is(false)))),
    form(&["||"], &[Text, Text], Text, |v| Ok([v[0].text(), v[1].text()].concat().into())),
    loose(&["like"], &[Text, Text, Text], Boolean, |v| {
        text::is_like(&v[0].text(), &v[1].text(), &text_or(v, 2, "\\")).map(Val::Bool)
    }),
    loose(&["ilike"], &[Text, Text, Text], Boolean, |v| {
        let [text, pattern, escape] = [0, 1, 2].map(|nth| text_or(v, nth, "\\").to_lowercase());
        text::is_like(&text, &pattern, &escape).map(Val::Bool)
    }),
    form(&["upper"], &[Text], Text, |v| Ok(v[0].text().to_uppercase().into())),
    form(&["lower"], &[Text], Text, |v| Ok(v[0].text().to_lowercase().into())),
    form(&["length", "char_length"], &[Text], Integer, |v| Ok(Val::Int(v[0].text().chars().count() as i64))),
    loose(&["substring", "substr"], &[Text, Integer, Integer], Text, |v| {
        text::substring(&v[0].text(), v[1].int()?, v.get(2).map(Val::int).transpose()?).map(Val::from)
    }),
    form(&["left"], &[Text, Integer], Text, |v| Ok(text::left(&v[0].text(), v[1].int()?).into())),
    form(&["right"], &[Text, Integer], Text, |v| Ok(text::right(&v[0].text(), v[1].int()?).into())),
    loose(&["trim", "btrim"], &[Text, Text], Text, |v| trimmed(v, [true, true])),
    loose(&["ltrim"], &[Text, Text], Text, |v| trimmed(v, [true, false])),
    loose(&["rtrim"], &[Text, Text], Text, |v| trimmed(v, [false, true])),
    loose(&["lpad"], &[Text, Integer, Text], Text, |v| padded(v).map(|[padding, text]| (padding + &text).into())),
    loose(&["rpad"], &[Text, Integer, Text], Text, |v| padded(v).map(|[padding, text]| (text + &padding).into())),
    form(&["replace"], &[Text, Text, Text], Text, |v| {
        Ok(if v[1].text().is_empty() { v[0].clone() } else { v[0].text().replace(&*v[1].text(), &v[2].text()).into() })
    }),
    form(&["strpos"], &[Text, Text], Integer, |v| Ok(Val::Int(text::position(&v[0].text(), &v[1].text())))),
    form(&["starts_with"], &[Text, Text], Boolean, |v| Ok(Val::Bool(v[0].text().starts_with(&*v[1].text())))),
    form(&["split_part"], &[Text, Text, Integer], Text, |v| {
        text::split_part(&v[0].text(), &v[1].text(), v[2].int()?).map(Val::from)
    }),
    loose(
        &["mask"],
        &[Text, Integer],
        Text,
        |v| Ok(text::mask(&v[0].text(), v.get(1).map_or(Ok(0), Val::int)?).into()),
    ),
    form(&["hash_range"], &[Text, Integer], Integer, hash_range),
];

fn holds(values: &[Val<'_>], test: fn(Ordering) -> bool) -> Outcome<'static> {
    Ok(values[0].compare(&values[1]).map_or(Val::Null, |order| Val::Bool(test(order))))
}

fn is_equal(a: &Val<'_>, b: &Val<'_>) -> bool {
    a.compare(b).is_some_and(Ordering::is_eq)
}

fn extreme<'a>(values: &[Val<'a>], wanted: Ordering) -> Outcome<'a> {
    let better = |best: &'_ Val<'a>, next: &Val<'a>| best.is_null() || next.compare(best) == Some(wanted);
    Ok(values.iter().fold(Val::Null, |best, next| if better(&best, next) { next.clone() } else { best }))
}

/// Those whose arguments are all of one type, any type, and may be NULL. The `bool` is whether they give that type.
pub(super) fn on_any_type(name: &str, count: usize) -> Option<(Run, bool)> {
    let run: Run = match (name, count) {
        ("=", 2) => |v| holds(v, Ordering::is_eq),
        ("<>", 2) => |v| holds(v, Ordering::is_ne),
        ("<", 2) => |v| holds(v, Ordering::is_lt),
        ("<=", 2) => |v| holds(v, Ordering::is_le),
        (">", 2) => |v| holds(v, Ordering::is_gt),
        (">=", 2) => |v| holds(v, Ordering::is_ge),
        ("is null", 1) => |v| Ok(Val::Bool(v[0].is_null())),
        ("is same", 2) => |v| Ok(Val::Bool(is_equal(&v[0], &v[1]) || (v[0].is_null() && v[1].is_null()))),
        ("is between", 3) => |v| {
            let (low, high) = (v[0].compare(&v[1]).map(Ordering::is_ge), v[0].compare(&v[2]).map(Ordering::is_le));
            Ok(if [low, high].contains(&Some(false)) {
                Val::Bool(false)
            } else {
                low.and(high).map_or(Val::Null, Val::Bool)
            })
        },
        ("is in", _) => |v| {
            let is_found = v[1..].iter().any(|item| is_equal(&v[0], item));
            Ok(if !is_found && v.iter().any(Val::is_null) { Val::Null } else { Val::Bool(is_found) })
        },
        ("nullif", 2) => |v| Ok(if is_equal(&v[0], &v[1]) { Val::Null } else { v[0].clone() }),
        ("greatest", 1..) => |v| extreme(v, Ordering::Greater),
        ("least", 1..) => |v| extreme(v, Ordering::Less),
        _ => return None,
    };
    Some((run, ["nullif", "greatest", "least"].contains(&name)))
}
