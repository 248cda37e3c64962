//! Exact decimal arithmetic, with as many decimals in each result as PostgreSQL gives.

use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive, Zero};

/// Of a number's decimals, and of the zeros that an exponent stands for.
pub(super) const MAX_SCALE: i64 = 16_383;
const QUOTIENT_DIGITS: i64 = 16;
const MAX_QUOTIENT_SCALE: i64 = 1000;

pub(super) fn scale(number: &BigDecimal) -> i64 {
    number.fractional_digit_count()
}

fn plain(number: BigDecimal) -> BigDecimal {
    if scale(&number) < 0 { number.with_scale(0) } else { number }
}

pub(super) fn parse(text: &str) -> Option<BigDecimal> {
    text.parse().ok().filter(|number| scale(number).abs() <= MAX_SCALE).map(plain)
}

/// To the 15 digits that a double is sure to have.
pub(super) fn of_float(number: f64) -> Option<BigDecimal> {
    Some(plain(parse(&format!("{number:.14e}"))?.normalized()))
}

pub(super) fn rescale(number: &BigDecimal, decimals: i64, mode: RoundingMode) -> BigDecimal {
    plain(number.with_scale_round(decimals.clamp(-MAX_SCALE, MAX_SCALE), mode))
}

/// Halves go away from zero.
pub(super) fn round(number: &BigDecimal, decimals: i64) -> BigDecimal {
    rescale(number, decimals, RoundingMode::HalfUp)
}

/// In groups of four digits from the point: the place of the first group that is not zero, and its value.
fn lead(number: &BigDecimal) -> (i64, i64) {
    if number.is_zero() {
        return (0, 0);
    }
    let weight = (number.digits() as i64 - scale(number) - 1).div_euclid(4);
    let (digits, scale) = number.abs().into_bigint_and_scale();
    (weight, BigDecimal::new(digits, scale + 4 * weight).with_scale(0).to_i64().unwrap_or(0))
}

/// The digits of both, with the point in the same place.
fn aligned(a: &BigDecimal, b: &BigDecimal, more: i64) -> [bigdecimal::num_bigint::BigInt; 2] {
    let common = scale(a).max(scale(b));
    [a.with_scale(common + more), b.with_scale(common)].map(|number| number.into_bigint_and_scale().0)
}

/// `None` for a division by zero.
pub(super) fn divide(a: &BigDecimal, b: &BigDecimal) -> Option<BigDecimal> {
    let ((a_weight, a_first), (b_weight, b_first)) = (lead(a), lead(b));
    let weight = a_weight - b_weight - i64::from(a_first <= b_first);
    let decimals = (QUOTIENT_DIGITS - 4 * weight).max(scale(a)).max(scale(b)).clamp(0, MAX_QUOTIENT_SCALE);
    let [a, b] = aligned(a, b, decimals + 1);
    Some(round(&BigDecimal::new(a.checked_div(&b)?, decimals + 1), decimals))
}

pub(super) fn remainder(a: &BigDecimal, b: &BigDecimal) -> Option<BigDecimal> {
    let [dividend, divisor] = aligned(a, b, 0);
    (!b.is_zero()).then(|| BigDecimal::new(dividend % divisor, scale(a).max(scale(b))))
}
