//! `-configfile`: a job's programs, one a line, in the syntax of the command line.
//!
//! Words are quoted as in a shell, and nothing is expanded. `#` starts a comment, and a line that
//! ends in a backslash goes on in the next.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use super::files::read_text;
use super::table::{Table, Word};
use super::words;
use super::words::Section;
use super::{Part, UsageError};

/// Reads the file's sections, adding the flags that hold for the whole job to `job`.
pub(super) fn read(
    table: &mut Table,
    path: &Path,
    job: &mut Vec<Word>,
) -> Result<Vec<Part>, UsageError> {
    let name = path.display();
    let text = read_text(path)
        .map_err(|cause| UsageError(format!("cannot read the config file {name}: {cause}")))?;

    let mut parts = Vec::new();
    let mut line = Vec::new();
    let pieces = text.split(|&byte| byte == b'\n').chain([&b""[..]]);
    for (piece, number) in pieces.map(<[u8]>::trim_ascii_end).zip(1..) {
        if piece.trim_ascii_start().starts_with(b"#") {
            continue;
        }
        line.extend(piece);
        // A final backslash that is escaped or in a comment leaves the words complete. The piece is
        // tried first, so that a line of thousands of pieces is not split again for each.
        let is_complete = |text: &[u8]| shlex::bytes::split(text).is_some();
        if piece.ends_with(b"\\") && !(is_complete(piece) && is_complete(&line)) {
            line.pop();
        } else {
            read_line(table, &std::mem::take(&mut line), job, &mut parts)
                .map_err(|error| UsageError(format!("{name}, line {number}: {error}")))?;
        }
    }
    if parts.iter().all(|part| part.command.is_empty()) {
        return Err(UsageError(format!(
            "the config file {name} names no program"
        )));
    }
    Ok(parts)
}

fn read_line(
    table: &mut Table,
    line: &[u8],
    job: &mut Vec<Word>,
    parts: &mut Vec<Part>,
) -> Result<(), UsageError> {
    if line.contains(&0) {
        return Err(UsageError("this is not a text file".into()));
    }
    let typed = shlex::bytes::split(line)
        .ok_or_else(|| UsageError("a quotation mark is not closed".into()))?;
    let sections = words::split(table, typed.into_iter().map(OsString::from_vec), job)?;
    let has_words = |it: &Section| it.flags.len() + it.per_program.len() + it.command.len() > 0;
    for section in sections.into_iter().filter(has_words) {
        let part = Part::read(table, section)?;
        if part.flags.configfile.is_some() {
            return Err(UsageError("a config file cannot name another".into()));
        }
        parts.push(part);
    }
    Ok(())
}
