//! Finds a program's file, as a shell would.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::NixPath;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, access};

/// The `PATH` of a plain login.
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// Looks for `name` in `directories`, unless it has a slash. Relative paths start from `base`.
///
/// A file that is there but not executable is returned if there is no better one, so that running
/// it gives the true error.
pub fn find_program(
    name: &OsStr,
    directories: impl IntoIterator<Item = PathBuf>,
    base: &Path,
) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        let path = base.join(name);
        let missing = path
            .metadata()
            .is_err_and(|e| e.kind() == std::io::ErrorKind::NotFound);
        return (!missing).then_some(path);
    }
    let mut second_best = None;
    for path in directories.into_iter().map(|d| base.join(d).join(name)) {
        if path.is_file() {
            if access(&path, AccessFlags::X_OK).is_ok() {
                return Some(path);
            }
            second_best.get_or_insert(path);
        }
    }
    second_best
}

/// Looks for `name` on this process's `PATH`, and makes the result absolute.
pub fn find_on_path(name: impl AsRef<OsStr>) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into());
    let found = find_program(name.as_ref(), std::env::split_paths(&path), Path::new(""))?;
    std::path::absolute(found).ok()
}

/// Looks for one of the system's tools. A process that a scheduler started may have a bare `PATH`.
pub fn find_tool(name: &str) -> Option<PathBuf> {
    let usual = std::env::split_paths(DEFAULT_PATH);
    find_on_path(name).or_else(|| find_program(name.as_ref(), usual, Path::new("")))
}

/// The interpreter in a script's `#!` line, and its one argument. As for the kernel, the carriage
/// return of a Windows line end is part of the line. A relative `path` starts from `directory`.
pub fn interpreter_of(
    directory: impl AsFd,
    path: &(impl NixPath + ?Sized),
) -> Option<(PathBuf, Option<OsString>)> {
    let flags = OFlag::O_RDONLY | OFlag::O_CLOEXEC;
    let file = openat(directory, path, flags, Mode::empty()).ok()?;
    let mut start = [0; 256];
    let read = nix::unistd::read(file, &mut start).ok()?;
    let mut lines = start[..read].strip_prefix(b"#!")?.split(|&b| b == b'\n');
    let line = lines.next()?.trim_ascii_start();
    let mut words = line.splitn(2, |byte| b" \t".contains(byte));
    let name = words.next().filter(|name| !name.is_empty())?;
    let argument = words.next().map(<[u8]>::trim_ascii);
    let argument = argument.filter(|argument| !argument.is_empty());
    Some((
        OsStr::from_bytes(name).into(),
        argument.map(|argument| OsStr::from_bytes(argument).into()),
    ))
}
