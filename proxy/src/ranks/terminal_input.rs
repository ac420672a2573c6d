//! Passes standard input through a terminal unchanged, although a terminal reads lines of limited
//! length and has no lasting end-of-file.
//!
//! The terminal must be one from [`open_input_pty`](rankrun_process::terminal::open_input_pty).

use std::time::Duration;

use rankrun_process::terminal::{END_OF_FILE, LITERAL_NEXT};
use tokio::net::unix::pipe;

/// Linux drops what a line has beyond 4,095 bytes, so a line is passed on in parts of this size.
const MAX_PART: usize = 4000;
/// How long a read waits for each end-of-file after the first.
const END_INTERVAL: Duration = Duration::from_millis(100);

/// Turns bytes into the keys that make a terminal's reader get them.
#[derive(Default)]
pub(super) struct Encoder {
    /// How many bytes the terminal holds of a line that its reader cannot read yet.
    held: usize,
}

impl Encoder {
    pub(super) fn encode(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut keys = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            if self.held == MAX_PART {
                keys.extend(self.flush());
            }
            if byte == END_OF_FILE || byte == LITERAL_NEXT {
                keys.push(LITERAL_NEXT);
            }
            keys.push(byte);
            self.held = if byte == b'\n' { 0 } else { self.held + 1 };
        }
        keys
    }

    /// The key that passes on a line without its newline, if there is such a line.
    pub(super) fn flush(&mut self) -> Option<u8> {
        (std::mem::take(&mut self.held) > 0).then_some(END_OF_FILE)
    }
}

/// Gives every read of a terminal end-of-file, until the rank closes it. One key ends only one read,
/// and closing this side would make the other no terminal.
pub(super) async fn repeat_end_of_file(terminal: pipe::Sender) {
    while super::stdin::write_all(&terminal, &[END_OF_FILE]).await {
        tokio::time::sleep(END_INTERVAL).await;
    }
}
