//! From a socket to a session: TLS, authentication and pinned settings.

use super::connection::{Connection, Purpose};
use super::error::{PgError, PgResult};
use crate::Cancel;
use crate::net::{ChannelBinding, Endpoint, SslMode, Wire, tls};
use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::{md5_hash, sasl};
use postgres_protocol::message::{backend::Message, frontend};
use secrecy::ExposeSecret;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;

const OLDEST_VERSION: u32 = 15;

/// Values travel as text, so both ends must write and read it alike, whatever their defaults are.
const SETTINGS: &[(&str, &str)] = &[
    ("client_encoding", "UTF8"),
    ("DateStyle", "ISO, YMD"),
    ("IntervalStyle", "postgres"),
    ("TimeZone", "UTC"),
    ("extra_float_digits", "3"),
    ("bytea_output", "hex"),
    ("lc_monetary", "C"),
    ("xmloption", "content"),
    ("array_nulls", "on"),
    ("standard_conforming_strings", "on"),
    ("quote_all_identifiers", "off"),
    ("search_path", "pg_catalog"),
    // A policy must raise an error, not hide rows.
    ("row_security", "off"),
    ("default_transaction_isolation", "read committed"),
    ("default_transaction_read_only", "off"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("idle_session_timeout", "0"),
    ("client_min_messages", "error"),
    ("jit", "off"),
];

pub(super) fn open(endpoint: &Arc<Endpoint>, purpose: Purpose<'_>, cancel: &Cancel) -> PgResult<Connection> {
    let attempt = |with_tls: bool| {
        let wire = Wire::connect(endpoint, cancel)?;
        let wire = if with_tls { negotiate_tls(wire)? } else { wire };
        log_in(Connection::over(wire), purpose).map_err(explain_tls)
    };
    let mode = if endpoint.socket.is_some() { SslMode::Disable } else { endpoint.ssl_mode };
    let first = attempt(mode >= SslMode::Prefer);
    let other_way_may_work =
        |error: &PgError| error.has_code("28000") || (mode == SslMode::Prefer && matches!(error, PgError::Decided(_)));
    match first {
        Err(error) if matches!(mode, SslMode::Allow | SslMode::Prefer) && other_way_may_work(&error) => {
            attempt(mode == SslMode::Allow).map_err(|second| if other_way_may_work(&second) { error } else { second })
        }
        outcome => outcome,
    }
}

fn negotiate_tls(mut wire: Wire) -> PgResult<Wire> {
    let (mut request, mut answer) = (BytesMut::new(), BytesMut::new());
    frontend::ssl_request(&mut request);
    wire.write(&request)?;
    wire.read(&mut answer)?;
    match &answer[..] {
        b"S" => {
            wire.tls = Some(tls::client(&wire.endpoint)?);
            Ok(wire)
        }
        b"N" if wire.endpoint.ssl_mode <= SslMode::Prefer => Ok(wire),
        b"N" => Err(Fault::definite("PostgreSQL does not offer TLS, which the URL's sslmode demands")
            .remedy("set ssl = on in the server, or lower sslmode")
            .into()),
        _ => Err(PgError::unexpected("something that is not PostgreSQL's protocol")),
    }
}

fn explain_tls(error: PgError) -> PgError {
    match &error {
        PgError::Io(io) if io.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => {
            Fault::definite("TLS to PostgreSQL failed")
                .cause(io)
                .remedy(
                    "check that sslrootcert signed the server's certificate, and that the URL's host is a name in it",
                )
                .into()
        }
        _ => error,
    }
}

fn log_in(mut connection: Connection, purpose: Purpose<'_>) -> PgResult<Connection> {
    let endpoint = connection.wire.endpoint.clone();
    let mut parameters = vec![("user", endpoint.user.as_str()), ("database", &endpoint.database)];
    parameters.push(("application_name", if let Purpose::Named(name) = purpose { name } else { "trailgate" }));
    if matches!(purpose, Purpose::Replication) {
        parameters.push(("replication", "database"));
    }
    frontend::startup_message(parameters.iter().chain(SETTINGS).copied(), &mut connection.output)?;
    authenticate(&mut connection, &endpoint)?;

    let mut backend = None;
    loop {
        match connection.receive()? {
            Message::BackendKeyData(key) => backend = Some(key.process_id()),
            Message::ParameterStatus(status) if status.name()? == "server_version" => {
                let major = status.value()?.split(|c: char| !c.is_ascii_digit()).next();
                connection.version = major.and_then(|major| major.parse().ok()).unwrap_or_default();
            }
            Message::ErrorResponse(body) => return Err(body.into()),
            Message::ReadyForQuery(_) => break,
            _ => {}
        }
    }
    if connection.version < OLDEST_VERSION {
        let what = format!("PostgreSQL {} is not supported", connection.version);
        return Err(Fault::definite(what).remedy(format!("upgrade it to {OLDEST_VERSION} or later")).into());
    }
    if connection.version >= 17 {
        connection.run("SET transaction_timeout = 0")?;
    }
    connection.wire.goodbye = b"X\0\0\0\x04";
    if let Some(backend) = backend.filter(|_| !matches!(purpose, Purpose::Probe)) {
        connection.wire.probe = Some(Box::new(move |endpoint, cancel| is_working(backend, endpoint, cancel)));
    }
    Ok(connection)
}

fn is_working(backend: i32, endpoint: &Arc<Endpoint>, cancel: &Cancel) -> bool {
    let sql =
        "SELECT EXISTS (SELECT FROM pg_stat_activity WHERE pid = $1 AND wait_event_type IS DISTINCT FROM 'Client')";
    let answer =
        open(endpoint, Purpose::Probe, cancel).and_then(|mut probe| probe.is_true(sql, &[&backend.to_string()]));
    // A server that answers with a refusal is there, and may just be out of connections.
    matches!(answer, Ok(true) | Err(PgError::Server(_)))
}

fn authenticate(connection: &mut Connection, endpoint: &Endpoint) -> PgResult<()> {
    let password = || match &endpoint.password {
        Some(password) => Ok(password.expose_secret().as_bytes()),
        None => Err(Fault::definite("PostgreSQL asks for a password").remedy("put one in the URL, or set PGPASSWORD")),
    };
    let needs_binding = endpoint.channel_binding == ChannelBinding::Require;
    let unbound = || {
        Fault::definite("the login is not bound to a TLS channel, which the URL's channel_binding demands")
            .remedy("use TLS and SCRAM on the server, or remove channel_binding=require")
    };
    let (mut scram, mut server_is_proven) = (None, false);
    loop {
        let message = connection.receive()?;
        let output = &mut connection.output;
        match (message, &mut scram) {
            (Message::ErrorResponse(body), _) => return Err(body.into()),
            (Message::AuthenticationSasl(offer), None) => {
                let offers_binding = offer.mechanisms().any(|name| Ok(name == sasl::SCRAM_SHA_256_PLUS))?;
                let hash = connection.wire.tls.as_ref().filter(|_| endpoint.channel_binding != ChannelBinding::Disable);
                let (mechanism, binding) = match hash.and_then(tls::end_point_hash) {
                    Some(hash) if offers_binding => {
                        (sasl::SCRAM_SHA_256_PLUS, sasl::ChannelBinding::tls_server_end_point(hash))
                    }
                    _ if needs_binding => return Err(unbound().into()),
                    Some(_) => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unrequested()),
                    None => (sasl::SCRAM_SHA_256, sasl::ChannelBinding::unsupported()),
                };
                let started = scram.insert(sasl::ScramSha256::new(password()?, binding));
                frontend::sasl_initial_response(mechanism, started.message(), output)?;
            }
            (Message::AuthenticationSaslContinue(body), Some(scram)) => {
                scram.update(body.data())?;
                frontend::sasl_response(scram.message(), output)?;
            }
            (Message::AuthenticationSaslFinal(body), Some(scram)) => {
                scram.finish(body.data())?;
                server_is_proven = true;
            }
            (Message::AuthenticationOk, Some(_)) if server_is_proven => return Ok(()),
            (_, None) if needs_binding => return Err(unbound().into()),
            (Message::AuthenticationOk, None) => return Ok(()),
            (Message::AuthenticationCleartextPassword, None) => frontend::password_message(password()?, output)?,
            (Message::AuthenticationMd5Password(body), None) => {
                let hash = md5_hash(endpoint.user.as_bytes(), password()?, body.salt());
                frontend::password_message(hash.as_bytes(), output)?;
            }
            _ => {
                return Err(Fault::definite("PostgreSQL asks for a kind of authentication that is not supported")
                    .remedy("use scram-sha-256, cert or peer for this role in pg_hba.conf")
                    .into());
            }
        }
    }
}
