//! What Trailgate's triggers cost the application: with no capture, as a one-way source, and as a peer.
//!
//! The nodes are stopped while the application writes, so that only its own work is timed.

use super::{Bench, median};
use crate::database::{Database, Engine};
use crate::mesh::Mesh;
use crate::servers::PostgresServer;
use crate::workload::series;
use anyhow::Result;
use std::time::Instant;

const ROWS: u64 = 100_000;
const SINGLES: u64 = 10_000;
const FLOWS: [Option<&str>; 3] = [None, Some("from = 'a'\nto = 'b'"), Some("peers = ['a', 'b']")];

/// Microseconds for each row: of one-row updates that each commit, of one large update, and of one large insert.
fn time_writes(database: &Database, round: u64) -> Result<[f64; 3]> {
    let (mut session, mut random) = (database.session()?, fastrand::Rng::with_seed(round));
    let mut time = |rows: u64, work: &mut dyn FnMut(&mut crate::database::Session) -> Result<()>| {
        let started = Instant::now();
        work(&mut session).map(|()| started.elapsed().as_secs_f64() * 1e6 / rows as f64)
    };
    let insert = format!("INSERT INTO t SELECT n + {}, n, 'some text' FROM {}", round * ROWS, series(ROWS));
    Ok([
        time(SINGLES, &mut |session| {
            session.repeat("UPDATE t SET v = v + 1 WHERE id = $1", (0..SINGLES).map(|_| random.i64(1..=ROWS as i64)))
        })?,
        time(ROWS, &mut |session| session.run(&format!("UPDATE t SET v = v + 1 WHERE id <= {ROWS}")))?,
        time(ROWS, &mut |session| session.run(&insert))?,
    ])
}

pub(super) fn run(bench: &mut Bench<'_>) -> Result<()> {
    let server = PostgresServer::start(
        bench.installation,
        "shared_buffers = 1GB\nmax_wal_size = 8GB\nsynchronous_commit = off\n",
    )?;
    for engine in [Engine::Postgres, Engine::Sqlite] {
        let create = || if engine == Engine::Postgres { server.reach.create_database() } else { engine.create() };
        let mut cases = Vec::new();
        for flow in FLOWS {
            let database = create()?;
            database.path().map_or(Ok(()), |_| database.run("PRAGMA journal_mode = WAL"))?;
            database.run(&format!("CREATE TABLE t (id bigint NOT NULL PRIMARY KEY, v bigint, note text); INSERT INTO t SELECT n, n, 'some text' FROM {}", series(ROWS)))?;
            let mut mesh = flow
                .map(|flow| {
                    Mesh::with_binary(
                        bench.binary.clone(),
                        &[("a", &database), ("b", &create()?)],
                        &format!("[flows.main]\n{flow}"),
                    )
                })
                .transpose()?;
            if let Some(mesh) = &mut mesh {
                mesh.start_all().and_then(|()| mesh.wait())?;
                mesh.kill_all();
            }
            cases.push((database, mesh, Vec::new()));
        }
        for round in 1..=bench.options.rounds {
            cases
                .iter_mut()
                .try_for_each(|(database, _, times)| time_writes(database, round).map(|took| times.push(took)))?;
        }
        for (nth, work) in ["one-row updates", "large update", "large insert"].iter().enumerate() {
            let [plain, one_way, peer] = [0, 1, 2].map(|case| median(cases[case].2.iter().map(|times| times[nth])));
            let figures = [("uncaptured_micros", plain), ("one_way_micros", one_way), ("peer_micros", peer)];
            bench.report.add("triggers", &format!("{engine:?}, {work}"), &figures);
        }
    }
    Ok(())
}
