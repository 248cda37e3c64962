//! Progress bars for loads, on a terminal.

use crate::telemetry::BARS;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::collections::HashMap;
use trailgate_protocol::fault::printable;
use trailgate_protocol::status::{ActorId, NodeStatus, State, TableLoad};

/// One bar for each route that is loading, and under it one for each table that is under way.
#[derive(Default)]
pub(super) struct LoadBars(HashMap<ActorId, HashMap<String, ProgressBar>>);

fn new_bar() -> ProgressBar {
    let style = ProgressStyle::with_template("{msg:44!} {bar:24.cyan/blue} {human_pos:>12} rows {percent:>3}%");
    BARS.add(
        ProgressBar::new(0)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_finish(ProgressFinish::AndClear),
    )
}

impl LoadBars {
    pub fn show(&mut self, node: &NodeStatus) {
        for (id, status) in &node.actors {
            let (Some(route), State::Loading) = (id.route(), status.state) else {
                self.0.remove(id);
                continue;
            };
            let expected =
                |table: &TableLoad| if table.done { table.rows } else { table.estimated_rows.max(table.rows) };
            let tables = &status.load;
            let title = format!(
                "loading {}: {} of {} tables",
                route.to,
                tables.iter().filter(|table| table.done).count(),
                tables.len()
            );
            let total =
                (String::new(), title, tables.iter().map(|table| table.rows).sum(), tables.iter().map(expected).sum());
            let under_way = tables.iter().filter(|table| table.rows > 0 && !table.done);
            let under_way = under_way.map(|table| {
                (table.table.clone(), format!("  {}", printable(&table.table)), table.rows, expected(table))
            });

            let mut before = self.0.remove(id).unwrap_or_default();
            let bars = [total].into_iter().chain(under_way).map(|(key, message, rows, expected_rows)| {
                let bar = before.remove(&key).unwrap_or_else(new_bar);
                bar.set_length(expected_rows);
                bar.set_position(rows);
                bar.set_message(message);
                (key, bar)
            });
            self.0.insert(id.clone(), bars.collect());
        }
    }
}
