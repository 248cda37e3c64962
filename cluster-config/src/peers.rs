//! The keys of an active-active flow.

use crate::error::{ConfigError, Located};
use crate::section::Section;
use crate::selection::Pattern;
use std::fmt;
use trailgate_protocol::peers::{MAX_PEERS, Policy, Rule};
use trailgate_protocol::schema::TableName;

#[derive(Debug)]
pub struct Peering {
    /// In the file's order.
    pub peers: Vec<String>,
    pub seed: String,
    default: Policy,
    /// Those that name one table come first.
    tables: Vec<(Pattern, Policy)>,
}

impl Peering {
    pub fn policy(&self, table: &TableName) -> &Policy {
        self.tables.iter().find(|(pattern, _)| pattern.matches(table)).map_or(&self.default, |(_, policy)| policy)
    }

    /// The tables that have a section of their own.
    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.tables.iter().map(|(pattern, _)| pattern)
    }

    pub(crate) fn parse(flow: &Section<'_>, named: &[Located<String>]) -> Result<Self, ConfigError> {
        let peers: Vec<String> = named.iter().map(|peer| peer.value.clone()).collect();
        if let Some(extra) = named.get(MAX_PEERS) {
            let help = "feed the others by a one-way flow from one of the peers";
            return Err(flow.source.error(&extra.span, format!("a flow has at most {MAX_PEERS} peers"), help));
        }
        if peers.len() < 2 {
            return Err(flow.source.error(
                &flow.span,
                "a flow of peers needs two or more",
                "add a database to `peers`",
            ));
        }
        let seed = flow.text("seed")?.map(|seed| among(flow, &peers, &seed.value, &seed)).transpose()?;
        let default = Policy { rule: rule(flow, &peers)?.unwrap_or_default(), delta: Vec::new() };
        let mut tables = Vec::new();
        for (name, section) in flow.named_sections("table")? {
            section.refuse(crate::mapping::KEYS, crate::mapping::KEYS_UNFIT_FOR_PEERS)?;
            section.allow(&["conflict", "delta"], &[])?;
            let pattern = Pattern::parse(&name).map_err(|error| flow.source.locate(error, &section.span))?;
            let delta =
                section.list("delta")?.unwrap_or_default().into_iter().map(|column| column.value.to_lowercase());
            let mut policy = Policy {
                rule: rule(&section, &peers)?.unwrap_or_else(|| default.rule.clone()),
                delta: delta.collect(),
            };
            // Totals are stored in this order, which so must not depend on how the list is typed.
            policy.delta.sort();
            policy.delta.dedup();
            tables.push((pattern.portable(), policy));
        }
        tables.sort_by_key(|(pattern, _)| pattern.has_wildcard());
        Ok(Self { seed: seed.unwrap_or_else(|| peers[0].clone()), peers, default, tables })
    }
}

/// The rules alone: peers may be added to the nodes' files one node at a time.
impl fmt::Display for Peering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.default)?;
        self.tables.iter().try_for_each(|(pattern, policy)| write!(f, ", {}: {policy}", pattern.as_str()))
    }
}

fn among(section: &Section<'_>, peers: &[String], name: &str, at: &Located<String>) -> Result<String, ConfigError> {
    let found = peers.iter().find(|peer| *peer == name).cloned();
    found.ok_or_else(|| section.source.locate(ConfigError::unknown("peer", name, peers), &at.span))
}

fn rule(section: &Section<'_>, peers: &[String]) -> Result<Option<Rule>, ConfigError> {
    let Some(text) = section.text("conflict")? else { return Ok(None) };
    let (word, name) = text.value.split_once(':').unwrap_or((&text.value, ""));
    Ok(Some(match (word.trim().to_lowercase().as_str(), name.trim()) {
        ("latest", "") => Rule::Latest,
        ("prefer", peer) if !peer.is_empty() => Rule::Prefer(among(section, peers, peer, &text)?),
        ("max", column) if !column.is_empty() => Rule::Max(column.to_lowercase()),
        ("min", column) if !column.is_empty() => Rule::Min(column.to_lowercase()),
        _ => {
            let help = "write \"latest\", \"prefer:DATABASE\", \"max:COLUMN\" or \"min:COLUMN\"";
            return Err(section.source.error(&text.span, "this is not a conflict rule", help));
        }
    }))
}
