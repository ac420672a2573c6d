//! The key-value store of one world on one host, and the chunks in which a fence carries it.
//!
//! A chunk is a sequence of records: two little-endian `u32` lengths, the key, the value. It has no
//! header, so chunks can be joined. Keys and values stay slices of the chunk that brought them.

use std::collections::HashMap;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::{ProtocolError, limits};

/// A chunk is closed once it is this long, so that no link has to hold a whole fence.
const CHUNK: usize = 256 << 10;

/// What an entry is charged beyond its bytes, so that tiny entries also reach the limit.
const ENTRY: usize = 2 * size_of::<Bytes>();

#[derive(Debug, Default)]
pub(crate) struct Store {
    entries: HashMap<Bytes, Bytes>,
    size: u64,
    /// This host's puts since the last fence: the closed chunks, the open one, and their size.
    closed: Vec<Bytes>,
    open: BytesMut,
    unsent: usize,
    /// The rank that made each of those puts.
    putters: Vec<u32>,
}

impl Store {
    pub(crate) fn with(entries: impl IntoIterator<Item = (Vec<u8>, Vec<u8>)>) -> Self {
        let mut store = Self::default();
        for (key, value) in entries {
            store.insert(key.into(), value.into());
        }
        store
    }

    pub(crate) fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.entries.get(key).map(|value| &value[..])
    }

    /// Sets a key on this host only.
    pub(crate) fn set(&mut self, key: &[u8], value: &[u8]) -> Result<(), ProtocolError> {
        let mut entry = Bytes::from([key, value].concat());
        self.insert(entry.split_to(key.len()), entry);
        self.check_size()
    }

    /// Sets a key on this host now, and on all hosts at the next fence.
    pub(crate) fn put(&mut self, rank: u32, key: &[u8], value: &[u8]) -> Result<(), ProtocolError> {
        self.unsent += ENTRY + key.len() + value.len();
        ProtocolError::limit(
            "data between two fences",
            self.unsent,
            limits::PUTS_PER_FENCE,
        )?;
        if self.open.len() + key.len() + value.len() > CHUNK {
            self.close_chunk();
        }
        put_record(&mut self.open, key, value);
        self.putters.push(rank);
        self.set(key, value)
    }

    /// One chunk with the latest value of each key that the chosen ranks have put since the last
    /// fence. The puts stay unsent, because the next fence must still take them to all hosts.
    pub(crate) fn puts_of(&mut self, is_chosen: impl Fn(u32) -> bool) -> Bytes {
        self.close_chunk();
        let records = (self.closed.iter().cloned())
            .flat_map(|mut chunk| std::iter::from_fn(move || take_record(&mut chunk)));
        let latest: HashMap<_, _> = (records.zip(&self.putters))
            .filter_map(|(record, &rank)| is_chosen(rank).then_some(record))
            .collect();
        let mut chunk = BytesMut::new();
        for (key, value) in latest {
            put_record(&mut chunk, &key, &value);
        }
        chunk.freeze()
    }

    /// The puts since the last call.
    pub(crate) fn take_chunks(&mut self) -> Vec<Bytes> {
        self.close_chunk();
        self.unsent = 0;
        self.putters.clear();
        std::mem::take(&mut self.closed)
    }

    pub(crate) fn add_chunk(&mut self, mut chunk: Bytes) -> Result<(), ProtocolError> {
        while !chunk.is_empty() {
            let (key, value) = take_record(&mut chunk).ok_or(ProtocolError::DamagedFence)?;
            self.insert(key, value);
        }
        self.check_size()
    }

    fn close_chunk(&mut self) {
        if !self.open.is_empty() {
            self.closed.push(std::mem::take(&mut self.open).freeze());
        }
    }

    fn insert(&mut self, key: Bytes, value: Bytes) {
        let charge = |key: &Bytes, value: &Bytes| (ENTRY + key.len() + value.len()) as u64;
        // The old key has to go too, or it would keep its whole chunk alive.
        if let Some((key, value)) = self.entries.remove_entry(&key) {
            self.size -= charge(&key, &value);
        }
        self.size += charge(&key, &value);
        self.entries.insert(key, value);
    }

    fn check_size(&self) -> Result<(), ProtocolError> {
        if self.size > limits::STORE {
            return Err(ProtocolError::StoreFull);
        }
        Ok(())
    }
}

fn put_record(chunk: &mut BytesMut, key: &[u8], value: &[u8]) {
    chunk.put_u32_le(key.len() as u32);
    chunk.put_u32_le(value.len() as u32);
    chunk.put_slice(key);
    chunk.put_slice(value);
}

fn take_record(chunk: &mut Bytes) -> Option<(Bytes, Bytes)> {
    let key = chunk.try_get_u32_le().ok()? as usize;
    let value = chunk.try_get_u32_le().ok()? as usize;
    (key.checked_add(value)? <= chunk.len()).then(|| (chunk.split_to(key), chunk.split_to(value)))
}
