//! The roles in which the proxy's executable runs besides that of a plain proxy, each chosen by the
//! argument after [`PROXY_FLAG`].

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::{env, process};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::connect_back::{DEADLINE, DialError, Ticket, dial};
use super::{helper, lsf, tm, transfer};
use crate::bootstrap::PROXY_FLAG;
use crate::link::{Link, greeting};
use crate::protocol::{Variables, codec};
use rankrun_process::{describe, fork, tmux};
use tokio::sync::mpsc::unbounded_channel;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// A proxy that connects back. Its host's name follows, and perhaps a file with its ticket.
    ConnectBack,
    /// A task of srun, which connects back. The launcher's host follows, if the step includes it.
    SlurmTask,
    /// Runs `blaunch` for each host.
    LsfHelper,
    /// A proxy whose executable was sent over the link.
    Sent,
    /// Prints the version that a link needs.
    Version,
    /// The TM driver.
    TmDriver,
    /// An idle Torque task, whose task number the TM driver uses.
    TmPlaceholder,
    /// The process in a tmux pane.
    Pane,
}

impl Role {
    const ALL: [Self; 8] = [
        Self::ConnectBack,
        Self::SlurmTask,
        Self::LsfHelper,
        Self::Sent,
        Self::Version,
        Self::TmDriver,
        Self::TmPlaceholder,
        Self::Pane,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::ConnectBack => "call",
            Self::SlurmTask => "slurm",
            Self::LsfHelper => "blaunch",
            Self::Sent => "sent",
            Self::Version => "version",
            Self::TmDriver => "tm",
            Self::TmPlaceholder => "tm-placeholder",
            Self::Pane => "pane",
        }
    }

    pub(super) fn argv(self, program: impl AsRef<OsStr>) -> Vec<OsString> {
        vec![
            program.as_ref().into(),
            PROXY_FLAG.into(),
            self.name().into(),
        ]
    }
}

/// The command for a tmux pane, if `program` is the proxy's executable.
pub fn pane_argv(program: impl AsRef<OsStr>) -> Vec<OsString> {
    Role::Pane.argv(program)
}

/// Runs the role called `name`, if there is one. This returns only in a process that is to be a
/// proxy: with a `Dialer` if it must connect back, and `None` if its link is on its standard
/// streams.
pub fn run_role(name: &OsStr, mut args: impl Iterator<Item = OsString>) -> Option<Dialer> {
    match Role::ALL.into_iter().find(|role| name == role.name())? {
        Role::ConnectBack => {
            return Some(Dialer {
                host: args.next().unwrap_or_default(),
                ticket_file: args.next(),
                is_slurm_task: false,
                is_launchers_host: false,
            });
        }
        Role::SlurmTask => {
            let host = env::var_os("SLURMD_NODENAME").unwrap_or_default();
            return Some(Dialer {
                is_launchers_host: args.next().as_ref() == Some(&host),
                host,
                ticket_file: None,
                is_slurm_task: true,
            });
        }
        Role::LsfHelper => lsf::run_helper(args),
        Role::Sent => transfer::remove_sent_copy(),
        Role::Version => process::exit(
            writeln!(io::stdout(), "{}", greeting::version())
                .is_err()
                .into(),
        ),
        Role::TmDriver => tm::driver::run(args),
        Role::TmPlaceholder => tm::driver::run_placeholder(&args.next().unwrap_or_default()),
        Role::Pane => match tmux::pane::serve(args) {
            Ok(()) => fork::exit(0),
            Err(error) => crate::node::fail(&describe(&error)),
        },
    }
    None
}

/// A process that has yet to connect back.
pub struct Dialer {
    host: OsString,
    /// The file with the ticket, if that is not in the environment.
    ticket_file: Option<OsString>,
    is_slurm_task: bool,
    is_launchers_host: bool,
}

impl Dialer {
    /// Connects to the parent. A failure ends the process.
    ///
    /// srun's task on the launcher's host is no proxy. It sends its environment, stays until the
    /// link closes so that the step does, and exits.
    pub async fn link(self) -> io::Result<Link> {
        let ticket = match &self.ticket_file {
            Some(path) => Ticket::from_file(path.as_ref()),
            None => Ticket::from_env(),
        };
        let Some(ticket) = ticket else {
            fork::exit(DialError::NoTicket as _)
        };
        let link = match dial(&ticket, &self.host.to_string_lossy(), DEADLINE).await {
            Ok((reader, writer)) => Link::new(reader, writer),
            Err(error) => {
                // srun forwards this line to the launcher. TM would put it in the job's output,
                // once for each host.
                if self.is_slurm_task {
                    helper::report_host_failure(self.host.display(), error.explain(&ticket));
                }
                fork::exit(error as _)
            }
        };
        if self.is_launchers_host {
            let (frames, outbox) = unbounded_channel();
            let _ = frames.send(codec::encode(TaskEnvironment(env::vars_os().collect())));
            link.run(outbox, |_: TaskEnvironment| {}).await;
            fork::exit(0)
        }
        Ok(link)
    }
}

/// The only message from srun's task on the launcher's host.
#[derive(Serialize, Deserialize)]
pub(super) struct TaskEnvironment(pub(super) Variables);

impl codec::Message for TaskEnvironment {
    fn payload(&mut self) -> Option<&mut Bytes> {
        None
    }
}
