//! From flows to routes.

use crate::cluster::{Database, LoadMode, Node, Place, Route, TruncatePolicy};
use crate::error::{ConfigError, Located};
use crate::mapping::{KEYS_UNFIT_FOR_PEERS, Mappings};
use crate::peers::Peering;
use crate::section::Section;
use crate::selection::{Pattern, Selection};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use trailgate_protocol::link::RouteId;
use trailgate_protocol::source_column::SourceColumn;
use wildmatch::WildMatch;

pub(crate) const ONE_WAY_KEYS: &[&str] = &["from", "to", "source_column", "truncate", "delay", "hash_key"];
pub(crate) const PEER_KEYS: &[&str] = &["peers", "seed", "conflict"];
pub(crate) const SHARED_KEYS: &[&str] = &["tables", "except", "load", "on_error", "ddl", "table"];
const LOAD_MODES: &[(&str, LoadMode)] =
    &[("empty", LoadMode::Empty), ("replace", LoadMode::Replace), ("merge", LoadMode::Merge), ("none", LoadMode::None)];
const TRUNCATE_POLICIES: &[(&str, TruncatePolicy)] =
    &[("apply", TruncatePolicy::Apply), ("ignore", TruncatePolicy::Ignore), ("stop", TruncatePolicy::Stop)];

pub(crate) fn routes(
    flows: Vec<(String, Section<'_>)>,
    nodes: &BTreeMap<String, Node>,
    databases: &BTreeMap<String, Database>,
    folder: &Path,
) -> Result<Vec<Route>, ConfigError> {
    let (mut routes, mut named_at) = (Vec::new(), Vec::new());
    for (name, section) in &flows {
        let flow = Flow::parse(section, databases, folder)?;
        for (from, to) in flow.pairs() {
            let route =
                flow.route(RouteId { flow: name.clone(), from: from.value.clone(), to: to.value.clone() }, databases);
            check(&route, nodes).map_err(|error| section.source.locate(error, &to.span))?;
            routes.push(route);
            named_at.push((section.source, to.span.clone()));
        }
    }
    crate::paths::trace(&mut routes).map_err(|(route, error)| named_at[route].0.locate(error, &named_at[route].1))?;
    Ok(routes)
}

struct Flow {
    sources: Vec<Located<String>>,
    targets: Vec<Located<String>>,
    selection: Selection,
    load: LoadMode,
    truncate: TruncatePolicy,
    source_column: Option<String>,
    mappings: Arc<Mappings>,
    parks: bool,
    delay: Duration,
    peering: Option<Arc<Peering>>,
}

impl Flow {
    fn parse(
        section: &Section<'_>,
        databases: &BTreeMap<String, Database>,
        folder: &Path,
    ) -> Result<Self, ConfigError> {
        section.allow(&[ONE_WAY_KEYS, PEER_KEYS, SHARED_KEYS].concat(), &[])?;
        let parks = section.choice("on_error", &[("stop", false), ("park", true)], &[])?.unwrap_or_default();
        section.choice("ddl", &[("stop", ())], &["follow", "additive", "ignore"])?;
        if let Ok(Some(misplaced)) = section.section("tables") {
            return Err(section.source.error(
                &misplaced.span,
                "`tables` is a list of names",
                "a table's rules go under `table`, with no s",
            ));
        }
        let is_peers = section.list("peers")?.is_some();
        let (sources, targets, peering) = if is_peers {
            section.refuse(ONE_WAY_KEYS, "has no use between `peers`")?;
            section.refuse(if parks { &["on_error"] } else { &[] }, &format!("= \"park\" {KEYS_UNFIT_FOR_PEERS}"))?;
            let peers = ends(section, "peers", databases)?;
            let peering = Peering::parse(section, &peers)?;
            (peers, ends(section, "peers", databases)?, Some(Arc::new(peering)))
        } else {
            section.refuse(PEER_KEYS, "has no use without `peers`")?;
            (ends(section, "from", databases)?, ends(section, "to", databases)?, None)
        };
        let source_column = section.text("source_column")?.map(|column| column.value);
        if source_column.as_ref().is_some_and(String::is_empty) {
            return Err(section.missing("source_column", "\"site\""));
        }
        let flow = Self {
            selection: selection(section, is_peers)?,
            load: section.choice("load", LOAD_MODES, &[])?.unwrap_or_default(),
            truncate: section.choice("truncate", TRUNCATE_POLICIES, &[])?.unwrap_or_default(),
            mappings: Arc::new(if is_peers { Mappings::default() } else { Mappings::parse(section, folder)? }),
            delay: section.parsed::<humantime::Duration>("delay", "1h")?.map(Into::into).unwrap_or_default(),
            parks,
            sources,
            targets,
            source_column,
            peering,
        };
        flow.check_load(section).map(|()| flow)
    }

    fn check_load(&self, section: &Section<'_>) -> Result<(), ConfigError> {
        let (message, help) = match (self.load, &self.peering) {
            (LoadMode::Merge, Some(_)) => (
                "a merge would leave the peers with different rows",
                "write \"replace\", or \"none\" if they are equal",
            ),
            (LoadMode::Merge | LoadMode::Replace, None) if self.sources.len() > 1 && self.source_column.is_none() => {
                ("one source's load would overwrite another's rows", "add `source_column`, or leave `load` out")
            }
            _ => return Ok(()),
        };
        Err(section.source.error(&section.text("load")?.map(|load| load.span).unwrap_or_default(), message, help))
    }

    /// Where lists or wildcards share a database, it is not its own target.
    fn pairs(&self) -> impl Iterator<Item = (&Located<String>, &Located<String>)> {
        let is_alone = self.sources.len() == 1 && self.targets.len() == 1;
        let pairs = self.sources.iter().flat_map(|from| self.targets.iter().map(move |to| (from, to)));
        pairs.filter(move |(from, to)| is_alone || from.value != to.value)
    }

    fn route(&self, id: RouteId, databases: &BTreeMap<String, Database>) -> Route {
        Route {
            source_node: databases[&id.from].node.clone(),
            target_node: databases[&id.to].node.clone(),
            selection: self.selection.clone(),
            load: self.load,
            truncate: self.truncate,
            source_column: self.source_column.clone().map(|name| SourceColumn { name, source: id.from.clone() }),
            mappings: self.mappings.clone(),
            parks: self.parks,
            delay: self.delay,
            peering: self.peering.clone(),
            place: Place::default(),
            id,
        }
    }
}

/// The databases that `key` names, each once.
fn ends(
    section: &Section<'_>,
    key: &str,
    databases: &BTreeMap<String, Database>,
) -> Result<Vec<Located<String>>, ConfigError> {
    let names = section.list(key)?.filter(|names| !names.is_empty()).ok_or_else(|| section.missing(key, "\"shop\""))?;
    let mut ends: Vec<Located<String>> = Vec::new();
    for name in names {
        let pattern = WildMatch::new(&name.value);
        let found: Vec<&String> = databases.keys().filter(|database| pattern.matches(database)).collect();
        if found.is_empty() {
            return Err(section
                .source
                .locate(ConfigError::unknown("database", &name.value, databases.keys()), &name.span));
        }
        for database in found {
            if !ends.iter().any(|end| end.value == *database) {
                ends.push(Located { value: database.clone(), span: name.span.clone() });
            }
        }
    }
    Ok(ends)
}

fn selection(section: &Section<'_>, is_portable: bool) -> Result<Selection, ConfigError> {
    let pattern = |text: &Located<String>| match Pattern::parse(&text.value) {
        Ok(pattern) => Ok(if is_portable { pattern.portable() } else { pattern }),
        Err(error) => Err(section.source.locate(error, &text.span)),
    };
    let patterns = |texts: Vec<Located<String>>| texts.iter().map(pattern).collect::<Result<Vec<_>, _>>();
    let tables = section.list("tables")?.map(patterns).transpose()?;
    if tables.as_ref().is_some_and(Vec::is_empty) {
        return Err(section.missing("tables", "[\"public.*\"]"));
    }
    Ok(Selection { tables, except: patterns(section.list("except")?.unwrap_or_default())? })
}

fn check(route: &Route, nodes: &BTreeMap<String, Node>) -> Result<(), ConfigError> {
    let has_address = |node: &String| nodes.get(node).is_some_and(|node| node.address.is_some());
    if route.id.from == route.id.to {
        Err(ConfigError::new(format!("`{}` cannot be its own target", route.id.to), "name another database"))
    } else if !has_address(&route.source_node) && !has_address(&route.target_node) {
        let message = format!("no node of {} has an address, so neither can dial the other", route.id);
        Err(ConfigError::new(message, "give one of them an `address`"))
    } else {
        Ok(())
    }
}
