//! Just enough of decimal numerals to tell whether one fits a column without rounding.

/// A plain numeral, less its leading and trailing zeros.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Numeral<'a> {
    negative: bool,
    whole: &'a str,
    fraction: &'a str,
}

impl<'a> Numeral<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let digits = text.strip_prefix('-').unwrap_or(text);
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        if whole.is_empty() || !whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        let (whole, fraction) = (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
        let is_zero = whole.is_empty() && fraction.is_empty();
        Some(Self { negative: text.starts_with('-') && !is_zero, whole, fraction })
    }

    pub fn integer(self) -> Option<i128> {
        let magnitude: i128 = if self.whole.is_empty() { 0 } else { self.whole.parse().ok()? };
        self.fraction.is_empty().then_some(if self.negative { -magnitude } else { magnitude })
    }

    pub fn fits(self, precision: u16, scale: i16) -> bool {
        let count = |digits: &str| digits.len() as i64;
        // The places of the first and last non-zero digits: 1 for units, 0 for tenths.
        let (highest, lowest) = match (self.whole, self.fraction) {
            ("", "") => return true,
            ("", fraction) => (count(fraction.trim_start_matches('0')) - count(fraction), 1 - count(fraction)),
            (whole, "") => (count(whole), 1 + count(whole) - count(whole.trim_end_matches('0'))),
            (whole, fraction) => (count(whole), 1 - count(fraction)),
        };
        lowest > -i64::from(scale) && highest <= i64::from(precision) - i64::from(scale)
    }
}
