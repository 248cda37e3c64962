//! Damaged input to each of this engine's decoders.

use super::endpoint::Endpoint;
use super::pgoutput::Fields;
use super::{Lsn, copy};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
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
    fn a_damaged_row_of_pgoutput_is_refused_or_read_within_its_bytes(at in 0..13usize, byte: u8, cut in 0..=13usize) {
        let mut message = b"\0\x03t\0\0\0\x04abcdnu".to_vec();
        prop_assert_eq!(Fields(&message[..cut]).tuple(&mut Vec::new()).is_ok(), cut == message.len());
        message[at] = byte;
        let mut cells = Vec::new();
        drop(Fields(&message).tuple(&mut cells));
        prop_assert!(cells.len() <= message.len());
    }

    #[test]
    fn positions_sort_as_their_lsns_do(a: u64, b: u64) {
        prop_assert_eq!(Lsn(a).position().cmp(&Lsn(b).position()), a.cmp(&b));
        prop_assert_eq!(Lsn::parse(Lsn(a).position().as_str()).ok(), Lsn::parse(&Lsn(a).to_string()).ok());
    }

    #[test]
    fn no_url_gets_its_password_shown(noise in prop::collection::vec(prop::sample::select(&["@", "/", "?", "%", ":", "[", "é", "=", "&", "1"][..]), 0..5)) {
        let url = format!("//user:{}hunter2@host:5432/db", noise.concat());
        let shown = Endpoint::parse(&url, "/".as_ref()).map_or_else(|fault| fault.to_string(), |endpoint| endpoint.to_string());
        prop_assert!(!shown.contains("hunter2"), "{url} gave {shown}");
    }
}
