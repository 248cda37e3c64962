//! What `information_schema` says about the tables of the connection's database.

use super::connection::Connection;
use super::error::MyResult;
use super::literal::{text, unescape};
use super::shape::{Form, Shape, float_decimals};
use super::{Flavour, OWN_PREFIX};
use crate::planning::read_preset;
use crate::source::cannot_capture;
use std::collections::BTreeMap;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{self, Cascade, Definition, Preset, Reaction, Recipe, Table, TableName, Traits};

pub(super) struct Relation {
    pub name: TableName,
    flavour: Flavour,
    pub columns: Vec<Attribute>,
    pub indexes: Vec<Index>,
    cascades: Vec<Cascade>,
    estimated_rows: u64,
    /// Why it can be neither captured nor written to, and what would mend that.
    pub obstacle: Option<(String, &'static str)>,
}

pub(super) struct Attribute {
    pub name: String,
    pub shape: Shape,
    pub collation: String,
    pub decimals: Option<usize>,
    /// Of a generated column.
    expression: String,
    pub not_null: bool,
    pub has_default: bool,
    pub preset: Option<Preset>,
    pub is_generated: bool,
    pub is_counter: bool,
    /// Part of the primary key, or of the unique index that the server takes for one.
    pub is_key: bool,
}

pub(super) struct Index {
    pub name: String,
    pub is_unique: bool,
    /// Any engine can build it.
    is_plain: bool,
    columns: Vec<String>,
}

pub(super) fn exists(table: &str) -> String {
    format!(
        "SELECT count(*) FROM information_schema.tables WHERE table_schema = database() AND table_name = {}",
        text(table)
    )
}

/// The user's tables.
pub(super) fn names(connection: &mut Connection) -> MyResult<Vec<TableName>> {
    let sql = "SELECT table_name FROM information_schema.tables WHERE table_schema = database() \
               AND table_type NOT IN ('VIEW', 'SEQUENCE', 'TEMPORARY') ORDER BY 1";
    let names = connection.column(sql)?;
    Ok(names.iter().filter(|name| !name.starts_with(OWN_PREFIX)).map(|name| connection.table_name(name)).collect())
}

pub(super) fn find(connection: &mut Connection, table: &str) -> MyResult<Option<Relation>> {
    Ok(relations(connection, Some(table))?.pop())
}

/// MySQL lists a constant default bare, and MariaDB as SQL.
fn preset(flavour: Flavour, shape: &Shape, default: &str, extra: &str) -> Option<Preset> {
    let is_now = || read_preset(default).filter(|preset| *preset == Preset::Now);
    match (&shape.form, default.strip_prefix("b'")) {
        (Form::Bit(_), Some(bits)) => {
            Some(Preset::Value(u64::from_str_radix(bits.trim_end_matches('\''), 2).ok()?.to_string()))
        }
        (Form::Binary(_) | Form::Varbinary(_) | Form::Blob(_) | Form::Geometry(_), _) => None,
        _ if extra.contains("DEFAULT_GENERATED") => is_now(),
        _ if flavour == Flavour::Mysql => Some(Preset::Value(default.into())),
        _ => read_preset(default).map(|preset| match preset {
            Preset::Value(escaped) => {
                let mut chars = escaped.chars();
                Preset::Value(
                    std::iter::from_fn(|| {
                        chars.next().map(|c| if c == '\\' { chars.next().map_or(c, unescape) } else { c })
                    })
                    .collect(),
                )
            }
            now => now,
        }),
    }
}

/// One table, or all of them.
pub(super) fn relations(connection: &mut Connection, table: Option<&str>) -> MyResult<Vec<Relation>> {
    let (flavour, only) =
        (connection.flavour, table.map(|name| format!(" AND table_name = {}", text(name))).unwrap_or_default());
    let from =
        |view: &str, schema: &str| format!("FROM information_schema.{view} WHERE {schema}_schema = database(){only}");
    let mut found = BTreeMap::new();
    for [name, kind, engine, rows] in connection.rows(&format!(
        "SELECT table_name, table_type, engine, table_rows {} AND table_type NOT IN ('VIEW', 'SEQUENCE', 'TEMPORARY')",
        from("tables", "table")
    ))? {
        let obstacle = match (kind.as_str(), engine.as_str()) {
            ("SYSTEM VERSIONED", _) => Some(("it is system-versioned".into(), "drop its system versioning, or ")),
            (_, "InnoDB") => None,
            _ => Some((
                format!("its engine is {engine}, and only InnoDB's transactions are known to be whole"),
                "run ALTER TABLE ... ENGINE = InnoDB, or ",
            )),
        };
        let (columns, indexes, cascades, estimated_rows) =
            (Vec::new(), Vec::new(), Vec::new(), rows.parse().unwrap_or(0));
        let relation = Relation {
            name: connection.table_name(&name),
            flavour,
            columns,
            indexes,
            cascades,
            estimated_rows,
            obstacle,
        };
        found.insert(name, relation);
    }
    if found.is_empty() {
        return Ok(Vec::new());
    }
    for [table, name, declared, charset, collation, nullable, no_default, default, extra, key, expression] in connection.rows(&format!(
        "SELECT table_name, column_name, column_type, character_set_name, collation_name, is_nullable, column_default IS NULL, \
         column_default, extra, column_key, generation_expression {} ORDER BY ordinal_position",
        from("columns", "table")
    ))? {
        let Some(relation) = found.get_mut(&table) else { continue };
        let Some(shape) = Shape::parse(&declared, &charset, flavour) else {
            relation.obstacle = Some((format!("its column {name} is of the type {declared}, which is not supported"), "change that type, or "));
            continue;
        };
        let has_default = no_default == "0" && !(flavour == Flavour::Mariadb && default == "NULL");
        relation.columns.push(Attribute {
            preset: preset(flavour, &shape, &default, &extra).filter(|_| has_default),
            not_null: nullable == "NO",
            is_generated: extra.contains("L GENERATED") || extra.contains("STORED GENERATED"),
            is_counter: extra.contains("auto_increment"),
            is_key: key == "PRI",
 decimals: float_decimals(&declared),
 expression,
            name,
            shape,
            collation,
            has_default,
        });
    }
    for [table, name, repeats, column, prefix, method] in connection.rows(&format!(
        "SELECT table_name, index_name, non_unique, column_name, sub_part, index_type {} ORDER BY index_name, seq_in_index",
        from("statistics", "table")
    ))? {
        let Some(indexes) = found.get_mut(&table).map(|relation| &mut relation.indexes) else { continue };
        if indexes.last().is_none_or(|index| index.name != name) {
            indexes.push(Index { name, is_unique: repeats == "0", is_plain: method == "BTREE", columns: Vec::new() });
        }
        if let Some(index) = indexes.last_mut() {
            index.is_plain &= prefix.is_empty() || index.name == "PRIMARY";
            index.columns.push(column);
        }
    }
    if flavour == Flavour::Mariadb {
        for [table, clause] in
            connection.rows(&format!("SELECT table_name, check_clause {}", from("check_constraints", "constraint")))?
        {
            let checked = clause
                .strip_prefix("json_valid(")
                .and_then(|rest| rest.strip_suffix(')'))
                .map(|name| name.trim_matches(['`', '"']));
            let columns = found.get_mut(&table).into_iter().flat_map(|relation| &mut relation.columns);
            for column in columns.filter(|column| {
                Some(column.name.as_str()) == checked && column.shape == Shape::new(Form::Text(4), "utf8mb4")
            }) {
                column.shape = Shape::new(Form::JsonText, "");
            }
        }
    }
    add_cascades(connection, &mut found, &from)?;
    Ok(found.into_values().collect())
}

fn add_cascades(
    connection: &mut Connection,
    found: &mut BTreeMap<String, Relation>,
    from: &dyn Fn(&str, &str) -> String,
) -> MyResult<()> {
    let keys: Vec<[String; 6]> = connection.rows(&format!(
        "SELECT table_name, constraint_name, unique_constraint_schema, referenced_table_name, delete_rule, update_rule {} \
         AND (delete_rule IN ('CASCADE', 'SET NULL') OR update_rule IN ('CASCADE', 'SET NULL')) ORDER BY constraint_name",
        from("referential_constraints", "constraint")
    ))?;
    // From 9.6, MySQL does the cascades above InnoDB, and logs them.
    if keys.is_empty()
        || connection.rows("SHOW VARIABLES LIKE 'innodb_native_foreign_keys'")?.iter().any(|[_, value]| value == "OFF")
    {
        return Ok(());
    }
    let columns: Vec<[String; 4]> = connection.rows(&format!(
        "SELECT table_name, constraint_name, column_name, referenced_column_name {} AND referenced_column_name IS NOT NULL ORDER BY ordinal_position",
        from("key_column_usage", "table")
    ))?;
    let reaction = |rule: &str| {
        [("CASCADE", Reaction::Follow), ("SET NULL", Reaction::SetNull)]
            .into_iter()
            .find(|(name, _)| *name == rule)
            .map(|(_, reaction)| reaction)
    };
    for [table, constraint, schema, parent, on_delete, on_update] in keys {
        let own = columns.iter().filter(|[of, name, ..]| *of == table && *name == constraint);
        let is_in_key = |column: &&Attribute| own.clone().any(|[_, _, name, _]| *name == column.name);
        let loose = found.get(&table).into_iter().flat_map(|relation| &relation.columns).filter(is_in_key);
        let cascade = Cascade {
            loose: loose
                .filter_map(|column| Some((column.name.clone(), column.equality()?.ends_with("_ci"))))
                .collect(),
            parent: TableName { in_default_schema: schema == connection.database, schema, name: parent },
            columns: own.map(|[.., own, theirs]| (own.clone(), theirs.clone())).collect(),
            on_delete: reaction(&on_delete),
            on_update: reaction(&on_update),
        };
        found.entry(table).and_modify(|relation| relation.cascades.push(cascade));
    }
    Ok(())
}

impl Attribute {
    /// The rule by which different texts are equal here, if there is one.
    fn equality(&self) -> Option<String> {
        let is_exact = ["_nopad_bin", "_0900_bin"].iter().any(|end| self.collation.ends_with(end));
        (matches!(self.shape.form, Form::Char(_) | Form::Varchar(_) | Form::Text(_)) && !is_exact)
            .then(|| self.collation.clone())
    }
}

impl Relation {
    pub fn refusal(&self) -> Option<Fault> {
        self.obstacle.as_ref().map(|(cause, remedy)| cannot_capture(&self.name, cause, remedy))
    }

    /// Whether it is computed from a column that a cascade changes.
    fn follows_cascade(&self, column: &Attribute) -> bool {
        let changing = self
            .cascades
            .iter()
            .filter(|cascade| cascade.on_update.is_some() || cascade.on_delete == Some(Reaction::SetNull));
        let is_used = |name: &str| column.expression.split(['`', '"']).any(|part| part.eq_ignore_ascii_case(name));
        changing.flat_map(|cascade| &cascade.columns).any(|(own, _)| is_used(own))
    }

    pub fn table(&self) -> Table {
        Table {
            name: self.name.clone(),
            engine: self.flavour.engine().into(),
            columns: self.columns.iter().map(|column| column.shape.column(&column.name)).collect(),
            key: (0..self.columns.len()).filter(|&column| self.columns[column].is_key).collect(),
            cascades: self.cascades.clone(),
            lineage: None,
        }
    }

    pub fn definition(&self, recipe: Recipe) -> Definition {
        let (table, mut indexes, mut primary_key) = (self.table(), Vec::new(), Vec::new());
        for index in self.indexes.iter().filter(|index| index.is_plain) {
            match index.columns.iter().map(|name| self.columns.iter().position(|column| column.name == *name)).collect()
            {
                Some(columns) if index.name == "PRIMARY" => primary_key = columns,
                // Here an index's name is its table's own, and elsewhere the whole schema's.
                Some(columns) => indexes.push(schema::Index {
                    name: format!("{}_{}_idx", self.name.name, index.name),
                    unique: index.is_unique,
                    columns,
                }),
                None => {}
            }
        }
        let traits = |column: &Attribute| Traits {
            equality: column.equality(),
            preset: column.preset.clone(),
            is_counter: column.is_counter,
        };
        Definition {
            not_null: (0..self.columns.len()).filter(|&column| self.columns[column].not_null).collect(),
            unlogged_columns: self
                .columns
                .iter()
                .filter(|column| self.follows_cascade(column))
                .map(|column| column.name.clone())
                .collect(),
            traits: self.columns.iter().map(traits).collect(),
            estimated_rows: self.estimated_rows,
            table,
            primary_key,
            indexes,
            recipe,
        }
    }
}
