//! Damaged input to each of this engine's decoders.

use super::connection::{Connection, Purpose};
use super::pgoutput::{Decoder, Fields};
use super::setup::Setup;
use super::{Lsn, copy};
use crate::{Cancel, SourceScope};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use std::sync::Arc;
use trailgate_protocol::batch::BatchId;
use trailgate_protocol::cutter::Cutter;
use trailgate_protocol::position::{Checkpoint, History};
use trailgate_protocol::row::Cell;

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_line_of_copy_reads_back_as_it_was_written(fields in prop::collection::vec((any::<Option<Vec<u8>>>(), any::<bool>()), 1..4)) {
        let (mut line, mut expected, mut found) = (Vec::new(), Vec::new(), Vec::new());
        for (value, is_bytes) in &fields {
            copy::write_field(value.as_deref(), *is_bytes, &mut line);
            line.push(b'\t');
            value.as_deref().map_or(Cell::Null, if *is_bytes { Cell::Bytes } else { Cell::Text }).put(&mut expected);
        }
        line.pop();
        let kinds: Vec<bool> = fields.iter().map(|(_, is_bytes)| *is_bytes).collect();
        prop_assert!(copy::read_line(&line, &kinds, &mut found).is_ok());
        prop_assert_eq!(found, expected);
        for cut in 0..line.len() {
            let has_every_field = line[..cut].iter().filter(|byte| **byte == b'\t').count() + 1 == kinds.len();
            prop_assert!(copy::read_line(&line[..cut], &kinds, &mut Vec::new()).is_err() || has_every_field);
        }
    }

    #[test]
    fn positions_sort_as_their_lsns_do(a: u64, b: u64) {
        prop_assert_eq!(Lsn(a).position().cmp(&Lsn(b).position()), a.cmp(&b));
        prop_assert_eq!(Lsn::parse(Lsn(a).position().as_str()).ok(), Lsn::parse(&Lsn(a).to_string()).ok());
    }

    #[test]
    fn no_url_gets_its_password_shown(noise in prop::collection::vec(prop::sample::select(&["@", "/", "?", "%", ":", "[", "é", "=", "&", "1"][..]), 0..5)) {
        let url = format!("//user:{}hunter2@host:5432/db", noise.concat());
        let shown = super::endpoint::parse(&url, "/".as_ref()).map_or_else(|fault| fault.to_string(), |endpoint| endpoint.to_string());
        prop_assert!(!shown.contains("hunter2"), "{url} gave {shown}");
    }
}

fn text_field(text: &str) -> Vec<u8> {
    [b"t", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
}

/// Every cut and many flips of every kind of message, against a real catalogue.
#[test]
fn damaged_pgoutput_never_panics_and_never_makes_an_unreadable_batch() {
    let server = std::env::var("TRAILGATE_TEST_POSTGRES_URL").expect("run the tests with `cargo xtask test`");
    let endpoint = Arc::new(super::endpoint::parse(server.trim_start_matches("postgres:"), "/".as_ref()).unwrap());
    let mut connection = Connection::open(&endpoint, Purpose::Queries, &Cancel::default()).unwrap();
    let scope = SourceScope { wants: Arc::new(|_| true), ..SourceScope::of_no_tables("c", "d") };
    connection.run("CREATE SCHEMA IF NOT EXISTS trailgate; CREATE TABLE IF NOT EXISTS trailgate.partitions (capture text, leaf oid, root oid, left_at pg_lsn)").unwrap();

    let row = [b"\0\x02", &text_field("1")[..], &text_field("\\x00")].concat();
    let notice = [b"I\0\0\0\x02N\0\x04", &["name", "public", "t", "how"].map(text_field).concat()[..]].concat();
    let messages: [Vec<u8>; 9] = [
        [&b"B"[..], &5u64.to_be_bytes(), &[0; 12]].concat(),
        b"R\0\0\0\x01public\0t\0d\0\x02\x01a\0\0\0\0\x17\xff\xff\xff\xff\0b\0\0\0\0\x11\xff\xff\xff\xff".into(),
        b"R\0\0\0\x02trailgate\0notices\0d\0\0".into(),
        [b"I\0\0\0\x01N", &row[..]].concat(),
        [b"U\0\0\0\x01K", &row[..], b"N", &row].concat(),
        [b"D\0\0\0\x01O", &row[..]].concat(),
        b"T\0\0\0\x01\0\0\0\0\x01".into(),
        notice,
        [&b"C\0"[..], &5u64.to_be_bytes(), &9u64.to_be_bytes(), &[0; 8]].concat(),
    ];
    let mut changes_in = |messages: &[Vec<u8>]| {
        let start = Checkpoint { history: History("h".into()), bookmark: Lsn(0).position().into() };
        let mut cutter = Cutter::new(start, BatchId { epoch: 0, sequence: 0 }, 1 << 20);
        let mut decoder = Decoder::new(Setup { connection: &mut connection, scope: &scope, name: "name" });
        messages.iter().try_for_each(|message| decoder.decode(Fields(message), &mut cutter)).ok()?;
        cutter.cut_whole().unwrap();
        let contents = cutter.take_ready().pop()?.unpack(&mut Default::default()).unwrap();
        Some(contents.records().map(Result::unwrap).filter(|record| !record.tables().is_empty()).count())
    };
    assert_eq!(changes_in(&messages), Some(5));
    for (nth, at) in messages.iter().enumerate().flat_map(|(nth, message)| (0..message.len()).map(move |at| (nth, at)))
    {
        let (mut cut, mut flipped) = (messages.clone(), messages.clone());
        cut[nth].truncate(at);
        flipped[nth][at] ^= [1, 0x80, 0xff][at % 3];
        assert!(changes_in(&cut) <= Some(5) && changes_in(&flipped) <= Some(6));
    }
}
