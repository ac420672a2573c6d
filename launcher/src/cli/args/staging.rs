//! The flags that send files to the hosts, in rankrun's, Open MPI's and PALS's spellings.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use super::UsageError;
use super::values::{self, Variables};
use crate::{Job, StagePrograms};

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Sending files to the hosts")]
pub(super) struct Flags {
    /// Copy this file or folder to every host, to $RANKRUN_STAGE_DIR plus its absolute path; repeatable
    #[arg(long, value_name = "PATH")]
    stage: Vec<PathBuf>,
    /// Copy each program, with the shared libraries that it needs, less the system's own
    #[arg(long)]
    stage_program: bool,
    /// Copy each program, without its libraries; PALS_TRANSFER=1 makes this the default
    #[arg(long, visible_alias = "transfer", overrides_with = "no_transfer")]
    preload_binary: bool,
    #[arg(long, hide = true)]
    no_transfer: bool,
    /// Copy these files so that ranks find them in their working directory; tar archives are unpacked
    #[arg(long, value_name = "PATH,...", value_delimiter = ',')]
    preload_files: Vec<OsString>,
    /// Start the ranks in a local directory of their own, which holds only what was copied
    #[arg(long)]
    set_cwd_to_session_dir: bool,
}

impl Flags {
    pub(super) fn apply(self, job: &mut Job, variables: &Variables) -> Result<(), UsageError> {
        for path in self.stage {
            job.stage(path);
        }
        for path in self.preload_files.iter().filter(|path| !path.is_empty()) {
            job.stage_in_current_dir(path);
        }
        let typed = (self.preload_binary || self.no_transfer).then_some(self.preload_binary);
        let transfers = variables.flag_or(typed, &["PALS_TRANSFER"], values::boolean)?;
        job.start_in_staged_dir(self.set_cwd_to_session_dir)
            .stage_programs(match transfers {
                _ if self.stage_program => StagePrograms::WithLibraries,
                Some(true) => StagePrograms::Alone,
                _ => StagePrograms::No,
            });
        Ok(())
    }
}
