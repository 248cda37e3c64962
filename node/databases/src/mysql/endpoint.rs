//! A connection URL, whose parameters are named as the `mysql` client's options are.

use crate::net::{ChannelBinding, Endpoint, Roots, SslMode, Url};
use std::path::Path;
use trailgate_protocol::fault::Fault;

const PARAMETERS: &[&str] = &["ssl-mode", "ssl-ca", "ssl-cert", "ssl-key", "socket", "connect-timeout"];

pub(super) fn parse(scheme: &'static str, text: &str, folder: &Path) -> Result<Endpoint, Fault> {
    let url = Url::split(scheme, text, PARAMETERS)?;
    let file = |name: &str| url.get(name).map(|path| folder.join(path));
    let roots = if url.get("ssl-ca") == Some("system") { Some(Roots::System) } else { file("ssl-ca").map(Roots::File) };
    let mode = url.get("ssl-mode").map(|mode| mode.to_lowercase().replace('-', "_"));
    let ssl_mode = match (mode.as_deref(), &roots) {
        (Some("verify_identity") | None, Some(Roots::System)) | (Some("verify_identity"), Some(_)) => {
            SslMode::VerifyFull
        }
        (_, Some(Roots::System)) => {
            return Err(Url::wrong("trusts any public certificate", "use ssl-mode=verify_identity"));
        }
        (Some("verify_ca") | None, Some(_)) => SslMode::VerifyCa,
        (Some("verify_ca" | "verify_identity"), None) => {
            return Err(Url::wrong(
                "asks to verify the server, but names no authority",
                "add ssl-ca=FILE or ssl-ca=system",
            ));
        }
        (Some("disabled"), _) => SslMode::Disable,
        (Some("preferred") | None, _) => SslMode::Prefer,
        (Some("required"), _) => SslMode::Require,
        _ => {
            return Err(Url::wrong(
                "has an unknown ssl-mode",
                "use disabled, preferred, required, verify_ca or verify_identity",
            ));
        }
    };
    if url.get("ssl-cert").is_some() != url.get("ssl-key").is_some() {
        return Err(Url::wrong("has only one of ssl-cert and ssl-key", "give both"));
    }
    Ok(Endpoint {
        scheme,
        socket: file("socket"),
        host: url.host()?.unwrap_or("localhost").into(),
        port: url.port(3306)?,
        user: url.get("user").ok_or_else(|| url.malformed("names no user"))?.into(),
        password: url.get("password").map(Into::into),
        database: url.get("dbname").ok_or_else(|| url.malformed("names no database"))?.into(),
        ssl_mode,
        roots,
        client_certificate: file("ssl-cert").zip(file("ssl-key")),
        channel_binding: ChannelBinding::Disable,
        connect_timeout: url.timeout("connect-timeout")?,
    })
}
