//! The model of a rank's process: a task that follows its script until it exits or is killed.

use std::future::pending;
use std::sync::Arc;

use bytes::Bytes;
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use rankrun_pmi::Connection;
use rankrun_process::{Status, Usage};
use rankrun_proxy::{RankEvent, RankStreams};
use rankrun_tree::protocol::{HostError, HostId, Phase, WorldSpec};
use tokio::sync::mpsc::{Sender, UnboundedReceiver, UnboundedSender};

use super::cluster::{Cluster, TakenStep};
use super::pipe::{MemoryPipe, PIPE_SIZE};
use super::script::{Step, text};

pub(super) struct ScriptedRank {
    pub(super) cluster: Arc<Cluster>,
    pub(super) spec: Arc<WorldSpec>,
    pub(super) host: HostId,
    pub(super) number: u32,
    pub(super) connection: Connection,
    pub(super) requests: UnboundedSender<(Connection, String)>,
    pub(super) replies: UnboundedReceiver<Bytes>,
}

impl ScriptedRank {
    pub(super) fn pid(&self) -> Pid {
        Pid::from_raw(self.number as i32 + 1)
    }

    /// Runs as the local rank `index`.
    pub(super) async fn run(
        mut self,
        index: usize,
        events: UnboundedSender<RankEvent<MemoryPipe>>,
        mut signals: UnboundedReceiver<Signal>,
    ) {
        let (cluster, host) = (self.cluster.clone(), Some(self.host));
        let script = &cluster.scripts[self.number as usize];
        let send = |event| _ = events.send(event);
        if script[0] == Step::FailToStart {
            let program = "script".into();
            let error = HostError::NotFound { program };
            return send(RankEvent::NotStarted(1, Some(error)));
        }
        let (stdout, pipe) = MemoryPipe::open();
        let streams = RankStreams {
            stdin: None,
            outputs: [Some(pipe), None],
            pmi: None,
        };
        let mut started = Some(RankEvent::Started(index, self.pid(), streams));
        // A process that exits at once can be reaped before its start is reported.
        if !matches!(script[0], Step::End(_)) {
            started.take().into_iter().for_each(send);
        }
        cluster.state().machine(host).running_ranks += 1;
        let is_fatal = |signal| {
            signal == Signal::SIGKILL || signal != Signal::SIGCONT && !script.contains(&Step::Hang)
        };
        let killed = async {
            loop {
                match signals.recv().await {
                    Some(signal) if is_fatal(signal) => return signal as i32,
                    Some(_) => {}
                    None => pending().await,
                }
            }
        };
        let status = tokio::select! {
            biased;
            signal = killed => Status::Killed { signal, core_dumped: false },
            status = self.follow(script, stdout) => status,
        };
        cluster.state().machine(host).running_ranks -= 1;
        send(RankEvent::Exited(index, status, Usage::default()));
        started.into_iter().for_each(send);
    }

    async fn follow(&mut self, script: &[Step], stdout: Sender<Vec<u8>>) -> Status {
        let (cluster, mut phase) = (self.cluster.clone(), Phase::BeforeInit);
        for (position, &step) in script.iter().enumerate() {
            let time = cluster.clock.now() + cluster.jitter(("step", self.number, position));
            cluster.clock.sleep_until(time).await;
            cluster.state().steps.push(TakenStep { time, step, phase });
            if let Some((request, reply)) = step.request(&self.spec.world.name, self.number) {
                self.call_pmi(request, &reply).await;
            }
            match step {
                Step::Init => phase = Phase::Initialized,
                Step::Finalize => phase = Phase::Finalized,
                Step::Fence => cluster.state().last_fence_end = cluster.clock.now(),
                Step::Print(size) => {
                    for piece in text(self.number, size).chunks(PIPE_SIZE) {
                        let _ = stdout.send(piece.into()).await;
                        cluster.state().note_written(piece.len());
                    }
                }
                Step::CutLink => cluster.state().cut(self.host),
                Step::Terminate(signal) => cluster.controller.wait().terminate(signal),
                Step::Cancel => cluster.controller.wait().cancel(),
                Step::End(status) => return status,
                Step::Hang => break,
                Step::EvenBarrier(_)
                | Step::Put
                | Step::Get(_)
                | Step::Abort(_)
                | Step::FailToStart => {}
            }
        }
        pending().await
    }

    /// Sends a request, and waits for the reply. An abort gets none.
    async fn call_pmi(&mut self, request: String, expected: &str) {
        let _ = self.requests.send((self.connection, request));
        let Some(reply) = self.replies.recv().await else {
            return pending().await;
        };
        let reply = String::from_utf8_lossy(&reply);
        assert!(reply.contains(expected), "{reply} lacks {expected}");
    }
}
