//! Reads the files that flags and variables name. A size limit guards against one such as `/dev/zero`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_TEXT_BYTES: u64 = 16 << 20;

/// A file's contents, or an error if it has more than `limit` bytes.
pub(super) fn read_at_most(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    // Without a capacity, even a small file takes many reads.
    let mut bytes = Vec::with_capacity(8 << 10);
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let text = format!("it is larger than the limit of {} MiB", limit >> 20);
        return Err(io::Error::other(text));
    }
    Ok(bytes)
}

/// A file's text, without byte-order marks, and with LF for the line ends CRLF and CR.
pub(super) fn read_text(path: &Path) -> io::Result<Vec<u8>> {
    let bytes = read_at_most(path, MAX_TEXT_BYTES)?;
    let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
    // Arguments need not be UTF-8, so text that does not decode is used as raw bytes.
    let text = if is_garbled { &bytes } else { text.as_bytes() };
    let mut lines = text.split(|&byte| byte == b'\r');
    let mut unix = lines.next().unwrap_or_default().to_vec();
    for line in lines {
        unix.push(b'\n');
        unix.extend(line.strip_prefix(b"\n").unwrap_or(line));
    }
    // Joining files with `cat` leaves marks in the middle, and raw bytes still have the first.
    let lines = unix.split_inclusive(|&byte| byte == b'\n');
    let lines = lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line));
    Ok(lines.flatten().copied().collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_byte_order_mark_stays_in_joined_files_or_beside_latin_1() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"\xef\xbb\xbfa \xe9\r\n\xef\xbb\xbfb").unwrap();
        assert_eq!(super::read_text(file.path()).unwrap(), b"a \xe9\nb");
    }
}
