//! Folders that only this user can enter, and whose `flock` shows that their proxy is alive.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use nix::fcntl::{Flock, FlockArg};
use nix::unistd::{AccessFlags, access, geteuid};

/// Makes a directory that only this user can enter.
pub(crate) fn make_private(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

pub(crate) fn try_lock(directory: File) -> nix::Result<Flock<File>> {
    Flock::lock(directory, FlockArg::LockExclusiveNonblock).map_err(|(_, errno)| errno)
}

/// Opens a directory if it is this user's, and not a link.
pub(crate) fn open_own(path: &Path) -> io::Result<File> {
    let flags = libc::O_DIRECTORY | libc::O_NOFOLLOW;
    let directory = File::options().read(true).custom_flags(flags).open(path)?;
    match directory.metadata()?.uid() == geteuid().as_raw() {
        true => Ok(directory),
        false => Err(io::ErrorKind::PermissionDenied.into()),
    }
}

pub(crate) fn is_writable(place: &Path) -> bool {
    access(place, AccessFlags::W_OK | AccessFlags::X_OK).is_ok()
}
