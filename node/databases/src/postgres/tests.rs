//! Damaged input to each of this engine's decoders.

use super::binary::Binary;
use super::connection::{Connection, Parameter, Purpose};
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

fn connect() -> Connection {
    let server = std::env::var("TRAILGATE_TEST_POSTGRES_URL").expect("run the tests with `cargo xtask test`");
    let endpoint = Arc::new(super::endpoint::parse(server.trim_start_matches("postgres:"), "/".as_ref()).unwrap());
    Connection::open(&endpoint, Purpose::Queries, &Cancel::default()).unwrap()
}

/// Each usual text, and texts near it: whatever is given a binary form must be what the server makes of the text.
#[test]
fn a_binary_form_is_the_value_that_the_server_reads_from_the_text() {
    let moments = ["2024-02-29 23:59:59.999999+00", "0001-01-01 00:00:00", "1999-12-31 12:00:30.5+00:00"];
    let usual: [(u32, &[&str]); 11] = [
        (16, &["t", "0"]),
        (21, &["-32768", "32767"]),
        (23, &["-2147483648", "2147483647", "0"]),
        (20, &["9223372036854775807", "-9007199254740993"]),
        (700, &["0.1", "-3.4028235e+38", "0", "1.1754944e-38"]),
        (701, &["0.1", "1.7976931348623157e+308", "2.2250738585072014e-308"]),
        (1700, &["0", "-0.00010", "10000", "123456789.123456789", "00012.50"]),
        (1082, &["2000-01-01", "1900-02-28", "9999-12-31"]),
        (1114, &moments),
        (1184, &moments),
        (2950, &["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"]),
    ];
    let (mut connection, mut random) = (connect(), fastrand::Rng::with_seed(1));
    let mut read = |oid: u32, is_binary: bool, value: &[u8]| {
        postgres_protocol::message::frontend::parse("", "SELECT $1", [oid], &mut connection.output).unwrap();
        connection.queue("", &[Parameter { is_binary, value: Some(value) }]).unwrap();
        postgres_protocol::message::frontend::sync(&mut connection.output);
        connection.collect().ok().map(|(rows, _)| rows)
    };
    for (oid, text) in usual.iter().flat_map(|(oid, texts)| texts.iter().map(|text| (*oid, text.as_bytes()))) {
        for nth in 0..400 {
            let (mut near, mut form) = (text.to_vec(), Vec::new());
            let (at, byte) = (random.usize(..text.len()), b"0123456789090+-.: eT"[random.usize(..20)]);
            match nth % 3 {
                _ if nth == 0 => {}
                0 => near[at] = byte,
                1 => near.insert(at, byte),
                _ => drop(near.remove(at)),
            }
            let has_form = Binary::of(oid).unwrap().0.put(Some(&near), &mut form).is_some();
            assert!(has_form || nth > 0, "{} has no form", near.escape_ascii());
            if has_form {
                let expected = read(oid, false, &near);
                assert!(
                    expected.is_some() && read(oid, true, &form[4..]) == expected,
                    "{oid}: {}",
                    near.escape_ascii()
                );
            }
        }
    }
}

fn text_field(text: &str) -> Vec<u8> {
    [b"t", &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
}

/// Every cut and many flips of every kind of message, against a real catalogue.
#[test]
fn damaged_pgoutput_never_panics_and_never_makes_an_unreadable_batch() {
    let mut connection = connect();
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
