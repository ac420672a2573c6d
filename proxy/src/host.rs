//! What a proxy does on its own host: it runs worlds, answers queries and handles its signals.
//!
//! [`Host`] gives each [`world`] and each query a task of its own. To the tree it looks like one
//! more child: orders and queries go in, and reports and replies come out.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::diagnose::check;
use crate::ranks::cleanup::OrphanTags;
use crate::ranks::{rendezvous, signal_witness};
use crate::staging::{self, Transfers};
use crate::world::{self, Processes, Worlds};
use rankrun_process::handoff::HandoffReceiver;
use rankrun_process::keeper::{FORWARDED_SIGNALS, KEEPER_DIED, Keeper};
use rankrun_process::readable::Readable;
use rankrun_process::{children, cpu_count, orphans, threads};
use rankrun_tree::node::{self, LocalHost};
use rankrun_tree::protocol::staging::Piece;
use rankrun_tree::protocol::{
    CallerContext, HostError, Order, Query, QueryAnswer, QueryId, QueryReply, StdinSpec, Target,
    Up, WorldId, WorldSpec,
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::task::AbortHandle;

type Channel<T> = (UnboundedSender<T>, UnboundedReceiver<T>);

/// The worlds and queries on this host, and the signals that this process gets.
pub(crate) struct Host {
    keeper: Keeper,
    /// On the launcher's host: where the standard input of each launch arrives.
    handoff: Option<HandoffReceiver>,
    signals: Readable<SignalFd>,
    worlds: Worlds,
    /// The task of each open query.
    queries: HashMap<QueryId, AbortHandle>,
    transfers: Transfers,
    replies: Channel<(QueryId, QueryReply)>,
    orphan_tags: OrphanTags,
}

impl Host {
    pub(crate) fn new(
        target: Target,
        keeper: Keeper,
        handoff: Option<HandoffReceiver>,
    ) -> io::Result<Self> {
        let watched = SigSet::from_iter(FORWARDED_SIGNALS) | Signal::SIGCHLD | KEEPER_DIED;
        let signals =
            SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        // Ranks that fit the host are bound by default. Reading the topology now overlaps it with
        // the other hosts' logins.
        let slots = target.host.slots.unwrap_or(0) as usize;
        if slots > 1 && slots <= cpu_count() {
            let _ = threads::deep_thread("topology", rankrun_pinning::preload_topology);
        }
        Ok(Self {
            keeper,
            handoff,
            signals: Readable::new(signals)?,
            worlds: Worlds::new(target),
            queries: HashMap::new(),
            transfers: Transfers::default(),
            replies: unbounded_channel(),
            orphan_tags: OrphanTags::default(),
        })
    }

    fn start_world(&mut self, id: WorldId, mut spec: Arc<WorldSpec>) {
        apply_caller_context(&mut spec, self.target());
        let is_stdin_handed = matches!(spec.stdin, StdinSpec::Handed(_)) && self.target().local;
        let handoff = self.handoff.as_mut().filter(|_| is_stdin_handed);
        let stdin = handoff.and_then(|handoff| handoff.take(id.launch));
        let cleanup = self.orphan_tags.join(id);
        self.worlds.start(id, spec, move |setup| {
            if is_stdin_handed && stdin.is_none() {
                let action = "take over standard input";
                return Err(HostError::system(action, nix::Error::EBADF));
            }
            Processes::start(setup, cleanup, stdin)
        });
    }

    fn handle_signal(&self, signal: i32, sender: u32) {
        if signal == libc::SIGCHLD {
            children::reap_all();
        } else if signal != KEEPER_DIED as i32 {
            let is_from_keeper = sender == std::os::unix::process::parent_id();
            if signal_witness::note_proxy_signal(signal, is_from_keeper) {
                self.worlds.report_signal(signal);
            }
        } else if !self.keeper.lives() {
            orphans::kill_descendants(crate::pmix::PMIX_SERVER);
            staging::remove_copies();
            node::fail("its keeper was killed");
        }
    }
}

impl LocalHost for Host {
    fn target(&self) -> &Target {
        self.worlds.target()
    }

    fn note_children(&self) {
        self.orphan_tags.note_children();
    }

    fn handle_order(&mut self, world: WorldId, order: Order) {
        if let Order::Start { spec, .. } = order {
            self.start_world(world, spec);
        } else {
            self.worlds.handle_order(world, order);
        }
    }

    fn handle_query(&mut self, id: QueryId, query: Query) {
        let (target, replies) = (self.target().clone(), self.replies.0.clone());
        let progress = replies.clone();
        let progress = move |reply| _ = progress.send((id, reply));
        let transfer = match &query {
            Query::Stage(files) => {
                Some(self.transfers.start(id, files.clone(), target.id, progress))
            }
            _ => None,
        };
        let task = tokio::spawn(async move {
            let answer = match transfer {
                Some(transfer) => Some(transfer.await),
                None => answer(query, &target).await.transpose(),
            };
            if let Some(answer) = answer {
                let _ = replies.send((id, QueryReply::Answer(target.id, answer)));
            }
            let _ = replies.send((id, QueryReply::Done));
        });
        self.queries.insert(id, task.abort_handle());
    }

    fn handle_piece(&mut self, id: QueryId, piece: Piece) {
        self.transfers.handle_piece(id, piece);
    }

    fn cancel_query(&mut self, id: QueryId) {
        self.transfers.remove(id);
        if let Some(task) = self.queries.remove(&id) {
            task.abort();
        }
    }

    fn note_shutdown(&self) {
        if self.worlds.is_empty() && self.queries.is_empty() {
            staging::start_removal();
        }
    }

    fn parent_timed_out(&mut self, link_timeout: Duration) {
        // A parent that was only stopped reads this when it runs again.
        node::fail(&format!(
            "gave up after {} s without a message from the launcher, which was stopped or cut off; --link-timeout allows a longer silence",
            link_timeout.as_secs_f32()
        ));
    }

    /// The next report or reply. Signals, and so the reaping of children, are handled meanwhile.
    async fn next_up(&mut self) -> Up {
        loop {
            tokio::select! {
                report = self.worlds.next_report() => return report,
                Some((id, reply)) = self.replies.1.recv() => {
                    if matches!(reply, QueryReply::Done) {
                        self.queries.remove(&id);
                        self.transfers.remove(id);
                    }
                    return Up::QueryReply { id, reply };
                }
                signal = self.signals.next(|signals| signals.read_signal().ok()?) => {
                    self.handle_signal(signal.ssi_signo as i32, signal.ssi_pid);
                }
            }
        }
    }
}

/// This host's answer to `query`. `None` if it has no ranks in the query's world.
async fn answer(query: Query, target: &Target) -> Result<Option<QueryAnswer>, HostError> {
    match query {
        Query::Cores(request) => match rankrun_pinning::usable_cores(&request) {
            Ok(cores) => Ok(Some(QueryAnswer::Cores(cores))),
            Err(error) => Err(HostError::Pinning(error.to_string())),
        },
        Query::Plan(mut spec) => {
            apply_caller_context(&mut spec, target);
            Arc::make_mut(&mut spec).pinning.dry_run = true;
            let plan = world::plan_only(spec, target).await?;
            Ok(plan.map(|plan| QueryAnswer::Plan(Box::new(plan))))
        }
        Query::Network(query) => {
            let network = rendezvous::answer(query, target.id).await?;
            Ok(Some(QueryAnswer::Network(network)))
        }
        // A transfer answers this one.
        Query::Stage(_) => Ok(None),
        Query::Check(spec) => Ok(check::check_host(&spec, target)
            .await
            .map(QueryAnswer::Check)),
        Query::Predecessor(lost) => Ok(match lost.get(&target.id) {
            Some(&earlier) if crate::predecessor::end(earlier).await => {
                Some(QueryAnswer::Predecessor)
            }
            _ => None,
        }),
    }
}

/// Applies the affinity, niceness and limits of a pool's client. Copies `spec` only if it has any.
fn apply_caller_context(spec: &mut Arc<WorldSpec>, target: &Target) {
    if spec.caller_context != CallerContext::default() {
        Arc::make_mut(spec).apply_caller_context(target.local);
    }
}
