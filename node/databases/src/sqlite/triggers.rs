//! The triggers that write a table's changes to the change table.
//!
//! Two things make a plain AFTER trigger wrong.
//!
//! REPLACE removes the rows in its way without firing their delete triggers. So a BEFORE trigger notes
//! the rows that might be displaced, and the AFTER trigger logs a delete for each that was.
//!
//! The application's own AFTER trigger may fire first and change the same row again, and that change is
//! then logged before the one that caused it. So a trigger that finds its row already changed records
//! which logged change it must precede.
//!
//! Both rely on `'now'` having one value for all of a statement. The writer's `OR IGNORE` or `OR REPLACE`
//! overrides that of every statement here, so none may depend on a constraint.

use super::catalog::{Index, Relation};
use super::connection::{File, SqliteResult};
use super::schema_sql;
use super::types::Affinity;
use super::version_triggers::Versioning;
use crate::sql::{join, quote};
use trailgate_protocol::peers::GENERATED;

const NOW: &str = "julianday('now')";
pub(super) const EVENTS: [&str; 5] = ["before_insert", "before_update", "insert", "update", "delete"];

pub(super) fn trigger_name(prefix: &str, number: i64, event: &str) -> String {
    format!("{prefix}{number}_{event}")
}

pub(super) struct Triggers<'a> {
    pub relation: &'a Relation,
    /// Starts the names of this capture's objects.
    pub prefix: &'a str,
    /// Stands for this version of the table in the change table.
    pub number: i64,
    /// For a table that is shared between peers.
    pub versioning: Option<Versioning<'a>>,
}

/// A row value that compares byte for byte.
fn exact(values: impl IntoIterator<Item = String>) -> String {
    format!("({})", join(values, ", ", |value| value + " COLLATE BINARY"))
}

fn is_bare_word(text: &str) -> bool {
    let is_keyword = ["NULL", "TRUE", "FALSE", "CURRENT_TIME", "CURRENT_DATE", "CURRENT_TIMESTAMP"]
        .contains(&text.to_uppercase().as_str());
    !is_keyword
        && !text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_alphanumeric() || "_$".contains(c))
}

/// The change table's columns for the `old` or `new` image.
fn slots(image: &str, columns: impl IntoIterator<Item = usize>) -> Vec<String> {
    columns.into_iter().map(|column| format!("{image}{column}")).collect()
}

impl Triggers<'_> {
    fn all(&self) -> std::ops::Range<usize> {
        0..self.relation.columns.len()
    }

    fn table(&self) -> String {
        quote(&self.relation.name)
    }

    /// The columns of `row`, which is `OLD`, `NEW` or the table's alias.
    fn of(&self, row: &str, columns: impl IntoIterator<Item = usize>) -> Vec<String> {
        columns
            .into_iter()
            .map(|column| format!("{row}.{}", quote(&self.relation.columns[column].column.name)))
            .collect()
    }

    /// What finds `row` within one statement.
    fn locator(&self, row: &str) -> Vec<String> {
        match self.relation.rowid {
            Some(rowid) => vec![format!("{row}.{rowid}")],
            None => self.of(row, self.relation.primary_key.iter().copied()),
        }
    }

    /// The same, for a row of the table of displaced rows.
    fn noted_locator(&self) -> Vec<String> {
        let columns = match self.relation.rowid {
            Some(_) => vec!["row_id".into()],
            None => slots("old", self.relation.primary_key.iter().copied()),
        };
        columns.into_iter().map(|column| format!("{}displaced.{column}", self.prefix)).collect()
    }

    fn exists(&self, columns: &[String], values: &[String], more: &str) -> String {
        format!(
            "EXISTS (SELECT 1 FROM {} AS t WHERE ({}) = ({}){more})",
            self.table(),
            columns.join(", "),
            values.join(", ")
        )
    }

    /// All that tells one state of `row` from another. Only an untyped column can hold both 1 and 1.0.
    fn state(&self, row: &str) -> String {
        let untyped = self.all().filter(|&column| self.relation.columns[column].affinity == Affinity::None);
        let types = self.of(row, untyped).into_iter().map(|value| format!("typeof({value})"));
        exact(self.of(row, self.all()).into_iter().chain(types).chain(self.locator(row)))
    }

    /// The latest change of this statement whose `image` is that of `row` in `columns`.
    fn logged(&self, image: &str, row: &str, columns: Vec<usize>, excluded_action: char) -> String {
        format!(
            "(SELECT CASE WHEN at = {NOW} THEN id END FROM {}changes WHERE at <> {NOW} \
             OR (table_number = {} AND action <> '{excluded_action}' AND {} IS {}) ORDER BY id DESC LIMIT 1)",
            self.prefix,
            self.number,
            exact(slots(image, columns.clone())),
            exact(self.of(row, columns))
        )
    }

    /// For an insert or an update: the nested change that took the row on from `NEW`, if there was one.
    fn overtaken_by(&self) -> String {
        let unchanged = format!(" AND {} IS {}", self.state("t"), self.state("NEW"));
        let is_current = self.exists(&self.locator("t"), &self.locator("NEW"), &unchanged);
        format!("CASE WHEN NOT {is_current} THEN {} END", self.logged("old", "NEW", self.all().collect(), 'i'))
    }

    /// For a delete: the nested change that used its key again, if there was one.
    fn reused_by(&self) -> String {
        let key = self.relation.key();
        if key.is_empty() {
            return "NULL".into();
        }
        let is_taken = self.exists(&self.of("t", key.clone()), &self.of("OLD", key.clone()), "");
        format!("CASE WHEN {is_taken} THEN {} END", self.logged("new", "OLD", key, 'd'))
    }

    fn log(&self, action: char, precedes: &str, images: &[&str]) -> String {
        let columns = join(images, ", ", |image| slots(&image.to_lowercase(), self.all()).join(", "));
        let values = join(images, ", ", |image| self.of(image, self.all()).join(", "));
        let (before, slot, versions) = self.versions(action, precedes).unwrap_or_default();
        format!(
            "{before}INSERT INTO {}changes (at, table_number, action, precedes, {columns}{slot}) VALUES ({NOW}, {}, '{action}', {precedes}, {values}{versions});",
            self.prefix, self.number
        )
    }

    /// For a shared table: the statements that give a change its versions, and the slot and the value that log them.
    ///
    /// A change that was overtaken shares the version of the one that overtook it. Where that would
    /// misstate a key or a total, it logs none, which stops the peers.
    fn versions(&self, action: char, precedes: &str) -> Option<(String, String, String)> {
        let (versioning, prefix, number) = (self.versioning.as_ref()?, self.prefix, self.number);
        let (old, new) = (|column| self.of("OLD", [column]).concat(), |column| self.of("NEW", [column]).concat());
        let is_last = format!("({precedes}) IS NULL");
        let is_sound = match versioning.has_delta() {
            true => format!("coalesce((SELECT action = 'u' FROM {prefix}changes WHERE id = ({precedes})), 1)"),
            false => "1".into(),
        };
        let (before, text) = match action {
            'd' => (
                versioning.write(&old, true, "", &is_last),
                format!("CASE WHEN {is_sound} THEN {} END", versioning.text(&old)),
            ),
            'i' => {
                let generated =
                    format!("FROM {prefix}displaced WHERE table_number = {number} AND action = 'g' AND at = {NOW}");
                let flag = format!("CASE WHEN EXISTS (SELECT 1 {generated}) THEN '{GENERATED}' ELSE '' END");
                (
                    versioning.insert(&new, &is_last, &flag),
                    format!("CASE WHEN {is_sound} THEN {} END", versioning.text(&new)),
                )
            }
            _ => {
                let same_key = versioning.same_key(&old, &new);
                let is_reused =
                    self.exists(&self.of("t", versioning.key.clone()), &self.of("OLD", versioning.key.clone()), "");
                let bury = versioning.write(&old, true, "", &format!("NOT {same_key} AND NOT {is_reused}"));
                let (gone, come) = (versioning.text(&old), versioning.text(&new));
                (
                    format!("{bury}\n{}", versioning.write(&new, false, "", &is_last)),
                    format!(
                        "CASE WHEN {same_key} THEN {come} WHEN NOT {is_reused} AND {is_sound} THEN {gone} || ';' || {come} END"
                    ),
                )
            }
        };
        Some((before + "\n", format!(", new{}", self.all().end), format!(", {text}")))
    }

    /// For a shared table: the statements that note a rowid which SQLite is about to choose, and that forget it.
    fn note_generated(&self) -> Option<[String; 2]> {
        let key = &self.versioning.as_ref()?.key;
        let rowid = self.of("NEW", key.iter().copied().find(|&column| self.relation.columns[column].is_rowid)).pop()?;
        let (prefix, number) = (self.prefix, self.number);
        Some([
            format!(
                "INSERT INTO {prefix}displaced (at, table_number, action) SELECT {NOW}, {number}, 'g' WHERE {rowid} = -1;"
            ),
            format!("DELETE FROM {prefix}displaced WHERE table_number = {number} AND action = 'g';"),
        ])
    }

    /// What a column will hold, as seen from a BEFORE trigger: REPLACE turns a forbidden NULL into the default.
    fn incoming(&self, column: usize) -> String {
        let (attribute, new) = (&self.relation.columns[column], self.of("NEW", [column]).concat());
        match attribute.default.as_deref().filter(|_| attribute.not_null) {
            // A bare word is a string in a default, and would be a column's name here.
            Some(word) if word.starts_with(['"', '[', '`']) || is_bare_word(word) => {
                format!("coalesce({new}, '{}')", word.trim_matches(['"', '[', ']', '`']).replace('\'', "''"))
            }
            Some(default) => format!("coalesce({new}, ({default}\n))"),
            None => new,
        }
    }

    /// A condition on the table's rows that holds for any that `NEW` may clash with in `index`.
    fn clash(&self, file: &File, index: &Index) -> SqliteResult<String> {
        let (expressions, condition) = schema_sql::split(&index.sql(file)?);
        let terms = index.terms.iter().enumerate().map(|(nth, (column, collation))| {
            let (term, value) = match column {
                Some(column) => (quote(&self.relation.columns[*column].column.name), self.incoming(*column)),
                None => {
                    let expression = expressions.get(nth).cloned().unwrap_or_default();
                    let new = join(self.all(), ", ", |at| {
                        format!("{} AS {}", self.incoming(at), quote(&self.relation.columns[at].column.name))
                    });
                    (format!("({expression})"), format!("(SELECT {expression} FROM (SELECT {new}))"))
                }
            };
            format!("{term} = {value} COLLATE {}", quote(collation))
        });
        Ok(format!(
            "({})",
            terms.chain(condition.map(|condition| format!("({condition})"))).collect::<Vec<_>>().join(" AND ")
        ))
    }

    fn note_displaced(&self, clashes: &[String], action: char) -> String {
        let (prefix, number, table) = (self.prefix, self.number, self.table());
        let still_there = self.exists(&self.locator("t"), &self.noted_locator(), "");
        // The row being updated is never its own victim. A note on its place is that of a row which it has
        // just displaced, and which the outer statement has yet to log.
        let other_than_old = |locator: Vec<String>| match action {
            'u' => format!(" AND {} IS NOT {}", exact(locator), exact(self.locator("OLD"))),
            _ => String::new(),
        };
        let (not_itself, not_its_victim) = (other_than_old(self.locator(&table)), other_than_old(self.noted_locator()));
        // One statement for each index: given them all in one OR, the planner may read the whole table.
        let notes = join(clashes.iter().enumerate(), "\n", |(nth, clash)| {
            format!(
                "INSERT INTO {prefix}displaced (at, table_number, action, row_id, {}) SELECT {NOW}, {number}, '{action}', {}, {} \
                 FROM {table} WHERE {clash}{}{not_itself};",
                slots("old", self.all()).join(", "),
                self.relation.rowid.unwrap_or("NULL"),
                self.of(&table, self.all()).join(", "),
                join(&clashes[..nth], "", |noted| format!(" AND NOT coalesce({noted}, 0)"))
            )
        });
        format!(
            "DELETE FROM {prefix}displaced WHERE at <> {NOW} OR (table_number = {number} AND {still_there}{not_its_victim});\n{notes}"
        )
    }

    /// `applies` says whether this statement's BEFORE trigger ran, and `arrived` whether the row is new to its place.
    fn log_displaced(&self, action: char, applies: &str, arrived: &str) -> String {
        let (prefix, number, olds) = (self.prefix, self.number, slots("old", self.all()).join(", "));
        let is_gone = format!(
            "table_number = {number} AND action = '{action}' AND at = {NOW} AND {applies} AND ({arrived} AND ({}) = ({}) OR NOT {})",
            self.locator("NEW").join(", "),
            self.noted_locator().join(", "),
            self.exists(&self.locator("t"), &self.noted_locator(), "")
        );
        let noted = |column: usize| format!("{prefix}displaced.old{column}");
        let versions = self.versioning.as_ref().map(|versioning| {
            // Where the row that took its key has been changed since, the key's version is already past this.
            let is_taken = versioning.same_key(&noted, &|column| self.of("NEW", [column]).concat());
            let is_late = format!("({is_taken} AND ({}) IS NOT NULL)", self.overtaken_by());
            let before = versioning.write(
                &noted,
                true,
                &format!("FROM {prefix}displaced"),
                &format!("{is_gone} AND NOT {is_late}"),
            );
            let is_sound = if versioning.has_delta() { format!("NOT {is_late}") } else { "1".into() };
            (
                before + "\n",
                format!(", new{}", self.all().end),
                format!(", CASE WHEN {is_sound} THEN {} END", versioning.text(&noted)),
            )
        });
        let (before, slot, versions) = versions.unwrap_or_default();
        format!(
            "{before}INSERT INTO {prefix}changes (at, table_number, action, precedes, {olds}{slot}) \
             SELECT at, table_number, 'd', {}, {olds}{versions} FROM {prefix}displaced WHERE {is_gone};\n\
             DELETE FROM {prefix}displaced WHERE {is_gone};",
            self.overtaken_by()
        )
    }

    /// A row whose removal is logged by its own trigger must not be logged again as displaced.
    fn unnote(&self, applies: &str) -> String {
        let is_old = format!("{} IS {}", exact(self.noted_locator()), exact(self.locator("OLD")));
        format!("DELETE FROM {}displaced WHERE table_number = {} AND {applies} AND {is_old};", self.prefix, self.number)
    }

    /// In the order of [`EVENTS`].
    pub fn sql(&self, file: &File) -> SqliteResult<Vec<String>> {
        let unique: Vec<&Index> = self.relation.indexes.iter().filter(|index| index.is_unique).collect();
        let mut clashes = unique.iter().map(|index| self.clash(file, index)).collect::<SqliteResult<Vec<_>>>()?;
        clashes.extend(self.relation.rowid.map(|rowid| format!("{rowid} = NEW.{rowid}")));
        let watched: Option<Vec<Vec<usize>>> = unique.iter().map(|index| index.plain_columns()).collect();
        let watched = watched.map_or_else(|| self.all().collect(), |columns| columns.concat());
        let unique_state = |row: &str| exact(self.of(row, watched.clone()).into_iter().chain(self.locator(row)));
        let may_clash = format!("{} IS NOT {}", unique_state("OLD"), unique_state("NEW"));
        let has_moved = format!("{} IS NOT {}", exact(self.locator("OLD")), exact(self.locator("NEW")));
        let has_changed = format!("{} IS NOT {}", self.state("OLD"), self.state("NEW"));

        let overtaken_by = self.overtaken_by();
        let [note_generated, forget_generated] = self.note_generated().unwrap_or_default();
        let triggers = [
            ("BEFORE INSERT", None, vec![self.note_displaced(&clashes, 'i'), note_generated]),
            ("BEFORE UPDATE", Some(&may_clash), vec![self.note_displaced(&clashes, 'u')]),
            (
                "AFTER INSERT",
                None,
                vec![self.log_displaced('i', "1", "1"), self.log('i', &overtaken_by, &["NEW"]), forget_generated],
            ),
            (
                "AFTER UPDATE",
                Some(&has_changed),
                vec![
                    self.unnote(&has_moved),
                    self.log_displaced('u', &may_clash, &has_moved),
                    self.log('u', &overtaken_by, &["OLD", "NEW"]),
                ],
            ),
            ("AFTER DELETE", None, vec![self.unnote("1"), self.log('d', &self.reused_by(), &["OLD"])]),
        ];
        let statements = EVENTS.iter().zip(triggers).map(|(event, (timing, when, body))| {
            let (name, when) =
                (trigger_name(self.prefix, self.number, event), when.map(|when| format!(" WHEN {when}")));
            format!(
                "CREATE TRIGGER {name} {timing} ON {}{} BEGIN\n{}\nEND",
                self.table(),
                when.unwrap_or_default(),
                body.join("\n").trim_end()
            )
        });
        Ok(statements.collect())
    }
}
