//! Output files on the ranks' own host.
//!
//! A thread does the writing, so that a slow file system holds up the ranks that write to it and
//! nothing else. Each write returns its credit, just as the launcher would.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::pattern::{self, Fields};
use crate::mailbox::{Inbox, Mailbox, mailbox};
use crate::process::spawners;
use crate::tree::credit;
use crate::wire::{Stream, Trouble, describe};

/// An open output file, which several ranks and both streams may share.
#[derive(Debug)]
pub(super) struct OutputFile {
    path: PathBuf,
    file: File,
}

/// One finished write: its stream and cost, and what went wrong.
pub(super) type Written = (Stream, u32, Result<(), Trouble>);

pub(super) struct Files {
    open: HashMap<PathBuf, Arc<OutputFile>>,
    umask: u32,
    queue: Mailbox<(Arc<OutputFile>, Stream, Vec<u8>)>,
    pub(super) written: Inbox<Written>,
    pub(super) unwritten: usize,
}

impl Files {
    pub(super) fn new(umask: u32) -> io::Result<Self> {
        let (queue, mut writes) = mailbox::<(Arc<OutputFile>, Stream, Vec<u8>)>();
        let (done, written) = mailbox();
        spawners::thread("output files", move || {
            while let Some((to, stream, bytes)) = writes.blocking_recv() {
                let result = (&to.file)
                    .write_all(&bytes)
                    .map_err(|error| trouble(&to.path, &error));
                done.post((stream, credit::cost(&bytes), result));
            }
        })?;
        let open = HashMap::new();
        Ok(Self {
            open,
            umask,
            queue,
            written,
            unwritten: 0,
        })
    }

    /// The file that `pattern` names for one rank. It is emptied, unless the rank was spawned by
    /// another, whose output may be in it.
    pub(super) fn open(
        &mut self,
        pattern: &OsStr,
        fields: Fields<'_>,
    ) -> Result<Arc<OutputFile>, Trouble> {
        let path = pattern::file_name(pattern, fields);
        if let Some(file) = self.open.get(&path) {
            return Ok(file.clone());
        }
        let file = self
            .create(&path, fields.world == 0)
            .map_err(|error| trouble(&path, &error))?;
        let file = Arc::new(OutputFile {
            path: path.clone(),
            file,
        });
        self.open.insert(path, file.clone());
        Ok(file)
    }

    /// New files and directories get the caller's umask, not this proxy's.
    fn create(&self, path: &Path, empty: bool) -> io::Result<File> {
        let mode = |full: u32| fs::Permissions::from_mode(full & !self.umask);
        let missing: Vec<_> = path
            .ancestors()
            .skip(1)
            .take_while(|d| !d.exists())
            .collect();
        for directory in missing
            .into_iter()
            .rev()
            .filter(|d| !d.as_os_str().is_empty())
        {
            fs::create_dir_all(directory)?;
            let _ = fs::set_permissions(directory, mode(0o777));
        }
        let is_new = !path.exists();
        let file = open_output_file(path)?;
        if is_new {
            let _ = file.set_permissions(mode(0o666));
        } else if empty && file.metadata()?.is_file() {
            file.set_len(0)?;
        }
        Ok(file)
    }

    pub(super) fn write(&mut self, to: &Arc<OutputFile>, stream: Stream, bytes: Vec<u8>) {
        self.unwritten += 1;
        self.queue.post((to.clone(), stream, bytes));
    }
}

/// Opens a file for appending, and makes it if it is missing. A FIFO with no reader is an error,
/// where a plain open would wait for ever.
pub fn open_output_file(path: &Path) -> io::Result<File> {
    let mut options = File::options();
    let file = options
        .create(true)
        .append(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND)?;
    Ok(file)
}

fn trouble(path: &Path, error: &io::Error) -> Trouble {
    Trouble::OutputFile {
        path: path.into(),
        error: describe(error),
    }
}
