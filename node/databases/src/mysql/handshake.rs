//! From a socket to a session: TLS, authentication and pinned settings.

use super::Flavour;
use super::connection::Connection;
use super::error::{MyError, MyResult};
use crate::Cancel;
use crate::net::{Endpoint, SslMode, Wire, tls};
use mysql_common::auth::plugins::{AuthProc, ChallengeResponsePlugin, Context};
use mysql_common::constants::CapabilityFlags as Can;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest};
use mysql_common::proto::MySerialize;
use secrecy::ExposeSecret;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;

const MAX_PACKET: u32 = 1 << 30;
const UTF8MB4: u8 = 45;
/// Strict, so that no value is ever cut to fit, but open to the zeros that another MySQL may hold.
pub(super) const SQL_MODE: &str =
    "ANSI_QUOTES,STRICT_ALL_TABLES,ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION";
const SETTINGS: &str = "time_zone = '+00:00', autocommit = 1, completion_type = 0, lc_messages = 'en_US', sql_safe_updates = 0, \
    sql_select_limit = 18446744073709551615, sql_big_selects = 1, sql_auto_is_null = 0, sql_quote_show_create = 1, \
    default_storage_engine = InnoDB, wait_timeout = 2000000, net_write_timeout = 2000000";

struct Login<'a> {
    endpoint: &'a Endpoint,
    is_tls: bool,
    nonce: Vec<u8>,
}

impl Context for &Login<'_> {
    fn pass(&self) -> &[u8] {
        self.endpoint.password.as_ref().map_or(&[], |password| password.expose_secret().as_bytes())
    }

    fn is_ipc_transport(&self) -> bool {
        self.endpoint.socket.is_some()
    }

    fn is_tls_transport(&self) -> bool {
        self.is_tls
    }

    fn scramble(&self) -> &[u8] {
        &self.nonce
    }

    fn server_key_pem(&self) -> Option<&[u8]> {
        None
    }
}

fn unsupported(cause: impl ToString) -> MyError {
    Fault::definite("the server asks for a kind of authentication that is not supported")
        .cause(cause)
        .remedy("give the user caching_sha2_password or mysql_native_password")
        .into()
}

impl Login<'_> {
    /// Returns the plugin at work, and its first answer.
    fn start(&self, plugin: &AuthPlugin<'_>) -> MyResult<(AuthProc, Vec<u8>)> {
        let is_private = self.endpoint.socket.is_some() || (self.is_tls && self.endpoint.roots.is_some());
        if matches!(plugin, AuthPlugin::MysqlOldPassword)
            || (matches!(plugin, AuthPlugin::MysqlClearPassword) && !is_private)
        {
            return Err(unsupported("it would give the password away to a server that is not verified"));
        }
        let mut process = AuthProc::init(plugin).map_err(unsupported)?;
        let answer = process.run(self, &self.nonce).map_err(unsupported)?;
        Ok((process, answer.data().unwrap_or_default().into()))
    }
}

fn packed(message: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    message.serialize(&mut bytes);
    bytes
}

fn log_in(endpoint: &Arc<Endpoint>, cancel: &Cancel) -> MyResult<Connection> {
    let mut connection = Connection::over(Wire::connect(endpoint, cancel)?);
    let greeting = connection.packet()?;
    let greeting: HandshakePacket<'_> = ParseBuf(&greeting).parse(())?;
    let (flavour, version, oldest) = match greeting.maria_db_server_version_parsed() {
        Some(version) => (Flavour::Mariadb, version, (10, 6, 0)),
        None if greeting.server_version_str().contains("MariaDB") => {
            (Flavour::Mariadb, greeting.server_version_parsed().unwrap_or_default(), (10, 6, 0))
        }
        None => (Flavour::Mysql, greeting.server_version_parsed().unwrap_or_default(), (8, 0, 17)),
    };
    if version < oldest {
        return Err(Fault::definite(format!(
            "the server's version, {}, is not supported",
            greeting.server_version_str()
        ))
        .remedy("upgrade it to MySQL 8.0.17 or MariaDB 10.6, or later")
        .into());
    }
    (connection.flavour, connection.id) = (flavour, greeting.connection_id());
    let mut can = Can::CLIENT_LONG_PASSWORD
        | Can::CLIENT_PROTOCOL_41
        | Can::CLIENT_SECURE_CONNECTION
        | Can::CLIENT_TRANSACTIONS
        | Can::CLIENT_FOUND_ROWS
        | Can::CLIENT_MULTI_STATEMENTS
        | Can::CLIENT_MULTI_RESULTS
        | Can::CLIENT_PLUGIN_AUTH
        | Can::CLIENT_PLUGIN_AUTH_LENENC_CLIENT_DATA
        | Can::CLIENT_CONNECT_WITH_DB;
    let mode = if endpoint.socket.is_some() { SslMode::Disable } else { endpoint.ssl_mode };
    // Bytes that came before TLS began must not pass for ones that came through it.
    if mode > SslMode::Disable && greeting.capabilities().contains(Can::CLIENT_SSL) && connection.input.is_empty() {
        can |= Can::CLIENT_SSL;
        connection.reply(&packed(&SslRequest::new(can, MAX_PACKET, UTF8MB4)))?;
        connection.wire.tls = Some(tls::client(endpoint)?);
    } else if mode >= SslMode::Require {
        let fault = Fault::definite("the server does not offer TLS, which the URL's ssl-mode demands");
        return Err(fault.remedy("give the server a certificate, or lower ssl-mode").into());
    }

    let mut login = Login { endpoint, is_tls: connection.wire.tls.is_some(), nonce: greeting.nonce() };
    let plugin = greeting
        .auth_plugin()
        .filter(|plugin| *plugin == AuthPlugin::CachingSha2Password)
        .unwrap_or(AuthPlugin::MysqlNativePassword);
    let (mut process, answer) = login.start(&plugin)?;
    let (user, database) = (Some(endpoint.user.as_bytes()), Some(endpoint.database.as_bytes()));
    connection.reply(&packed(&HandshakeResponse::new(
        Some(answer),
        version,
        user,
        database,
        Some(plugin),
        can,
        None,
        MAX_PACKET,
    )))?;
    loop {
        let packet = connection.packet()?;
        match &packet[..] {
            [0, ..] => break,
            [0xfe, ..] => {
                let switch: AuthSwitchRequest<'_> = ParseBuf(&packet).parse(())?;
                login.nonce = switch.plugin_data().into();
                let (switched, answer) = login.start(&switch.auth_plugin())?;
                process = switched;
                connection.reply(&answer)?;
            }
            [1, challenge @ ..] | challenge => {
                process
                    .run(&login, challenge)
                    .map_err(unsupported)?
                    .data()
                    .map_or(Ok(()), |answer| connection.reply(answer))?;
            }
        }
    }
    connection.wire.goodbye = b"\x01\0\0\0\x01";
    Ok(connection)
}

fn is_working(id: u32, endpoint: &Arc<Endpoint>, cancel: &Cancel) -> bool {
    let sql = format!(
        "SELECT count(*) FROM information_schema.processlist WHERE id = {id} AND command <> 'Sleep' \
         AND coalesce(state, '') NOT REGEXP 'has sent all|to client|from client|to net|from net'"
    );
    // A server that answers with a refusal is there, and may just be out of connections.
    matches!(log_in(endpoint, cancel).and_then(|mut probe| probe.is_true(&sql)), Ok(true) | Err(MyError::Server { .. }))
}

pub(super) fn open(endpoint: &Arc<Endpoint>, cancel: &Cancel) -> MyResult<Connection> {
    let mut connection = log_in(endpoint, cancel).map_err(|error| match &error {
        MyError::Io(io) if io.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => {
            Fault::definite("TLS to the server failed")
                .cause(io)
                .remedy("check that ssl-ca signed the server's certificate, and that the URL's host is a name in it")
                .into()
        }
        MyError::Server { code: 1044, message } => {
            let account = message
                .split_once("user ")
                .and_then(|(_, rest)| rest.split_once(" to database"))
                .map_or("the user", |(account, _)| account);
            let grant = format!(
                "run GRANT SELECT ON `{}`.* TO {account}; `trailgate check` then names the rest",
                endpoint.database.replace('`', "``")
            );
            Fault::from(error).instead(&grant).into()
        }
        _ => error,
    })?;
    let no_time_limit = match connection.flavour {
        Flavour::Mysql => "max_execution_time = 0",
        Flavour::Mariadb => {
            "max_statement_time = 0, idle_transaction_timeout = 0, idle_readonly_transaction_timeout = 0"
        }
    };
    let [database, name_case, max_packet] = connection.row(&format!(
        "SET NAMES utf8mb4; SET sql_mode = '{SQL_MODE}', {SETTINGS}, {no_time_limit}; \
         SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT database(), @@lower_case_table_names, @@max_allowed_packet"
    ))?;
    (connection.database, connection.folds_names) = (database, name_case != "0");
    connection.max_packet = max_packet.parse().map_err(MyError::unreadable)?;
    let id = connection.id;
    connection.wire.probe = Some(Box::new(move |endpoint, cancel| is_working(id, endpoint, cancel)));
    Ok(connection)
}
