use crate::{cutter, position, put, start, table};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use trailgate_protocol::batch::{Batch, FORMAT_VERSION};
use trailgate_protocol::chunk::Chunk;
use trailgate_protocol::custody::Ack;
use trailgate_protocol::encoding::{self, Compressor, Decompressor, FormatError};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Catalog, Hello, Outcome, Request, SignedCommand};
use trailgate_protocol::record::{Action, Change, Path, Record};
use trailgate_protocol::row::{Cell, RowBuf};
use trailgate_protocol::schema::Kind;
use trailgate_protocol::value::Value;

const CELLS: [Cell<'static>; 6] =
    [Cell::Integer(-2), Cell::Null, Cell::Absent, Cell::Real(0.5), Cell::Text(b"hi"), Cell::Bytes(&[0, 255])];

/// `every_kind_of_record`, as format 1 stores it. Trails that users have must open for ever.
const STORED: &str = "\
    01000703016806303030303030000001063030303030320106303030303031fba4090201730477696465010173067365637265740107aa\
    28b52ffd6007000d050082c81f28a035e9abe275ffffff3f77e1b622ee6a2e95b637fcc1d26d1b71f59847646b2219ca7993bd654a017e\
    8dd0621ab7a74fe2de6cf3f71d0dc6e3b8ad115a4ce3b6d1f928fb8b20c5e6bdcf56895a57ccfc5d86c517db2b7a1002e78426a7b0bdbc\
    40a82c8052c0000f04734095b07df040d688a44a945194536326cc4ed31e0d00469804f74066200bc89755764a66f86dd58ca17a836b00\
    33c0350bb801a8c8eb1d";

fn every_kind_of_record() -> Batch {
    let mut cutter = cutter(start(), 7, 3, 1 << 20);
    let (wide, secret) = (cutter.describe(table("wide", 6)), cutter.describe(table("secret", 1)));
    cutter.at(position(1).as_str(), 1234, Path::pack(["london", "tokyo"], &mut Vec::new())).expect("it is new");
    put(&mut cutter, wide, Action::Insert, &[&CELLS]);
    put(&mut cutter, wide, Action::Update, &[&CELLS]);
    put(&mut cutter, secret, Action::UpdateFrom, &[&[Cell::Text(b"classified")], &[Cell::Integer(300)]]);
    put(&mut cutter, wide, Action::Delete, &[&CELLS]);
    let events = [
        Record::Truncate { tables: vec![secret, wide] },
        Record::TableAdded { table: wide },
        Record::TableChanged { table: secret, how: "why" },
    ];
    events.iter().try_for_each(|event| cutter.event(event)).expect("they are small");
    cutter.commit(position(2).as_str()).and_then(|()| cutter.cut_whole()).expect("it is new");
    cutter.take_ready().remove(0)
}

#[test]
fn a_stored_batch_of_format_1_reads_as_it_was_written() {
    let fresh = every_kind_of_record();
    let stored = hex::decode(STORED).unwrap();
    for batch in [Batch::decode(stored.into()).unwrap(), fresh.clone()] {
        assert_eq!(batch.header(), fresh.header());
        let contents = batch.unpack(&mut Decompressor::default()).unwrap();
        assert_eq!(contents.tables, [table("wide", 6), table("secret", 1)]);
        let records: Vec<_> = contents.records().map(Result::unwrap).collect();
        let Record::At { position: "000001", unix_micros: 1234, path } = &records[0] else { panic!("{records:?}") };
        assert_eq!(path.databases().collect::<Vec<_>>(), ["london", "tokyo"]);
        let (cells, old, new): (RowBuf<'_>, RowBuf<'_>, RowBuf<'_>) = (
            CELLS.into_iter().collect(),
            [Cell::Text(b"classified")].into_iter().collect(),
            [Cell::Integer(300)].into_iter().collect(),
        );
        let expected = [
            Record::Row { table: 0, change: Change::Insert { new: cells.row() } },
            Record::Row { table: 0, change: Change::Update { old: None, new: cells.row() } },
            Record::Row { table: 1, change: Change::Update { old: Some(old.row()), new: new.row() } },
            Record::Row { table: 0, change: Change::Delete { old: cells.row() } },
            Record::Truncate { tables: vec![1, 0] },
            Record::TableAdded { table: 0 },
            Record::TableChanged { table: 1, how: "why" },
            Record::Commit { position: "000002" },
        ];
        assert_eq!(records[1..], expected);
        assert_eq!(cells.row().cells().collect::<Vec<_>>(), CELLS);
    }
}

#[test]
fn a_filtered_batch_holds_nothing_of_the_other_tables() {
    let batch = every_kind_of_record().retain(|name| name.name == "wide", |_| true).unwrap();
    let contents = Batch::decode(batch.bytes().clone()).unwrap().unpack(&mut Decompressor::default()).unwrap();
    assert_eq!((batch.header().changes, contents.records().count()), (5, 7));
    let (header, payload): (trailgate_protocol::batch::Header, _) =
        encoding::decode_prefix(encoding::unseal(FORMAT_VERSION, batch.bytes()).unwrap()).unwrap();
    let everything = format!("{header:?} {}", Decompressor::default().decompress(payload).unwrap().escape_ascii());
    assert!(
        everything.contains("wide") && !everything.contains("secret") && !everything.contains("classified"),
        "{everything}"
    );
}

#[test]
fn any_cut_or_flipped_bit_in_a_batch_is_noticed() {
    let bytes = every_kind_of_record().bytes().to_vec();
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        assert!(Batch::decode(flipped.into()).is_err() && Batch::decode(bytes[..at].to_vec().into()).is_err());
    }
    assert_eq!(Batch::decode(encoding::seal(2, &[b"x"]).into()).unwrap_err(), FormatError::Version(2));
}

#[test]
fn the_greeting_is_frozen_and_picks_the_newest_shared_version() {
    assert_eq!(encoding::encode(&Hello::new(9)).unwrap(), [1, 1, 9]);
    let speaking = |oldest_version, newest_version| Hello { oldest_version, newest_version, incarnation: 0 };
    assert_eq!(speaking(1, 3).negotiate(&speaking(2, 5)), Ok(3));
    assert!(speaking(1, 1).negotiate(&speaking(2, 3)).unwrap_err().to_string().contains("upgrade"));
}

proptest! {
    #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// The checksum is made to match, as a faulty peer's would.
    #[test]
    fn a_damaged_payload_never_panics(edits in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4), cut: bool) {
        let batch = every_kind_of_record();
        let (header, payload): (trailgate_protocol::batch::Header, _) = encoding::decode_prefix(encoding::unseal(FORMAT_VERSION, batch.bytes()).unwrap()).unwrap();
        let mut raw = Decompressor::default().decompress(payload).unwrap();
        edits.iter().for_each(|(at, byte)| *at.get_mut(&mut raw) = *byte);
        raw.truncate(if cut { edits[0].0.index(raw.len()) } else { raw.len() });
        let packed = Compressor::default().compress(&raw).unwrap();
        let damaged = Batch::decode(encoding::seal(FORMAT_VERSION, &[&encoding::encode(&header).unwrap(), &packed]).into()).unwrap();
        if let Ok(contents) = damaged.unpack(&mut Decompressor::default()) {
            for record in contents.records().flatten() {
                prop_assert!(record.tables().iter().all(|&table| (table as usize) < contents.tables.len()));
                if let Record::Row { table, change } = record {
                    prop_assert_eq!(change.subject().cells().count(), contents.tables[table as usize].columns.len());
                }
            }
        }
        if let Ok(rows) = Chunk::unpack(&packed, &mut Decompressor::default()).as_ref().map_err(drop).and_then(|chunk| chunk.rows(6).map_err(drop)) {
            prop_assert!(rows.iter().all(|row| row.cells().count() == 6));
        }
        if let Ok(request) = encoding::decode::<Request>(&raw) {
            prop_assert_eq!(encoding::decode::<Request>(&encoding::encode(&request).unwrap()), Ok(request));
        }
    }

    #[test]
    fn a_damaged_header_or_message_never_panics(edits in prop::collection::vec((0..70usize, any::<u8>()), 1..4), cut in 0..400usize) {
        fn survives<T: serde::Serialize + serde::de::DeserializeOwned + PartialEq>(bytes: &[u8]) -> bool {
            encoding::decode_prefix::<T>(bytes).map_or(true, |(message, _)| encoding::decode(&encoding::encode(&message).unwrap()) == Ok(message))
        }
        let mut bytes = encoding::unseal(FORMAT_VERSION, every_kind_of_record().bytes()).unwrap().to_vec();
        edits.iter().for_each(|(at, byte)| bytes[*at] = *byte);
        bytes.truncate(cut);
        if let Ok(contents) = Batch::decode(encoding::seal(FORMAT_VERSION, &[&bytes]).into()).and_then(|batch| batch.unpack(&mut Decompressor::default())) {
            prop_assert!(contents.records().count() <= 9);
        }
        prop_assert!(survives::<Hello>(&bytes) && survives::<Ack>(&bytes) && survives::<SignedCommand>(&bytes));
        prop_assert!(survives::<Result<Outcome, Fault>>(&bytes) && survives::<Result<Catalog, Fault>>(&bytes));
    }

    /// Whatever is taken as a number reads back as the same one.
    #[test]
    fn no_text_panics_the_type_model(parts in prop::collection::vec(prop::sample::select(&["2024-01-02", "03:04", "0", "9", "99999999999999999999", "-", "+", ".", ":", " ", "T", "Z", "é", " BC"][..]), 0..7)) {
        let (text, integer) = (parts.concat(), Kind::Integer { bits: 64, unsigned: false });
        let kinds = [integer, Kind::Boolean, Kind::Float { bits: 32 }, Kind::Decimal { limit: Some((3, -2)) }, Kind::Date, Kind::Time { digits: 0 }, Kind::Instant { digits: 6 }];
        for (from, to) in kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to))) {
            if let Ok(Value::Integer(number)) = Value::read(Cell::Text(text.as_bytes()), from).fit(to) && from != (Kind::Float { bits: 32 }) {
                prop_assert_eq!(text.parse::<f64>().ok(), Some(number as f64));
            }
        }
    }

    #[test]
    fn a_key_is_the_packed_cells_of_its_columns(numbers in prop::collection::vec((any::<i64>(), 0..64u32, any::<bool>()), 1..8)) {
        let cells = || numbers.iter().map(|(number, shift, _)| Cell::Integer(number >> shift));
        let (row, key): (RowBuf<'_>, Vec<usize>) = (cells().collect(), (0..numbers.len()).filter(|&at| numbers[at].2).collect());
        let expected: RowBuf<'_> = cells().zip(&numbers).filter(|(_, (.., is_key))| *is_key).map(|(cell, _)| cell).collect();
        prop_assert!(row.row().cells().eq(cells()));
        prop_assert_eq!(row.row().key(&key), Some(expected.row().packed().into()));
    }
}

#[test]
fn sizes_past_the_limits_are_refused() {
    // A zstd frame that claims a gigabyte, and an encoded string that does.
    let bomb = [0x28, 0xb5, 0x2f, 0xfd, 0xa0, 0, 0, 0, 0x40];
    assert!(matches!(Decompressor::default().decompress(&bomb), Err(FormatError::TooLarge { bytes: 0x4000_0000, .. })));
    assert!(
        encoding::decode::<String>(&[252, 0, 0, 0, 0x40])
            .is_err_and(|error| error.to_string().contains("LimitExceeded"))
    );

    let mut cutter = cutter(start(), 0, 0, 1);
    let table = cutter.describe(table("huge", 1));
    cutter.at(position(1).as_str(), 0, Path::default()).unwrap();
    let fill = |out: &mut Vec<u8>| {
        let mut huge = vec![0; out.len() + encoding::MAX_ROW_BYTES];
        std::mem::swap(out, &mut huge);
        Ok(())
    };
    let refusal = cutter.row(table, Action::Insert, fill).unwrap_err().to_string();
    assert!(refusal.contains("too large") && refusal.contains("s.huge") && !cutter.has_ready(), "{refusal}");
}
