//! A connection URL, read as libpq reads it.

use percent_encoding::percent_decode_str;
use secrecy::SecretString;
use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use trailgate_protocol::fault::Fault;

/// Each parameter that is understood, and the variable that stands in for it.
const PARAMETERS: &[(&str, &str)] = &[
    ("host", "PGHOST"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("dbname", "PGDATABASE"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

pub(super) enum Roots {
    File(PathBuf),
    System,
}

pub(super) struct Endpoint {
    /// A name, an address, or the folder of a Unix socket.
    pub host: String,
    pub port: u16,
    pub user: String,
    pub password: Option<SecretString>,
    pub database: String,
    pub ssl_mode: SslMode,
    pub roots: Option<Roots>,
    pub client_certificate: Option<(PathBuf, PathBuf)>,
    pub channel_binding: ChannelBinding,
    pub connect_timeout: Duration,
}

/// No part of the URL is repeated: a mistyped one can put the password anywhere.
fn wrong(what: &str, remedy: &str) -> Fault {
    Fault::definite(format!("the URL {what}")).remedy(remedy)
}

const FORM: &str =
    "write postgres://USER:PASSWORD@HOST:PORT/DATABASE, with any @ / ? % in the password percent-encoded";

fn split(url: &str) -> Result<BTreeMap<&str, String>, Fault> {
    let rest = url.strip_prefix("//").ok_or_else(|| wrong("lacks the // after its scheme", FORM))?;
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    // An unescaped / or ? in a password ends the host part early, and leaves the password's tail in sight.
    if database.contains('@') || (query.contains('@') && !authority.contains('@') && authority.contains(':')) {
        return Err(wrong("has an @ after a / or a ?", FORM));
    }
    let (login, server) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (host, port) = server.rsplit_once(':').filter(|_| !server.ends_with(']')).unwrap_or((server, ""));
    let host = host.trim_matches(['[', ']']);
    let mut parts = vec![("user", user), ("password", password), ("host", host), ("port", port), ("dbname", database)];
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let known = pair.split_once('=').filter(|(name, _)| PARAMETERS.iter().any(|(known, _)| known == name));
        let names = crate::sql::join(PARAMETERS, ", ", |(name, _)| name.to_string());
        parts.push(known.ok_or_else(|| wrong("has a parameter that is not known", &format!("use only {names}")))?);
    }
    let decode = |(name, value)| match percent_decode_str(value).decode_utf8() {
        Ok(value) if !value.contains('\0') => Ok((name, value.into_owned())),
        _ => Err(wrong("has a percent-escape that is not text", FORM)),
    };
    parts.into_iter().filter(|(_, value)| !value.is_empty()).map(decode).collect()
}

impl Endpoint {
    pub fn parse(url: &str, folder: &Path) -> Result<Self, Fault> {
        let mut given = split(url)?;
        for (name, variable) in PARAMETERS {
            if let Some(value) = std::env::var(variable).ok().filter(|value| !value.is_empty()) {
                given.entry(name).or_insert(value);
            }
        }
        let get = |name: &str| given.get(name).map(String::as_str);
        // libpq also looks for these files in ~/.postgresql.
        let file = |name: &str, default: &str| {
            let in_home = || Some(std::env::home_dir()?.join(".postgresql").join(default)).filter(|path| path.exists());
            get(name).map(|path| folder.join(path)).or_else(in_home)
        };

        let roots = match get("sslrootcert") {
            Some("system") => Some(Roots::System),
            _ => file("sslrootcert", "root.crt").map(Roots::File),
        };
        let ssl_mode = match (get("sslmode"), &roots) {
            (Some("verify-full"), _) | (None, Some(Roots::System)) => SslMode::VerifyFull,
            (_, Some(Roots::System)) => return Err(wrong("trusts any public certificate", "use sslmode=verify-full")),
            (Some("disable"), _) => SslMode::Disable,
            (Some("allow"), _) => SslMode::Allow,
            (Some("prefer") | None, _) => SslMode::Prefer,
            (Some("require"), _) => SslMode::Require,
            (Some("verify-ca"), _) => SslMode::VerifyCa,
            _ => {
                return Err(wrong(
                    "has an unknown sslmode",
                    "use disable, allow, prefer, require, verify-ca or verify-full",
                ));
            }
        };
        if ssl_mode >= SslMode::VerifyCa && roots.is_none() {
            return Err(wrong(
                "asks to verify the server, but names no authority",
                "add sslrootcert=FILE or sslrootcert=system",
            ));
        }
        let channel_binding = match get("channel_binding") {
            Some("disable") => ChannelBinding::Disable,
            Some("prefer") | None => ChannelBinding::Prefer,
            Some("require") => ChannelBinding::Require,
            Some(_) => return Err(wrong("has an unknown channel_binding", "use disable, prefer or require")),
        };

        let port =
            get("port").map_or(Ok(5432), str::parse).map_err(|_| wrong("has a port that is not a number", FORM))?;
        let usual_socket =
            ["/var/run/postgresql", "/tmp"].into_iter().find(|folder| socket_path(folder, port).exists());
        let host = get("host").or(usual_socket).unwrap_or("/var/run/postgresql");
        if host.contains(',') {
            return Err(wrong("names several hosts, which this release does not support", "name one"));
        }
        let user = get("user").map(String::from).or_else(|| std::env::var("USER").ok());
        let user = user.ok_or_else(|| wrong("names no user", FORM))?;
        let seconds = get("connect_timeout").map_or(Ok(0), str::parse::<u16>);
        let seconds = seconds.map_err(|_| wrong("has a connect_timeout that is not a number", "give it in seconds"))?;
        Ok(Self {
            host: host.into(),
            port,
            database: get("dbname").unwrap_or(&user).into(),
            user,
            password: get("password").map(Into::into),
            ssl_mode,
            roots,
            client_certificate: file("sslcert", "postgresql.crt").zip(file("sslkey", "postgresql.key")),
            channel_binding,
            connect_timeout: Duration::from_secs(if seconds == 0 { 10 } else { seconds.into() }),
        })
    }

    pub fn unix_socket(&self) -> Option<PathBuf> {
        self.host.starts_with('/').then(|| socket_path(&self.host, self.port))
    }
}

fn socket_path(folder: &str, port: u16) -> PathBuf {
    Path::new(folder).join(format!(".s.PGSQL.{port}"))
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "postgres://{}@{}:{}/{}", self.user, self.host, self.port, self.database)
    }
}
