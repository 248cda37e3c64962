use crate::{cutter, position, put, start, table};
use trailgate_protocol::custody::{Ack, CustodyError, Standing, Window};
use trailgate_protocol::gate::{Break, Gate};
use trailgate_protocol::position::{Bookmark, Stamp};
use trailgate_protocol::record::{Action, Path};
use trailgate_protocol::row::Cell;

#[test]
fn a_log_that_arrives_by_other_changes_is_refused() {
    let passed = Bookmark { position: position(20), last: Some(Stamp { at: position(19), unix_micros: 5 }) };
    let replay = |stamps: &[(u64, i64)]| {
        let mut gate = Gate::new(passed.clone());
        gate.enter(&position(10).into())?;
        stamps.iter().try_for_each(|(at, time)| gate.admit(position(*at).as_str(), *time).map(drop))?;
        gate.admit(position(29).as_str(), 9)
    };
    assert_eq!(replay(&[(12, 1), (19, 5)]), Ok(true));
    for other in [&[(19, 6)][..], &[(18, 5)], &[], &[(19, 5), (20, 5)]] {
        assert_eq!(replay(other), Err(Break::Diverged { at: position(20) }), "{other:?}");
    }
    assert!(matches!(Gate::new(passed.clone()).enter(&position(21).into()), Err(Break::Gap { .. })));
}

#[test]
fn a_collector_refuses_a_gap_a_stray_part_and_another_history() {
    let mut cutter = cutter(start(), 0, 0, 1);
    let table = cutter.describe(table("t", 1));
    for end in [10, 20] {
        cutter.at(position(end - 1).as_str(), 0, Path::default()).unwrap();
        put(&mut cutter, table, Action::Insert, &[&[Cell::Null]]);
        cutter.commit(position(end).as_str()).unwrap();
    }
    // Each transaction is in two parts.
    let batches = cutter.take_ready();
    let offer = |indexes: &[usize]| {
        let mut standing = Standing::at(start());
        indexes.iter().try_for_each(|&index| standing.accept(batches[index].header()))
    };
    assert_eq!(offer(&[0, 0, 1, 0, 1, 2, 3]), Ok(()));
    assert!(matches!(offer(&[0, 2]), Err(CustodyError::Break(Break::Gap { .. }))));
    assert_eq!(offer(&[0, 1, 3]), Err(CustodyError::StrayPart(1)));

    let mut elsewhere = Standing::at(start());
    elsewhere.reached.history.0 += "2";
    assert_eq!(elsewhere.accept(batches[0].header()), Err(CustodyError::OtherHistory));
}

#[test]
fn the_window_closes_until_batches_are_acknowledged() {
    let (mut window, ack) = (Window::new(100), |durable| Ack { durable, applied: position(0) });
    [60, 500].into_iter().for_each(|bytes| window.sent(bytes, None));
    window.handle(&ack(1)).unwrap();
    assert!(!window.is_open());
    window.handle(&ack(2)).unwrap();
    assert!(window.is_open() && window.handle(&ack(3)).is_err());
}
