//! What the system catalogues say about tables.

use super::connection::Connection;
use super::error::PgResult;
use super::types::Types;
use super::{ENGINE, qualified, table_name};
use crate::drift::{Capturing, Entry};
use crate::planning::read_preset;
use crate::source::cannot_capture;
use crate::sql::{join, quote};
use serde::Deserialize;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{self, Definition, Recipe, Table, TableName, Traits};

/// A table that is not a partition.
#[derive(Debug, Deserialize)]
pub(super) struct Relation {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    pub is_partitioned: bool,
    pub is_owned: bool,
    pub is_writable: bool,
    /// Unless that is a superuser, whose role nobody should be told to grant.
    owner: Option<String>,
    pub hides_rows: bool,
    /// It has a trigger or a rule that is meant to fire for replicated changes.
    pub reacts: bool,
    /// Some publication lists only some of its columns.
    has_column_list: bool,
    pub referenced_by: Vec<u32>,
    pub columns: Vec<Attribute>,
    pub indexes: Vec<Index>,
    /// The tables that hold its rows: itself, or its partitions.
    pub leaves: Vec<Leaf>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Attribute {
    pub name: String,
    pub number: i32,
    pub type_oid: u32,
    pub modifier: i32,
    pub not_null: bool,
    pub has_default: bool,
    /// `s` for stored, `v` for virtual, or empty.
    pub generated: String,
    pub is_always_identity: bool,
    equality: Option<String>,
    default: Option<String>,
    is_identity: bool,
    version: String,
}

/// A valid index on plain columns, over all rows.
#[derive(Debug, Deserialize)]
pub(super) struct Index {
    pub name: String,
    pub is_unique: bool,
    is_primary: bool,
    is_identity: bool,
    is_btree: bool,
    pub columns: Vec<String>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Leaf {
    pub oid: u32,
    pub schema: String,
    pub name: String,
    is_logged: bool,
    file: u32,
    estimated_rows: u64,
    /// As `pg_class.relreplident`.
    pub identity: String,
    /// Changes when a partition is attached again, which may bring rows that were never logged.
    attachment: String,
    identity_columns: Vec<String>,
}

const USER_TABLES: &str = r"
SELECT c.oid::int8, n.nspname AS schema, c.relname AS name
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition
  AND n.nspname NOT LIKE 'pg\_%' AND n.nspname NOT IN ('information_schema', 'trailgate')
  AND NOT EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, d.deptype) = ('pg_class'::regclass, c.oid, 'e'))
ORDER BY 2, 3";

/// A deferrable unique index counts as not unique: a transaction may pass through duplicates.
const RELATIONS: &str = "
WITH keys AS NOT MATERIALIZED (
    SELECT i.*, ARRAY(SELECT a.attname FROM unnest(i.indkey::int2[]) WITH ORDINALITY k (number, nth)
                      JOIN pg_attribute a ON (a.attrelid, a.attnum) = (i.indrelid, k.number)
                      WHERE nth <= i.indnkeyatts ORDER BY nth) AS names
    FROM pg_index i WHERE i.indisvalid AND i.indpred IS NULL AND i.indexprs IS NULL)
SELECT c.oid::int8, n.nspname AS schema, c.relname AS name, c.relkind = 'p' AS is_partitioned,
    pg_has_role(c.relowner, 'USAGE') AND has_schema_privilege(n.oid, 'USAGE') AS is_owned,
    (SELECT bool_and(has_table_privilege(c.oid, p)) FROM unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) p) AS is_writable,
    (SELECT rolname FROM pg_roles WHERE oid = c.relowner AND NOT rolsuper) AS owner,
    row_security_active(c.oid) AS hides_rows,
    EXISTS (SELECT FROM pg_publication_rel WHERE prrelid = c.oid AND prattrs IS NOT NULL) AS has_column_list,
    EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND tgenabled IN ('A', 'R') AND NOT starts_with(tgname, 'trailgate_'))
        OR EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_enabled IN ('A', 'R')) AS reacts,
    ARRAY(SELECT k.conrelid::int8 FROM pg_trigger g JOIN pg_constraint k ON k.oid = g.tgconstraint
          WHERE g.tgrelid = c.oid AND k.confrelid = c.oid AND k.conparentid = 0) AS referenced_by,
    ARRAY(SELECT json_build_object('name', attname, 'number', attnum, 'type_oid', atttypid::int8, 'modifier', atttypmod,
              'not_null', attnotnull, 'has_default', atthasdef OR attidentity <> '', 'generated', attgenerated,
              'equality', (SELECT collname FROM pg_collation WHERE oid = attcollation AND NOT collisdeterministic),
              'default', (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum) AND attgenerated = ''),
              'is_identity', attidentity <> '', 'is_always_identity', attidentity = 'a', 'version', xmin::text)
          FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum) AS columns,
    ARRAY(SELECT json_build_object('name', x.relname, 'is_unique', indisunique AND indimmediate AND m.amname = 'btree',
              'is_primary', indisprimary, 'is_identity', indisreplident, 'is_btree', m.amname = 'btree', 'columns', names)
          FROM keys JOIN pg_class x ON x.oid = indexrelid JOIN pg_am m ON m.oid = x.relam
          WHERE indrelid = c.oid ORDER BY x.oid) AS indexes,
    ARRAY(SELECT json_build_object('oid', l.oid::int8, 'schema', s.nspname, 'name', l.relname,
              'is_logged', l.relkind = 'r' AND l.relpersistence = 'p', 'file', l.relfilenode::int8,
              'estimated_rows', greatest(l.reltuples, pg_stat_get_live_tuples(l.oid))::int8, 'identity', l.relreplident,
              'attachment', attachment,
              'identity_columns', coalesce((SELECT names FROM keys WHERE indrelid = l.oid AND indimmediate
                  AND CASE l.relreplident WHEN 'd' THEN indisprimary WHEN 'i' THEN indisreplident END), '{}'))
          FROM (WITH RECURSIVE tree (oid, attachment) AS (SELECT c.oid, '' UNION ALL
                    SELECT inhrelid, attachment || inhrelid || '@' || i.xmin FROM tree JOIN pg_inherits i ON inhparent = tree.oid
                    WHERE c.relkind = 'p')
                SELECT * FROM tree) tree
          JOIN pg_class l USING (oid) JOIN pg_namespace s ON s.oid = l.relnamespace
          WHERE l.relkind <> 'p' ORDER BY l.oid) AS leaves
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.oid = ";

const FIRST_USER_OID: u32 = 16384;

/// Renaming a label or altering a composite type changes the values in every row, and logs none.
const TYPE_MARKS: &str = "
WITH RECURSIVE used (oid) AS (
    SELECT unnest($1::oid[])
    UNION
    SELECT part FROM used JOIN pg_type t USING (oid), LATERAL (
        SELECT t.typelem UNION ALL SELECT t.typbasetype
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)) parts (part))
SELECT format('the label %L of the type %s was renamed', enumlabel, enumtypid::regtype), e.oid::text
FROM used JOIN pg_enum e ON enumtypid = used.oid
UNION ALL
SELECT format('the fields of the type %s changed', t.oid::regtype), string_agg(attnum::text, ',' ORDER BY attnum)
FROM used JOIN pg_type t USING (oid) JOIN pg_attribute ON attrelid = typrelid AND attnum > 0 AND NOT attisdropped GROUP BY t.oid";

pub(super) fn oid_array(oids: impl IntoIterator<Item = u32>) -> String {
    format!("{{{}}}", join(oids, ",", |oid| oid.to_string()))
}

pub(super) fn user_tables(connection: &mut Connection) -> PgResult<Vec<(u32, TableName)>> {
    #[derive(Deserialize)]
    struct Found {
        oid: u32,
        schema: String,
        name: String,
    }
    let found: Vec<Found> = connection.structs(USER_TABLES, &[])?;
    Ok(found.iter().map(|found| (found.oid, table_name(&found.schema, &found.name))).collect())
}

pub(super) fn relations(connection: &mut Connection, oids: impl IntoIterator<Item = u32>) -> PgResult<Vec<Relation>> {
    // The server keeps a plan only for the form that names one table.
    match oids.into_iter().collect::<Vec<_>>()[..] {
        [] => Ok(Vec::new()),
        [oid] => connection.structs(&format!("{RELATIONS}$1::oid"), &[&oid.to_string()]),
        ref many => connection
            .structs(&format!("{RELATIONS}ANY ($1::oid[]) ORDER BY 2, 3"), &[&oid_array(many.iter().copied())]),
    }
}

impl Leaf {
    /// Whether the log says which row an update or a delete means, when rows are known by `key`.
    pub fn logs(&self, key: &[String]) -> bool {
        let same_columns =
            key.len() == self.identity_columns.len() && key.iter().all(|c| self.identity_columns.contains(c));
        self.identity == "f" || (!key.is_empty() && same_columns)
    }
}

impl Relation {
    pub fn table_name(&self) -> TableName {
        table_name(&self.schema, &self.name)
    }

    /// For statements that must leave inheriting tables alone, but not partitions.
    pub fn only(&self) -> String {
        format!("{}{}", if self.is_partitioned { "" } else { "ONLY " }, qualified(&self.schema, &self.name))
    }

    fn logged_columns(&self, version: u32) -> impl Iterator<Item = &Attribute> {
        self.columns
            .iter()
            .filter(move |column| column.generated.is_empty() || (column.generated == "s" && version >= 18))
    }

    /// The columns by which rows are known, if any will do.
    pub fn key(&self, version: u32) -> &[String] {
        let is_sound =
            |name: &String| self.logged_columns(version).any(|column| column.name == *name && column.not_null);
        let keys = self.indexes.iter().filter(|index| index.is_unique && index.columns.iter().all(is_sound));
        keys.min_by_key(|index| (!index.is_identity, !index.is_primary)).map_or(&[], |index| &index.columns)
    }

    /// Why the application's updates would fail if the log held whole old rows.
    pub fn bars_whole_rows(&self) -> Option<&'static str> {
        match self.columns.iter().any(|column| column.generated == "v") {
            true => Some("publishing whole rows with a virtual column would make updates fail"),
            false => self
                .has_column_list
                .then_some("another publication lists its columns, so logging whole rows would make updates fail"),
        }
    }

    pub fn refusal(&self, connection: &Connection) -> Option<Fault> {
        let (name, role) = (self.table_name(), quote(&connection.wire.endpoint.user));
        let key = self.key(connection.version);
        let logs_whole_rows = self.leaves.iter().any(|leaf| leaf.identity == "f" || !leaf.logs(key));
        let (cause, remedy) = if self.leaves.iter().any(|leaf| !leaf.is_logged) {
            ("it is unlogged, or has an unlogged or foreign partition", "run ALTER TABLE ... SET LOGGED, or ".into())
        } else if !self.is_owned {
            let statement = match &self.owner {
                Some(owner) => format!("GRANT {} TO {role}", quote(owner)),
                None => format!("ALTER TABLE {} OWNER TO {role}", qualified(&self.schema, &self.name)),
            };
            ("the role does not own it", format!("run {statement}, or "))
        } else if self.hides_rows {
            ("row-level security would hide rows", format!("run ALTER ROLE {role} BYPASSRLS, or "))
        } else if self.logged_columns(connection.version).next().is_none() {
            ("it has no columns", String::new())
        } else if let Some(cause) = self.bars_whole_rows().filter(|_| logs_whole_rows) {
            (cause, "give it a primary key, or ".into())
        } else {
            return None;
        };
        Some(cannot_capture(&name, cause, &remedy))
    }

    pub fn table(&self, connection: &mut Connection, types: &mut Types) -> PgResult<Table> {
        let (key, mut table) =
            (self.key(connection.version), Table { engine: ENGINE.into(), ..Table::named(self.table_name()) });
        for (index, attribute) in self.logged_columns(connection.version).enumerate() {
            table.columns.push(types.get(connection, attribute.type_oid, attribute.modifier)?.column(&attribute.name));
            table.key.extend(key.contains(&attribute.name).then_some(index));
        }
        Ok(table)
    }

    pub fn definition(&self, connection: &mut Connection, types: &mut Types, recipe: Recipe) -> PgResult<Definition> {
        let table = self.table(connection, types)?;
        let place = |name: &String| table.columns.iter().position(|column| column.name == *name);
        let (mut primary_key, mut indexes) = (Vec::new(), Vec::new());
        for index in self.indexes.iter().filter(|index| index.is_btree) {
            match index.columns.iter().map(place).collect() {
                Some(columns) if index.is_primary && index.is_unique => primary_key = columns,
                Some(columns) => {
                    indexes.push(schema::Index { name: index.name.clone(), unique: index.is_unique, columns })
                }
                None => {}
            }
        }
        let names =
            |keep: fn(&Attribute) -> bool| self.columns.iter().filter(move |c| keep(c)).map(|column| &column.name);
        let mut traits = Vec::new();
        for attribute in self.logged_columns(connection.version) {
            let base = &types.get(connection, attribute.type_oid, attribute.modifier)?.base;
            let is_loose = base == "bpchar" || base.ends_with("citext");
            let default = attribute.default.as_deref().unwrap_or_default();
            traits.push(Traits {
                equality: attribute.equality.clone().or(is_loose.then(|| base.clone())),
                preset: read_preset(default),
                is_counter: attribute.is_identity || default.starts_with("nextval("),
            });
        }
        Ok(Definition {
            traits,
            not_null: names(|column| column.not_null).filter_map(place).collect(),
            unlogged_columns: names(|_| true).filter(|name| place(name).is_none()).cloned().collect(),
            estimated_rows: self.leaves.iter().map(|leaf| leaf.estimated_rows).sum(),
            primary_key,
            indexes,
            recipe,
            table,
        })
    }

    /// Changes whenever the rows move to new files, which an older snapshot would read as empty.
    pub fn files(&self) -> String {
        join(&self.leaves, ",", |leaf| leaf.file.to_string())
    }

    pub fn entry(&self, connection: &mut Connection, types: &mut Types) -> PgResult<Entry> {
        if self.refusal(connection).is_some() {
            return Ok(Entry::new(Table::named(self.table_name()), Capturing::Refused));
        }
        let mut entry = Entry::new(self.table(connection, types)?, Capturing::Yes);
        let marks = [
            ("another table took its name", self.oid.to_string()),
            ("a column was dropped or added", join(&self.columns, ",", |column| column.number.to_string())),
            ("its partitions changed", join(&self.leaves, ",", |leaf| leaf.attachment.clone())),
        ];
        entry.marks = marks.into_iter().map(|(words, value)| (words.into(), value)).collect();
        let own_types: Vec<u32> =
            self.columns.iter().map(|column| column.type_oid).filter(|oid| *oid >= FIRST_USER_OID).collect();
        if !own_types.is_empty() {
            let (marks, _) = connection.execute(TYPE_MARKS, &[&oid_array(own_types)])?;
            entry.marks.extend(marks.into_iter().filter_map(|mark| mark.first()?.clone().zip(mark.get(1)?.clone())));
        }
        entry.rewrite_signs = [self.files(), join(&self.columns, ",", |column| column.version.clone())];
        Ok(entry)
    }
}
