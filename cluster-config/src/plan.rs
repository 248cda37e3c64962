//! From flows to routes.

use crate::cluster::{Database, LoadMode, Node, Route, TruncatePolicy};
use crate::error::{ConfigError, Located};
use crate::section::Section;
use crate::selection::{Pattern, Selection};
use std::collections::BTreeMap;
use trailgate_protocol::link::RouteId;

const LOAD_MODES: &[(&str, LoadMode)] =
    &[("empty", LoadMode::Empty), ("replace", LoadMode::Replace), ("merge", LoadMode::Merge), ("none", LoadMode::None)];
const TRUNCATE_POLICIES: &[(&str, TruncatePolicy)] =
    &[("apply", TruncatePolicy::Apply), ("ignore", TruncatePolicy::Ignore), ("stop", TruncatePolicy::Stop)];

pub(crate) fn routes(
    flows: Vec<(String, Section<'_>)>,
    nodes: &BTreeMap<String, Node>,
    databases: &BTreeMap<String, Database>,
) -> Result<Vec<Route>, ConfigError> {
    let mut routes: Vec<Route> = Vec::new();
    for (flow, section) in flows {
        section.allow(
            &["from", "to", "tables", "except", "load", "on_error", "ddl", "truncate"],
            &["peers", "seed", "conflict", "source_column", "delay", "table"],
        )?;
        section.choice("on_error", &[("stop", ())], &["park"])?;
        section.choice("ddl", &[("stop", ())], &["follow", "additive", "ignore"])?;
        let load = section.choice("load", LOAD_MODES, &[])?.unwrap_or_default();
        let truncate = section.choice("truncate", TRUNCATE_POLICIES, &[])?.unwrap_or_default();
        let selection = selection(&section)?;

        let sources = ends(&section, "from", databases)?;
        if let Some((second, _)) = sources.get(1) {
            return Err(section.not_built(&second.span, "more than one source in a flow"));
        }
        for (from, source) in &sources {
            for (to, target) in ends(&section, "to", databases)? {
                let route = Route {
                    id: RouteId { flow: flow.clone(), from: from.value.clone(), to: to.value },
                    source_node: source.node.clone(),
                    target_node: target.node.clone(),
                    selection: selection.clone(),
                    load,
                    truncate,
                };
                check(&route, &routes, nodes).map_err(|error| section.source.locate(error, &to.span))?;
                routes.push(route);
            }
        }
    }
    Ok(routes)
}

fn ends<'d>(
    section: &Section<'_>,
    key: &str,
    databases: &'d BTreeMap<String, Database>,
) -> Result<Vec<(Located<String>, &'d Database)>, ConfigError> {
    let names = section.list(key)?.filter(|names| !names.is_empty()).ok_or_else(|| section.missing(key, "\"shop\""))?;
    let find = |name: Located<String>| match databases.get(&name.value) {
        Some(database) => Ok((name, database)),
        None if name.value.contains('*') => Err(section.not_built(&name.span, "a wildcard among databases")),
        None => Err(section.source.locate(ConfigError::unknown("database", &name.value, databases.keys()), &name.span)),
    };
    names.into_iter().map(find).collect()
}

fn selection(section: &Section<'_>) -> Result<Selection, ConfigError> {
    let patterns = |texts: Vec<Located<String>>| -> Result<Vec<Pattern>, ConfigError> {
        texts.iter().map(|text| Pattern::parse(&text.value).map_err(|e| section.source.locate(e, &text.span))).collect()
    };
    let tables = section.list("tables")?.map(patterns).transpose()?;
    if tables.as_ref().is_some_and(Vec::is_empty) {
        return Err(section.missing("tables", "[\"public.*\"]"));
    }
    Ok(Selection { tables, except: patterns(section.list("except")?.unwrap_or_default())? })
}

fn check(route: &Route, earlier: &[Route], nodes: &BTreeMap<String, Node>) -> Result<(), ConfigError> {
    let RouteId { from, to, .. } = &route.id;
    let has_address = |node: &String| nodes.get(node).is_some_and(|node| node.address.is_some());
    let (message, help) = if from == to {
        (format!("`{to}` cannot be its own target"), "name another database")
    } else if let Some(other) = earlier.iter().find(|other| other.id.from == *from && other.id.to == *to) {
        (
            format!("changes would reach `{to}` twice: by {}, and by {}", other.id, route.id),
            "keep one, with all the tables",
        )
    } else if let Some(other) = earlier.iter().find(|other| other.id.to == *from || other.id.from == *to) {
        (
            format!("with {} this makes a chain or a loop, which this release does not support", other.id),
            "make each database only a source or only a target",
        )
    } else if !has_address(&route.source_node) && !has_address(&route.target_node) {
        (
            format!("no node of {} has an address, so neither can dial the other", route.id),
            "give one of them an `address`",
        )
    } else {
        return Ok(());
    };
    Err(ConfigError::new(message, help))
}
