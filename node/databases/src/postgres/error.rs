//! The one place that decides whether a PostgreSQL error is an outage or a fault.

use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::ErrorResponseBody;
use std::io;
use trailgate_protocol::encoding::FormatError;
use trailgate_protocol::fault::Fault;

pub(super) type PgResult<T> = Result<T, PgError>;

#[derive(Debug)]
pub(super) enum PgError {
    Io(io::Error),
    Server(Box<ServerError>),
    Decided(Fault),
}

#[derive(Debug, Default)]
pub(super) struct ServerError {
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub column: Option<String>,
    pub context: Option<String>,
}

impl PgError {
    pub fn unexpected(what: &str) -> Self {
        Self::Io(io::Error::new(io::ErrorKind::InvalidData, format!("the server sent {what}")))
    }

    /// For work on objects that were listed a moment ago, and that the application may have dropped since.
    pub fn or_dropped(self) -> Self {
        match self {
            Self::Server(error)
                if ["42P01", "3F000", "42704", "42703", "42710", "XX000"].contains(&error.code.as_str()) =>
            {
                Fault::transient("the source's tables changed while they were being looked at")
                    .cause(error.message)
                    .into()
            }
            other => other,
        }
    }

    pub fn has_code(&self, code: &str) -> bool {
        matches!(self, Self::Server(error) if error.code == code)
    }
}

impl From<ErrorResponseBody> for PgError {
    fn from(body: ErrorResponseBody) -> Self {
        let (mut error, mut fields) = (ServerError::default(), body.fields());
        while let Ok(Some(field)) = fields.next() {
            let value = String::from_utf8_lossy(field.value_bytes()).into_owned();
            match field.type_() {
                b'C' => error.code = value,
                b'M' => error.message = value,
                b'D' => error.detail = Some(value),
                b'c' => error.column = Some(value),
                b'W' => error.context = Some(value),
                _ => {}
            }
        }
        Self::Server(Box::new(error))
    }
}

impl From<io::Error> for PgError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl From<Fault> for PgError {
    fn from(fault: Fault) -> Self {
        Self::Decided(fault)
    }
}

impl From<FormatError> for PgError {
    fn from(error: FormatError) -> Self {
        Self::Decided(error.into())
    }
}

impl From<PgError> for Fault {
    fn from(error: PgError) -> Self {
        let error = match error {
            PgError::Decided(fault) => return fault,
            PgError::Io(error) => return crate::net::explain("PostgreSQL", error),
            PgError::Server(error) => error,
        };
        let cause = match &error.detail {
            Some(detail) => format!("{} ({detail})", error.message),
            None => error.message.clone(),
        };
        let definite = |what: &str, remedy: &str| Fault::definite(what).remedy(remedy);
        let fault = match (error.code.get(..2).unwrap_or_default(), error.code.as_str()) {
            (_, "28P01") => definite("PostgreSQL refused the password", "correct the user and password in the URL"),
            ("28", _) => definite("PostgreSQL refused the login", "check the URL's user and sslmode, and pg_hba.conf"),
            (_, "3D000") => definite("the database does not exist", "create it, or correct its name in the URL"),
            (_, "42501") => definite("the role lacks a privilege", "grant it; `trailgate check` gives the statements"),
            (_, "53400") => Fault::transient("PostgreSQL is at a limit").remedy("raise max_replication_slots"),
            (_, "55P03") | ("40", _) => Fault::transient("Trailgate gave way to another session's lock"),
            ("08" | "53" | "57" | "58", _) | (_, "55006" | "25006" | "25P03" | "25P04") => {
                Fault::transient("PostgreSQL is not available")
            }
            (_, "23505" | "23P01") => crate::target::clash(&cause),
            // The last two are a value too large for an index, and a trigger that raises an exception.
            ("22" | "23", _) | (_, "54000" | "P0001") => crate::target::refused_row(&cause),
            _ => definite("PostgreSQL refused a statement", "mend what the cause names"),
        };
        match &error.column {
            Some(column) => fault.column(column),
            None => fault,
        }
        .cause(cause)
    }
}
