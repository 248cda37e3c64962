//! One plain table through clusters of several forms.

use super::course::{Course, MARKER, mark};
use super::stand::{Side, Stand};
use super::wide::{Times, at_two_sizes, drain};
use super::{Bench, shapes};
use crate::database::Engine;
use crate::proxy::Weather;
use anyhow::Result;
use std::time::Duration;

const SIZE: u64 = 40_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layout {
    OneWay,
    /// Each of two peers writes half of the rows.
    Peers,
    /// Both write the same half.
    Conflicts,
    Broadcast,
    BadLink,
    NarrowLink,
    /// The backlog is in the source's trail, and its node has been killed.
    Restart,
}

const LAYOUTS: [(Layout, &str); 7] = [
    (Layout::OneWay, "one way"),
    (Layout::Peers, "peers"),
    (Layout::Conflicts, "peers, all in conflict"),
    (Layout::Broadcast, "broadcast to 10"),
    (Layout::BadLink, "100 ms and 1% loss"),
    (Layout::NarrowLink, "100 ms at 10 Mbit/s"),
    (Layout::Restart, "restart on a trail"),
];

fn time(bench: &Bench<'_>, stand: &Stand, engine: Engine, layout: Layout, size: u64) -> Result<Times> {
    let (shape, source) = (shapes::plain(), stand.create(engine, Side::Source)?);
    shape.create(&source, size).and_then(|()| source.run(MARKER))?;
    let (are_peers, targets) =
        (matches!(layout, Layout::Peers | Layout::Conflicts), if layout == Layout::Broadcast { 10 } else { 1 });
    // A peer's server must keep a log.
    let side = if are_peers && engine == Engine::Mariadb { Side::Source } else { Side::Target };
    let databases = [Ok(source)].into_iter().chain((0..targets).map(|_| stand.create(engine, side)));
    let names: Vec<String> = (1..=targets).map(|nth| format!("d{nth}")).collect();
    let flow = if are_peers { "peers = ['d0', 'd1']".into() } else { format!("from = 'd0'\nto = {names:?}") };
    let weather = Weather { delay: Duration::from_millis(50), ..Weather::default() };
    let weather = match layout {
        Layout::BadLink => Some(Weather { loss: [0.01; 2], ..weather }),
        Layout::NarrowLink => Some(Weather { bytes_per_second: 1.25e6, ..weather }),
        _ => None,
    };
    let course = Course::new(&bench.binary, databases.collect::<Result<_>>()?, &flow, weather)?;
    drain(bench, stand, course, |course, round| {
        let shares: &[&str] = match layout {
            Layout::Peers => &["n % 8 < 4", "n % 8 >= 4"],
            Layout::Conflicts => &["n % 8 < 4"; 2],
            _ => &["true"],
        };
        let writers = &course.databases[..shares.len()];
        writers.iter().zip(shares).try_for_each(|(writer, which)| shape.write(writer, size, round, which))?;
        let found = mark(writers, round)?;
        if layout == Layout::Restart {
            course.nodes.start("d0")?;
            let is_captured = || Ok(course.nodes.actor("capture")?["changes"].as_u64() > Some(size));
            crate::until("the backlog is captured", is_captured)?;
            course.nodes.kill("d0")?;
        }
        Ok(found)
    })
}

pub(super) fn run(bench: &mut Bench<'_>) -> Result<()> {
    for engine in bench.engines() {
        let stand = bench.stand(&[engine])?;
        for (layout, name) in LAYOUTS.into_iter().filter(|(_, name)| name.contains(&bench.options.only)) {
            let time = |bench: &Bench<'_>, size: u64| time(bench, &stand, engine, layout, size);
            at_two_sizes(bench, ["layouts", &format!("{engine:?}, {name}")], SIZE, time)?;
        }
    }
    Ok(())
}
