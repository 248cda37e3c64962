use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::Kind;
use trailgate_protocol::value::Value;

fn fits(text: &str, from: Kind, to: Kind) -> bool {
    Value::read(Cell::Text(text.as_bytes()), from).fit(to).is_ok()
}

#[track_caller]
fn assert_sorts(from: Kind, to: Kind, fitting: &[&str], refused: &[&str]) {
    fitting.iter().for_each(|text| assert!(fits(text, from, to), "{text} should fit {to:?}"));
    refused.iter().for_each(|text| assert!(!fits(text, from, to), "{text} should not fit {to:?}"));
}

const DECIMAL: Kind = Kind::Decimal { limit: None };
const TEXT: Kind = Kind::Text { max_chars: None };

#[test]
fn numbers_fit_only_without_rounding() {
    let limited = |precision, scale| Kind::Decimal { limit: Some((precision, scale)) };
    assert_sorts(DECIMAL, limited(4, 2), &["99.99", "-0.010000", "0", "NaN"], &["100", "0.001"]);
    assert_sorts(DECIMAL, limited(2, -2), &["9900", "100.0"], &["10000", "150", "100.5"]);
    assert_sorts(DECIMAL, limited(2, 4), &["0.0099"], &["0.01", "0.00001"]);
    assert_sorts(DECIMAL, Kind::Integer { bits: 16, unsigned: false }, &["-32768", "7.00"], &["32768", "0.5", "NaN"]);
    assert_sorts(
        DECIMAL,
        Kind::Integer { bits: 64, unsigned: true },
        &["18446744073709551615"],
        &["-1", "18446744073709551616"],
    );
    assert_sorts(
        DECIMAL,
        Kind::Float { bits: 64 },
        &["0.10", "9007199254740992", "Infinity"],
        &["9007199254740993", "0.12345678901234567890"],
    );
    assert_sorts(
        Kind::Float { bits: 64 },
        Kind::Float { bits: 32 },
        &["0.1", "0.5", "NaN"],
        &["0.123456789012", "1e300"],
    );
    assert_sorts(TEXT, Kind::Integer { bits: 32, unsigned: false }, &["12", "-3", "0"], &["012", " 1", "1e3", ""]);
    assert_sorts(TEXT, Kind::Boolean, &["0", "1"], &["2", "yes"]);
}

#[test]
fn text_is_measured_in_characters() {
    assert_sorts(TEXT, Kind::Text { max_chars: Some(2) }, &["é€", ""], &["ab ", "abc"]);
    assert!(Value::Text(b"\xff"[..].into()).fit(TEXT).is_err());
}

#[test]
fn dates_and_times_fit_only_if_nothing_is_dropped_or_guessed() {
    let refused = [
        "now",
        "01/02/2024",
        "2024-01-02 03:04:05.1234",
        "2024-01-02 03:04+01",
        "2024-01-02 23:59:60",
        "2024-01-02 24:00",
        "03:04",
        "é",
    ];
    let fitting =
        ["2024-01-02", "2024-01-02T03:04:05.123000Z", "2024-01-02 03:04+00:00", "0044-03-15 10:00:00 BC", "-infinity"];
    assert_sorts(TEXT, Kind::Timestamp { digits: 3 }, &fitting, &refused);
    assert_sorts(TEXT, Kind::Instant { digits: 0 }, &["2024-01-02 03:04:05-05:30"], &["2024-01-02 03:04:05 CET"]);
    assert_sorts(TEXT, Kind::Date, &["2024-01-02 00:00:00"], &["2024-01-02 00:00:01"]);
    assert_sorts(TEXT, Kind::Time { digits: 6 }, &["24:00:00", "03:04"], &["2024-01-02 03:04"]);
}
