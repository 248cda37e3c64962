//! Times as the trail has them: microseconds since 1970.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The last that RFC 3339 can write.
const LAST_MICROS: i64 = 253_402_300_799_999_999;

pub fn unix_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}

pub fn show(unix_micros: i64) -> String {
    let time = UNIX_EPOCH + Duration::from_micros(unix_micros.clamp(0, LAST_MICROS).unsigned_abs());
    humantime::format_rfc3339_micros(time).to_string()
}
