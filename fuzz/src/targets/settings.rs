//! The form of input that the targets for users' text share: lines of `NAME=value`, and then,
//! after a line `FILE`, the contents of a file that those settings may name as `f`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

pub(super) const FILE: &str = "f";

pub(super) struct Settings<'a>(pub(super) Vec<(&'a OsStr, &'a OsStr)>);

impl<'a> Settings<'a> {
    /// Also writes the file, and returns its contents.
    pub(super) fn read(input: &'a [u8]) -> (Self, &'a [u8]) {
        let (lines, file) = split_once(input, b"\nFILE\n").unwrap_or((input, b""));
        std::fs::write(FILE, file).unwrap();
        // No argument or variable can hold a NUL.
        let lines = lines.split(|&byte| byte == b'\n' || byte == 0);
        let pairs = lines.filter_map(|line| split_once(line, b"="));
        let pairs = pairs.map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)));
        (Self(pairs.collect()), file)
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a OsStr> {
        let found = self.0.iter().find(|(known, _)| *known == name);
        found.map(|(_, value)| *value)
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.to_string_lossy().into_owned())
    }
}

fn split_once<'a>(bytes: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = memchr::memmem::find(bytes, separator)?;
    Some((&bytes[..at], &bytes[at + separator.len()..]))
}
