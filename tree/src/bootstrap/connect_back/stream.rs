//! An encrypted byte stream over TCP, as two halves that different tasks can own.
//!
//! A record is a 16-bit length and that many bytes of Noise ciphertext. Records are numbered, so
//! one that is altered, dropped or repeated is an error. This file has only the two codecs;
//! `tokio-util` does the buffering, and turns records into a byte stream.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bytes::{BufMut, BytesMut};
use rankrun_process::debugger::SharedWord;
use snow::{HandshakeState, StatelessTransportState};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio_util::codec::{Decoder, Encoder, FramedRead, FramedWrite, LengthDelimitedCodec};
use tokio_util::io::{SinkWriter, StreamReader};

use crate::link::standby::RawWriter;

/// The size of Noise's authentication tag.
pub(super) const TAG: usize = 16;
const MAX_PLAINTEXT: usize = u16::MAX as usize - TAG;

/// The receiving half.
pub(crate) type Reader = StreamReader<FramedRead<OwnedReadHalf, Decryptor>, BytesMut>;
/// The sending half. It buffers, so it must be flushed.
pub(crate) type Writer = SinkWriter<FramedWrite<OwnedWriteHalf, Encryptor>>;

pub(super) fn invalid_data(error: snow::Error) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}

/// The two halves of `socket`, encrypted with the keys of a finished handshake.
pub(super) fn split(socket: TcpStream, state: HandshakeState) -> io::Result<(Reader, Writer)> {
    socket.set_nodelay(true)?;
    let cipher = Arc::new(
        state
            .into_stateless_transport_mode()
            .map_err(invalid_data)?,
    );
    let decryptor = Decryptor {
        records: LengthDelimitedCodec::builder()
            .length_field_type::<u16>()
            .new_codec(),
        cipher: Arc::clone(&cipher),
        nonce: 0,
    };
    let nonce = Arc::new(SharedWord::new()?);
    let encryptor = Encryptor { cipher, nonce };
    let (read, write) = socket.into_split();
    Ok((
        StreamReader::new(FramedRead::new(read, decryptor)),
        SinkWriter::new(FramedWrite::new(write, encryptor)),
    ))
}

/// The way for a standby process to add records to those of `writer`.
pub(crate) fn raw_writer(writer: &Writer) -> RawWriter {
    let records = writer.get_ref();
    let mut encryptor = records.encoder().clone();
    RawWriter {
        socket: records.get_ref().as_ref().as_raw_fd(),
        // Only a record that is too long fails.
        encode: Box::new(move |frame, buffer| _ = encryptor.encode(frame, buffer)),
    }
}

/// Decodes one record into its plaintext.
pub(crate) struct Decryptor {
    records: LengthDelimitedCodec,
    cipher: Arc<StatelessTransportState>,
    nonce: u64,
}

impl Decoder for Decryptor {
    type Item = BytesMut;
    type Error = io::Error;

    fn decode(&mut self, source: &mut BytesMut) -> io::Result<Option<BytesMut>> {
        let Some(record) = self.records.decode(source)? else {
            return Ok(None);
        };
        let mut plaintext = BytesMut::zeroed(record.len());
        let length = self
            .cipher
            .read_message(self.nonce, &record, &mut plaintext);
        plaintext.truncate(length.map_err(invalid_data)?);
        self.nonce += 1;
        Ok(Some(plaintext))
    }
}

/// Encodes plaintext into one or more records, straight into the write buffer.
#[derive(Clone)]
pub(crate) struct Encryptor {
    cipher: Arc<StatelessTransportState>,
    /// Shared with a standby process, so that no number is used twice.
    nonce: Arc<SharedWord>,
}

impl Encoder<&[u8]> for Encryptor {
    type Error = io::Error;

    fn encode(&mut self, data: &[u8], destination: &mut BytesMut) -> io::Result<()> {
        for plaintext in data.chunks(MAX_PLAINTEXT) {
            let length = plaintext.len() + TAG;
            destination.put_u16(length as u16);
            let start = destination.len();
            destination.resize(start + length, 0);
            let nonce = self.nonce.fetch_add(1, Ordering::SeqCst);
            self.cipher
                .write_message(nonce, plaintext, &mut destination[start..])
                .map_err(invalid_data)?;
        }
        Ok(())
    }
}
