//! Turns a committed transaction's events into the trail's records.

use super::binlog::event;
use super::charset::Charsets;
use super::connection::Connection;
use super::error::{MyError, MyResult};
use super::fields::{Fields, lossy};
use super::spool::Spool;
use super::statement::{self, Effect, Name};
use super::table_map::{self, Image, Role, TableMap};
use super::values::Values;
use super::{OWN_PREFIX, catalog, notice, own_name, version_triggers};
use crate::source::{marked_path, set_up_is_gone};
use crate::{LogSink, SourceScope};
use foldhash::HashMap;
use std::rc::Rc;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::fault::Fault;
use trailgate_protocol::record::{Action, Record, TableId};
use trailgate_protocol::row::{Cell, Row, RowBuf};
use trailgate_protocol::schema::{Table, TableName};

const NO_FOREIGN_KEY_CHECKS: u64 = 2;
const MAX_KNOWN_TABLES: usize = 20_000;

enum Use {
    /// With the id that its version table would have.
    Captured(TableId, String),
    Notices,
    /// With its id.
    Versions(String),
}

type Known = Option<Rc<(TableMap, Use)>>;

/// A change to a table that may be shared, whose triggers log its versions next.
struct Waiting {
    id: String,
    table: TableId,
    action: Action,
    rows: Vec<u8>,
    is_unchecked: bool,
    versions: String,
}

pub(super) struct Decoder<'a> {
    scope: &'a SourceScope,
    values: Values,
    /// With no table's name.
    database: TableName,
    folds_names: bool,
    /// By their table maps, which are the same for as long as a table is.
    known: HashMap<Vec<u8>, Known>,
    /// The open transaction's tables, by the binlog's ids.
    mapped: Vec<(u64, Known)>,
    at: String,
    unix_micros: i64,
    is_stamped: bool,
    path: String,
    /// The writer is a peer's applier, whose changes get no versions.
    is_settled: bool,
    is_forwarded: bool,
    waiting: Vec<Waiting>,
    old: Vec<u8>,
    new: Vec<u8>,
}

impl<'a> Decoder<'a> {
    pub fn new(beside: &Connection, scope: &'a SourceScope) -> Self {
        let (known, mapped, at, unix_micros, is_stamped, path, is_settled, is_forwarded, waiting, old, new) =
            Default::default();
        let (values, database, folds_names) =
            (Values::new(Charsets::new(beside)), beside.table_name(""), beside.folds_names);
        Self {
            scope,
            values,
            database,
            folds_names,
            known,
            mapped,
            at,
            unix_micros,
            is_stamped,
            path,
            is_settled,
            is_forwarded,
            waiting,
            old,
            new,
        }
    }

    pub fn begin(&mut self, at: String, unix_micros: i64) {
        (self.at, self.unix_micros, self.is_stamped, self.is_settled, self.is_forwarded) =
            (at, unix_micros, false, false, true);
        self.path.clear();
        self.mapped.clear();
    }

    pub fn stamp(&mut self, cutter: &mut Cutter) -> Result<(), Fault> {
        match std::mem::replace(&mut self.is_stamped, true) {
            true => Ok(()),
            false => cutter.at(&self.at, self.unix_micros, marked_path(&self.path, &mut Vec::new())),
        }
    }

    pub fn decode(&mut self, events: Spool, cutter: &mut Cutter, sink: &mut dyn LogSink) -> MyResult<()> {
        events.replay(|kind, body| {
            match kind {
                event::TABLE_MAP => self.map(body, cutter)?,
                event::QUERY => self.statement(body, cutter)?,
                _ => self.rows(kind, body, cutter)?,
            }
            if cutter.has_ready() { Ok(sink.store(cutter)?) } else { Ok(()) }
        })?;
        self.release(cutter, |_| true)
    }

    fn name(&self, table: &str) -> TableName {
        TableName { name: table.into(), ..self.database.clone() }
    }

    fn is_captured(&self, name: &TableName) -> bool {
        !name.name.starts_with(OWN_PREFIX) && (self.scope.wants)(name)
    }

    fn map(&mut self, mut body: Fields<'_>, cutter: &mut Cutter) -> MyResult<()> {
        let (id, _flags, description) = (body.little(6)?, body.take(2)?, body.0);
        let known = match self.known.get(description) {
            Some(known) => known.clone(),
            None => {
                let name = self.name(&lossy(table_map::names(&mut body)?[1]));
                let own =
                    name.name.strip_prefix(&own_name(&self.scope.cluster, "")).map(String::from).unwrap_or_default();
                let mut known = None;
                if self.is_captured(&name) || own == "notices" || own.starts_with("versions_") {
                    let map = TableMap::parse(name.clone(), body, &mut self.values)
                        .map_err(|error| Fault::from(error).table(&name))?;
                    let purpose = match own.strip_prefix("versions_") {
                        Some(id) => Use::Versions(id.into()),
                        None if own == "notices" => Use::Notices,
                        None => Use::Captured(
                            cutter.describe(map.table.clone()),
                            crate::versions::shared_id(&self.scope.cluster, &name),
                        ),
                    };
                    known = Some(Rc::new((map, purpose)));
                }
                if self.known.len() >= MAX_KNOWN_TABLES {
                    self.known.clear();
                }
                self.known.entry(description.into()).or_insert(known).clone()
            }
        };
        self.mapped.retain(|(other, _)| *other != id);
        self.mapped.push((id, known));
        Ok(())
    }

    fn rows(&mut self, kind: u8, mut body: Fields<'_>, cutter: &mut Cutter) -> MyResult<()> {
        let (id, is_unchecked) = (body.little(6)?, body.little(2)? & NO_FOREIGN_KEY_CHECKS != 0);
        let Some(known) = self.mapped.iter().find(|(mapped, _)| *mapped == id).and_then(|(_, known)| known.clone())
        else {
            return Ok(());
        };
        let (map, purpose) = &*known;
        let is_needed = match purpose {
            Use::Captured(..) => self.is_forwarded,
            Use::Notices => kind == event::INSERT,
            Use::Versions(_) => kind != event::DELETE && !self.waiting.is_empty(),
        };
        if !is_needed {
            return Ok(());
        }
        if body.packed()? != map.width() as u64 {
            return Err(MyError::unreadable("rows that do not match their table's description"));
        }
        let mut image = |role: Role| {
            Ok::<_, MyError>(Image { role, present: body.take(map.width().div_ceil(8))?, documents: Vec::new() })
        };
        let mut before = (kind != event::INSERT).then(|| image(Role::Old)).transpose()?;
        let role = match kind {
            event::INSERT => Role::Inserted,
            event::PARTIAL_UPDATE => Role::PartlyNew,
            _ => Role::New,
        };
        let mut after = (kind != event::DELETE).then(|| image(role)).transpose()?;
        // A statement's table maps come first, and name the tables that its triggers write too.
        let is_shared = |id: &String| {
            self.mapped
                .iter()
                .flat_map(|(_, known)| known)
                .any(|known| matches!(&known.1, Use::Versions(own) if own == id))
        };
        let is_shared = !self.is_settled && matches!(purpose, Use::Captured(_, id) if is_shared(id));
        let keeps_old = is_shared || (self.scope.needs_old_rows)(&map.table.name);
        let (mut old, mut new) = (std::mem::take(&mut self.old), std::mem::take(&mut self.new));
        while !body.0.is_empty() {
            let (left, mut documents) = (body.0.len(), Vec::new());
            for (image, out) in [(&mut before, &mut old), (&mut after, &mut new)] {
                out.clear();
                let Some(image) = image else { continue };
                image.documents = documents;
                map.read(image, &mut body, &mut self.values, out)
                    .map_err(|error| Fault::from(error).table(&map.table.name))?;
                documents = std::mem::take(&mut image.documents);
            }
            match purpose {
                _ if body.0.len() == left => return Err(MyError::unreadable("a row with no columns")),
                Use::Notices => self.notice(Row::take(&mut &new[..], map.table.columns.len())?, cutter)?,
                Use::Versions(id) => self.version(id, Row::take(&mut &new[..], map.table.columns.len())?, cutter)?,
                Use::Captured(table, id) => {
                    let action = action(&map.table, &mut old, &mut new, keeps_old)?;
                    if is_shared {
                        self.release(cutter, |waiting| waiting.id == *id)?;
                        self.waiting.push(Waiting {
                            id: id.clone(),
                            table: *table,
                            action,
                            rows: [&old[..], &new].concat(),
                            is_unchecked,
                            versions: String::new(),
                        });
                    } else {
                        self.stamp(cutter)?;
                        let fill = |out: &mut Vec<u8>| put_rows(&[&old, &new], out);
                        cutter.prefixed_row(is_unchecked.then_some(Record::Unchecked), *table, action, fill)?;
                    }
                }
            }
        }
        if old.capacity().max(new.capacity()) < 1 << 20 {
            (self.old, self.new) = (old, new);
        }
        Ok(())
    }

    /// Passes on the changes that will get no more versions.
    fn release(&mut self, cutter: &mut Cutter, is_ready: impl Fn(&Waiting) -> bool) -> MyResult<()> {
        for change in self.waiting.extract_if(.., |waiting| is_ready(waiting)).collect::<Vec<_>>() {
            self.stamp(cutter)?;
            let versions = (!change.versions.is_empty()).then_some(Record::Versions { text: &change.versions });
            let prefix = versions.or(change.is_unchecked.then_some(Record::Unchecked));
            cutter.prefixed_row(prefix, change.table, change.action, |out| put_rows(&[&change.rows], out))?;
        }
        Ok(())
    }

    /// A change of key has two versions: the old key's tombstone comes first.
    fn version(&mut self, id: &str, row: Row<'_>, cutter: &mut Cutter) -> MyResult<()> {
        let Some(change) = self.waiting.iter_mut().find(|waiting| waiting.id == id) else { return Ok(()) };
        let cells: Vec<Cell<'_>> = row.cells().take(6).collect();
        let is_whole = !cells.iter().any(|cell| cell.is_absent());
        change.versions += &crate::sql::join(cells.iter().take(5).filter(|_| is_whole), " ", |cell| {
            cell.to_text().unwrap_or_default()
        });
        change.versions += if is_whole { "" } else { trailgate_protocol::peers::UNVERSIONED };
        if change.action == Action::UpdateFrom && cells.get(5) == Some(&Cell::Integer(1)) {
            change.versions.push(';');
            return Ok(());
        }
        self.release(cutter, |waiting| waiting.id == id)
    }

    fn notice(&mut self, row: Row<'_>, cutter: &mut Cutter) -> MyResult<()> {
        let texts: Vec<String> = row.cells().map(|cell| cell.to_text().unwrap_or_default()).collect();
        let [_, kind, table, body] = &texts[..] else { return Err(crate::ledger::unreadable_record().into()) };
        self.release(cutter, |_| true)?;
        match kind.as_str() {
            notice::MARK | notice::PEER_MARK => {
                self.is_forwarded = (self.scope.forwards)(marked_path(body, &mut Vec::new()));
                (self.path, self.is_settled, self.is_stamped) = (body.clone(), kind == notice::PEER_MARK, false);
                Ok(())
            }
            notice::ADDED => self.announce(self.name(table), None, cutter),
            notice::CHANGED => self.announce(self.name(table), Some(body), cutter),
            _ => Ok(self.stamp(cutter)?),
        }
    }

    /// Says that a table has changed, or with no `how` that it is new.
    fn announce(&mut self, name: TableName, how: Option<&str>, cutter: &mut Cutter) -> MyResult<()> {
        if name.name == own_name(&self.scope.cluster, "captures") && how.is_some() {
            return Err(set_up_is_gone().into());
        }
        if !self.is_captured(&name) {
            return Ok(());
        }
        self.known.clear();
        let table = cutter.describe(Table::named(name));
        self.stamp(cutter)?;
        Ok(cutter.event(&how.map_or(Record::TableAdded { table }, |how| Record::TableChanged { table, how }))?)
    }

    fn statement(&mut self, mut body: Fields<'_>, cutter: &mut Cutter) -> MyResult<()> {
        let (collation, has_escapes, default) = (body.little(2)?, body.byte()? != 0, lossy(body.sized(1)?));
        let charset = self.values.charsets.of_collation(collation)?.0;
        // A binary string in it need not be text.
        let sql = self.values.charsets.text(&charset, body.0).unwrap_or_else(|_| lossy(body.0));
        let (folds_names, database) = (self.folds_names, self.database.clone());
        let fold = |name: String| if folds_names { name.to_lowercase() } else { name };
        let ours = |(schema, name): Name| {
            (fold(schema.unwrap_or_else(|| default.clone())) == database.schema)
                .then(|| TableName { name: fold(name), ..database.clone() })
        };
        self.release(cutter, |_| true)?;
        match statement::effect(&sql, has_escapes) {
            Effect::Creates(names) => {
                names.into_iter().filter_map(ours).try_for_each(|name| self.announce(name, None, cutter))
            }
            Effect::Changes(names, how) => {
                names.into_iter().filter_map(ours).try_for_each(|name| self.announce(name, Some(how), cutter))
            }
            Effect::Truncates(name) => {
                ours(name).filter(|name| self.is_captured(name)).map_or(Ok(()), |name| self.truncate(name, cutter))
            }
            Effect::DropsDatabase(name) if fold(name.clone()) == database.schema => Err(set_up_is_gone().into()),
            Effect::DropsTrigger(name) if !sql.contains(version_triggers::OWN_STATEMENT) => {
                let prefix = own_name(&self.scope.cluster, "");
                let Some(trigger) = ours(name).filter(|trigger| trigger.name.starts_with(&prefix)) else {
                    return Ok(());
                };
                let is_its =
                    |table: &TableName| trigger.name.contains(&crate::versions::shared_id(&self.scope.cluster, table));
                let table = catalog::names(self.values.charsets.connection()?)?.into_iter().find(is_its);
                table.map_or(Ok(()), |table| {
                    self.announce(table, Some("one of its version triggers was dropped"), cutter)
                })
            }
            // Through a view, a trigger or a function, it may have reached any table.
            Effect::Writes(names)
                if names.iter().chain([&default]).any(|name| fold(name.clone()) == database.schema) =>
            {
                let how =
                    "a write was logged as a statement and not as rows; every session must keep binlog_format = ROW";
                catalog::names(self.values.charsets.connection()?)?
                    .into_iter()
                    .try_for_each(|name| self.announce(name, Some(how), cutter))
            }
            _ => Ok(()),
        }
    }

    fn truncate(&mut self, name: TableName, cutter: &mut Cutter) -> MyResult<()> {
        let versions = version_triggers::version_table(
            &self.scope.cluster,
            &crate::versions::shared_id(&self.scope.cluster, &name),
        );
        let connection = self.values.charsets.connection()?;
        if connection.has_table(&versions)? {
            return self.announce(
                name,
                Some("it was truncated, which fires no trigger; between peers, use DELETE"),
                cutter,
            );
        }
        let Some(relation) = catalog::find(connection, &name.name)? else { return Ok(()) };
        let tables = vec![cutter.describe(relation.table())];
        self.stamp(cutter)?;
        Ok(cutter.event(&Record::Truncate { tables })?)
    }
}

fn put_rows(rows: &[&[u8]], out: &mut Vec<u8>) -> Result<(), Fault> {
    rows.iter().for_each(|row| out.extend_from_slice(row));
    Ok(())
}

/// Leaves in `old` and `new` the rows that the action calls for. Peers and mappings need the whole old row of an update.
fn action(table: &Table, old: &mut Vec<u8>, new: &mut Vec<u8>, keeps_old: bool) -> MyResult<Action> {
    if old.is_empty() || new.is_empty() {
        return Ok(if old.is_empty() { Action::Insert } else { Action::Delete });
    }
    let (before, after) =
        (Row::take(&mut &old[..], table.columns.len())?, Row::take(&mut &new[..], table.columns.len())?);
    let key = after.key(&table.key);
    if key.is_none() {
        let cells = after.cells().zip(before.cells()).enumerate();
        let filled: RowBuf<'_> = cells
            .map(|(column, (new, old))| if new.is_absent() && table.key.contains(&column) { old } else { new })
            .collect();
        new.clear();
        filled.row().put(new);
        return if filled.row().key(&table.key).is_some() {
            action(table, old, new, keeps_old)
        } else {
            Ok(Action::UpdateFrom)
        };
    }
    if keeps_old || table.key.is_empty() || key != before.key(&table.key) {
        return Ok(Action::UpdateFrom);
    }
    old.clear();
    Ok(Action::Update)
}
