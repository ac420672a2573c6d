//! The pipeline's two steps for staging: list the files, and send them to the hosts.
//!
//! [`listing`] makes the manifest, with the [`programs`] and their libraries. It comes before the
//! hosts are reached, because its size decides the tree's fan-out. The [`reader`] then reads each
//! file that some host lacks once, and the pieces go down the tree within one window.

mod listing;
mod programs;
mod reader;

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rankrun_tree::protocol::staging::{EntryKind, Manifest, PIECE_WINDOW, StagedPaths};
use rankrun_tree::protocol::{HostId, Query, QueryAnswer, QueryReply, WorldSpec};

use self::reader::Reader;
use super::inbox::Wakeup;
use super::reach::{FIRST_PROGRESS, PROGRESS_INTERVAL};
use super::{Failures, Launch};
use crate::job::staging::StagingRequest;
use crate::placement::Host;
use crate::report::outcome::causes::FailureLog;
use crate::session::{FromSession, ToSession};
use crate::{Event, Failure};

/// A node sends one copy to each of its children, so the fan-out is lowered until that comes to
/// about this many bytes. Sending them takes about as long as one more level of logins.
const BYTES_PER_NODE: u64 = 32 << 20;

/// What a launch stages, and how far it has got.
#[derive(Clone)]
pub(super) struct Staging {
    manifest: Arc<Manifest>,
    paths: Arc<StagedPaths>,
    /// By program, the absolute path of its file, if that is staged, and its working directory.
    programs: Vec<(Option<PathBuf>, PathBuf)>,
    /// The hosts that have the copies.
    hosts: BTreeSet<HostId>,
}

impl Staging {
    /// The same files, for a world that a rank spawns. Its hosts look for its programs.
    pub(super) fn for_spawn(&self) -> Self {
        Self {
            programs: Vec::new(),
            ..self.clone()
        }
    }

    /// Has a world run from the copies.
    pub(super) fn describe(&self, spec: &mut WorldSpec) {
        spec.staged = Some(self.paths.clone());
        for (program, (file, directory)) in spec.programs.iter_mut().zip(&self.programs) {
            // A container has its own `PATH` and directory, which would not lead to the copies.
            if let Some(file) = file {
                program.name = file.into();
            }
            let mut inputs = self.paths.inputs.iter();
            if self.paths.starts_in_copy || inputs.any(|input| input.starts_with(directory)) {
                program.directory.get_or_insert_with(|| directory.clone());
            }
        }
    }

    /// Takes what staging will provide out of a world that is to be checked.
    pub(super) fn exempt_from_check(&self, spec: &mut WorldSpec) {
        for (program, (file, _)) in spec.programs.iter_mut().zip(&self.programs) {
            if file.is_some() {
                program.name.clear();
            }
            // A host needs the directory only to find a program there.
            let name = Path::new(&program.name);
            if name.is_absolute() || name.components().count() <= 1 {
                program.directory = None;
            }
        }
    }
}

/// The size of each entry that is a file.
fn sizes(manifest: &Manifest) -> impl Iterator<Item = Option<u64>> {
    manifest.entries.iter().map(|entry| match entry.kind {
        EntryKind::File(version) => Some(version.size),
        _ => None,
    })
}

/// The fan-out for staging this many bytes.
pub(crate) fn fan_out_for(bytes: u64) -> u32 {
    (BYTES_PER_NODE / bytes.max(1)).max(2) as u32
}

impl Launch {
    /// Lists what the job stages, if anything, and has the session narrow its tree to suit.
    pub(super) async fn list_staged_files(&mut self) -> Result<(), Failure> {
        if self.job.staging == StagingRequest::default() {
            return Ok(());
        }
        let (start, job) = (Instant::now(), self.job.clone());
        // A restart keeps the token, so that a spare host's folder has the same path as the others'.
        let token = match &self.staging {
            Some(earlier) => earlier.manifest.token,
            None => RandomState::new().hash_one(std::process::id()),
        };
        // The messages meanwhile are about hosts, whose states the answer to `Reach` repeats.
        let listing = listing::list(job, token);
        let staging = self.complete(listing, &mut Vec::new()).await??;
        if !self.job.launcher.is_fan_out_chosen {
            let bytes = sizes(&staging.manifest).flatten().sum();
            self.session.send(ToSession::Narrow(fan_out_for(bytes)));
        }
        self.staging = Some(staging);
        *self.startup.staging.get_or_insert_default() += start.elapsed();
        Ok(())
    }

    /// Copies the listed files to each of `hosts` that has an id, and does not have them yet.
    pub(super) async fn stage(
        &mut self,
        hosts: &[Host],
        ids: &[Option<HostId>],
    ) -> Result<(), Failures> {
        let Some(staging) = &mut self.staging else {
            return Ok(());
        };
        let named = ids.iter().zip(hosts);
        let names: BTreeMap<_, _> = named
            .filter_map(|(id, host)| Some(((*id)?, host.name.as_str())))
            .filter(|(id, _)| staging.hosts.insert(*id))
            .collect();
        if names.is_empty() {
            return Ok(());
        }
        let (start, manifest) = (Instant::now(), staging.manifest.clone());
        let id = self.send_query(
            names.keys().copied().collect(),
            Query::Stage(manifest.clone()),
        );
        let mut transfer = Transfer {
            unanswered: names.len(),
            wanted: vec![false; manifest.entries.len()],
            names,
            manifest,
            id,
            taken: 0,
            causes: FailureLog::default(),
        };
        self.run_transfer(&mut transfer).await?;
        *self.startup.staging.get_or_insert_default() += start.elapsed();
        match transfer.causes.is_empty() {
            true => Ok(()),
            false => Err(Failures(transfer.causes.into_failures())),
        }
    }

    /// Sends pieces until every host is done, or shortly after the first has failed: the delay lets
    /// hosts that fail for the same reason be reported together.
    async fn run_transfer(&mut self, transfer: &mut Transfer<'_>) -> Result<(), Failure> {
        let mut reader: Option<Reader> = None;
        let (mut pieces, mut sent, mut total) = (0, 0, 0);
        let mut progress_due = self.clock.now() + FIRST_PROGRESS;
        loop {
            if transfer.unanswered == 0 && reader.is_none() {
                total = transfer.wanted_bytes();
                tracing::info!(bytes = total, "staging the files that hosts lack");
                let (manifest, wanted) = (transfer.manifest.clone(), transfer.wanted.clone());
                let is_kept = self.session.pool_hosts.is_some() || self.job.restarts > 0;
                reader = Some(Reader::start(manifest, wanted, is_kept)?);
            }
            let has_room = pieces < transfer.taken + PIECE_WINDOW;
            let next_piece = pin!(async {
                match reader.as_mut().filter(|_| has_room) {
                    Some(reader) => reader.next().await,
                    None => std::future::pending().await,
                }
            });
            let give_up = transfer.causes.due();
            let (limit, deadline) = (self.time_limit, give_up.or(Some(progress_due)));
            let mut inbox = self.inbox();
            match inbox.next_before_ranks(limit, deadline, next_piece).await? {
                Wakeup::Ready(piece) => {
                    let (id, piece) = (transfer.id, piece?);
                    (pieces, sent) = (pieces + 1, sent + piece.data.len() as u64);
                    self.session.send(ToSession::Piece { id, piece });
                }
                Wakeup::Session(message) => {
                    if transfer.handle(message, self.clock.now()) {
                        return Ok(());
                    }
                }
                _ if give_up.is_some() => return Ok(()),
                _ => {
                    let _ = self.events.send(Event::Staging { sent, total });
                    progress_due = self.clock.now() + PROGRESS_INTERVAL;
                }
            }
        }
    }
}

/// What the hosts have said about one transfer.
struct Transfer<'a> {
    id: u32,
    manifest: Arc<Manifest>,
    names: BTreeMap<HostId, &'a str>,
    /// How many hosts have yet to say what they lack.
    unanswered: usize,
    /// For each entry, whether some host lacks it.
    wanted: Vec<bool>,
    /// How many pieces the slowest host has written.
    taken: u64,
    causes: FailureLog,
}

impl Transfer<'_> {
    fn wanted_bytes(&self) -> u64 {
        let sizes = sizes(&self.manifest).zip(&self.wanted);
        sizes
            .filter_map(|(size, &wanted)| size.filter(|_| wanted))
            .sum()
    }

    /// Returns whether the transfer is over.
    fn handle(&mut self, message: FromSession, now: Duration) -> bool {
        let mut failure = None;
        match message {
            FromSession::QueryReply { id, reply } if id == self.id => match reply {
                QueryReply::Done => return true,
                QueryReply::Taken(pieces) => self.taken = pieces,
                QueryReply::Answer(_, Ok(QueryAnswer::Lacks(ranges))) => {
                    for range in ranges {
                        let range = range.start as usize..range.end as usize;
                        self.wanted.get_mut(range).unwrap_or_default().fill(true);
                    }
                    self.unanswered = self.unanswered.saturating_sub(1);
                }
                QueryReply::Answer(_, Ok(_)) => {}
                QueryReply::Answer(host, Err(host_error)) => {
                    failure = self.names.get(&host).map(|&name| Failure::Host {
                        hosts: vec![name.into()],
                        host_error,
                    });
                }
            },
            FromSession::Changed(host, state) => {
                failure = self.names.get(&host).and_then(|name| state.failure(name));
            }
            _ => {}
        }
        if let Some(failure) = failure {
            self.causes.add(failure, now);
        }
        false
    }
}
