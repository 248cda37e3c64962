//! A column's type. The catalogue and the binlog each describe it in their own way, and both come to this.

use super::Flavour;
use crate::sql::join;
use trailgate_protocol::schema::{Column, Kind};

const INTEGERS: [(&str, u8); 5] = [("tinyint", 8), ("smallint", 16), ("mediumint", 24), ("int", 32), ("bigint", 64)];
/// By the bytes that a value's length takes, from one.
const SIZES: [&str; 4] = ["tiny", "", "medium", "long"];
/// In the binlog's order.
pub(super) const GEOMETRIES: [&str; 8] = [
    "geometry",
    "point",
    "linestring",
    "polygon",
    "multipoint",
    "multilinestring",
    "multipolygon",
    "geometrycollection",
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Form {
    Integer {
        bits: u8,
        unsigned: bool,
    },
    Year,
    Bit(u8),
    Float,
    Double,
    Decimal(u8, u8),
    Date,
    Time(u8),
    Datetime(u8),
    Timestamp(u8),
    Char(u32),
    Varchar(u32),
    Text(u8),
    Binary(u32),
    Varbinary(u32),
    Blob(u8),
    Enum(Vec<String>),
    Set(Vec<String>),
    Geometry(&'static str),
    /// MySQL's, which is stored parsed.
    Json,
    /// MariaDB's, which is text with a check on it.
    JsonText,
    Uuid,
    Inet4,
    Inet6,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Shape {
    pub form: Form,
    /// Empty for a type that holds no characters.
    pub charset: String,
}

/// The catalogue shows a character beyond the first plane as a question mark.
pub(super) fn as_listed(label: &str) -> String {
    label.chars().map(|c| if c > '\u{ffff}' { '?' } else { c }).collect()
}

/// The D of a `FLOAT(M,D)` or a `DOUBLE(M,D)`, which the binlog does not have.
pub(super) fn float_decimals(declared: &str) -> Option<usize> {
    let (name, rest) = declared.split_once('(')?;
    let is_float = ["float", "double"].iter().any(|float| name.trim().eq_ignore_ascii_case(float));
    rest.split([',', ')']).nth(1).filter(|_| is_float)?.trim().parse().ok()
}

fn labels(list: &str) -> Vec<String> {
    let (mut labels, mut chars) = (Vec::new(), list.chars().peekable());
    while chars.any(|c| c == '\'') {
        let mut label = String::new();
        while let Some(c) = chars.next() {
            label.push(match c {
                '\'' if chars.next_if_eq(&'\'').is_none() => break,
                '\\' => chars.next().map_or(c, super::literal::unescape),
                _ => c,
            });
        }
        labels.push(label);
    }
    labels
}

impl Shape {
    /// Reads a type as SQL declares it. `None` for one that is not supported.
    pub fn parse(declared: &str, charset: &str, flavour: Flavour) -> Option<Self> {
        let (name, rest) = declared.split_at(declared.find(['(', ' ']).unwrap_or(declared.len()));
        let (inside, after) =
            rest.trim_start().strip_prefix('(').and_then(|rest| rest.rsplit_once(')')).unwrap_or(("", rest));
        let number = |nth: usize, usual: u32| {
            inside.split(',').nth(nth).and_then(|text| text.trim().parse().ok()).unwrap_or(usual)
        };
        let small = |nth: usize, usual: u32| u8::try_from(number(nth, usual)).ok();
        let (name, after) = (name.to_lowercase(), after.to_lowercase());
        let size =
            |kind: &str| SIZES.iter().position(|size| name.strip_suffix(kind) == Some(size)).map(|at| at as u8 + 1);
        let integer = |name: &str| {
            let found = INTEGERS.iter().find(|(known, _)| *known == name);
            found.map(|&(_, bits)| Form::Integer { bits, unsigned: after.contains("unsigned") })
        };
        let form = match name.as_str() {
            // MariaDB marks its compressed columns and its oldest times so.
            _ if after.contains("/*") => return None,
            "integer" => integer("int")?,
            "bool" | "boolean" => integer("tinyint")?,
            "year" => Form::Year,
            "bit" => Form::Bit(small(0, 1)?),
            "float" => Form::Float,
            "double" | "real" => Form::Double,
            "decimal" | "numeric" => Form::Decimal(small(0, 10)?, small(1, 0)?),
            "date" => Form::Date,
            "time" => Form::Time(small(0, 0)?),
            "datetime" => Form::Datetime(small(0, 0)?),
            "timestamp" => Form::Timestamp(small(0, 0)?),
            "char" => Form::Char(number(0, 1)),
            "varchar" => Form::Varchar(number(0, 1)),
            "binary" => Form::Binary(number(0, 1)),
            "varbinary" => Form::Varbinary(number(0, 1)),
            "enum" => Form::Enum(labels(inside)),
            "set" => Form::Set(labels(inside)),
            "json" if flavour == Flavour::Mysql => Form::Json,
            "json" => Form::JsonText,
            "uuid" => Form::Uuid,
            "inet4" => Form::Inet4,
            "inet6" => Form::Inet6,
            "geomcollection" => Form::Geometry(GEOMETRIES[7]),
            _ => (integer(&name).or(size("text").map(Form::Text)).or(size("blob").map(Form::Blob)))
                .or(GEOMETRIES.into_iter().find(|known| *known == name).map(Form::Geometry))?,
        };
        Some(Self::new(form, charset))
    }

    pub fn new(form: Form, charset: &str) -> Self {
        let has_characters =
            matches!(form, Form::Char(_) | Form::Varchar(_) | Form::Text(_) | Form::Enum(_) | Form::Set(_));
        let charset = match charset {
            _ if !has_characters => "",
            "utf8" => "utf8mb3",
            "" => "binary",
            _ => charset,
        };
        Self { form, charset: charset.into() }
    }

    pub fn declared(&self) -> String {
        let size = |bytes: &u8| SIZES.get(usize::from(*bytes).wrapping_sub(1)).unwrap_or(&"long");
        let list = |labels: &[String]| join(labels, ",", |label| super::literal::text(&as_listed(label)));
        let name = match &self.form {
            Form::Integer { bits, unsigned } => {
                let name = INTEGERS.iter().find(|(_, known)| known == bits).map_or("bigint", |(name, _)| name);
                format!("{name}{}", if *unsigned { " unsigned" } else { "" })
            }
            Form::Year => "year".into(),
            Form::Bit(bits) => format!("bit({bits})"),
            Form::Float => "float".into(),
            Form::Double => "double".into(),
            Form::Decimal(precision, scale) => format!("decimal({precision},{scale})"),
            Form::Date => "date".into(),
            Form::Time(digits) => format!("time({digits})"),
            Form::Datetime(digits) => format!("datetime({digits})"),
            Form::Timestamp(digits) => format!("timestamp({digits})"),
            Form::Char(length) => format!("char({length})"),
            Form::Varchar(length) => format!("varchar({length})"),
            Form::Text(bytes) => format!("{}text", size(bytes)),
            Form::Binary(length) => format!("binary({length})"),
            Form::Varbinary(length) => format!("varbinary({length})"),
            Form::Blob(bytes) => format!("{}blob", size(bytes)),
            Form::Enum(labels) => format!("enum({})", list(labels)),
            Form::Set(labels) => format!("set({})", list(labels)),
            Form::Geometry(name) => (*name).into(),
            Form::Json | Form::JsonText => "json".into(),
            Form::Uuid => "uuid".into(),
            Form::Inet4 => "inet4".into(),
            Form::Inet6 => "inet6".into(),
        };
        if self.charset.is_empty() { name } else { format!("{name} CHARACTER SET {}", self.charset) }
    }

    pub fn kind(&self) -> Kind {
        match self.form {
            Form::Integer { bits, unsigned } => Kind::Integer { bits, unsigned },
            Form::Year => Kind::Integer { bits: 16, unsigned: false },
            Form::Bit(1) => Kind::Boolean,
            Form::Bit(bits) => Kind::Integer { bits, unsigned: true },
            Form::Float => Kind::Float { bits: 32 },
            Form::Double => Kind::Float { bits: 64 },
            Form::Decimal(precision, scale) => Kind::Decimal { limit: Some((precision.into(), scale.into())) },
            Form::Date => Kind::Date,
            Form::Time(digits) => Kind::Duration { digits },
            Form::Datetime(digits) => Kind::Timestamp { digits },
            Form::Timestamp(digits) => Kind::Instant { digits },
            Form::Char(length) | Form::Varchar(length) => Kind::Text { max_chars: Some(length) },
            Form::Inet4 | Form::Inet6 => Kind::Text { max_chars: Some(45) },
            Form::Text(_) | Form::Enum(_) | Form::Set(_) => Kind::Text { max_chars: None },
            Form::Binary(_) | Form::Varbinary(_) | Form::Blob(_) | Form::Geometry(_) => Kind::Bytes,
            Form::Json | Form::JsonText => Kind::Json,
            Form::Uuid => Kind::Uuid,
        }
    }

    pub fn column(&self, name: &str) -> Column {
        Column { name: name.into(), kind: self.kind(), native_type: self.declared() }
    }

    /// Whether MariaDB's binlog, which knows only how such a column is stored, would call it `logged`.
    pub fn is_logged_as(&self, logged: &Form) -> bool {
        matches!(
            (&self.form, logged),
            (Form::JsonText, Form::Text(4))
                | (Form::Uuid | Form::Inet6, Form::Binary(16))
                | (Form::Inet4, Form::Binary(4))
        )
    }
}
