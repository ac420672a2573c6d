//! Sends what is meant for a terminal to another, while a full-screen program has the first.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// How much of the end of the diverted output is kept.
const KEPT_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct Diversion {
    to: Arc<OwnedFd>,
    kept: VecDeque<u8>,
}

impl Diversion {
    pub(super) fn new(to: Arc<OwnedFd>) -> Self {
        let kept = VecDeque::new();
        Self { to, kept }
    }

    /// Blocks. An error means that the other terminal is closed, and the bytes are still kept.
    pub(super) fn write(&mut self, mut bytes: &[u8]) {
        self.kept.extend(bytes);
        self.kept
            .drain(..self.kept.len().saturating_sub(KEPT_BYTES));
        while let Ok(written @ 1..) = nix::unistd::write(&self.to, bytes) {
            bytes = &bytes[written..];
        }
    }

    /// The end of what the first terminal has missed.
    pub(super) fn into_missed(self) -> Vec<u8> {
        self.kept.into()
    }
}
