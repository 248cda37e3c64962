//! A server's address and login, and the parts of the URL that gives them.

use percent_encoding::percent_decode_str;
use secrecy::SecretString;
use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;
use trailgate_protocol::fault::Fault;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ChannelBinding {
    Disable,
    Prefer,
    Require,
}

pub(crate) enum Roots {
    File(PathBuf),
    System,
}

pub(crate) struct Endpoint {
    pub scheme: &'static str,
    /// Takes the place of the host and the port.
    pub socket: Option<PathBuf>,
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

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}@{}:{}/{}", self.scheme, self.user, self.host, self.port, self.database)
    }
}

/// `user`, `password`, `host`, `port`, `dbname` and the parameters, of which empty ones are left out.
pub(crate) struct Url<'a> {
    scheme: &'a str,
    pub parts: BTreeMap<&'a str, String>,
}

impl<'a> Url<'a> {
    /// No part of the URL is repeated: a mistyped one can put the password anywhere.
    pub fn wrong(what: &str, remedy: &str) -> Fault {
        Fault::definite(format!("the URL {what}")).remedy(remedy)
    }

    pub fn malformed(&self, what: &str) -> Fault {
        let form = "USER:PASSWORD@HOST:PORT/DATABASE, with any @ / ? % in the password percent-encoded";
        Self::wrong(what, &format!("write {}://{form}", self.scheme))
    }

    /// `text` is what follows the scheme's colon.
    pub fn split(scheme: &'a str, text: &'a str, parameters: &[&str]) -> Result<Self, Fault> {
        let mut url = Self { scheme, parts: BTreeMap::new() };
        let rest = text.strip_prefix("//").ok_or_else(|| url.malformed("lacks the // after its scheme"))?;
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
        // An unescaped / or ? in a password ends the host part early, and leaves the password's tail in sight.
        if database.contains('@') || (query.contains('@') && !authority.contains('@') && authority.contains(':')) {
            return Err(url.malformed("has an @ after a / or a ?"));
        }
        let (login, server) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (host, port) = server.rsplit_once(':').filter(|_| !server.ends_with(']')).unwrap_or((server, ""));
        let host = host.trim_matches(['[', ']']);
        let mut parts =
            vec![("user", user), ("password", password), ("host", host), ("port", port), ("dbname", database)];
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let unknown =
                || Self::wrong("has a parameter that is not known", &format!("use only {}", parameters.join(", ")));
            parts.push(pair.split_once('=').filter(|(name, _)| parameters.contains(name)).ok_or_else(unknown)?);
        }
        for (name, value) in parts.into_iter().filter(|(_, value)| !value.is_empty()) {
            let value = percent_decode_str(value).decode_utf8().ok().filter(|value| !value.contains('\0'));
            let value = value.ok_or_else(|| url.malformed("has a percent-escape that is not text"))?;
            url.parts.insert(name, value.into_owned());
        }
        Ok(url)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.parts.get(name).map(String::as_str)
    }

    pub fn host(&self) -> Result<Option<&str>, Fault> {
        match self.get("host") {
            Some(host) if host.contains(',') => {
                Err(Self::wrong("names several hosts, which this release does not support", "name one"))
            }
            host => Ok(host),
        }
    }

    pub fn port(&self, usual: u16) -> Result<u16, Fault> {
        self.get("port").map_or(Ok(usual), str::parse).map_err(|_| self.malformed("has a port that is not a number"))
    }

    pub fn timeout(&self, name: &str) -> Result<Duration, Fault> {
        let seconds = self.get(name).map_or(Ok(0), str::parse::<u16>);
        let seconds =
            seconds.map_err(|_| Self::wrong(&format!("has a {name} that is not a number"), "give it in seconds"))?;
        Ok(Duration::from_secs(if seconds == 0 { 10 } else { seconds.into() }))
    }
}
