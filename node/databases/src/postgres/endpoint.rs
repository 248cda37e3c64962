//! A connection URL, read as libpq reads it.

use crate::net::{ChannelBinding, Endpoint, Roots, SslMode, Url};
use std::path::{Path, PathBuf};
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

pub(super) fn parse(text: &str, folder: &Path) -> Result<Endpoint, Fault> {
    let mut url = Url::split("postgres", text, &PARAMETERS.iter().map(|(name, _)| *name).collect::<Vec<_>>())?;
    for (name, variable) in PARAMETERS {
        if let Some(value) = std::env::var(variable).ok().filter(|value| !value.is_empty()) {
            url.parts.entry(name).or_insert(value);
        }
    }
    let get = |name: &str| url.get(name);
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
        (_, Some(Roots::System)) => return Err(Url::wrong("trusts any public certificate", "use sslmode=verify-full")),
        (Some("disable"), _) => SslMode::Disable,
        (Some("allow"), _) => SslMode::Allow,
        (Some("prefer") | None, _) => SslMode::Prefer,
        (Some("require"), _) => SslMode::Require,
        (Some("verify-ca"), _) => SslMode::VerifyCa,
        _ => {
            return Err(Url::wrong(
                "has an unknown sslmode",
                "use disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    if ssl_mode >= SslMode::VerifyCa && roots.is_none() {
        return Err(Url::wrong(
            "asks to verify the server, but names no authority",
            "add sslrootcert=FILE or sslrootcert=system",
        ));
    }
    let channel_binding = match get("channel_binding") {
        Some("disable") => ChannelBinding::Disable,
        Some("prefer") | None => ChannelBinding::Prefer,
        Some("require") => ChannelBinding::Require,
        Some(_) => return Err(Url::wrong("has an unknown channel_binding", "use disable, prefer or require")),
    };

    let port = url.port(5432)?;
    let usual_socket = ["/var/run/postgresql", "/tmp"].into_iter().find(|folder| socket_path(folder, port).exists());
    let host = url.host()?.or(usual_socket).unwrap_or("/var/run/postgresql");
    let user = get("user").map(String::from).or_else(|| std::env::var("USER").ok());
    let user = user.ok_or_else(|| url.malformed("names no user"))?;
    Ok(Endpoint {
        scheme: "postgres",
        socket: host.starts_with('/').then(|| socket_path(host, port)),
        host: host.into(),
        port,
        database: get("dbname").unwrap_or(&user).into(),
        user,
        password: get("password").map(Into::into),
        ssl_mode,
        roots,
        client_certificate: file("sslcert", "postgresql.crt").zip(file("sslkey", "postgresql.key")),
        channel_binding,
        connect_timeout: url.timeout("connect_timeout")?,
    })
}

fn socket_path(folder: &str, port: u16) -> PathBuf {
    Path::new(folder).join(format!(".s.PGSQL.{port}"))
}
