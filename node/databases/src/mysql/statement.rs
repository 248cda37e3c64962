//! What a statement in the binlog does to tables. Its first words are enough to tell.

/// A table's name, and its database's if that is given.
pub(super) type Name = (Option<String>, String);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Effect {
    None,
    Truncates(Name),
    /// The tables of these names are new.
    Creates(Vec<Name>),
    /// In the way that the text says. They may be new too.
    Changes(Vec<Name>, &'static str),
    DropsDatabase(String),
    DropsTrigger(Name),
    /// It may write rows that the binlog does not have. These are all the names in it.
    Writes(Vec<String>),
}

#[derive(Debug, PartialEq, Eq)]
enum Token {
    Word(String),
    Quoted(String),
    Mark(char),
}

/// Comments and strings are left out, but not the comments that a server of some version runs.
fn tokens(sql: &str, has_escapes: bool) -> Vec<Token> {
    let (mut rest, mut tokens) = (sql, Vec::new());
    let is_word = |c: char| c.is_ascii_alphanumeric() || "_$".contains(c) || !c.is_ascii();
    while let Some(first) = rest.chars().next() {
        let past = |end: &str| rest.split_once(end).map_or("", |(_, after)| after);
        rest = if let Some(inside) = rest.strip_prefix("/*!").or(rest.strip_prefix("/*M!")).or(rest.strip_prefix("*/"))
        {
            inside.trim_start_matches(|c: char| c.is_ascii_digit())
        } else if rest.starts_with("/*") {
            past("*/")
        } else if first == '#' || rest.strip_prefix("--").is_some_and(|after| after.starts_with(char::is_whitespace)) {
            past("\n")
        } else if "'\"`".contains(first) {
            let (mut chars, mut text) = (rest[1..].chars(), String::new());
            while let Some(c) = chars.next() {
                match c {
                    '\\' if has_escapes && first != '`' => text.extend(chars.next()),
                    _ if c != first => text.push(c),
                    _ if chars.as_str().starts_with(first) => text.extend(chars.next()),
                    _ => break,
                }
            }
            tokens.push(if first == '\'' { Token::Mark(first) } else { Token::Quoted(text) });
            chars.as_str()
        } else if is_word(first) {
            let (word, after) = rest.split_at(rest.find(|c| !is_word(c)).unwrap_or(rest.len()));
            tokens.push(Token::Word(word.into()));
            after
        } else {
            tokens.extend((!first.is_whitespace()).then_some(Token::Mark(first)));
            &rest[first.len_utf8()..]
        };
    }
    tokens
}

#[derive(Clone, Copy)]
struct Words<'t>(&'t [Token]);

impl Words<'_> {
    /// Takes the first of `phrases` that comes next.
    fn eat(&mut self, phrases: &[&str]) -> bool {
        let after = |phrase: &&str| {
            phrase.split(' ').try_fold(self.0, |rest, wanted| match rest {
                [Token::Word(word), rest @ ..] if word.eq_ignore_ascii_case(wanted) => Some(rest),
                [Token::Mark(mark), rest @ ..] if wanted.chars().eq([*mark]) => Some(rest),
                _ => None,
            })
        };
        phrases.iter().find_map(after).map(|rest| self.0 = rest).is_some()
    }

    /// Moves past the next of `phrases`, wherever that is.
    fn seek(&mut self, phrases: &[&str]) -> bool {
        while !self.eat(phrases) {
            if self.0.split_off_first().is_none() {
                return false;
            }
        }
        true
    }

    fn word(&mut self) -> Option<String> {
        match self.0.split_off_first()? {
            Token::Word(text) | Token::Quoted(text) => Some(text.clone()),
            Token::Mark(_) => None,
        }
    }

    fn name(&mut self) -> Option<Name> {
        self.eat(&["IF EXISTS", "IF NOT EXISTS"]);
        let first = self.word()?;
        Some(if self.eat(&["."]) { (Some(first), self.word()?) } else { (None, first) })
    }

    /// This name, and each that follows one of `separators`.
    fn names(mut self, separators: &[&str]) -> Vec<Name> {
        let mut names = Vec::from_iter(self.name());
        while self.seek(separators) {
            names.extend(self.name());
        }
        names
    }

    /// Whether the clauses of an ALTER TABLE leave its rows, their columns and its key as they are.
    fn are_harmless(self) -> bool {
        const HARMLESS: &[&str] = &[
            "ADD INDEX",
            "ADD KEY",
            "ADD UNIQUE",
            "ADD FULLTEXT",
            "ADD SPATIAL",
            "DROP INDEX",
            "DROP KEY",
            "RENAME INDEX",
            "RENAME KEY",
            "ALTER INDEX",
            "ENABLE KEYS",
            "DISABLE KEYS",
            "COMMENT",
            "AUTO_INCREMENT",
            "ALGORITHM",
            "LOCK",
            "FORCE",
            "ROW_FORMAT",
            "ENGINE = InnoDB",
            "ENGINE InnoDB",
            "ADD PARTITION",
            "ANALYZE PARTITION",
            "OPTIMIZE PARTITION",
            "REORGANIZE PARTITION",
        ];
        let mut depth = 0;
        let is_separator = |token: &Token| {
            depth += i32::from(*token == Token::Mark('(')) - i32::from(*token == Token::Mark(')'));
            depth == 0 && *token == Token::Mark(',')
        };
        let is_primary = |token: &Token| matches!(token, Token::Quoted(name) if name.eq_ignore_ascii_case("PRIMARY"));
        // A list that is reorganised loses the rows whose values it no longer has.
        let may_drop_rows = Words(self.0).seek(&["REORGANIZE"]) && Words(self.0).seek(&["VALUES IN"]);
        !may_drop_rows
            && !self.0.iter().any(is_primary)
            && self.0.split(is_separator).all(|clause| Words(clause).eat(HARMLESS))
    }
}

pub(super) fn effect(sql: &str, has_escapes: bool) -> Effect {
    const ALTERED: &str = "it was altered";
    let tokens = tokens(sql, has_escapes);
    let mut words = Words(&tokens);
    if words.eat(&["SET STATEMENT"]) {
        words.seek(&["FOR"]);
    }
    let (mut ignoring, whole) = (words, words);
    if words.eat(&["TRUNCATE TABLE", "TRUNCATE"]) {
        words.name().map_or(Effect::None, Effect::Truncates)
    } else if words.eat(&["CREATE TABLE"]) {
        Effect::Creates(words.names(&[]))
    } else if words.eat(&["CREATE OR REPLACE TABLE"]) {
        Effect::Changes(words.names(&[]), "another table took its name")
    } else if words.eat(&["DROP TABLE", "DROP TABLES"]) {
        Effect::Changes(words.names(&[","]), "it was dropped or renamed")
    } else if words.eat(&["RENAME TABLE", "RENAME TABLES"]) {
        Effect::Changes(words.names(&[",", "TO"]), "it was renamed, or another table took its name")
    } else if words.eat(&["ALTER TABLE", "ALTER ONLINE TABLE"]) {
        let mut clauses = words;
        match clauses.name().is_some() && clauses.are_harmless() {
            true => Effect::None,
            false => Effect::Changes(words.names(&["RENAME TO", "RENAME AS", "RENAME", "TABLE"]), ALTERED),
        }
    } else if ignoring.eat(&["ALTER IGNORE TABLE", "ALTER ONLINE IGNORE TABLE"]) {
        Effect::Changes(ignoring.names(&[]), ALTERED)
    } else if words.eat(&["DROP INDEX"]) {
        let is_primary = words.name().is_some_and(|(_, index)| index.eq_ignore_ascii_case("PRIMARY"));
        if is_primary && words.eat(&["ON"]) {
            Effect::Changes(words.names(&[]), "its key was dropped")
        } else {
            Effect::None
        }
    } else if words.eat(&["DROP DATABASE", "DROP SCHEMA", "CREATE OR REPLACE DATABASE", "CREATE OR REPLACE SCHEMA"]) {
        words.name().map_or(Effect::None, |(_, name)| Effect::DropsDatabase(name))
    } else if words.eat(&["DROP TRIGGER"]) {
        words.name().map_or(Effect::None, Effect::DropsTrigger)
    } else if whole.0.is_empty()
        || words.eat(&[
            "CREATE",
            "ALTER",
            "DROP",
            "RENAME",
            "GRANT",
            "REVOKE",
            "FLUSH",
            "ANALYZE",
            "OPTIMIZE",
            "REPAIR",
            "SET PASSWORD",
            "SET DEFAULT ROLE",
            "RELEASE",
            "XA END",
            "INSTALL",
            "UNINSTALL",
        ])
    {
        Effect::None
    } else {
        Effect::Writes((0..tokens.len()).filter_map(|at| Words(&tokens[at..]).word()).collect())
    }
}
