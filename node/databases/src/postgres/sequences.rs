//! Interleaves the sequences that feed a shared table's unique columns, so that no two peers draw one id.

use super::catalog::Relation;
use super::connection::Connection;
use super::error::PgResult;
use crate::SharedTable;
use crate::sql::quote;
use crate::versions::cannot_share;
use serde::Deserialize;
use trailgate_protocol::peers::MAX_PEERS;

const CREATE_RECORD: &str = "CREATE TABLE IF NOT EXISTS trailgate.sequences (shared_table text, sequence_oid oid, table_oid oid, \
    column_number smallint, increment bigint NOT NULL, start bigint NOT NULL, PRIMARY KEY (shared_table, sequence_oid))";

const FEW_VALUES: i128 = 100_000;

const FEEDING: &str = "
SELECT seqrelid::int8 AS oid, seqrelid::regclass::text AS name, attname AS column, attnum AS number, seqincrement AS increment,
    seqstart AS start, seqmin AS least, seqmax AS most, seqcycle AS cycles, pg_has_role(relowner, 'USAGE') AS is_owned,
    coalesce(pg_get_expr(adbin, adrelid) ~ '^nextval\\([^()]*\\)$', true) AS is_plain,
    (SELECT typcategory = 'N' FROM pg_type WHERE oid = atttypid) AS is_number
FROM pg_attribute LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
JOIN pg_sequence ON seqrelid IN (
    SELECT refobjid FROM pg_depend WHERE (classid, objid, refclassid) = ('pg_attrdef'::regclass, d.oid, 'pg_class'::regclass)
    UNION SELECT objid FROM pg_depend WHERE classid = 'pg_class'::regclass
        AND (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum))
JOIN pg_class c ON c.oid = seqrelid
WHERE attrelid = $1::oid AND EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND attnum = ANY (indkey))";

/// Other peers' ids lie in the gaps, so the sequence must also move past them all.
const RESTORE: &str = "
WITH freed AS (DELETE FROM trailgate.sequences WHERE shared_table = $1 RETURNING *)
SELECT format('ALTER SEQUENCE %1$s INCREMENT BY %2$s START WITH %3$s; SELECT setval(%1$L, %4$s(last_value, (SELECT %5$s(%6$I) FROM %7$s)::bigint)) FROM %1$s',
    sequence_oid::regclass, increment, start, CASE WHEN increment > 0 THEN 'greatest' ELSE 'least' END,
    CASE WHEN increment > 0 THEN 'max' ELSE 'min' END, attname, table_oid::regclass)
FROM freed JOIN pg_sequence ON seqrelid = sequence_oid JOIN pg_attribute ON (attrelid, attnum) = (table_oid, column_number) AND NOT attisdropped
WHERE NOT EXISTS (SELECT FROM trailgate.sequences other WHERE other.sequence_oid = freed.sequence_oid AND other.shared_table <> $1)";

#[derive(Deserialize)]
pub(super) struct Sequence {
    oid: u32,
    name: String,
    column: String,
    number: i32,
    increment: i64,
    start: i64,
    least: i64,
    most: i64,
    cycles: bool,
    is_owned: bool,
    is_plain: bool,
    is_number: bool,
}

impl Sequence {
    pub fn warning(mut self, connection: &mut Connection) -> PgResult<Option<String>> {
        if has_record(connection)? {
            self.undo_step(connection, false)?;
        }
        let values = (i128::from(self.most) - i128::from(self.least)) / self.step().abs();
        Ok((values < FEW_VALUES)
            .then(|| format!("the sequence {} will give each peer only about {values} values", self.name)))
    }

    /// Goes back to the increment that the application chose, if the sequence is interleaved already. A
    /// peer that is loaded may have been given a copy of one that is.
    fn undo_step(&mut self, connection: &mut Connection, is_copy: bool) -> PgResult<()> {
        let sql = "SELECT min(increment) FROM trailgate.sequences WHERE sequence_oid = $1::oid";
        let recorded = connection.value(sql, &[&self.oid.to_string()])?.and_then(|increment| increment.parse().ok());
        let peers = MAX_PEERS as i64;
        let is_step = self.increment % peers == 0 && (self.increment / peers).abs() % peers == 1;
        self.increment = recorded.unwrap_or(if is_copy && is_step { self.increment / peers } else { self.increment });
        Ok(())
    }

    fn unit(&self) -> i128 {
        self.increment.into()
    }

    /// How far apart two neighbouring peers' values lie. It is at least the unit, for applications that
    /// take a block of ids with each value. It is also one more than a multiple of the number of peers, so
    /// that each keeps to its own residue class even if their sequences were declared differently.
    fn spacing(&self) -> i128 {
        (self.unit().unsigned_abs().saturating_sub(1).next_multiple_of(MAX_PEERS as u128) + 1) as i128
    }

    fn step(&self) -> i128 {
        self.unit().signum() * self.spacing() * MAX_PEERS as i128
    }

    /// The first value of the peer `number` that is at or beyond `from`.
    fn first_from(&self, from: i128, number: u8) -> i128 {
        let direction = self.step().signum();
        from + direction * (direction * (self.spacing() * i128::from(number) - from)).rem_euclid(self.step().abs())
    }
}

/// Refuses a table whose ids cannot be kept apart.
pub(super) fn find(connection: &mut Connection, relation: &Relation) -> PgResult<Vec<Sequence>> {
    let sequences: Vec<Sequence> = connection.structs(FEEDING, &[&relation.oid.to_string()])?;
    for sequence in &sequences {
        let (name, role) = (&sequence.name, quote(&connection.wire.endpoint.user));
        let (cause, remedy) = if sequence.cycles {
            (
                format!("the sequence {name} cycles, so peers would come to draw the same values"),
                format!("run ALTER SEQUENCE {name} NO CYCLE"),
            )
        } else if !sequence.is_plain || !sequence.is_number {
            (
                format!("a unique value is computed from the sequence {name}, so it cannot be told which are taken"),
                "make the column a number with a plain nextval default, or a UUID".into(),
            )
        } else if !sequence.is_owned {
            (
                format!("the role does not own the sequence {name}, which must be interleaved"),
                format!("run ALTER SEQUENCE {name} OWNER TO {role}"),
            )
        } else {
            continue;
        };
        return Err(cannot_share(&relation.table_name(), cause, &remedy).column(&sequence.column).into());
    }
    Ok(sequences)
}

/// The table is locked, and holds the rows of every peer.
pub(super) fn interleave(connection: &mut Connection, relation: &Relation, shared: &SharedTable) -> PgResult<()> {
    for mut sequence in find(connection, relation)? {
        connection.run(CREATE_RECORD)?;
        sequence.undo_step(connection, shared.is_copy)?;
        let (name, direction) = (&sequence.name, sequence.step().signum());
        // First, because it keeps others from drawing a value until the transaction ends.
        connection.run(&format!("ALTER SEQUENCE {name} INCREMENT BY {}", sequence.step()))?;
        let (furthest, last) = if direction > 0 { ("greatest", "max") } else { ("least", "min") };
        let column = quote(&sequence.column);
        let taken = format!(
            "SELECT trunc({furthest}(CASE WHEN is_called THEN last_value::numeric ELSE last_value - ({})::numeric END, \
             (SELECT {last}({column}) FROM {})::numeric)) FROM {name}",
            sequence.unit(),
            relation.only()
        );
        let taken: i128 =
            connection.value(&taken, &[])?.and_then(|value| value.parse().ok()).unwrap_or(i64::MAX.into());
        let start = sequence.first_from(sequence.start.into(), shared.number);
        let next = sequence.first_from(taken + sequence.unit(), shared.number);
        if [start, next].iter().any(|value| !(sequence.least.into()..=sequence.most.into()).contains(value)) {
            let cause = format!("the sequence {name} has no room to step by {}", sequence.step());
            return Err(cannot_share(&shared.name, cause, "give it and its column a wider type")
                .column(&sequence.column)
                .into());
        }
        connection.run(&format!(
            "ALTER SEQUENCE {name} START WITH {start} RESTART WITH {next}; \
             INSERT INTO trailgate.sequences VALUES ('{}', {}, {}, {}, {}, {}) ON CONFLICT DO NOTHING",
            shared.id,
            sequence.oid,
            relation.oid,
            sequence.number,
            sequence.unit(),
            sequence.start
        ))?;
    }
    Ok(())
}

fn has_record(connection: &mut Connection) -> PgResult<bool> {
    connection.is_true("SELECT to_regclass('trailgate.sequences') IS NOT NULL", &[])
}

pub(super) fn restore(connection: &mut Connection, shared: &SharedTable) -> PgResult<()> {
    if !has_record(connection)? {
        return Ok(());
    }
    let (statements, _) = connection.execute(RESTORE, &[&shared.id])?;
    statements.iter().flatten().flatten().try_for_each(|sql| connection.run(sql).map(drop))
}
