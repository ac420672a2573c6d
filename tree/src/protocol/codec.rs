//! Encodes messages as frames. This is the only module that uses the serialiser.
//!
//! A frame is a 12-byte header, the message in postcard, and a payload. The header holds a fixed
//! magic number and the two lengths, little-endian; the magic number makes junk fail at once
//! instead of being read as a length. Bulk data goes in the payload, so that it is forwarded
//! without a copy.

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Down, FencePiece, Order, Report, Up};

const MAGIC: [u8; 4] = *b"\xf7rr\x01";
const HEADER: usize = 12;

/// The largest frame that a link carries.
pub const MAX_FRAME: usize = 256 << 20;

/// A type that travels on a link.
pub trait Message: Serialize + DeserializeOwned + Send + 'static {
    /// The field that travels as the frame's payload, and that serde skips.
    fn payload(&mut self) -> Option<&mut Bytes>;
}

impl Order {
    /// The field that travels as a frame's payload.
    pub fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Fence(FencePiece { data, .. }) | Self::Stdin(data) | Self::Keys(_, data) => {
                Some(data)
            }
            _ => None,
        }
    }
}

impl Report {
    /// The field that travels as a frame's payload.
    pub fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Fence(FencePiece { data, .. }) | Self::Output { bytes: data, .. } => Some(data),
            _ => None,
        }
    }
}

impl Message for Down {
    fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Order { order, .. } => order.payload(),
            Self::Piece(_, piece) => Some(&mut piece.data),
            _ => None,
        }
    }
}

impl Message for Up {
    fn payload(&mut self) -> Option<&mut Bytes> {
        match self {
            Self::Report { report, .. } => report.payload(),
            _ => None,
        }
    }
}

/// An encoded message. Clones share the bytes, so one encoding serves every child.
#[derive(Clone, Debug)]
pub struct Frame {
    /// The header and the message.
    pub head: Bytes,
    /// The payload.
    pub payload: Bytes,
}

/// Why bytes are not a frame.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// They do not start with the magic number.
    #[error("\"{}\"", .0.escape_ascii())]
    Junk(Vec<u8>),
    /// The frame is larger than [`MAX_FRAME`].
    #[error("a message of {0} bytes, past the limit of {MAX_FRAME}")]
    TooLarge(u64),
    /// The message in it is damaged.
    #[error("a damaged message ({0})")]
    Damaged(#[from] postcard::Error),
}

/// Encodes a message.
pub fn encode(mut message: impl Message) -> Frame {
    let payload = message.payload().map(std::mem::take).unwrap_or_default();
    let mut head = Vec::with_capacity(64);
    head.resize(HEADER, 0);
    let mut head = postcard::to_extend(&message, head).expect("wire types always serialise");
    // A length past 32 bits stays past the limit, which the receiver reports.
    let length = |bytes: usize| u32::try_from(bytes).unwrap_or(u32::MAX).to_le_bytes();
    let header = [MAGIC, length(head.len() - HEADER), length(payload.len())];
    head[..HEADER].copy_from_slice(header.as_flattened());
    Frame {
        head: head.into(),
        payload,
    }
}

/// Takes the first message off `buffer`. If it is not all there, makes room for the rest.
pub fn decode<M: Message>(buffer: &mut BytesMut) -> Result<Option<M>, DecodeError> {
    if !MAGIC.starts_with(&buffer[..buffer.len().min(MAGIC.len())]) {
        return Err(DecodeError::Junk(buffer[..buffer.len().min(40)].to_vec()));
    }
    let Some(mut lengths) = buffer.get(MAGIC.len()..HEADER) else {
        return Ok(None);
    };
    let (message, payload) = (lengths.get_u32_le(), lengths.get_u32_le());
    let size = HEADER as u64 + u64::from(message) + u64::from(payload);
    if size > MAX_FRAME as u64 {
        return Err(DecodeError::TooLarge(size));
    }
    if buffer.len() < size as usize {
        buffer.reserve(size as usize - buffer.len());
        return Ok(None);
    }
    let mut decoded: M = postcard::from_bytes(&buffer[HEADER..HEADER + message as usize])?;
    buffer.advance(HEADER + message as usize);
    let payload = buffer.split_to(payload as usize);
    if let Some(field) = decoded.payload() {
        *field = payload.freeze();
    }
    Ok(Some(decoded))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::protocol::{Stream, WorldId};

    fn message() -> impl Strategy<Value = Up> {
        let bytes = || proptest::collection::vec(any::<u8>(), 0..300).prop_map(Bytes::from);
        let report = prop_oneof![
            (any::<u32>(), bytes()).prop_map(|(rank, bytes)| Report::Output {
                rank,
                stream: Stream::Stderr,
                bytes
            }),
            (any::<bool>(), bytes())
                .prop_map(|(last, data)| Report::Fence(FencePiece { data, last })),
            any::<(u32, Vec<(u32, i32)>)>().prop_map(|(host, pids)| Report::Started(
                host,
                pids,
                Vec::new()
            )),
            Just(Report::Done),
        ];
        (any::<(u32, u32)>(), report).prop_map(|((launch, world), report)| Up::Report {
            world_id: WorldId { launch, world },
            report,
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_survive_any_split(
            messages in proptest::collection::vec(message(), 0..8),
            step in 1..200usize,
        ) {
            let frames = messages.iter().cloned().map(encode);
            let wire: Vec<u8> = frames.flat_map(|f| [f.head, f.payload].concat()).collect();
            let (mut buffer, mut decoded) = (BytesMut::new(), Vec::<Up>::new());
            for piece in wire.chunks(step) {
                buffer.extend_from_slice(piece);
                while let Some(message) = decode(&mut buffer)? {
                    decoded.push(message);
                }
            }
            prop_assert_eq!(decoded, messages);
            prop_assert!(buffer.is_empty());
        }

        #[test]
        fn a_frame_of_junk_is_refused_or_consumed(
            body in proptest::collection::vec(any::<u8>(), 0..64),
        ) {
            let header = [MAGIC, (body.len() as u32).to_le_bytes(), [0; 4]];
            let mut buffer = BytesMut::from(&[header.as_flattened(), &body].concat()[..]);
            if let Ok(message) = decode::<Down>(&mut buffer) {
                prop_assert!(message.is_some() && buffer.is_empty());
            }
        }
    }

    #[test]
    fn text_is_refused_at_its_first_byte() {
        let error = decode::<Up>(&mut BytesMut::from("h")).unwrap_err();
        assert_eq!(error.to_string(), "\"h\"");
    }

    #[test]
    fn a_huge_length_is_refused_before_any_memory_is_taken() {
        let mut buffer = BytesMut::from([MAGIC, [0xff; 4], [0xff; 4]].as_flattened());
        let result = decode::<Up>(&mut buffer);
        assert!(matches!(result, Err(DecodeError::TooLarge(_))));
    }
}
