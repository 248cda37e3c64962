//! Engine-neutral descriptions of tables.

use serde::{Deserialize, Serialize};
use std::fmt;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    pub schema: String,
    pub name: String,
    /// Such a table goes to the target's default schema, whatever either is called.
    pub in_default_schema: bool,
}

impl TableName {
    /// Whether peers, of whatever engines, may mean one table by the two.
    pub fn is_like(&self, other: &TableName) -> bool {
        let same_schema = (self.in_default_schema && other.in_default_schema) || self.schema == other.schema;
        same_schema
            && (self.name == other.name || (self.schema != other.schema && self.name.eq_ignore_ascii_case(&other.name)))
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.schema, self.name)
    }
}

/// What a column holds. Each engine maps its own types to and from these, and to nothing else.
///
/// Stored in trails by variant number: add new variants at the end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Boolean,
    Integer {
        bits: u8,
        unsigned: bool,
    },
    Float {
        bits: u8,
    },
    /// `limit` is precision and scale.
    Decimal {
        limit: Option<(u16, i16)>,
    },
    Text {
        max_chars: Option<u32>,
    },
    Bytes,
    Date,
    /// `digits` counts those after the seconds' decimal point.
    Time {
        digits: u8,
    },
    /// A wall-clock reading, in no zone.
    Timestamp {
        digits: u8,
    },
    /// A point in time.
    Instant {
        digits: u8,
    },
    Uuid,
    Json,
    /// A type that only its own engine understands, carried in that engine's text form.
    Opaque,
    /// No declared type: each value has its own.
    Any,
    /// Signed hours, minutes and seconds, as `-838:59:59.5`.
    Duration {
        digits: u8,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub kind: Kind,
    /// The type as its engine spells it.
    pub native_type: String,
}

const COMPUTED: &str = "computed";

impl Column {
    /// One that no engine has given a type.
    pub fn computed(name: String, kind: Kind, note: &str) -> Self {
        Self { name, kind, native_type: format!("({COMPUTED}{note})") }
    }

    pub fn is_computed(&self) -> bool {
        self.native_type.strip_prefix('(').is_some_and(|rest| rest.starts_with(COMPUTED))
    }
}

/// What is needed to read a table's rows. Every batch carries one for each table in it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Table {
    pub name: TableName,
    /// The engine whose types `columns` name.
    pub engine: String,
    pub columns: Vec<Column>,
    /// Indexes into `columns`, ascending. Empty when rows are told apart only by all of their values.
    pub key: Vec<usize>,
    /// The foreign keys by which the source changes this table's rows without logging it. Batches leave them out.
    #[serde(default)]
    pub cascades: Vec<Cascade>,
    /// Set if a mapping has made it of the source's table. Batches leave it out.
    #[serde(default)]
    pub lineage: Option<Lineage>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    pub source: TableName,
    /// A digest of the rules, if they do more than rename the table.
    pub shaping: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cascade {
    pub parent: TableName,
    /// Each of the child's columns, and the parent's that it refers to.
    pub columns: Vec<(String, String)>,
    /// The child's columns whose text may equal the parent's though spelt otherwise, and whether in any letter case.
    pub loose: Vec<(String, bool)>,
    pub on_delete: Option<Reaction>,
    pub on_update: Option<Reaction>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reaction {
    Follow,
    SetNull,
}

impl Table {
    /// A description for a record that names a table but holds none of its rows.
    pub fn named(name: TableName) -> Self {
        Self { name, engine: String::new(), columns: Vec::new(), key: Vec::new(), cascades: Vec::new(), lineage: None }
    }

    pub fn source_name(&self) -> &TableName {
        self.lineage.as_ref().map_or(&self.name, |lineage| &lineage.source)
    }

    /// Whether its rows are other than the source's.
    pub fn is_shaped(&self) -> bool {
        self.lineage.as_ref().is_some_and(|lineage| lineage.shaping.is_some())
    }

    /// The column of this name, or else of this name in another letter case.
    pub fn column(&self, name: &str) -> Option<usize> {
        let named = |is_it: &dyn Fn(&str) -> bool| self.columns.iter().position(|column| is_it(&column.name));
        named(&|own| own == name).or_else(|| named(&|own| own.eq_ignore_ascii_case(name)))
    }

    /// Says how rows described as `newer` differ from those that `self` describes, if they do.
    ///
    /// A log that holds whole old rows names no key, so an empty key in `newer` is no difference.
    pub fn difference(&self, newer: &Table) -> Option<String> {
        let find = |table: &Table, name: &str| table.columns.iter().position(|column| column.name == name);
        for column in &self.columns {
            let Some(now) = find(newer, &column.name).map(|index| &newer.columns[index]) else {
                return Some(format!("column {} was dropped or renamed", column.name));
            };
            if now != column {
                return Some(format!("column {} changed from {} to {}", now.name, column.native_type, now.native_type));
            }
        }
        if let Some(added) = newer.columns.iter().find(|column| find(self, &column.name).is_none()) {
            return Some(format!("column {} was added", added.name));
        }
        if self.columns != newer.columns {
            return Some("the order of its columns changed".into());
        }
        (!newer.key.is_empty() && newer.key != self.key).then(|| "its key changed".into())
    }

    /// [`Self::difference`], without its cost when there is none: this runs for every batch.
    pub fn reads(&self, described: &Table) -> bool {
        self.columns == described.columns && (described.key.is_empty() || described.key == self.key)
    }
}

/// All that is needed to create a table on a target.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Definition {
    pub table: Table,
    pub not_null: Vec<usize>,
    /// In declared order, which `table.key` does not keep.
    pub primary_key: Vec<usize>,
    /// Those on plain columns, which any engine can build.
    pub indexes: Vec<Index>,
    /// Generated columns whose values the source's log does not carry.
    pub unlogged_columns: Vec<String>,
    /// One for each of the table's columns.
    pub traits: Vec<Traits>,
    /// For a target of the same engine.
    pub recipe: Recipe,
    pub estimated_rows: u64,
}

/// What a column has beyond its type.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traits {
    /// Names the rule by which different texts are equal here, if there is one.
    pub equality: Option<String>,
    /// Its default, if any engine can have it.
    pub preset: Option<Preset>,
    /// The database numbers new rows here.
    pub is_counter: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Preset {
    /// As a text cell of the column would have it.
    Value(String),
    Now,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub name: String,
    pub unique: bool,
    pub columns: Vec<usize>,
}

/// The statements that create a table, in one engine's dialect.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recipe {
    /// Objects that tables share, in the order in which they depend on each other.
    pub needs: Vec<Need>,
    pub before_rows: Vec<String>,
    /// Indexes, which are built faster over rows that are already there.
    pub after_rows: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Need {
    /// A query that says whether the object is there.
    pub exists: String,
    pub create: String,
}
