//! The text of the statements that write to one target table.

use super::binary::Binary;
use super::catalog::Relation;
use super::qualified;
use super::types::TypeInfo;
use crate::KEPT_VALUE_BYTES;
use crate::binding::Binding;
use crate::sql::{join, quote};
use crate::versions::key_columns;
use std::borrow::Cow;
use std::sync::Arc;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::row::Cell;
use trailgate_protocol::schema::Kind;
use trailgate_protocol::value::{Misfit, Value, float_numeral};

#[derive(Debug, Clone)]
pub(super) struct Writing {
    pub type_info: Arc<TypeInfo>,
    /// An update may not set such a column, so it must already hold the value.
    pub is_always_identity: bool,
}

pub(super) struct BoundTable {
    pub binding: Binding<Writing>,
    pub relation: Relation,
    /// The columns that tell which row is meant.
    pub identifying: Vec<usize>,
    /// With no key: the columns of an index that narrows the search for a row.
    pub narrowing: Vec<usize>,
    /// The clause that picks the route's rows, where others have rows too.
    pub own_rows: String,
    /// For each column whose values can go in binary: their form, and the OID of an array of them.
    pub binary: Vec<Option<(Binary, u32)>>,
}

/// Which of an update's two images a parameter is taken from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Image {
    Old,
    New,
}

/// A statement's parameters: the image and the column of each.
pub(super) type Inputs = Vec<(Image, usize)>;

/// Hands out the expressions by which a statement reads its inputs: parameters for one row, or the
/// columns of unnested arrays for a set.
pub(super) struct Builder<'t> {
    table: &'t BoundTable,
    is_set: bool,
    inputs: Inputs,
}

/// A cell as the server reads it: raw for `bytea`, and text for all else. `None` is NULL.
#[inline(always)]
pub(super) fn encode<'c>(
    binding: &Binding<Writing>,
    column: usize,
    cell: Cell<'c>,
) -> Result<Option<Cow<'c, [u8]>>, Fault> {
    match cell {
        Cell::Null => Ok(None),
        Cell::Absent => Err(binding.absent(column)),
        Cell::Text(bytes) | Cell::Bytes(bytes) if binding.same_type[column] => Ok(Some(bytes.into())),
        _ => convert(binding, column, cell),
    }
}

fn convert<'c>(binding: &Binding<Writing>, column: usize, cell: Cell<'c>) -> Result<Option<Cow<'c, [u8]>>, Fault> {
    let kind = binding.columns[column].column.kind;
    binding.fit(column, cell, |value: Value<'c>| {
        Ok(Some(match value.fit(kind)? {
            Value::Null => return Ok(None),
            Value::Integer(value) => itoa::Buffer::new().format(value).as_bytes().to_vec().into(),
            Value::Float(value) => float_numeral(value).into_bytes().into(),
            Value::Decimal(text) => text.into_owned().into_bytes().into(),
            Value::Text(text) if kind != Kind::Bytes && text.contains(&0) => {
                return Err(Misfit("holds a NUL character"));
            }
            Value::Text(text) => text,
            Value::Bytes(bytes) => bytes.into(),
        }))
    })
}

impl BoundTable {
    pub fn new(binding: Binding<Writing>, relation: Relation, own_rows: String) -> Self {
        let comparable = |name: &String| {
            let at = binding.columns.iter().position(|target| target.column.name == *name && !target.generated)?;
            (!matches!(binding.columns[at].column.kind, Kind::Opaque | Kind::Json)).then_some(at)
        };
        let indexes = relation
            .indexes
            .iter()
            .filter_map(|index| Some((index, index.columns.iter().map(comparable).collect::<Option<_>>()?)));
        let narrowing =
            indexes.min_by_key(|(index, _)| !index.is_unique).map(|(_, columns)| columns).unwrap_or_default();
        let binary = binding.columns.iter().map(|target| Binary::of(target.engine.type_info.base_oid)).collect();
        Self { identifying: binding.identifying(), narrowing, own_rows, binary, binding, relation }
    }

    pub fn is_keyless(&self) -> bool {
        self.binding.table.key.is_empty()
    }

    #[inline]
    pub fn is_bytes(&self, column: usize) -> bool {
        self.binding.columns[column].column.kind == Kind::Bytes
    }

    #[inline]
    pub fn encode<'c>(&self, column: usize, cell: Cell<'c>) -> Result<Option<Cow<'c, [u8]>>, Fault> {
        encode(&self.binding, column, cell)
    }

    /// The start of a query for the columns `wanted`.
    pub fn select_where(&self, wanted: &[usize], by: &[usize]) -> String {
        let [wanted, by] = [wanted, by].map(|columns| join(columns, ", ", |&column| self.name(column)));
        format!("SELECT {wanted} FROM {} WHERE ({by})", self.relation.only())
    }

    fn name(&self, column: usize) -> String {
        quote(&self.binding.columns[column].column.name)
    }

    /// The table and the columns that an insert fills.
    fn insertion(&self) -> String {
        let columns = join(self.binding.written(), ", ", |column| self.name(column));
        format!("{} ({columns})", qualified(&self.relation.schema, &self.relation.name))
    }

    pub fn copy(&self, is_binary: bool) -> String {
        format!("COPY {} FROM STDIN{}", self.insertion(), if is_binary { " (FORMAT binary)" } else { "" })
    }

    pub fn builder(&self, is_set: bool) -> Builder<'_> {
        Builder { table: self, is_set, inputs: Vec::new() }
    }
}

impl Builder<'_> {
    fn type_of(&self, column: usize) -> &TypeInfo {
        &self.table.binding.columns[column].engine.type_info
    }

    fn input(&mut self, image: Image, column: usize) -> String {
        let number = 1 + self.inputs.iter().position(|input| *input == (image, column)).unwrap_or_else(|| {
            self.inputs.push((image, column));
            self.inputs.len() - 1
        });
        format!("{}{number}::{}", if self.is_set { "u.c" } else { "$" }, self.type_of(column).base)
    }

    /// Unnested in the select list, the arrays are streamed instead of being stored first.
    fn arrays(&self) -> String {
        self.arrays_with("")
    }

    /// With each row's place among the `count`, as `nth`.
    fn numbered_arrays(&self, count: usize) -> String {
        self.arrays_with(&format!(", generate_series(1, {count}) AS nth"))
    }

    fn arrays_with(&self, more: &str) -> String {
        let columns = join(1..=self.inputs.len(), ", ", |number| format!("unnest(${number}) AS c{number}"));
        format!("(SELECT {columns}{more}) u")
    }

    fn equal(&mut self, image: Image, columns: &[usize]) -> String {
        join(columns, " AND ", |&column| self.holds(&format!("t.{}", self.table.name(column)), image, column))
    }

    /// Whether `stored`, which has the type of `column`, equals that input.
    fn holds(&mut self, stored: &str, image: Image, column: usize) -> String {
        let (input, info) = (self.input(image, column), self.type_of(column));
        let undomained = if info.is_domain { format!("::{}", info.base) } else { String::new() };
        format!("{stored}{undomained} {} {input}", info.equals)
    }

    /// A keyless row's text, on the target and from the inputs. Text tells apart what `=` may not, such
    /// as 1.0 and 1.00, and exists for types that have no `=`.
    fn whole_rows(&mut self, image: Image) -> (String, String) {
        self.as_text(image, &self.table.identifying)
    }

    fn as_text(&mut self, image: Image, columns: &[usize]) -> (String, String) {
        let table = self.table;
        let stored = join(columns, ", ", |&column| format!("t.{}", table.name(column)));
        let given =
            join(columns, ", ", |&column| format!("{}::{}", self.input(image, column), self.type_of(column).native));
        (format!("ROW({stored})::text"), format!("ROW({given})::text"))
    }

    fn finds_row(&mut self, image: Image, can_narrow: bool) -> String {
        let table = self.table;
        if !table.is_keyless() {
            return self.equal(image, &table.identifying);
        }
        let narrowed = if can_narrow { self.equal(image, &table.narrowing) + " AND " } else { String::new() };
        let (stored, given) = self.whole_rows(image);
        let from = table.relation.only();
        format!(
            "(t.tableoid, t.ctid) = (SELECT t.tableoid, t.ctid FROM {from} t WHERE {narrowed}{stored} = (SELECT {given}) LIMIT 1)"
        )
    }

    fn assignments(&mut self, columns: impl IntoIterator<Item = usize>) -> String {
        join(columns, ", ", |column| format!("{} = {}", self.table.name(column), self.input(Image::New, column)))
    }

    fn values(&mut self) -> String {
        let table = self.table;
        format!(
            "OVERRIDING SYSTEM VALUE VALUES ({})",
            join(table.binding.written(), ", ", |column| self.input(Image::New, column))
        )
    }

    pub fn insert(mut self) -> (String, Inputs) {
        (format!("INSERT INTO {} {}", self.table.insertion(), self.values()), self.inputs)
    }

    /// `subject` is the image that says which row is meant. With nothing to set, the row is only counted.
    pub fn update(mut self, changed: &[usize], subject: Image, can_narrow: bool) -> (String, Inputs) {
        let table = self.table;
        let (fixed, set): (Vec<usize>, Vec<usize>) =
            changed.iter().partition(|&&column| table.binding.columns[column].engine.is_always_identity);
        let (assignments, mut condition) = (self.assignments(set), self.finds_row(subject, can_narrow));
        if !fixed.is_empty() {
            condition = format!("{condition} AND {}", self.equal(Image::New, &fixed));
        }
        let (name, arrays) =
            (table.relation.only(), if self.is_set { format!(" FROM {}", self.arrays()) } else { String::new() });
        let sql = match assignments.is_empty() {
            true => format!("SELECT FROM {name} t WHERE {condition}"),
            false => format!("UPDATE {name} t SET {assignments}{arrays} WHERE {condition}"),
        };
        (sql, self.inputs)
    }

    pub fn delete(mut self, can_narrow: bool) -> (String, Inputs) {
        let name = self.table.relation.only();
        let sql = if !self.is_set {
            format!("DELETE FROM {name} t WHERE {}", self.finds_row(Image::Old, can_narrow))
        } else if !self.table.is_keyless() {
            let condition = self.finds_row(Image::Old, false);
            format!("DELETE FROM {name} t USING {} WHERE {condition}", self.arrays())
        } else {
            // One pass over the table, taking as many copies of each row as were deleted.
            let (stored, given) = self.whole_rows(Image::Old);
            format!(
                "DELETE FROM {name} t USING (\
                   SELECT t.tableoid AS part, t.ctid AS place, gone.copies, row_number() OVER (PARTITION BY gone.image) AS nth \
                   FROM {name} t JOIN (SELECT {given} AS image, count(*) AS copies FROM {} GROUP BY 1) gone ON {stored} = gone.image\
                 ) found WHERE found.nth <= found.copies AND t.tableoid = found.part AND t.ctid = found.place",
                self.arrays()
            )
        };
        (sql, self.inputs)
    }

    pub fn merge(mut self) -> (String, Inputs) {
        let table = self.table;
        let settable = |column: &usize| !table.binding.columns[*column].engine.is_always_identity;
        let (condition, assignments) =
            (self.finds_row(Image::New, false), self.assignments(table.binding.written().filter(settable)));
        let matched = if assignments.is_empty() { "DO NOTHING".into() } else { format!("UPDATE SET {assignments}") };
        let (columns, values) = (join(table.binding.written(), ", ", |column| table.name(column)), self.values());
        let sql = format!(
            "MERGE INTO {} t USING {} ON {condition} WHEN MATCHED THEN {matched} WHEN NOT MATCHED THEN INSERT ({columns}) {values}",
            table.relation.only(),
            self.arrays()
        );
        (sql, self.inputs)
    }
}

/// The statements by which a peer looks at a set of keys. `versions` is the table's version table.
impl Builder<'_> {
    pub fn lock_rows(mut self) -> (String, Inputs) {
        let (name, condition) = (self.table.relation.only(), self.finds_row(Image::New, false));
        let locked = format!("SELECT FROM {name} t, {} WHERE {condition} FOR NO KEY UPDATE OF t", self.arrays());
        (format!("SELECT FROM ({locked}) locked OFFSET {}", i64::MAX), self.inputs)
    }

    /// A key with no entry gets one with no version. The update changes nothing, but locks an entry that is there.
    pub fn lock_versions(mut self, versions: &str) -> (String, Inputs) {
        let key = self.table.binding.version_key();
        let (values, columns) = (join(&key, ", ", |&column| self.input(Image::New, column)), key_columns(key.len()));
        let sql = format!(
            "INSERT INTO {versions} (micros, writes, {columns}) SELECT DISTINCT 0, 0, {values} FROM {} \
             ON CONFLICT ({columns}) DO UPDATE SET writes = 0 WHERE false",
            self.arrays()
        );
        (sql, self.inputs)
    }

    pub fn look_up(mut self, versions: &str, delta: &[usize], count: usize) -> (String, Inputs) {
        let (table, key) = (self.table, self.table.binding.version_key());
        let (finds_row, exists) = (self.finds_row(Image::New, false), format!("t.{} IS NOT NULL", table.name(key[0])));
        let finds_version = join(key.iter().enumerate(), " AND ", |(nth, &column)| {
            self.holds(&format!("v.k{nth}"), Image::New, column)
        });
        let has_one_spelling =
            |column: &usize| matches!(table.binding.columns[*column].column.kind, Kind::Integer { .. } | Kind::Uuid);
        let (stored, given) = self.whole_rows(Image::New);
        let is_alike = if key.iter().all(has_one_spelling) { "true".into() } else { format!("{stored} = {given}") };
        let totals: String = delta.iter().map(|&column| format!(", t.{}", table.name(column))).collect();
        let sql = format!(
            "SELECT u.nth, CASE WHEN {exists} THEN {is_alike} END, \
             CASE WHEN v.micros > 0 THEN concat(v.rank, ' ', v.micros, ' ', v.origin, ' ', v.seen, ' ') END, \
             CASE WHEN {exists} THEN concat_ws(',', NULL{totals}) ELSE v.totals END, v.writes, v.ctid \
             FROM {} LEFT JOIN {} t ON {finds_row} LEFT JOIN {versions} v ON {finds_version}",
            self.numbered_arrays(count),
            table.relation.only()
        );
        (sql, self.inputs)
    }

    pub fn local_rows(mut self, ignored: &[usize], count: usize) -> (String, Inputs) {
        let (table, condition) = (self.table, self.finds_row(Image::New, false));
        let compared: Vec<usize> = table.binding.written().filter(|column| !ignored.contains(column)).collect();
        let (stored, given) = self.as_text(Image::New, if ignored.is_empty() { &table.identifying } else { &compared });
        let values = join(0..table.binding.columns.len(), ", ", |column| {
            format!(
                "CASE WHEN num_nulls(t.{0}) = 0 THEN left(format('%s', t.{0}), {1}) END",
                table.name(column),
                KEPT_VALUE_BYTES + 1
            )
        });
        let (arrays, name) = (self.numbered_arrays(count), table.relation.only());
        (format!("SELECT u.nth, {stored} = {given}, {values} FROM {arrays} JOIN {name} t ON {condition}"), self.inputs)
    }
}
