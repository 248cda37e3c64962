//! The changes that a route has set aside. They are written in the transaction that moves its checkpoint past them.

use crate::ledger::{LedgerSql, TextRow, change_route, fenced, unreadable_record};
use crate::sql::join;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::parked::{Held, Lot, Parked};

const FORMAT_VERSION: &str = "1";
const SHOWN: &str = "format, id, state, table_name, row_key, operation, position, committed_at, row_values, reason";
const VALUES: usize = 13;
const ROWS_PER_INSERT: usize = 50;
const BYTES_PER_INSERT: usize = 256 << 10;
const WAITS: &str = "state <> 'skipped'";

/// A parked change, with what it takes to apply it and to hold back those that follow.
pub struct Stowed {
    pub shown: Parked,
    /// Stands for its table, which the shown name may not tell from another.
    pub table_id: String,
    /// One for each row that it touches, with spaces between.
    pub row_ids: String,
    /// Its record.
    pub packed: Vec<u8>,
}

/// Of one route. Writes belong to the caller's transaction. Only [`Self::has_parking`] needs no set-up.
pub trait Parking {
    fn has_parking(&mut self) -> Result<bool, Fault>;
    fn park(&mut self, changes: &[Stowed]) -> Result<(), Fault>;
    /// Zero if there is none.
    fn last_parked_id(&mut self) -> Result<i64, Fault>;
    /// The table's id and the rows' ids, for each change that waits.
    fn parked_rows(&mut self) -> Result<Vec<[String; 2]>, Fault>;
    fn lot(&mut self, limit: u32) -> Result<Lot, Fault>;
    /// Removes and returns the next few that wait, after the one with this id.
    fn take_parked(&mut self, after: i64) -> Result<Vec<Stowed>, Fault>;
    /// With no ids, all that wait. Returns how many that was.
    fn discard(&mut self, ids: &[i64]) -> Result<u64, Fault>;
    fn discard_table(&mut self, table_id: &str) -> Result<u64, Fault>;
}

pub(crate) fn create_statement(target: &impl LedgerSql) -> String {
    let [name, text] = target.text_types();
    let texts =
        ["table_name", "row_key", "operation", "position", "committed_at", "row_values", "reason", "row_ids", "packed"];
    format!(
        "CREATE TABLE IF NOT EXISTS {} (cluster {name} NOT NULL, route {name} NOT NULL, id bigint NOT NULL, format {name} NOT NULL, \
         state {name} NOT NULL, table_id {name} NOT NULL, {}, PRIMARY KEY (cluster, route, id))",
        target.own_table("parked"),
        join(texts, ", ", |column| format!("{column} {text} NOT NULL"))
    )
}

fn select(target: &mut impl LedgerSql, columns: &str, rest: &str) -> Result<Vec<TextRow>, Fault> {
    let (cluster, route) = (target.scope().cluster.clone(), target.scope().route.clone());
    target.select(
        &format!("SELECT {columns} FROM {} WHERE cluster = $1 AND route = $2 {rest}", target.own_table("parked")),
        &[&cluster, &route],
    )
}

fn number(target: &mut impl LedgerSql, what: &str, rest: &str) -> Result<i64, Fault> {
    Ok(select(target, what, rest)?.iter().flatten().flatten().find_map(|number| number.parse().ok()).unwrap_or(0))
}

fn delete(target: &mut impl LedgerSql, condition: &str) -> Result<u64, Fault> {
    change_route(
        target,
        &format!(
            "DELETE FROM {} WHERE {WAITS} AND {condition} AND cluster = $1 AND route = $2",
            target.own_table("parked")
        ),
        &[],
    )
}

/// Takes the values of [`SHOWN`].
fn read_shown(values: &mut impl Iterator<Item = String>) -> Option<Parked> {
    let [format, id, state, table, key, operation, position, committed_at, row, error] =
        std::array::from_fn(|_| values.next().unwrap_or_default());
    let state = Held::ALL.into_iter().find(|held| held.name() == state && format == FORMAT_VERSION)?;
    Some(Parked { id: id.parse().ok()?, state, table, key, operation, position, committed_at, row, error })
}

fn read_stowed(row: TextRow) -> Option<Stowed> {
    let mut values = row.into_iter().flatten();
    Some(Stowed {
        shown: read_shown(&mut values)?,
        table_id: values.next()?,
        row_ids: values.next()?,
        packed: hex::decode(values.next()?).ok()?,
    })
}

fn values(Stowed { shown, table_id, row_ids, packed }: &Stowed) -> [String; VALUES] {
    let Parked { id, state, table, key, operation, position, committed_at, row, error } = shown.clone();
    let (format, id, state) = (FORMAT_VERSION.into(), id.to_string(), state.name().into());
    [
        format,
        id,
        state,
        table,
        key,
        operation,
        position,
        committed_at,
        row,
        error,
        table_id.clone(),
        row_ids.clone(),
        hex::encode(packed),
    ]
}

impl<T: LedgerSql> Parking for T {
    fn has_parking(&mut self) -> Result<bool, Fault> {
        self.has_own_table("parked")
    }

    fn park(&mut self, changes: &[Stowed]) -> Result<(), Fault> {
        let route = [self.scope().cluster.clone(), self.scope().route.clone()];
        let largest = changes.iter().map(|change| change.packed.len()).max().unwrap_or(0);
        for some in changes.chunks((BYTES_PER_INSERT / (1 + largest)).clamp(1, ROWS_PER_INSERT)) {
            let rows = join(0..some.len(), ", ", |nth| {
                format!("($1, $2, {})", join(0..VALUES, ", ", |at| format!("${}", 3 + VALUES * nth + at)))
            });
            let parameters: Vec<String> = route.iter().cloned().chain(some.iter().flat_map(values)).collect();
            let sql = format!(
                "INSERT INTO {} (cluster, route, {SHOWN}, table_id, row_ids, packed) VALUES {rows}",
                self.own_table("parked")
            );
            self.change(&sql, &parameters.iter().map(String::as_str).collect::<Vec<_>>())?;
        }
        Ok(())
    }

    fn last_parked_id(&mut self) -> Result<i64, Fault> {
        number(self, "max(id)", "")
    }

    fn parked_rows(&mut self) -> Result<Vec<[String; 2]>, Fault> {
        let both = |row: TextRow| {
            <[String; 2]>::try_from(row.into_iter().flatten().collect::<Vec<_>>()).map_err(|_| unreadable_record())
        };
        select(self, "table_id, row_ids", &format!("AND {WAITS}"))?.into_iter().map(both).collect()
    }

    fn lot(&mut self, limit: u32) -> Result<Lot, Fault> {
        let rows = select(self, SHOWN, &format!("ORDER BY CASE WHEN {WAITS} THEN 0 ELSE 1 END, id LIMIT {limit}"))?;
        let oldest: Option<_> = rows.into_iter().map(|row| read_shown(&mut row.into_iter().flatten())).collect();
        Ok(Lot {
            total: number(self, "count(*)", &format!("AND {WAITS}"))?.unsigned_abs(),
            oldest: oldest.ok_or_else(unreadable_record)?,
        })
    }

    fn take_parked(&mut self, after: i64) -> Result<Vec<Stowed>, Fault> {
        // Sizes first, so that large rows are not all in memory at once.
        let (mut last, mut bytes) = (after, 0);
        for row in select(self, "id, length(packed)", &format!("AND {WAITS} AND id > {after} ORDER BY id LIMIT 1000"))?
        {
            let [id, length] =
                [0, 1].map(|at| row.get(at).and_then(|number| number.as_ref()?.parse::<i64>().ok()).unwrap_or(0));
            if bytes < 16 * BYTES_PER_INSERT as i64 {
                (last, bytes) = (id, bytes + length);
            }
        }
        let range = format!("id > {after} AND id <= {last}");
        let rows = select(
            self,
            &format!("{SHOWN}, table_id, row_ids, packed"),
            &format!("AND {WAITS} AND {range} ORDER BY id"),
        )?;
        fenced(u64::from(delete(self, &range)? == rows.len() as u64))?;
        rows.into_iter().map(read_stowed).collect::<Option<_>>().ok_or_else(unreadable_record)
    }

    fn discard(&mut self, ids: &[i64]) -> Result<u64, Fault> {
        delete(
            self,
            &if ids.is_empty() { "id > 0".into() } else { format!("id IN ({})", join(ids, ", ", i64::to_string)) },
        )
    }

    fn discard_table(&mut self, table_id: &str) -> Result<u64, Fault> {
        delete(self, &format!("table_id = {}", crate::sql::literal(table_id)))
    }
}
