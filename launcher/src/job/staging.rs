//! A job's settings for staging: which files are copied to its hosts before any rank starts.

use std::path::PathBuf;

use super::Job;

/// What a job stages.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct StagingRequest {
    pub(crate) paths: Vec<PathBuf>,
    /// Paths that must also appear in the working directory.
    pub(crate) inputs: Vec<PathBuf>,
    pub(crate) programs: StagePrograms,
    pub(crate) starts_in_copy: bool,
}

/// Whether a job's programs are [staged](Job::stage_programs).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StagePrograms {
    /// Only those that lie in a [staged path](Job::stage).
    #[default]
    No,
    /// Each program's own file.
    Alone,
    /// Each program, with its interpreter and shared libraries, less the system's own.
    WithLibraries,
}

impl Job {
    /// Copies a file or folder to every host before any rank starts. A relative path starts from
    /// the caller's directory.
    ///
    /// Ranks find the copy at `$RANKRUN_STAGE_DIR` plus the absolute path. A staged program, and
    /// staged entries of `PATH`, `LD_LIBRARY_PATH` and `PYTHONPATH`, point to the copies. The copies
    /// are removed when the job or its pool ends.
    pub fn stage(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.staging.paths.push(path.into());
        self
    }

    /// As [`stage`](Self::stage). A path outside the ranks' working directory also appears in it,
    /// under its last name. A tar archive, such as `in.tar.gz`, is unpacked in that directory's copy,
    /// and the ranks start there.
    pub fn stage_in_current_dir(&mut self, path: impl Into<PathBuf>) -> &mut Self {
        self.staging.inputs.push(path.into());
        self
    }

    /// Whether the programs are [staged](Self::stage). They are then looked for on this host.
    pub fn stage_programs(&mut self, programs: StagePrograms) -> &mut Self {
        self.staging.programs = programs;
        self
    }

    /// Whether ranks start in the [staged](Self::stage) copy of their working directory, which holds
    /// only what was staged. By default they do so only on a host that lacks that directory, or
    /// something staged in it.
    pub fn start_in_staged_dir(&mut self, start: bool) -> &mut Self {
        self.staging.starts_in_copy = start;
        self
    }
}
