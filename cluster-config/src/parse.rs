//! From the file's text to a [`Cluster`].

use crate::cluster::{Cluster, Database, Node, TrailLimits};
use crate::error::{ConfigError, Located, Source};
use crate::section::Section;
use std::collections::BTreeMap;
use std::path::PathBuf;
use toml::de::DeTable;

/// With the longest id, this keeps a PostgreSQL slot's name within its 63 bytes.
const MAX_NAME_CHARS: usize = 32;
const MAX_ID_CHARS: usize = 16;

impl Cluster {
    /// `name` is what messages call the file.
    pub fn parse(name: &str, text: &str, folder: PathBuf) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        let source = Source::new(name, text);
        let document = DeTable::parse(text).map_err(|error| {
            let help = "the file is TOML: strings go in straight quotes, and a path with backslashes in single ones";
            source.error(&error.span().unwrap_or_default(), error.message(), help)
        })?;
        let top = Section { source: &source, table: document.get_ref(), span: 0..0 };
        top.allow(&["id", "nodes", "databases", "flows"], &[])?;

        let id = top.text("id")?.map(|id| cluster_id(&source, id)).transpose()?;
        let mut nodes = BTreeMap::new();
        for (name, section) in named(&top, "nodes")? {
            nodes.insert(name, node(&section)?);
        }
        let mut databases = BTreeMap::new();
        for (name, section) in named(&top, "databases")? {
            databases.insert(name, database(&section, &nodes)?);
        }
        let routes = crate::plan::routes(named(&top, "flows")?, &nodes, &databases, &folder)?;
        Ok(Self { folder, id, nodes, databases, routes, source })
    }
}

fn cluster_id(source: &Source, id: Located<String>) -> Result<String, ConfigError> {
    if (1..=MAX_ID_CHARS).contains(&id.value.len()) && id.value.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Ok(id.value.to_lowercase());
    }
    Err(source.error(
        &id.span,
        "this cannot be the cluster's id",
        format!("use 1 to {MAX_ID_CHARS} letters and digits"),
    ))
}

/// Names end up in certificates, folders and slots, where case is lost and `-` becomes `_`.
fn named<'a>(top: &Section<'a>, key: &str) -> Result<Vec<(String, Section<'a>)>, ConfigError> {
    let sections = top.named_sections(key)?;
    if sections.is_empty() {
        let message = format!("the file has no [{key}.NAME] section");
        return Err(ConfigError::new(message, "`trailgate init` writes a file to start from"));
    }
    let mut seen = BTreeMap::new();
    for (name, section) in &sections {
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || name.len() > MAX_NAME_CHARS || !name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
            let help =
                format!("use up to {MAX_NAME_CHARS} letters, digits, `-` and `_`, starting with a letter or digit");
            return Err(top.source.error(&section.span, "this cannot be a name", help));
        }
        if let Some(twin) = seen.insert(name.to_lowercase().replace('-', "_"), name) {
            return Err(top.source.error(&section.span, format!("`{name}` is too much like `{twin}`"), "rename one"));
        }
    }
    Ok(sections)
}

pub(crate) fn check_address(address: &str) -> Result<(), ConfigError> {
    match address.trim().rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && !host.contains(['/', ' ']) && port.parse::<u16>().is_ok() => Ok(()),
        _ => Err(ConfigError::new(
            "an address is a host and a port",
            "write it like \"10.0.0.5:7809\" or \"[::1]:7809\"",
        )),
    }
}

fn node(section: &Section<'_>) -> Result<Node, ConfigError> {
    section.allow(&["address", "listen", "data_dir"], &["http"])?;
    let node = Node {
        address: section.text("address")?,
        listen: section.text("listen")?,
        data_dir: section.text("data_dir")?,
    };
    for address in node.address.iter().chain(&node.listen).filter(|address| !address.value.contains("${")) {
        check_address(&address.value).map_err(|error| section.source.locate(error, &address.span))?;
    }
    if let (None, Some(listen)) = (&node.address, &node.listen) {
        let help = "add `address`, as other nodes reach this one, or remove `listen` so that it only dials out";
        return Err(section.source.error(&listen.span, "`listen` has no use without `address`", help));
    }
    Ok(node)
}

fn database(section: &Section<'_>, nodes: &BTreeMap<String, Node>) -> Result<Database, ConfigError> {
    section.allow(&["node", "url", "trail"], &[])?;
    let node = section.text("node")?.ok_or_else(|| section.missing("node", "\"east\""))?;
    if !nodes.contains_key(&node.value) {
        return Err(section.source.locate(ConfigError::unknown("node", &node.value, nodes.keys()), &node.span));
    }
    let url = section.text("url")?.ok_or_else(|| section.missing("url", "\"postgres://user@localhost/shop\""))?;
    let mut trail = TrailLimits::default();
    if let Some(limits) = section.section("trail")? {
        limits.allow(&["retain", "max_size"], &["key"])?;
        trail.retain = limits.parsed::<humantime::Duration>("retain", "1h")?.map(Into::into).unwrap_or_default();
        trail.max_bytes = limits.parsed::<bytesize::ByteSize>("max_size", "20GB")?.map(|size| size.as_u64());
    }
    Ok(Database { node: node.value, trail, url: Located { value: url.value.into(), span: url.span } })
}
