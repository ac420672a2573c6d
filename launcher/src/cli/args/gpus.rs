//! The flags that give ranks GPUs.

use clap::Args;

use super::UsageError;
use super::files::read_at_most;
use super::values::Variables;
use crate::hosts::MAX_FILE_BYTES;
use crate::pinning::{BindRequest, GpuFile, GpuRequest, ParseGpuBindError};

#[derive(Args, Default)]
#[group(skip)]
pub(super) struct Flags {
    /// Give each rank this many GPUs, the nearest of those that the job was granted
    #[arg(long, visible_alias = "gpus-per-proc", value_name = "N", value_parser = gpu_count)]
    gpus_per_rank: Option<u32>,
    /// Let ranks share GPUs when there are too few
    #[arg(long, requires = "gpus_per_rank")]
    share_gpus: bool,
    /// Give ranks GPUs by none, per_task:GPUS, single:RANKS, or list:0:1,2 (list:0.0:0.1 for tiles)
    #[arg(long, value_name = "HOW", value_parser = gpu_bind, conflicts_with = "gpus_per_rank")]
    gpu_bind: Option<GpuBindFlag>,
}

/// A value of PALS's `--gpu-bind`.
#[derive(Clone, Default)]
struct GpuBindFlag {
    verbose: bool,
    request: Option<GpuRequest>,
}

fn gpu_bind(text: &str) -> Result<GpuBindFlag, ParseGpuBindError> {
    let text = text.to_ascii_lowercase();
    let (verbose, value) = match text.split_once(',') {
        Some(("verbose" | "v", value)) => (true, value),
        _ => (false, text.as_str()),
    };
    let request = GpuRequest::from_gpu_bind(value)?;
    Ok(GpuBindFlag { verbose, request })
}

/// Hydra's `auto` is its default, which leaves the GPUs alone.
fn gpu_count(text: &str) -> Result<u32, &'static str> {
    match text {
        _ if text.eq_ignore_ascii_case("auto") => Ok(0),
        _ => text.parse().map_err(|_| "give a whole number, or auto"),
    }
}

impl Flags {
    /// Puts the GPUs that the job asks for, if any, into `request`.
    pub(super) fn apply(
        self,
        request: &mut BindRequest,
        variables: &Variables,
    ) -> Result<(), UsageError> {
        let bind = self.gpu_bind.unwrap_or_default();
        request.describe |= bind.verbose;
        let counted = self.gpus_per_rank.filter(|&count| count > 0);
        request.gpus = bind.request.or(counted.map(|per_rank| GpuRequest {
            per_rank,
            shared: self.share_gpus,
            ..GpuRequest::default()
        }));
        if let Some(gpus) = &mut request.gpus {
            gpus.file = gpu_file(variables)?;
        }
        Ok(())
    }
}

fn gpu_file(variables: &Variables) -> Result<Option<GpuFile>, UsageError> {
    let Some(path) = variables.get("PBS_GPUFILE") else {
        return Ok(None);
    };
    let read = || -> Result<GpuFile, Box<dyn std::error::Error>> {
        let bytes = read_at_most(path.as_ref(), MAX_FILE_BYTES)?;
        Ok(str::from_utf8(&bytes)?.parse()?)
    };
    let explain = |error| UsageError(format!("PBS_GPUFILE={}: {error}", path.display()));
    read().map(Some).map_err(explain)
}
