//! A table as the binlog describes it at the time of a change, and the row images that follow that.

use super::Flavour;
use super::catalog::{self, Relation};
use super::error::{MyError, MyResult};
use super::fields::{Fields, has_bit, lossy};
use super::json::Json;
use super::shape::{Form, GEOMETRIES, Shape};
use super::values::{Values, put};
use std::io::Write;
use trailgate_protocol::fault::{Fault, Recovery};
use trailgate_protocol::row::{Cell, put_row};
use trailgate_protocol::schema::{Preset, Table, TableName};

struct Logged {
    shape: Shape,
    width: usize,
    /// The server's own, for a unique index on long values.
    is_hidden: bool,
    /// The cell that an insert which leaves it out gives it, if that is known.
    default: Option<Vec<u8>>,
}

pub(super) struct TableMap {
    pub table: Table,
    columns: Vec<Logged>,
}

/// What `binlog_row_metadata = FULL` adds, by its number.
struct Metadata<'a>([Fields<'a>; 12]);

/// The collations of a run of columns: each in turn, or a usual one and the exceptions.
struct Collations {
    each: Vec<u64>,
    usual: Vec<u64>,
    next: usize,
}

impl Collations {
    fn new(usual: Fields<'_>, each: Fields<'_>) -> MyResult<Self> {
        Ok(Self { each: each.all(Fields::packed)?, usual: usual.all(Fields::packed)?, next: 0 })
    }

    fn next(&mut self) -> MyResult<u64> {
        let nth = self.next;
        self.next += 1;
        let exception = self
            .usual
            .get(1..)
            .unwrap_or_default()
            .chunks_exact(2)
            .find(|pair| pair[0] == nth as u64)
            .map(|pair| &pair[1]);
        self.each
            .get(nth)
            .or(exception)
            .or(self.usual.first())
            .copied()
            .ok_or_else(|| MyError::unreadable("a column with no character set"))
    }
}

/// Reads the start of a table map: its database and its table.
pub(super) fn names<'a>(body: &mut Fields<'a>) -> MyResult<[&'a [u8]; 2]> {
    let mut name = || body.sized(1).and_then(|name| body.byte().map(|_| name));
    Ok([name()?, name()?])
}

impl<'a> Metadata<'a> {
    fn new(mut rest: Fields<'a>) -> MyResult<Self> {
        let mut metadata = Self(Default::default());
        while !rest.0.is_empty() {
            let (number, field) = (rest.byte()?, rest.string()?);
            metadata.0.iter_mut().skip(number.into()).take(1).for_each(|known| *known = Fields(field));
        }
        Ok(metadata)
    }

    fn shapes(
        &mut self,
        types: &[u8],
        mut details: Fields<'_>,
        flavour: Flavour,
        values: &mut Values,
    ) -> MyResult<Vec<(Shape, usize)>> {
        let [_, signs, usual, each, _, set_labels, enum_labels, geometries, _, _, usual_label, each_label] =
            &mut self.0;
        let (mut texts, mut labelled) = (Collations::new(*usual, *each)?, Collations::new(*usual_label, *each_label)?);
        let (mut numbers, mut shapes) = (0, Vec::new());
        for &code in types {
            let unsigned = signs.0.get(numbers / 8).is_some_and(|byte| byte << (numbers % 8) >= 0x80);
            numbers += usize::from(matches!(code, 1..=5 | 8 | 9 | 13 | 246));
            let integer = |bits: u8| Form::Integer { bits, unsigned };
            let (mut width, mut charset) = (0, String::new());
            let mut string = |bytes: u32, [binary, text]: [fn(u32) -> Form; 2]| {
                let (name, most) = values.charsets.of_collation(texts.next()?)?;
                charset = name;
                Ok::<_, MyError>((
                    if charset == "binary" { binary(bytes) } else { text(bytes / most) },
                    if bytes > 255 { 2 } else { 1 },
                ))
            };
            let form;
            match code {
                1 => form = integer(8),
                2 => form = integer(16),
                9 => form = integer(24),
                3 => form = integer(32),
                8 => form = integer(64),
                4 => form = details.byte().map(|_| Form::Float)?,
                5 => form = details.byte().map(|_| Form::Double)?,
                13 => form = Form::Year,
                10 | 14 => form = Form::Date,
                16 => form = Form::Bit(details.byte()?.saturating_add(details.byte()?.saturating_mul(8))),
                17 => form = Form::Timestamp(details.byte()?),
                18 => form = Form::Datetime(details.byte()?),
                19 => form = Form::Time(details.byte()?),
                246 => form = Form::Decimal(details.byte()?, details.byte()?),
                245 => (form, width) = (Form::Json, details.byte()?),
                15 => (form, width) = string(details.little(2)? as u32, [Form::Varbinary, Form::Varchar])?,
                252 => {
                    (width, charset) = (details.byte()?, values.charsets.of_collation(texts.next()?)?.0);
                    form = if charset == "binary" { Form::Blob(width) } else { Form::Text(width) };
                }
                255 => {
                    if flavour == Flavour::Mariadb {
                        texts.next()?;
                    }
                    (form, width) = (
                        Form::Geometry(GEOMETRIES.get(geometries.packed()? as usize).unwrap_or(&GEOMETRIES[0])),
                        details.byte()?,
                    );
                }
                254 => match (details.byte()?, details.byte()?) {
                    (real @ (247 | 248), bytes) => {
                        (width, charset) = (bytes, values.charsets.of_collation(labelled.next()?)?.0);
                        let list = if real == 247 { &mut *enum_labels } else { &mut *set_labels };
                        let labels = (0..list.packed()?)
                            .map(|_| values.charsets.text(&charset, list.string()?))
                            .collect::<MyResult<_>>()?;
                        form = if real == 247 { Form::Enum(labels) } else { Form::Set(labels) };
                    }
                    // The length's two highest bits are kept, inverted, in the type's byte.
                    (real, low) => {
                        (form, width) =
                            string(u32::from(!real & 0x30) << 4 | u32::from(low), [Form::Binary, Form::Char])?
                    }
                },
                _ => return Err(MyError::unreadable(format!("a column of the type number {code}"))),
            }
            shapes.push((Shape::new(form, &charset), width.into()));
        }
        Ok(shapes)
    }
}

impl TableMap {
    /// `body` follows the names.
    pub fn parse(name: TableName, mut body: Fields<'_>, values: &mut Values) -> MyResult<Self> {
        let (types, details) = (body.string()?, Fields(body.string()?));
        body.take(types.len().div_ceil(8))?;
        let (mut metadata, connection) = (Metadata::new(body)?, values.charsets.connection()?);
        let (flavour, now) = (connection.flavour, catalog::find(connection, &name.name)?);
        let names = metadata.0[4].all(|names| names.string().map(lossy))?;
        if names.len() != types.len() {
            return Err(Fault::new(Recovery::Resync, "a change was logged without its columns' names")
                .remedy("run SET GLOBAL binlog_row_metadata = FULL, and keep it so in the option file")
                .into());
        }
        let prefixed = metadata.0[9].all(|pairs| pairs.packed().and_then(|column| pairs.packed().map(|_| column)))?;
        let key = [metadata.0[8].all(Fields::packed)?, prefixed].concat();
        let mut map =
            Self { table: Table { engine: flavour.engine().into(), ..Table::named(name) }, columns: Vec::new() };
        for (index, ((mut shape, width), name)) in
            (0..).zip(metadata.shapes(types, details, flavour, values)?.into_iter().zip(names))
        {
            let listed = now.iter().flat_map(|now: &Relation| &now.columns).find(|column| column.name == name);
            if let Some(listed) = listed.filter(|listed| listed.shape.is_logged_as(&shape.form)) {
                shape = listed.shape.clone();
            }
            let is_hidden = listed.is_none() && (name.starts_with("DB_ROW_HASH_") || name.starts_with("!hidden!"));
            let constant = listed.filter(|listed| !listed.is_generated).and_then(|listed| match &listed.preset {
                Some(Preset::Value(text)) => Some(Some(text.as_bytes())),
                _ => (!listed.has_default && !listed.not_null).then_some(None),
            });
            let mut cell = Vec::new();
            let default =
                constant.and_then(|value| values.selected(&shape.form, "", value, &mut cell).ok()).map(|()| cell);
            if !is_hidden {
                map.table.key.extend(key.contains(&index).then_some(map.table.columns.len()));
                map.table.columns.push(shape.column(&name));
            }
            map.columns.push(Logged { shape, width, is_hidden, default });
        }
        Ok(map)
    }

    pub fn width(&self) -> usize {
        self.columns.len()
    }

    /// Puts the next row of `fields`, which has the columns that `image.present` says.
    #[inline]
    pub fn read<'e>(
        &self,
        image: &mut Image<'e>,
        fields: &mut Fields<'e>,
        values: &mut Values,
        out: &mut Vec<u8>,
    ) -> MyResult<()> {
        let is_json = |column: &&Logged| column.shape.form == Form::Json;
        let mut partial: &[u8] = &[];
        if image.role == Role::PartlyNew && fields.packed()? & 1 == 1 {
            partial = fields.take(self.columns.iter().filter(is_json).count().div_ceil(8))?;
        }
        let nulls =
            fields.take((0..self.columns.len()).filter(|&index| has_bit(image.present, index)).count().div_ceil(8))?;
        let (mut logged, mut documents, mut shown) = (0, 0, self.table.columns.iter());
        put_row(out, |out| {
            for (index, column) in self.columns.iter().enumerate() {
                let (start, is_present, name) =
                    (out.len(), has_bit(image.present, index), if column.is_hidden { None } else { shown.next() });
                let is_null = is_present && has_bit(nulls, logged);
                let outcome = match &column.default {
                    _ if is_null => put(Cell::Null, out),
                    _ if is_present && is_json(&column) => fields
                        .sized(column.width)
                        .and_then(|bytes| image.document(index, bytes, has_bit(partial, documents), out)),
                    _ if is_present => values.logged(&column.shape, column.width, fields, out),
                    _ if image.role != Role::Inserted || column.is_hidden => put(Cell::Absent, out),
                    Some(default) => Ok(out.write_all(default)?),
                    None => Err(left_out("an insert left a column to a default that is not a constant")),
                };
                outcome.map_err(|error| {
                    name.iter().fold(Fault::from(error), |fault, column| fault.column(&column.name))
                })?;
                if column.is_hidden {
                    out.truncate(start);
                }
                (logged, documents) = (logged + usize::from(is_present), documents + usize::from(is_json(&column)));
            }
            Ok(())
        })
    }
}

fn left_out(cause: &str) -> MyError {
    Fault::new(Recovery::Resync, "the binlog lacks a value")
        .cause(cause)
        .remedy("have the application's sessions keep binlog_row_image = FULL")
        .into()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Inserted,
    Old,
    New,
    /// Its JSON documents may be given as steps from the old ones.
    PartlyNew,
}

pub(super) struct Image<'e> {
    pub role: Role,
    pub present: &'e [u8],
    /// The old image's JSON documents, by column.
    pub documents: Vec<(usize, &'e [u8])>,
}

impl<'e> Image<'e> {
    fn document(&mut self, column: usize, bytes: &'e [u8], is_partial: bool, out: &mut Vec<u8>) -> MyResult<()> {
        let document = if is_partial {
            let old = self.documents.iter().find(|(at, _)| *at == column);
            let mut document = Json::parse(
                old.ok_or_else(|| left_out("a JSON document was logged as steps from an old one, which was left out"))?
                    .1,
            )?;
            document.update(Fields(bytes)).map(|()| document)?
        } else {
            Json::parse(bytes)?
        };
        self.documents.extend((self.role == Role::Old).then_some((column, bytes)));
        let mut text = Vec::new();
        document.print(&mut text);
        put(Cell::Text(&text), out)
    }
}
