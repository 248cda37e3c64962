//! Creates a table from a definition, where the source's own statement will not do.

use super::shape::{Form, Shape};
use super::{Flavour, catalog, literal};
use crate::TargetScope;
use crate::planning::{Planned, check_distinct_names, is_copied, plan};
use crate::sql::{flat_name, join, quote};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::schema::{Definition, Kind, Need, Preset, Recipe, TableName};

const MAX_NAME_CHARS: usize = 64;
/// InnoDB's 3072 bytes to an index entry, at four to a character.
const INDEXED_CHARS: u32 = 768;
/// What any other column of an index is taken to need.
const FIXED_CHARS: u32 = 36;
/// The row's 65,535 bytes, less some for the other columns.
const ROW_CHARS: u32 = 14_000;

pub(super) fn name_for(table: &TableName) -> String {
    flat_name(table, &table.name)
}

fn is_wide(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::Text { max_chars: None | Some(FIXED_CHARS..) }
            | Kind::Bytes
            | Kind::Json
            | Kind::Opaque
            | Kind::Any
            | Kind::Decimal { limit: None }
    )
}

/// The characters that each wide column of an index may have.
fn room(definition: &Definition, index: &[usize]) -> u32 {
    let kinds = || index.iter().map(|&column| definition.table.columns[column].kind);
    let chars = |kind: Kind| match kind {
        Kind::Text { max_chars: Some(length) } => length,
        Kind::Integer { .. } => 2,
        _ => FIXED_CHARS,
    };
    let fixed: u32 = kinds().filter(|kind| !is_wide(*kind)).map(chars).sum();
    INDEXED_CHARS.saturating_sub(fixed) / kinds().filter(|kind| is_wide(*kind)).count().max(1) as u32
}

/// The closest type that loses nothing. `indexed` is the room that it has in a unique index.
fn form_for(kind: Kind, flavour: Flavour, indexed: Option<u32>, row_left: &mut u32) -> Form {
    match kind {
        Kind::Boolean => Form::Integer { bits: 8, unsigned: false },
        Kind::Integer { bits, unsigned } => Form::Integer { bits: bits.next_power_of_two().max(8), unsigned },
        Kind::Float { bits: ..=32 } => Form::Float,
        Kind::Float { .. } => Form::Double,
        Kind::Decimal { limit: Some((precision @ ..=65, scale @ 0..=30)) } => {
            Form::Decimal(precision.max(scale as u16) as u8, scale as u8)
        }
        Kind::Date => Form::Date,
        Kind::Time { digits } | Kind::Duration { digits } => Form::Time(digits),
        // TIMESTAMP ends in 2038.
        Kind::Timestamp { digits } | Kind::Instant { digits } => Form::Datetime(digits),
        Kind::Uuid => Form::Char(36),
        Kind::Bytes => indexed.map_or(Form::Blob(4), |room| Form::Varbinary(4 * room)),
        Kind::Text { max_chars: Some(length) } if indexed.is_some() => {
            Form::Varchar(indexed.map_or(length, |room| room.min(length)))
        }
        Kind::Text { max_chars: Some(length) } if length <= *row_left / 2 => {
            *row_left -= length;
            Form::Varchar(length)
        }
        // MySQL's own JSON would reorder keys and drop repeated ones.
        Kind::Json if flavour == Flavour::Mariadb && indexed.is_none() => Form::JsonText,
        _ => indexed.map_or(Form::Text(4), Form::Varchar),
    }
}

pub(super) fn columns<'d>(
    definition: &'d Definition,
    flavour: Flavour,
    scope: &TargetScope,
) -> Result<Vec<Planned<'d>>, Fault> {
    let (table, mut row_left) = (&definition.table, ROW_CHARS);
    let unique = || {
        definition
            .indexes
            .iter()
            .filter(|index| index.unique)
            .map(|index| &index.columns)
            .chain([&definition.primary_key])
    };
    check_distinct_names(definition)?;
    // Even between two servers of one kind, a character set's usual collation may not be the source's.
    plan(definition, "", scope, |column| {
        let source = &table.columns[column];
        let indexed = unique().filter(|index| index.contains(&column)).map(|index| room(definition, index)).min();
        let kin = Shape::parse(&source.native_type, "", Flavour::Mariadb).filter(|_| Flavour::is_kin(&table.engine));
        let form = match kin.map(|shape| shape.form) {
            Some(Form::JsonText) if table.engine == flavour.engine() => Form::JsonText,
            Some(Form::Text(size)) if indexed.is_none() => {
                Form::Text(if source.native_type.contains("utf8") { size } else { 4.min(size + 1) })
            }
            Some(Form::Blob(size)) if indexed.is_none() => Form::Blob(size),
            None
            | Some(
                Form::JsonText
                | Form::Uuid
                | Form::Inet4
                | Form::Inet6
                | Form::Varchar(_)
                | Form::Text(_)
                | Form::Blob(_),
            ) => form_for(source.kind, flavour, indexed, &mut row_left),
            Some(form) => form,
        };
        if source.kind == Kind::Boolean && form != Form::Bit(1) {
            "tinyint(1)".into()
        } else {
            Shape { form, charset: String::new() }.declared()
        }
    })
}

fn statement(definition: &Definition, flavour: Flavour, scope: &TargetScope) -> Result<String, Fault> {
    let (table, name, planned) =
        (&definition.table, name_for(&definition.table.name), columns(definition, flavour, scope)?);
    let is_unfit = |name: &&String| {
        name.chars().count() > MAX_NAME_CHARS || name.ends_with(' ') || name.chars().any(|c| c > '\u{ffff}')
    };
    if let Some(unfit) = table.columns.iter().map(|column| &column.name).chain([&name]).find(is_unfit) {
        return Err(Fault::definite("a name is too long for the target, or not one that it takes")
            .table(&table.name)
            .cause(format!(
                "{unfit} has more than {MAX_NAME_CHARS} characters, ends in a space, or has one beyond U+FFFF"
            ))
            .remedy("rename it on the source, or leave the table out with `except`"));
    }
    let form = |column: usize| Shape::parse(&planned[column].native_type, "", flavour).map(|shape| shape.form);
    let leading = definition
        .indexes
        .iter()
        .map(|index| &index.columns)
        .chain([&definition.primary_key])
        .filter_map(|index| index.first());
    let counter = leading.copied().rfind(|&column| planned[column].is_counter && planned[column].not_null);
    let mut clauses: Vec<String> = Vec::new();
    for (index, Planned { source, native_type, not_null, preset, .. }) in planned.iter().enumerate() {
        let default = match (preset, form(index)) {
            _ if counter == Some(index) => " AUTO_INCREMENT".into(),
            (Some(Preset::Now), Some(Form::Datetime(digits) | Form::Timestamp(digits))) => {
                format!(" DEFAULT CURRENT_TIMESTAMP({digits})")
            }
            (Some(Preset::Value(text)), Some(Form::Text(_) | Form::Json | Form::JsonText)) => {
                {
                    // MySQL reads such a default again in each session's mode, which may not take a backslash for an escape.
                    match text.contains(['\'', '\\', '\n', '\r']) {
                        true => format!(" DEFAULT (CONVERT(x'{}' USING utf8mb4))", hex::encode(text)),
                        false => format!(" DEFAULT ('{text}')"),
                    }
                }
            }
            (Some(Preset::Value(number)), Some(Form::Bit(_))) if number.parse::<u64>().is_ok() => {
                format!(" DEFAULT {number}")
            }
            (Some(Preset::Value(text)), Some(Form::Datetime(_))) => {
                format!(" DEFAULT {}", literal::text(text.split(['+', 'Z']).next().unwrap_or(text)))
            }
            (Some(Preset::Value(text)), _) => format!(" DEFAULT {}", literal::text(text)),
            _ => String::new(),
        };
        clauses.push(format!(
            "{} {native_type} {}NULL{default}",
            quote(&source.name),
            if *not_null { "NOT " } else { "" }
        ));
    }
    let list = |index: &[usize]| {
        let room = room(definition, index);
        join(index, ", ", |&column| match (quote(&table.columns[column].name), form(column)) {
            (name, Some(Form::Text(_) | Form::Blob(_) | Form::JsonText)) => format!("{name}({})", room.min(63)),
            (name, Some(Form::Varchar(length))) if length > room.max(FIXED_CHARS) => format!("{name}({room})"),
            (name, _) => name,
        })
    };
    clauses.extend(
        (!definition.primary_key.is_empty()).then(|| format!("PRIMARY KEY ({})", list(&definition.primary_key))),
    );
    for index in &definition.indexes {
        let label =
            if (1..=MAX_NAME_CHARS).contains(&index.name.len()) { quote(&index.name) + " " } else { String::new() };
        clauses.push(format!("{}KEY {label}({})", if index.unique { "UNIQUE " } else { "" }, list(&index.columns)));
    }
    Ok(format!(
        "CREATE TABLE {} ({}) ENGINE = InnoDB COLLATE = {}",
        quote(&name),
        clauses.join(", "),
        flavour.exact_collation()
    ))
}

/// Creating a table commits, so it is done ahead of the load's transaction.
pub(super) fn recipe(definition: &Definition, flavour: Flavour, scope: &TargetScope) -> Result<Recipe, Fault> {
    let create = match is_copied(definition, flavour.engine(), scope) {
        true => definition.recipe.before_rows.concat(),
        false => statement(definition, flavour, scope)?,
    };
    Ok(Recipe {
        needs: vec![Need { exists: catalog::exists(&name_for(&definition.table.name)), create }],
        ..Recipe::default()
    })
}
