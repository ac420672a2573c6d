//! Connects the first world of each attempt to the job's standard input and output.

use std::io::IsTerminal;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rankrun_process::threads;
use rankrun_tree::protocol::{HostId, StdinSpec, WorldSpec};
use tokio::sync::oneshot;

use super::delivery::Delivery;
use super::panes::Panes;
use crate::launch::{Launch, RankCommand};
use crate::session::{FromSession, ToSession};
use crate::stdio::feed::{StdinReader, is_directory};
use crate::stdio::rewind::RewindableInput;
use crate::{Failure, Input, InputRanks};

/// What the attempts of a launch share of its streams.
#[derive(Default)]
pub(super) struct Streams {
    /// `None` before the first attempt.
    pub(super) delivery: Option<Delivery>,
    /// `None` unless ranks have standard input, and may be restarted.
    pub(super) input: Option<RewindableInput>,
    /// `None` unless ranks have panes.
    pub(super) panes: Option<Panes>,
}

/// The launcher's own host, if the world `spec` has ranks there.
fn local_host_of(launch: &Launch, spec: &WorldSpec) -> Option<HostId> {
    (launch.local_host).filter(|local| spec.host_ids().any(|id| id == *local))
}

/// Opens output files on a thread, so that the launch can be ended if their file system hangs. The
/// session's messages meanwhile are added to `held`.
pub(super) async fn open_delivery(
    launch: &mut Launch,
    spec: &WorldSpec,
    held: &mut Vec<FromSession>,
) -> Result<Delivery, Failure> {
    let local = local_host_of(launch, spec);
    if !launch.job.has_output_files() && launch.job.events_file.is_none() {
        return Delivery::new(&launch.job, spec, local);
    }
    let (job, spec, (done, opened)) = (launch.job.clone(), spec.clone(), oneshot::channel());
    threads::thread("output files", move || {
        let _ = done.send(Delivery::new(&job, &spec, local));
    })
    .map_err(|error| Failure::system("start a thread", &error))?;
    let opened = launch.complete(opened, held).await?;
    opened
        .map_err(|error| Failure::system("open the output files", &std::io::Error::other(error)))?
}

/// Decides how standard input reaches its ranks, and starts relaying it unless one rank can read
/// it directly. `stand_in` replaces the job's own input.
pub(super) fn connect_stdin(
    launch: &Launch,
    spec: &mut WorldSpec,
    rewindable: &mut Option<RewindableInput>,
    stand_in: Option<Arc<OwnedFd>>,
) -> std::io::Result<Option<StdinReader>> {
    let local = local_host_of(launch, spec);
    let input: Arc<OwnedFd> = match &stand_in.map_or_else(|| launch.job.stdin.clone(), Input::Fd) {
        Input::Inherit => Arc::new(std::io::stdin().as_fd().try_clone_to_owned()?),
        Input::Fd(fd) => fd.clone(),
        Input::Null | Input::Piped => return Ok(None),
    };
    let (stdin, readers) = match &launch.job.stdin_ranks {
        InputRanks::All if spec.stdio.panes.is_empty() => {
            (StdinSpec::All, spec.host_ids().collect())
        }
        ranks => {
            let mut ranks = Vec::from_iter(ranks.among(spec.world.size));
            ranks.retain(|rank| !spec.stdio.panes.contains_key(rank));
            let hosts = Vec::from_iter(ranks.iter().filter_map(|&rank| spec.host_of(rank)));
            (StdinSpec::Ranks(ranks), hosts)
        }
    };
    let mut rewindable = (launch.job.restarts > 0)
        .then(|| rewindable.get_or_insert_with(|| RewindableInput::new(input.clone())));
    let may_hand_over =
        !launch.has_lost_local_proxy && (rewindable.as_ref()).is_none_or(|input| input.can_seek());
    // A rank is not in the terminal's foreground group, and would be stopped for reading it.
    let is_terminal = input.is_terminal();
    spec.on_terminal |= is_terminal;
    spec.stdin = match stdin {
        StdinSpec::Ranks(ranks) if ranks.is_empty() => return Ok(None),
        StdinSpec::Ranks(ranks)
            if ranks.len() == 1
                && readers.first() == local.as_ref()
                && !is_terminal
                && !spec.stdio.pty
                && may_hand_over =>
        {
            launch.session.send(ToSession::PassStdin(Some(input)));
            spec.stdin = StdinSpec::Handed(ranks[0]);
            return Ok(None);
        }
        stdin => stdin,
    };
    // A relay's pipe cannot pass on EISDIR, and a directory is an error only if a rank reads it.
    spec.stdio.stdin_is_directory = is_directory(&input);
    if spec.stdio.stdin_is_directory {
        return Ok(None);
    }
    let commands = launch.commands.0.clone();
    let was_read = rewindable.as_mut().map(|input| input.watch_reader());
    StdinReader::start(input, readers, move |piece| {
        if let (Some(was_read), Ok([_, ..])) = (&was_read, piece.as_deref()) {
            was_read.send_replace(true);
        }
        let _ = commands.send(RankCommand::Input(piece).into());
    })
    .map(Some)
}
