//! Reads a one-way flow's table sections.

use super::{Mappings, Named, OnExists, OnMissing, Rules};
use crate::error::{ConfigError, Located};
use crate::expr::Expression;
use crate::section::Section;
use crate::selection::{Pattern, name_parts};
use std::path::Path;
use trailgate_protocol::column_rule::{ColumnRule, OnInvalid};
use trailgate_protocol::fold::SetAction;

pub(crate) const KEYS: &[&str] = &[
    "target",
    "where",
    "columns",
    "exclude",
    "rename",
    "set",
    "key",
    "history",
    "old_values",
    "ignore",
    "on_exists",
    "on_missing",
    "column",
];
pub(crate) const KEYS_UNFIT_FOR_PEERS: &str = "would leave the peers with different rows";
const ON_EXISTS: &[(&str, OnExists)] =
    &[("error", OnExists::Error), ("overwrite", OnExists::Overwrite), ("keep", OnExists::Keep)];
const ON_MISSING: &[(&str, OnMissing)] =
    &[("error", OnMissing::Error), ("insert", OnMissing::Insert), ("ignore", OnMissing::Ignore)];

impl Mappings {
    pub(crate) fn parse(flow: &Section<'_>, folder: &Path) -> Result<Self, ConfigError> {
        let mut sections = Vec::new();
        for (name, copies) in flow.repeated_sections("table")? {
            let Some(first) = copies.first() else { continue };
            let pattern = Pattern::parse(&name).map_err(|error| flow.source.locate(error, &first.span))?;
            let mut rules: Vec<Rules> =
                copies.iter().map(|copy| rules(copy, !pattern.has_wildcard())).collect::<Result<_, _>>()?;
            // A flow takes every schema by default, so `"*"` must not let the others' tables through with no rules.
            let wider = pattern.in_every_schema();
            for (schema, _) in rules.iter_mut().filter_map(|rules| rules.target.as_mut()).filter(|_| wider.is_some()) {
                schema.get_or_insert_with(|| "*".into());
            }
            let pattern = wider.unwrap_or(pattern);
            if rules
                .iter()
                .enumerate()
                .any(|(nth, own)| rules[..nth].iter().any(|earlier| earlier.target == own.target))
            {
                return Err(flow.source.error(
                    &first.span,
                    "two copies of a table have one name",
                    "give each a `target` of its own",
                ));
            }
            let is_rival = |(other, theirs): &&(Pattern, Vec<Rules>)| {
                rules.len() > 1 && theirs.len() > 1 && pattern.may_overlap(other)
            };
            if let Some((other, _)) = sections.iter().find(is_rival) {
                let message = format!("a table may match both this list of copies and that of `{}`", other.as_str());
                return Err(flow.source.error(
                    &first.span,
                    message,
                    "keep one list for each table; sections in single brackets add to every copy",
                ));
            }
            sections.push((pattern, rules));
        }
        sections.sort_by_key(|(pattern, _)| pattern.has_wildcard());
        Ok(Self { sections, hash_key: flow.text("hash_key")?.map(|key| (key.value.into(), folder.into())) })
    }
}

fn names(section: &Section<'_>, key: &str) -> Result<Option<Vec<String>>, ConfigError> {
    let names = section.list(key)?.map(|names| names.into_iter().map(|name| name.value).collect::<Vec<_>>());
    match &names {
        Some(names) if names.contains(&String::new()) || (names.is_empty() && key != "exclude") => {
            Err(section.missing(key, "[\"id\"]"))
        }
        _ => Ok(names),
    }
}

fn target(section: &Section<'_>, text: &Located<String>) -> Result<(Option<String>, String), ConfigError> {
    let parts =
        name_parts(&text.value).filter(|parts| parts.iter().all(|(part, is_quoted)| *is_quoted || !part.contains('?')));
    match parts.as_deref() {
        Some([(name, _)]) => Ok((None, name.clone())),
        Some([(schema, _), (name, _)]) => Ok((Some(schema.clone()), name.clone())),
        _ => Err(section.source.error(
            &text.span,
            "this does not name a table",
            "write `orders`, `archive.orders` or `archive.*`",
        )),
    }
}

fn action(section: &Section<'_>, word: &Located<String>) -> Result<SetAction, ConfigError> {
    let all = [SetAction::Insert, SetAction::Update, SetAction::Delete];
    let found = all.into_iter().find(|action| word.value.eq_ignore_ascii_case(action.name()));
    found.ok_or_else(|| {
        section.source.locate(ConfigError::unknown("operation", &word.value, all.map(SetAction::name)), &word.span)
    })
}

fn rules(section: &Section<'_>, is_required: bool) -> Result<Rules, ConfigError> {
    section.refuse(&["conflict", "delta"], "has no use without `peers`")?;
    section.allow(KEYS, &[])?;
    let named = |name: String| Named { name, is_required };
    let all_named = |names: Vec<String>| names.into_iter().map(named).collect::<Vec<_>>();
    let expression = |text: &Located<String>| Expression::parse(section.source, text);
    let rename = |(from, to): (String, Located<String>)| match to.value.is_empty() {
        true => Err(section.source.error(
            &to.span,
            "a column needs a name",
            "write it like rename = { qty = \"quantity\" }",
        )),
        false => Ok((named(from), to.value)),
    };
    let set = |(name, text): (String, Located<String>)| expression(&text).map(|expression| (name, expression));
    let column = |(name, own): (String, Section<'_>)| column_rule(name.clone(), &own).map(|rule| (named(name), rule));
    Ok(Rules {
        target: section.text("target")?.map(|text| target(section, &text)).transpose()?,
        filters: section.text("where")?.iter().map(expression).collect::<Result<_, _>>()?,
        only: names(section, "columns")?.into_iter().map(all_named).collect(),
        exclude: all_named(names(section, "exclude")?.unwrap_or_default()),
        rename: section.texts("rename")?.into_iter().map(rename).collect::<Result<_, _>>()?,
        set: section.texts("set")?.into_iter().map(set).collect::<Result<_, _>>()?,
        key: names(section, "key")?,
        history: section.flag("history")?,
        old_values: section.flag("old_values")?,
        ignore: section
            .list("ignore")?
            .map(|words| words.iter().map(|word| action(section, word)).collect())
            .transpose()?,
        on_exists: section.choice("on_exists", ON_EXISTS, &[])?,
        on_missing: section.choice("on_missing", ON_MISSING, &[])?,
        columns: section.named_sections("column")?.into_iter().map(column).collect::<Result<_, _>>()?,
    })
}

fn column_rule(column: String, section: &Section<'_>) -> Result<ColumnRule, ConfigError> {
    section.allow(&["type", "on_invalid"], &[])?;
    let native_type = section.text("type")?;
    let is_plain = |c: char| c.is_alphanumeric() || " _.,()[]".contains(c);
    if let Some(odd) = native_type.as_ref().filter(|text| text.value.is_empty() || !text.value.chars().all(is_plain)) {
        return Err(section.source.error(&odd.span, "this is not the name of a type", "write it like \"varchar(40)\""));
    }
    let words = [("stop", &OnInvalid::Stop), ("null", &OnInvalid::Null), ("cut", &OnInvalid::Cut)];
    let on_invalid = match section.section("on_invalid") {
        Ok(Some(given)) => {
            given.allow(&["value"], &[])?;
            OnInvalid::Value(given.text("value")?.ok_or_else(|| given.missing("value", "\"1970-01-01\""))?.value)
        }
        _ => section.choice("on_invalid", &words, &[])?.cloned().unwrap_or_default(),
    };
    Ok(ColumnRule { column, native_type: native_type.map(|text| text.value), on_invalid })
}
