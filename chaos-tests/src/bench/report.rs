//! The results: printed as they come, and kept for JSON.

use serde_json::{Value, json};

const NAME_WIDTH: usize = 34;

#[derive(Default)]
pub struct Report {
    lines: Vec<Value>,
}

fn show(figure: f64) -> String {
    format!("{figure:.*}", if figure >= 100.0 { 0 } else { 2 })
}

impl Report {
    /// The lines of one `benchmark` have the same figures.
    pub fn add(&mut self, benchmark: &str, name: &str, figures: &[(&str, f64)]) {
        let print = |first: &str, cell: &dyn Fn(&str, f64) -> String| {
            let padded = |&(key, figure): &(&str, f64)| format!("  {:>1$}", cell(key, figure), key.len().max(7));
            println!("{first:<NAME_WIDTH$}{}", figures.iter().map(padded).collect::<String>());
        };
        if self.lines.last().is_none_or(|last| last["benchmark"] != benchmark) {
            println!();
            print(benchmark, &|key, _| key.into());
        }
        print(name, &|_, figure| show(figure));
        let mut line = json!({ "benchmark": benchmark, "name": name });
        figures.iter().for_each(|&(key, figure)| line[key] = json!(figure));
        self.lines.push(line);
    }

    pub fn json(&self) -> Value {
        self.lines.clone().into()
    }
}
