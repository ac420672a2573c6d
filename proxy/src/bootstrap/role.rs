//! The parts that the proxy's executable plays while proxies start, each named by a word after
//! the proxy's flag.

use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::{env, process};

use super::connect_back::{Ticket, dial};
use super::{tm, transfer};
use crate::link::{Link, greeting};
use crate::serve::PROXY_FLAG;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A proxy that connects back. Its host's name follows, unless Slurm gives it.
    Caller,
    /// A proxy whose executable was sent over the link.
    Sent,
    /// Prints the version that a link needs.
    Version,
    /// Drives TM.
    Spawner,
    /// Lends its task number to a spawner.
    Placeholder,
}

impl Role {
    const ALL: [Self; 5] = [
        Self::Caller,
        Self::Sent,
        Self::Version,
        Self::Spawner,
        Self::Placeholder,
    ];

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Caller => "call",
            Self::Sent => "sent",
            Self::Version => "version",
            Self::Spawner => "tm",
            Self::Placeholder => "tm-placeholder",
        }
    }

    pub(super) fn argv(self, program: impl AsRef<OsStr>) -> Vec<OsString> {
        vec![
            program.as_ref().into(),
            PROXY_FLAG.into(),
            self.word().into(),
        ]
    }
}

/// Plays the role that `word` names, if any. This returns only in a process that is to be a
/// proxy, with the call to make if its link is not on its standard streams.
pub(crate) fn play(word: &OsStr, mut args: impl Iterator<Item = OsString>) -> Option<Caller> {
    match Role::ALL.into_iter().find(|role| word == role.word())? {
        Role::Caller => return Some(Caller { host: args.next() }),
        Role::Sent => transfer::remove_sent_copy(),
        Role::Version => process::exit(
            writeln!(io::stdout(), "{}", greeting::version())
                .is_err()
                .into(),
        ),
        Role::Spawner => tm::spawner::run(args),
        Role::Placeholder => tm::spawner::hold_place(&args.next().unwrap_or_default()),
    }
    None
}

/// A proxy that has yet to connect back.
pub(crate) struct Caller {
    host: Option<OsString>,
}

impl Caller {
    /// The link to the parent. A failed call ends the process.
    pub(crate) async fn link(self) -> io::Result<Link> {
        let under_srun = self.host.is_none();
        let host = self.host.or_else(|| env::var_os("SLURMD_NODENAME"));
        let (host, ticket) = host.zip(Ticket::from_env()).ok_or_else(|| {
            io::Error::other(format!(
                "the scheduler did not pass on {} and the host's name",
                Ticket::VARIABLE
            ))
        })?;
        match dial(&ticket, &host.to_string_lossy()).await {
            Ok((reader, writer)) => Ok(Link::new(reader, writer)),
            Err(error) => {
                // srun brings these words to the launcher. TM would put them in the job's output,
                // once for each host.
                if under_srun {
                    let line = format!("{}\t{}\n", host.display(), error.explain(&ticket));
                    let _ = io::stderr().write_all(line.as_bytes());
                }
                crate::process::keeper::exit(error as _)
            }
        }
    }
}
