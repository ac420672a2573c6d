//! Finds a program's file and working directory, and explains why one cannot be run.
//!
//! Every function here may block on a file server, so none runs on the dispatcher's thread.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::NixPath;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, access};
use rankrun_process::spawn::{Step, c_string};
use rankrun_process::{describe, lookup};
use rankrun_tree::protocol::{HostError, ProgramSpec};

use super::environment::ProgramEnvironment;

/// A program that has been found, in the form that `execve` takes.
pub(super) struct Executable {
    /// The file, as seen from outside the working directory.
    pub(super) file: PathBuf,
    pub(super) path: CString,
    pub(super) args: Vec<CString>,
    pub(super) directory: Option<OwnedFd>,
}

impl Executable {
    pub(super) fn new(
        program: &ProgramSpec,
        env: ProgramEnvironment<'_>,
    ) -> Result<Self, HostError> {
        let (directory, path) = find(program, env)?;
        let file = PathBuf::from_iter(path.components());
        // A script sees its path as `$0`, and should see the one that the user gave.
        let has_slash = program.name.as_bytes().contains(&b'/');
        let path = if has_slash {
            &program.name
        } else {
            path.as_os_str()
        };
        let args = [&program.name].into_iter().chain(&program.args);
        Ok(Self {
            file: std::path::absolute(&file).unwrap_or(file),
            path: c_string(path),
            args: args.map(c_string).collect(),
            directory,
        })
    }

    /// `wrapper`, such as a debugger, with this program and its arguments after its own. `program`
    /// and `env` are those that found this one.
    pub(super) fn under(
        &self,
        (name, options): (&OsString, &[OsString]),
        program: &ProgramSpec,
        env: ProgramEnvironment<'_>,
    ) -> Result<Self, HostError> {
        let path = OsStr::from_bytes(self.path.to_bytes()).into();
        let wrapper = ProgramSpec {
            name: name.clone(),
            args: [options, &[path], &program.args].concat(),
            ..program.clone()
        };
        Self::new(&wrapper, env)
    }

    /// The error to report when starting this program failed at `step`.
    pub(super) fn spawn_error(&self, (step, errno): (Step, Errno)) -> HostError {
        let action = match step {
            Step::Exec if !matches!(errno, Errno::ENOMEM | Errno::EAGAIN | Errno::ENFILE) => {
                return HostError::NotExecutable {
                    program: OsStr::from_bytes(self.path.to_bytes()).into(),
                    error: match errno {
                        // The program was just found, so its interpreter or ELF loader is missing.
                        Errno::ENOENT => {
                            match interpreter(self.directory.as_ref(), self.path.as_c_str()) {
                                Some(name) => missing_interpreter(&name),
                                None => "the loader that it names is missing".into(),
                            }
                        }
                        errno => describe(&errno.into()),
                    },
                };
            }
            Step::BindCpus => "bind a rank to its CPUs",
            Step::BindMemory => "set a rank's memory policy",
            Step::Clone | Step::SetUp | Step::Exec => "start a rank",
        };
        HostError::system(action, errno)
    }
}

/// Opens a program's working directory, and finds its executable file.
fn find(
    program: &ProgramSpec,
    env: ProgramEnvironment<'_>,
) -> Result<(Option<OwnedFd>, PathBuf), HostError> {
    let directory = program.directory.as_deref().map(open_directory);
    let (directory, path) = (directory.transpose()?, locate(program, env)?);
    access(&path, AccessFlags::X_OK).map_err(|errno| HostError::NotExecutable {
        program: program.name.clone().into(),
        error: errno.desc().into(),
    })?;
    Ok((directory, path))
}

/// Fails if the working directory, the program or its `#!` interpreter is missing.
pub(crate) fn check_runnable(
    program: &ProgramSpec,
    env: ProgramEnvironment<'_>,
) -> Result<(), HostError> {
    let (directory, path) = find(program, env)?;
    let is_missing = |name: &String| name.starts_with('/') && !Path::new(name).exists();
    match interpreter(directory.as_ref(), &path).filter(is_missing) {
        Some(name) => Err(HostError::NotExecutable {
            program: path,
            error: missing_interpreter(&name),
        }),
        None => Ok(()),
    }
}

fn missing_interpreter(name: &str) -> String {
    format!("its interpreter {name:?} is missing")
}

/// Finds a program's file, searching `-path`, then the ranks' `PATH`, then the working directory.
pub(crate) fn locate(
    program: &ProgramSpec,
    env: ProgramEnvironment<'_>,
) -> Result<PathBuf, HostError> {
    let path = env.get("PATH").unwrap_or(lookup::DEFAULT_PATH.as_ref());
    let places = program
        .search
        .iter()
        .cloned()
        .chain(std::env::split_paths(path));
    let base = program.directory.as_deref().unwrap_or(Path::new("."));
    let found = lookup::find_program(&program.name, places.chain([PathBuf::new()]), base);
    found.ok_or_else(|| HostError::NotFound {
        program: program.name.clone().into(),
    })
}

pub(crate) fn open_directory(path: &Path) -> Result<OwnedFd, HostError> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_CLOEXEC;
    let opened =
        open(path, flags, Mode::empty()).and_then(|fd| access(path, AccessFlags::X_OK).and(Ok(fd)));
    opened.map_err(|errno| match errno {
        Errno::EMFILE => HostError::system("open the working directory", errno),
        _ => HostError::Directory {
            path: path.into(),
            error: errno.desc().into(),
        },
    })
}

/// The interpreter in a script's `#!` line, including the carriage return of a Windows line end.
fn interpreter(directory: Option<&OwnedFd>, path: &(impl NixPath + ?Sized)) -> Option<String> {
    let directory = directory.map_or(nix::fcntl::AT_FDCWD, OwnedFd::as_fd);
    let (name, _) = lookup::interpreter_of(directory, path)?;
    Some(name.to_string_lossy().into())
}
