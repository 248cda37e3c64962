//! Reads the text of `CREATE` statements, for what no pragma tells.

/// The statement's tokens, with each comment turned into a space.
fn tokens(mut sql: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = sql.chars().next()?;
        let (closer, is_comment) = match first {
            '\'' | '"' | '`' => (&sql[..1], false),
            '[' => ("]", false),
            '-' if sql.starts_with("--") => ("\n", true),
            '/' if sql.starts_with("/*") => ("*/", true),
            _ => ("", false),
        };
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let opener = if is_comment { 2 } else { 1 };
        let length = match closer {
            "" if is_word(first) => sql.find(|c| !is_word(c)).unwrap_or(sql.len()),
            "" => first.len_utf8(),
            _ => sql[opener..].find(closer).map_or(sql.len(), |at| opener + at + closer.len()),
        };
        let (token, rest) = sql.split_at(length);
        sql = rest;
        Some(if is_comment { " " } else { token })
    })
}

/// Whether a trigger may end its statement and yet keep the row's change, before later triggers have fired.
pub(super) fn may_cut_short(trigger: &str) -> bool {
    let words: Vec<String> = tokens(trigger).filter(|token| !token.trim().is_empty()).map(str::to_uppercase).collect();
    words.iter().any(|word| word == "AFTER")
        && words.windows(2).any(|pair| pair[1] == "FAIL" || pair == ["(", "IGNORE"])
}

pub(super) fn has_word(sql: &str, word: &str) -> bool {
    tokens(sql).any(|token| token.eq_ignore_ascii_case(word))
}

/// The indexed expressions without their sort orders, and the condition of a partial index.
pub(super) fn split(sql: &str) -> (Vec<String>, Option<String>) {
    let mut tokens = tokens(sql).skip_while(|token| *token != "(").skip(1);
    let (mut terms, mut term, mut depth) = (Vec::new(), Vec::new(), 0);
    for token in tokens.by_ref() {
        if depth == 0 && matches!(token, "," | ")") {
            while term
                .pop_if(|last: &mut &str| ["", "ASC", "DESC"].contains(&last.trim().to_uppercase().as_str()))
                .is_some()
            {}
            terms.push(std::mem::take(&mut term).concat().trim().to_owned());
            if token == ")" {
                break;
            }
        } else {
            depth += i32::from(token == "(") - i32::from(token == ")");
            term.push(token);
        }
    }
    let condition: String = tokens.skip_while(|token| !token.eq_ignore_ascii_case("WHERE")).skip(1).collect();
    (terms, (!condition.is_empty()).then(|| condition.trim().to_owned()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn splits_around_quotes_comments_and_brackets() {
        let sql =
            "CREATE UNIQUE INDEX \"a(\" ON [t(] (substr(x, 1, 2) DESC, /* , */ y || ',)' -- z\n) where n > (1) -- end";
        let (terms, condition) = super::split(sql);
        assert_eq!(terms, ["substr(x, 1, 2)", "y || ',)'"]);
        assert_eq!(condition.as_deref(), Some("n > (1)"));
    }
}
