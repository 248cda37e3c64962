//! PostgreSQL's types, to and from the neutral kinds.

use super::connection::Connection;
use super::error::PgResult;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::{backend::Message, frontend};
use serde::Deserialize;
use std::collections::HashMap;
use std::sync::Arc;
use trailgate_protocol::schema::{Column, Kind};

#[derive(Debug, Deserialize)]
pub(super) struct TypeInfo {
    /// As a column declares it.
    pub native: String,
    /// Under any domains, and with no length or precision: an explicit cast to those would cut a value
    /// where an assignment refuses it.
    pub base: String,
    pub is_domain: bool,
    /// An extension's `=` is not on the pinned search path.
    pub equals: String,
    pub base_oid: u32,
    base_modifier: i32,
    is_textual: bool,
}

const DESCRIBE: &str = "
WITH RECURSIVE chain (oid, modifier, depth) AS (
    SELECT $1::oid, $2::int, 0
    UNION ALL
    SELECT t.typbasetype, t.typtypmod, depth + 1 FROM chain JOIN pg_type t USING (oid) WHERE t.typtype = 'd')
SELECT format_type($1::oid, $2::int) AS native, format_type(chain.oid, -1) AS base, depth > 0 AS is_domain,
       coalesce((SELECT format('OPERATOR(%s.=)', o.oprnamespace::regnamespace) FROM pg_operator o
                 WHERE o.oprname = '=' AND o.oprleft = t.oid AND o.oprright = t.oid AND o.oprnamespace = t.typnamespace),
                '=') AS equals,
       chain.oid::int8 AS base_oid, modifier AS base_modifier,
       coalesce(t.typtype = 'e' OR (t.typtype = 'b' AND t.typname = 'citext'), false) AS is_textual
FROM chain LEFT JOIN pg_type t USING (oid) ORDER BY depth DESC LIMIT 1";

impl TypeInfo {
    pub fn kind(&self) -> Kind {
        // Lengths and precisions are stored with the size of a value's header added.
        let limit = u32::try_from(self.base_modifier - 4).ok();
        let digits = u8::try_from(self.base_modifier).unwrap_or(6);
        match self.base_oid {
            16 => Kind::Boolean,
            17 => Kind::Bytes,
            20 => Kind::Integer { bits: 64, unsigned: false },
            21 => Kind::Integer { bits: 16, unsigned: false },
            23 => Kind::Integer { bits: 32, unsigned: false },
            25 | 1042 | 1043 => Kind::Text { max_chars: limit },
            114 | 3802 => Kind::Json,
            700 => Kind::Float { bits: 32 },
            701 => Kind::Float { bits: 64 },
            1082 => Kind::Date,
            1083 => Kind::Time { digits },
            1114 => Kind::Timestamp { digits },
            1184 => Kind::Instant { digits },
            // The scale is 11 bits, with a sign.
            1700 => {
                Kind::Decimal { limit: limit.map(|both| ((both >> 16) as u16, ((both & 0x7ff) ^ 1024) as i16 - 1024)) }
            }
            2950 => Kind::Uuid,
            _ if self.is_textual => Kind::Text { max_chars: None },
            _ => Kind::Opaque,
        }
    }

    pub fn column(&self, name: &str) -> Column {
        Column { name: name.into(), kind: self.kind(), native_type: self.native.clone() }
    }
}

#[derive(Default)]
pub(super) struct Types(HashMap<(u32, i32), Arc<TypeInfo>>);

impl Types {
    pub fn get(&mut self, connection: &mut Connection, oid: u32, modifier: i32) -> PgResult<Arc<TypeInfo>> {
        if let Some(known) = self.0.get(&(oid, modifier)) {
            return Ok(known.clone());
        }
        let found = connection.structs(DESCRIBE, &[&oid.to_string(), &modifier.to_string()])?.pop();
        let found: Arc<TypeInfo> = Arc::new(found.ok_or_else(|| super::error::PgError::unexpected("no type"))?);
        self.0.insert((oid, modifier), found.clone());
        Ok(found)
    }

    /// The type that `native` names.
    pub fn named(&mut self, connection: &mut Connection, native: &str) -> PgResult<Arc<TypeInfo>> {
        frontend::query(&format!("SELECT NULL::{native}"), &mut connection.output)?;
        let mut found = (0, -1);
        connection.drain(|message| {
            if let Message::RowDescription(row) = message {
                found = row.fields().next()?.map_or(found, |field| (field.type_oid(), field.type_modifier()));
            }
            Ok(())
        })?;
        self.get(connection, found.0, found.1)
    }
}

/// The closest type that loses nothing of another engine's column.
pub(super) fn type_for(kind: Kind) -> String {
    match kind {
        Kind::Boolean => "boolean".into(),
        Kind::Integer { bits, unsigned } => match u16::from(bits) + u16::from(unsigned) {
            ..=16 => "smallint".into(),
            17..=32 => "integer".into(),
            33..=64 => "bigint".into(),
            _ => "numeric(20)".into(),
        },
        Kind::Float { bits: ..=32 } => "real".into(),
        Kind::Float { .. } => "double precision".into(),
        Kind::Decimal { limit: Some((precision, scale)) } => format!("numeric({precision},{scale})"),
        Kind::Decimal { limit: None } => "numeric".into(),
        Kind::Text { max_chars: Some(length @ 1..=10_485_760) } => format!("varchar({length})"),
        Kind::Text { .. } | Kind::Opaque | Kind::Any => "text".into(),
        Kind::Bytes => "bytea".into(),
        Kind::Date => "date".into(),
        Kind::Time { .. } => "time".into(),
        Kind::Timestamp { .. } => "timestamp".into(),
        Kind::Instant { .. } => "timestamptz".into(),
        Kind::Duration { .. } => "interval".into(),
        Kind::Uuid => "uuid".into(),
        // jsonb would reorder keys and drop repeated ones.
        Kind::Json => "json".into(),
    }
}
