//! Frames on a QUIC stream.

use super::lost;
use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use trailgate_protocol::encoding::{self, FormatError, MAX_MESSAGE_BYTES, MAX_PAYLOAD_BYTES};
use trailgate_protocol::fault::Fault;
use trailgate_protocol::link::{Feed, Request};

/// A payload that does not compress, and its header.
const MAX_DATA_BYTES: usize = MAX_PAYLOAD_BYTES + MAX_MESSAGE_BYTES;

pub struct Stream {
    pub sender: Sender,
    pub receiver: Receiver,
}

pub struct Sender(quinn::SendStream);

/// A read that is dropped half way loses its place in the stream.
pub struct Receiver(quinn::RecvStream);

impl From<(quinn::SendStream, quinn::RecvStream)> for Stream {
    fn from((send, receive): (quinn::SendStream, quinn::RecvStream)) -> Self {
        Self { sender: Sender(send), receiver: Receiver(receive) }
    }
}

impl Stream {
    pub async fn open(connection: &quinn::Connection) -> Result<Self, Fault> {
        Ok(connection.open_bi().await.map_err(lost)?.into())
    }

    pub async fn request(connection: &quinn::Connection, request: &Request) -> Result<Self, Fault> {
        let mut stream = Self::open(connection).await?;
        stream.sender.send(request).await?;
        Ok(stream)
    }
}

fn framed(frame: Bytes) -> [Bytes; 2] {
    [Bytes::copy_from_slice(&(frame.len() as u32).to_be_bytes()), frame]
}

impl Sender {
    pub async fn frame(&mut self, frame: Bytes) -> Result<(), Fault> {
        self.0.write_all_chunks(&mut framed(frame)).await.map_err(lost)
    }

    pub async fn send<T: Serialize>(&mut self, message: &T) -> Result<(), Fault> {
        self.frame(encoding::encode(message)?.into()).await
    }

    pub async fn reply<T: Serialize>(&mut self, reply: Result<T, Fault>) -> Result<(), Fault> {
        self.send(&reply).await
    }

    pub async fn data(&mut self, data: Bytes) -> Result<(), Fault> {
        let announcement = encoding::encode(&Ok::<_, Fault>(Feed::Data))?;
        self.0.write_all_chunks(&mut [framed(announcement.into()), framed(data)].concat()).await.map_err(lost)
    }
}

impl Receiver {
    async fn frame_within(&mut self, limit: usize) -> Result<Bytes, Fault> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length).await.map_err(lost)?;
        let length = u32::from_be_bytes(length) as usize;
        FormatError::check_size(length, limit).map_err(lost)?;
        // Zeroed pages cost nothing until the bytes really arrive.
        let mut frame = vec![0; length];
        self.0.read_exact(&mut frame).await.map_err(lost)?;
        Ok(frame.into())
    }

    pub async fn frame(&mut self) -> Result<Bytes, Fault> {
        self.frame_within(MAX_MESSAGE_BYTES).await
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Fault> {
        encoding::decode(&self.frame().await?).map_err(lost)
    }

    pub async fn reply<T: DeserializeOwned>(&mut self) -> Result<T, Fault> {
        self.receive().await?
    }

    /// The next batch or chunk, or `None` once the other end has said that there are no more.
    pub async fn data(&mut self) -> Result<Option<Bytes>, Fault> {
        match self.reply().await? {
            Feed::Data => self.frame_within(MAX_DATA_BYTES).await.map(Some),
            Feed::End => Ok(None),
            Feed::Start => Err(lost("the stream started twice")),
        }
    }

    /// Returns when the other end is gone.
    pub async fn closed(&mut self) {
        while let Ok(Some(_)) = self.0.read(&mut [0; 1]).await {}
    }
}
