//! Draws the races with native replication.

use serde_json::Value;

const LEFT: f64 = 110.0;
const LONGEST_BAR: f64 = 460.0;
const ROW: usize = 52;
const NATIVE: &str = "#9aa5b1";
const OURS: &str = "#0b7a6b";

/// Each race has a scale of its own, on which the slower of the two fills the width.
pub fn draw(results: &Value) -> String {
    let races: Vec<_> = results.as_array().into_iter().flatten().filter(|line| line["benchmark"] == "race").collect();
    let mut body = String::new();
    for (race, top) in races.iter().zip((64..).step_by(ROW)) {
        let [native, ours] = ["native_seconds", "seconds"].map(|key| race[key].as_f64().unwrap_or_default());
        let name = race["name"].as_str().unwrap_or_default();
        body += &format!("<text x='16' y='{}' font-weight='bold'>{name}</text>\n", top + 23);
        for (seconds, colour, y) in [(native, NATIVE, top), (ours, OURS, top + 20)] {
            let width = LONGEST_BAR * seconds / native.max(ours);
            body += &format!(
                "<rect x='{LEFT}' y='{y}' width='{width:.0}' height='17' rx='2' fill='{colour}'/>\
                 <text x='{:.0}' y='{}'>{seconds:.2} s</text>\n",
                LEFT + width + 6.0,
                y + 13
            );
        }
        let ratio = native / ours;
        body += &format!("<text x='704' y='{}' text-anchor='end' font-size='18'>{ratio:.1}x</text>\n", top + 25);
    }
    let height = 64 + ROW * races.len();
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{height}' font-family='sans-serif' font-size='13'>
<rect width='720' height='{height}' fill='white'/>
<text x='16' y='26' font-size='16' font-weight='bold'>Time to drain a backlog; shorter is better</text>
<rect x='{LEFT}' y='39' width='12' height='12' fill='{NATIVE}'/><text x='128' y='50'>the database's own replication</text>
<rect x='350' y='39' width='12' height='12' fill='{OURS}'/><text x='368' y='50'>Trailgate</text>
{body}</svg>
"
    )
}
