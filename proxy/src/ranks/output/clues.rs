//! Known causes of failure that show only in the first things a rank writes to standard error.

use memchr::memmem;

use crate::wire::Clue;

/// How much of each rank's standard error is searched.
pub(super) const SEARCHED: usize = 4096;

/// What glibc's loader says of a missing library, symbol or symbol version.
const LOADER: [&str; 3] = [
    "error while loading shared libraries: ",
    "symbol lookup error: ",
    "' not found (required by ",
];
/// MPICH and its kin quote the first PMI message when they cannot write it.
const UNSENT_INIT: &str = "cmd=init pmi_version=";

pub(super) fn find(stderr: &[u8]) -> Option<Clue> {
    let stderr = &stderr[..stderr.len().min(SEARCHED)];
    stderr.split(|&byte| byte == b'\n').find_map(|line| {
        let has = |words: &str| memmem::find(line, words.as_bytes()).is_some();
        if LOADER.into_iter().any(has) {
            Some(Clue::Loader(
                String::from_utf8_lossy(line).replace(char::is_control, " "),
            ))
        } else {
            has(UNSENT_INIT).then_some(Clue::PmiSocketClosed)
        }
    })
}
