//! Typed access to one TOML table, with every mistake pointed at.

use crate::error::{ConfigError, Located, Source};
use std::ops::Range;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

pub(crate) struct Section<'a> {
    pub source: &'a Source,
    pub table: &'a DeTable<'a>,
    /// Where the section is named.
    pub span: Range<usize>,
}

impl<'a> Section<'a> {
    /// Refuses every key but the `known`. Those in `planned` belong to features that this release lacks.
    pub fn allow(&self, known: &[&str], planned: &[&str]) -> Result<(), ConfigError> {
        let Some(key) = self.table.keys().find(|key| !known.contains(&key.get_ref().as_ref())) else { return Ok(()) };
        let name: &str = key.get_ref();
        Err(match planned.contains(&name) {
            true => self.not_built(&key.span(), &format!("`{name}`")),
            false => self.source.locate(ConfigError::unknown("key", name, known), &key.span()),
        })
    }

    /// Refuses these keys, which `why` says are out of place.
    pub fn refuse(&self, keys: &[&str], why: &str) -> Result<(), ConfigError> {
        match self.table.keys().find(|key| keys.contains(&key.get_ref().as_ref())) {
            Some(key) => Err(self.source.error(&key.span(), format!("`{}` {why}", key.get_ref()), "remove it")),
            None => Ok(()),
        }
    }

    pub fn not_built(&self, span: &Range<usize>, what: &str) -> ConfigError {
        self.source.error(span, format!("{what} is not supported by this release"), "remove it")
    }

    fn value(&self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.table.iter().find(|(name, _)| name.get_ref() == key).map(|(_, value)| value)
    }

    fn mistyped(&self, value: &Spanned<DeValue<'_>>, key: &str, wanted: &str) -> ConfigError {
        let found = value.get_ref().type_str();
        self.source.error(&value.span(), format!("`{key}` cannot be of type {found}"), format!("write {wanted}"))
    }

    fn as_text(&self, value: &Spanned<DeValue<'_>>, key: &str) -> Result<Located<String>, ConfigError> {
        let text = value.get_ref().as_str().ok_or_else(|| self.mistyped(value, key, "a string in quotes"))?;
        Ok(Located { value: text.trim().into(), span: value.span() })
    }

    pub fn text(&self, key: &str) -> Result<Option<Located<String>>, ConfigError> {
        self.value(key).map(|value| self.as_text(value, key)).transpose()
    }

    /// A list of strings, or a single one.
    pub fn list(&self, key: &str) -> Result<Option<Vec<Located<String>>>, ConfigError> {
        let Some(value) = self.value(key) else { return Ok(None) };
        match value.get_ref().as_array() {
            Some(items) => items.iter().map(|item| self.as_text(item, key)).collect::<Result<_, _>>().map(Some),
            None => Ok(Some(vec![self.as_text(value, key)?])),
        }
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>, ConfigError> {
        let flag = |value: &Spanned<DeValue<'_>>| {
            value.get_ref().as_bool().ok_or_else(|| self.mistyped(value, key, "true or false"))
        };
        self.value(key).map(flag).transpose()
    }

    /// The table `key`, whose values are strings, in the file's order.
    pub fn texts(&self, key: &str) -> Result<Vec<(String, Located<String>)>, ConfigError> {
        let entries = self.section(key)?.into_iter().flat_map(|section| section.table);
        let mut texts = entries
            .map(|(name, value)| Ok((name.get_ref().to_string(), self.as_text(value, name.get_ref())?)))
            .collect::<Result<Vec<_>, ConfigError>>()?;
        texts.sort_by_key(|(_, text)| text.span.start);
        Ok(texts)
    }

    pub fn missing(&self, key: &str, example: &str) -> ConfigError {
        self.source.error(
            &self.span,
            format!("`{key}` is missing or empty"),
            format!("add a line such as {key} = {example}"),
        )
    }

    /// One of `choices`, in any letter case.
    pub fn choice<T: Copy>(
        &self,
        key: &str,
        choices: &[(&str, T)],
        planned: &[&str],
    ) -> Result<Option<T>, ConfigError> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let word = text.value.to_lowercase();
        match choices.iter().find(|(name, _)| *name == word) {
            Some((_, choice)) => Ok(Some(*choice)),
            None if planned.contains(&word.as_str()) => Err(self.not_built(&text.span, &format!("{key} = \"{word}\""))),
            None => {
                let error =
                    ConfigError::unknown(&format!("`{key}` value"), &word, choices.iter().map(|(name, _)| name));
                Err(self.source.locate(error, &text.span))
            }
        }
    }

    /// A string that `T` parses, such as `example`.
    pub fn parsed<T: std::str::FromStr>(&self, key: &str, example: &str) -> Result<Option<T>, ConfigError> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let unreadable =
            |_| self.source.error(&text.span, format!("cannot read `{key}`"), format!("write it like \"{example}\""));
        text.value.to_lowercase().parse().map(Some).map_err(unreadable)
    }

    fn as_section(&self, value: &'a Spanned<DeValue<'a>>, key: &str, span: Range<usize>) -> Result<Self, ConfigError> {
        let table =
            value.get_ref().as_table().ok_or_else(|| self.mistyped(value, key, "a table, such as [nodes.east]"))?;
        Ok(Self { source: self.source, table, span })
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>, ConfigError> {
        self.value(key).map(|value| self.as_section(value, key, value.span())).transpose()
    }

    /// The sections `[key.NAME]`, in the file's order.
    pub fn named_sections(&self, key: &str) -> Result<Vec<(String, Self)>, ConfigError> {
        let Some(parent) = self.section(key)? else { return Ok(Vec::new()) };
        let mut sections = Vec::new();
        for (name, value) in parent.table {
            sections.push((name.get_ref().to_string(), self.as_section(value, name.get_ref(), name.span())?));
        }
        sections.sort_by_key(|(_, section)| section.span.start);
        Ok(sections)
    }

    /// As [`Self::named_sections`], where `[[key.NAME]]` gives one name several.
    pub fn repeated_sections(&self, key: &str) -> Result<Vec<(String, Vec<Self>)>, ConfigError> {
        let mut named = Vec::new();
        for (name, value) in self.section(key)?.into_iter().flat_map(|parent| parent.table) {
            let values = value.get_ref().as_array().map_or(std::slice::from_ref(value), |values| values);
            let sections = values.iter().map(|value| self.as_section(value, name.get_ref(), name.span()));
            named.push((name.span().start, name.get_ref().to_string(), sections.collect::<Result<_, _>>()?));
        }
        named.sort_by_key(|(start, ..)| *start);
        Ok(named.into_iter().map(|(_, name, sections)| (name, sections)).collect())
    }
}
