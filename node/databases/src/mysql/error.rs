//! The one place that decides whether a server's error is an outage or a fault.

use std::io;
use trailgate_protocol::encoding::FormatError;
use trailgate_protocol::fault::{Fault, Recovery};

pub(super) type MyResult<T> = Result<T, MyError>;

pub(super) const DUPLICATE_KEY: u16 = 1062;
pub(super) const NO_SUCH_TABLE: u16 = 1146;
pub(super) const LOCK_TIMEOUT: u16 = 1205;
pub(super) const CANNOT_SEND_LOG: u16 = 1236;

#[derive(Debug)]
pub(super) enum MyError {
    Io(io::Error),
    Server { code: u16, message: String },
    Decided(Fault),
}

impl MyError {
    pub fn unreadable(what: impl ToString) -> Self {
        let fault = Fault::new(Recovery::Resync, "the server sent something that this release cannot read");
        fault.cause(what).remedy("check that it is MySQL 8.0 to 9 or MariaDB 10.6 or later").into()
    }

    pub fn from_packet(packet: &[u8]) -> Self {
        let [_, low, high, rest @ ..] = packet else { return Self::unreadable("an empty error") };
        let message = if rest.first() == Some(&b'#') { rest.get(6..).unwrap_or_default() } else { rest };
        Self::Server { code: u16::from_le_bytes([*low, *high]), message: String::from_utf8_lossy(message).into() }
    }

    pub fn has_code(&self, codes: &[u16]) -> bool {
        matches!(self, Self::Server { code, .. } if codes.contains(code))
    }
}

pub(super) fn may_not_create_triggers() -> Fault {
    Fault::definite("the user may not create triggers")
        .remedy("run SET GLOBAL log_bin_trust_function_creators = ON, and keep it so in the option file")
}

impl From<io::Error> for MyError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Fault> for MyError {
    fn from(fault: Fault) -> Self {
        Self::Decided(fault)
    }
}

impl From<FormatError> for MyError {
    fn from(error: FormatError) -> Self {
        Self::Decided(error.into())
    }
}

impl From<MyError> for Fault {
    fn from(error: MyError) -> Self {
        let (code, message) = match error {
            MyError::Decided(fault) => return fault,
            MyError::Io(error) => return crate::net::explain("the database server", error),
            MyError::Server { code, message } => (code, message),
        };
        let definite = |what: &str, remedy: &str| Fault::definite(what).remedy(remedy);
        let cause = format!("{message} (error {code})");
        match code {
            1045 | 1698 => definite(
                "the server refused the password",
                "correct the user and password in the URL, and any TLS that the user requires",
            ),
            1130 | 1820 | 1862 | 3118 | 3159 | 4151 => {
                definite("the server refused the login", "check the account, and the URL's ssl-mode")
            }
            1049 => definite("the database does not exist", "create it, or correct its name in the URL"),
            1044 | 1142 | 1143 | 1227 => {
                definite("the user lacks a privilege", "grant it; `trailgate check` gives the statements")
            }
            1419 => may_not_create_triggers(),
            1153 | 1301 => definite("a statement is larger than the server takes", "raise max_allowed_packet"),
            LOCK_TIMEOUT | 1213 | 3572 | 1020 => Fault::transient("Trailgate gave way to another session's lock"),
            1021
            | 1037
            | 1038
            | 1040
            | 1041
            | 1043
            | 1047
            | 1053
            | 1114
            | 1129
            | 1135
            | 1152
            | 1158..=1161
            | 1180
            | 1184
            | 1203
            | 1226
            | 1290
            | 1317
            | 1836
            | 1927
            | 3032
            | 3169
            | 4031
            | 4052 => Fault::transient("the database server is not available"),
            CANNOT_SEND_LOG if message.contains("same server_") => {
                Fault::transient("another reader of the binlog took this one's place")
            }
            CANNOT_SEND_LOG => Fault::broken_history(&cause),
            DUPLICATE_KEY | 1586 => crate::target::clash(&cause),
            1048 | 1264 | 1265 | 1292 | 1364 | 1366 | 1367 | 1406 | 1416 | 1526 | 1644 | 3140 | 3819 | 4025 => {
                crate::target::refused_row(&cause)
            }
            _ => definite("the server refused a statement", "mend what the cause names"),
        }
        .cause(cause)
    }
}
