//! Errors that show the line at fault, but never a password.

use miette::{Diagnostic, GraphicalReportHandler, GraphicalTheme, LabeledSpan, NamedSource, SourceCode};
use std::fmt;
use std::ops::Range;

#[derive(Debug)]
pub(crate) struct Located<T> {
    pub value: T,
    pub span: Range<usize>,
}

/// The file's text with its passwords masked, each byte where it was.
#[derive(Debug)]
pub(crate) struct Source {
    name: String,
    masked: String,
}

impl Source {
    pub fn new(name: &str, text: &str) -> Self {
        Self { name: name.into(), masked: text.split_inclusive('\n').map(mask).collect() }
    }

    pub fn locate(&self, mut error: ConfigError, span: &Range<usize>) -> ConfigError {
        error.0.place = Some((NamedSource::new(&self.name, self.masked.clone()), span.clone()));
        error
    }

    /// As `cluster.toml:12`.
    pub fn place(&self, span: &Range<usize>) -> String {
        format!("{}:{}", self.name, 1 + self.masked.get(..span.start).unwrap_or_default().matches('\n').count())
    }

    pub fn error(&self, span: &Range<usize>, message: impl Into<String>, help: impl Into<String>) -> ConfigError {
        self.locate(ConfigError::new(message, help), span)
    }
}

/// Masks generously, since the line may be malformed in any way.
fn mask(line: &str) -> String {
    let lower = line.to_ascii_lowercase();
    let content_end = line.trim_end().trim_end_matches(['"', '\'']).len();
    let user_starts = lower.find("://").map(|at| at + 3).or(lower.contains('@').then_some(0));
    let in_url = user_starts.and_then(|start| {
        let colon = start + lower[start..].find(':')?;
        let is_port = lower[colon + 1..].split(['/', '"', '?']).next()?.parse::<u16>().is_ok();
        Some(colon + 1..lower.rfind('@').or((!is_port).then_some(content_end))?)
    });
    let after_keyword = lower.match_indices("password").find_map(|(at, word)| {
        let value = lower[at + word.len()..].trim_start().strip_prefix('=')?;
        Some(line.len() - value.len()..content_end)
    });
    let hash_key = lower.find("hash_key").and_then(|at| Some(at + lower[at..].find(['"', '\''])? + 1..content_end));
    let is_variable = |text: &str| text.starts_with("${") && text.find('}') == Some(text.len() - 1);
    let secret: Vec<_> = in_url
        .into_iter()
        .chain(after_keyword)
        .chain(hash_key)
        .filter(|range| line.get(range.clone()).is_some_and(|text| !is_variable(text)))
        .collect();
    let hide = |(at, c): (usize, char)| match secret.iter().any(|range| range.contains(&at)) {
        true => "*".repeat(c.len_utf8()),
        false => c.to_string(),
    };
    line.char_indices().map(hide).collect()
}

#[derive(Debug)]
pub struct ConfigError(Box<Report>);

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct Report {
    message: String,
    help: String,
    place: Option<(NamedSource<String>, Range<usize>)>,
}

impl ConfigError {
    pub fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self(Box::new(Report { message: message.into(), help: help.into(), place: None }))
    }

    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// `name` is none of the `known` names of a `what`.
    pub fn unknown(what: &str, name: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let known: Vec<String> = known.into_iter().map(|name| name.as_ref().into()).collect();
        let help = match likely_spelling(name, &known) {
            Some(likely) => format!("did you mean `{likely}`?"),
            None if known.is_empty() => format!("the file names no {what}"),
            None => format!("use one of: {}", known.join(", ")),
        };
        Self::new(format!("unknown {what} `{}`", name.escape_debug()), help)
    }
}

pub(crate) fn likely_spelling<'a>(name: &str, known: &'a [String]) -> Option<&'a String> {
    let likeness = |other: &String| strsim::jaro_winkler(&name.to_lowercase(), &other.to_lowercase());
    known.iter().filter(|other| likeness(other) > 0.8).max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
}

impl Diagnostic for Report {
    fn help(&self) -> Option<Box<dyn fmt::Display + '_>> {
        Some(Box::new(&self.help))
    }

    fn source_code(&self) -> Option<&dyn SourceCode> {
        self.place.as_ref().map(|(source, _)| source as _)
    }

    fn labels(&self) -> Option<Box<dyn Iterator<Item = LabeledSpan> + '_>> {
        self.place.as_ref().map(|(_, span)| Box::new(std::iter::once(LabeledSpan::underline(span.clone()))) as _)
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        let handler =
            GraphicalReportHandler::new_themed(GraphicalTheme::none()).with_context_lines(1).with_wrap_lines(false);
        handler.render_report(&mut text, &*self.0)?;
        f.write_str(text.trim().trim_start_matches("x "))
    }
}

impl std::error::Error for ConfigError {}
