//! The greeting, which a proxy sends first: a fixed marker, its version and a newline.
//!
//! The marker lets the parent skip whatever a login shell printed. This format never changes, so
//! that any two versions can tell that they differ.

use bytes::Buf;
use tokio::io::AsyncReadExt;

use super::Link;
use crate::protocol::LinkFailure;

const MARKER: &[u8] = b"\0rankrun-proxy ";
/// How much a login may print before the proxy is given up on.
const MAX_NOISE: usize = 1 << 20;
const MAX_VERSION: usize = 100;

/// A digest of every type on the wire. It tells apart two builds of one version number that would
/// misread each other. A test of the `rankrun` crate fails, with the new value, when a type
/// changes.
pub const PROTOCOL: u32 = 0x3d63_aba7;

/// The version that both ends of a link must share.
pub fn version() -> String {
    format!("{}+{PROTOCOL:08x}", env!("CARGO_PKG_VERSION"))
}

/// The greeting, to be written ahead of all frames.
pub(crate) fn greeting() -> Vec<u8> {
    [MARKER, version().as_bytes(), b"\n"].concat()
}

impl Link {
    /// Reads up to the end of the other side's greeting.
    pub async fn await_greeting(&mut self) -> Result<(), LinkFailure> {
        let mut searched = 0;
        loop {
            // Not `memchr`: its first call runs CPUID, which costs 35 µs in a virtual machine.
            let mut windows = self.unread[searched..].windows(MARKER.len());
            if let Some(at) = windows.position(|window| window == MARKER) {
                searched += at;
                let after = &self.unread[searched + MARKER.len()..];
                if let Some(end) = after.iter().position(|&byte| byte == b'\n') {
                    let theirs = after[..end.min(MAX_VERSION)].escape_ascii().to_string();
                    self.unread.advance(searched + MARKER.len() + end + 1);
                    let ours = version();
                    return match theirs == ours {
                        true => Ok(()),
                        false => Err(LinkFailure::Version { theirs, ours }),
                    };
                }
            } else {
                searched = self.unread.len().saturating_sub(MARKER.len());
            }
            if self.unread.len() > MAX_NOISE {
                let start = self.unread[..40].escape_ascii();
                let what = format!("over {MAX_NOISE} bytes that start \"{start}\"");
                return Err(LinkFailure::Junk(what));
            }
            self.unread.reserve(1024);
            if !matches!(self.reader.read_buf(&mut self.unread).await, Ok(1..)) {
                return Err(LinkFailure::Closed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn rest_after_greeting(bytes: Vec<u8>) -> Result<Vec<u8>, LinkFailure> {
        let mut link = Link::new(std::io::Cursor::new(bytes), tokio::io::sink());
        link.await_greeting().await?;
        let mut rest = link.unread.to_vec();
        link.reader.read_to_end(&mut rest).await.unwrap();
        Ok(rest)
    }

    #[tokio::test]
    async fn login_noise_of_any_length_is_skipped_and_nothing_after_it_is_lost() {
        for noise in 0..2100 {
            let bytes = [&vec![b'x'; noise], &greeting()[..], b"next"].concat();
            assert_eq!(rest_after_greeting(bytes).await.unwrap(), b"next");
        }
    }

    #[tokio::test]
    async fn another_version_is_named() {
        let failure = rest_after_greeting([MARKER, b"9.9.9+0\n"].concat())
            .await
            .unwrap_err();
        assert!(matches!(failure, LinkFailure::Version { theirs, .. } if theirs == "9.9.9+0"));
    }

    #[tokio::test]
    async fn endless_noise_is_refused() {
        let failure = rest_after_greeting(vec![b'y'; 3 * MAX_NOISE])
            .await
            .unwrap_err();
        assert!(matches!(failure, LinkFailure::Junk(_)));
    }
}
