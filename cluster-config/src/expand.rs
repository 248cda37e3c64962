//! `${VAR}` and `${file:PATH}`.

use crate::ConfigError;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use std::path::Path;

/// In a URL, a value that stands where a password goes is escaped, so it may hold any character.
pub(crate) fn expand(text: &str, folder: &Path, is_url: bool) -> Result<String, ConfigError> {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, opened)) = rest.split_once("${") {
        let (name, after) =
            opened.split_once('}').ok_or_else(|| ConfigError::new("`${` is never closed", "end it with `}`"))?;
        expanded += before;
        let value = look_up(name.trim(), folder)?;
        let after_user = expanded.contains("://") && expanded.ends_with(':') && after.starts_with('@');
        if is_url && (after_user || expanded.ends_with("password=")) {
            expanded.extend(utf8_percent_encode(&value, NON_ALPHANUMERIC));
        } else {
            expanded += &value;
        }
        rest = after;
    }
    Ok(expanded + rest)
}

fn look_up(name: &str, folder: &Path) -> Result<String, ConfigError> {
    let Some(file) = name.strip_prefix("file:") else {
        return std::env::var(name).map_err(|_| {
            ConfigError::new(format!("the variable {name} is not set"), "set it in the environment of this command")
        });
    };
    let path = folder.join(file.trim());
    let text = std::fs::read_to_string(&path).map_err(|error| {
        ConfigError::new(format!("cannot read {}: {error}", path.display()), "put the value in that file, as UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into())
}
