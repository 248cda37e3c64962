//! Between a node and a database server: falls silent without closing, or loses the reply to a COMMIT.

use super::POLL;
use anyhow::Result;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};

#[derive(Default)]
struct State {
    /// A connection goes silent when this is no longer what it was at its start.
    era: AtomicU64,
    loses_next_commit_reply: AtomicBool,
}

pub struct TcpProxy {
    pub port: u16,
    state: Arc<State>,
}

/// In PostgreSQL's protocol, or in MySQL's.
fn ends_with_commit(bytes: &[u8]) -> bool {
    bytes.ends_with(b"\x0bCOMMIT\0") || bytes.ends_with(b"COMMIT")
}

fn pipe(state: &Weak<State>, era: u64, mut from: TcpStream, mut to: TcpStream) -> std::io::Result<()> {
    let mut buffer = vec![0; 65_536];
    from.set_read_timeout(Some(POLL))?;
    to.set_nodelay(true)?;
    while let Some(state) = state.upgrade() {
        let read = from.read(&mut buffer);
        match read {
            _ if state.era.load(SeqCst) != era => std::thread::sleep(POLL),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => break,
            Ok(length) if ends_with_commit(&buffer[..length]) && state.loses_next_commit_reply.swap(false, SeqCst) => {
                from.shutdown(Shutdown::Both)?;
                return to.write_all(&buffer[..length]).and_then(|()| to.shutdown(Shutdown::Write));
            }
            Ok(length) if to.write_all(&buffer[..length]).is_err() => break,
            Ok(_) => {}
        }
    }
    to.shutdown(Shutdown::Both)
}

impl TcpProxy {
    pub fn start(server_port: u16) -> Result<Self> {
        let (port, state) = (crate::servers::free_port(), Arc::new(State::default()));
        let (listener, weak) = (TcpListener::bind(("127.0.0.1", port))?, Arc::downgrade(&state));
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Some(era) = weak.upgrade().map(|state| state.era.load(SeqCst)).filter(|era| *era != u64::MAX)
                else {
                    break;
                };
                let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else { continue };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    if let (Ok(from), Ok(to), weak) = (from.try_clone(), to.try_clone(), weak.clone()) {
                        std::thread::spawn(move || pipe(&weak, era, from, to));
                    }
                }
            }
        });
        Ok(Self { port, state })
    }

    /// The connections that are open now stay open, and pass nothing more. New ones work.
    pub fn go_silent(&self) {
        self.state.era.fetch_add(1, SeqCst);
    }

    pub fn lose_next_commit_reply(&self) {
        self.state.loses_next_commit_reply.store(true, SeqCst);
    }

    pub fn has_lost_it(&self) -> bool {
        !self.state.loses_next_commit_reply.load(SeqCst)
    }
}

impl Drop for TcpProxy {
    fn drop(&mut self) {
        // One last connection wakes the listener, which then sees that it is over.
        self.state.era.store(u64::MAX, SeqCst);
        drop(TcpStream::connect(("127.0.0.1", self.port)));
    }
}
