//! Connects a world's two servers, PMI and PMIx, to the launcher.
//!
//! A world's ranks use one or the other, so both share the tree's fence and its requests.

use rankrun_pinning::HostPlan;
use rankrun_pmi::{Collective, Contribution, Event, Member, Operation, ProtocolError, Server};

use super::{Ranks, Stage, World};
use crate::pmix::{PmixEvent, PmixWorld};
use crate::ranks::local_ranks::LocalRanks;
use rankrun_tree::protocol::dynamic::{DynamicOrder, DynamicReport, Entry, RankNotice, RequestTag};
use rankrun_tree::protocol::{FencePiece, HostError, Phase, Protocol, Report};

/// For each rank, the CPUs that it is bound to, if any.
pub(super) fn cpus(local_ranks: &LocalRanks, plan: &HostPlan) -> Vec<Vec<u32>> {
    let of_rank = |index: usize| Some(plan.ranks.get(index)?.cpus.as_ref()?.iter().collect());
    (0..local_ranks.ranks.len())
        .map(|index| of_rank(index).unwrap_or_default())
        .collect()
}

fn pmi_error(error: ProtocolError) -> HostError {
    HostError::Pmi {
        rank: None,
        error: error.to_string(),
    }
}

impl<R: Ranks> World<R> {
    pub(super) fn handle_fence(&mut self, piece: FencePiece) -> Result<(), HostError> {
        if let Some(pmix) = self.pmix.as_mut().filter(|pmix| pmix.in_fence()) {
            pmix.handle_fence(piece);
            return Ok(());
        }
        let stored = self
            .ranks
            .with_pmi(|server| server.handle_fence_data(piece.data));
        stored.map_err(pmi_error)?;
        if piece.last {
            self.ranks.with_pmi(Server::finish_fence);
        }
        Ok(())
    }

    pub(super) fn handle_dynamic_order(&mut self, order: DynamicOrder) -> Result<(), HostError> {
        let here = self.reporter.host;
        match (order, &self.pmix) {
            (
                DynamicOrder::Answer {
                    requests,
                    answer,
                    layouts,
                },
                pmix,
            ) => {
                for (_, tag) in requests.into_iter().filter(|(host, _)| *host == here) {
                    let answer = answer.clone();
                    match (tag.protocol, pmix) {
                        (Protocol::Pmi, _) => (self.ranks)
                            .with_pmi(|server| server.answer(tag.id, answer))
                            .map_err(pmi_error)?,
                        (Protocol::Pmix, Some(pmix)) => {
                            pmix.answer(tag.id.0, answer, layouts.clone())
                        }
                        (Protocol::Pmix, None) => {}
                    }
                }
            }
            (DynamicOrder::Fetch { ticket, member }, Some(pmix)) => pmix.fetch(ticket, member),
            (
                DynamicOrder::Event {
                    event: RankNotice::Raised(host, _),
                    ..
                },
                _,
            ) if host == here => {}
            (DynamicOrder::WorldEnded, _) => {
                self.pmix.iter_mut().for_each(PmixWorld::handle_world_end);
                if self.stage == Stage::Orphans {
                    return self.poll_processes();
                }
            }
            (DynamicOrder::Event { serial, event }, Some(pmix)) => pmix.notify(serial, event),
            (_, None) => {}
        }
        Ok(())
    }

    fn enter_collective(&self, collective: Collective, entry: Entry) {
        let entries = vec![(self.reporter.host, entry)];
        self.send_dynamic_report(DynamicReport::Entered(collective, entries));
    }

    fn send_dynamic_report(&self, report: DynamicReport) {
        self.reporter
            .send(Report::Dynamic(self.reporter.host, Box::new(report)));
    }

    pub(super) fn forward_pmi_events(&mut self) {
        while let Some(event) = self.ranks.with_pmi(Server::poll_event) {
            if let Event::Init { rank } = event {
                self.announce(Protocol::Pmi, rank);
            }
            self.handle_pmi_event(event);
        }
    }

    pub(super) fn handle_pmix_event(&mut self, event: PmixEvent) -> Result<(), HostError> {
        match event {
            // libpmix reports a fence only once all local ranks are in it, but init always leads to
            // one, so the rank counts as waiting now.
            PmixEvent::FirstInit(rank) => {
                self.announce(Protocol::Pmix, rank);
                self.handle_pmi_event(Event::Init { rank });
                self.reporter.send(Report::FenceEntered);
            }
            PmixEvent::Pmi(event) => self.handle_pmi_event(event),
            PmixEvent::Message(rank, text) => {
                if let Ok(index) = self
                    .local_ranks
                    .ranks
                    .binary_search_by_key(&rank, |rank| rank.number)
                {
                    self.outputs.insert(index, rank, &text);
                }
            }
            PmixEvent::Launcher(report) => self.send_dynamic_report(report),
            PmixEvent::Entered(collective, entry) => self.enter_collective(collective, entry),
            PmixEvent::Failed(error) => {
                let action = "serve PMIx, which Open MPI needs".into();
                return Err(HostError::System {
                    action,
                    error: error.to_string(),
                });
            }
        }
        Ok(())
    }

    /// Call once this host's ranks have exited. Returns whether its PMIx server must stay for the
    /// ranks of other hosts.
    pub(super) fn keep_pmix(&mut self) -> bool {
        let mut ranks = self.local_ranks.ranks.iter();
        ranks.all(|rank| rank.phase == Phase::Finalized)
            && self.pmix.as_mut().is_some_and(PmixWorld::outlast_ranks)
    }

    /// Call once the world's processes are gone. Later calls do nothing.
    pub(super) async fn close_pmix(&mut self) {
        let Some(pmix) = &mut self.pmix else { return };
        for event in pmix.close().await {
            // There is no rank left that a failure could harm.
            let _ = self.handle_pmix_event(event);
        }
    }

    fn handle_pmi_event(&mut self, event: Event) {
        match event {
            Event::Init { rank } => {
                self.monitor.handle_init();
                self.pmix.iter_mut().for_each(PmixWorld::cancel_early_start);
                self.set_phase(rank, Phase::Initialized);
                self.reporter.send(Report::UsesPmi);
            }
            Event::Finalize { rank } => self.set_phase(rank, Phase::Finalized),
            Event::Abort {
                rank,
                code,
                message,
            } => self.reporter.send(Report::Abort {
                host: self.reporter.host,
                rank,
                code,
                message,
            }),
            Event::FenceEntered => self.reporter.send(Report::FenceEntered),
            Event::Fence { chunks } => {
                for piece in FencePiece::from_chunks(chunks) {
                    self.reporter.send(Report::Fence(piece));
                }
            }
            Event::GroupBarrier {
                id,
                ranks,
                tag,
                chunk,
            } => {
                let namespace = (self.local_ranks.launch).namespace(self.reporter.world_number());
                let ranks = ranks.map_or(vec![None], |ranks| ranks.into_iter().map(Some).collect());
                let collective = Collective {
                    operation: Operation::Barrier(tag),
                    members: ranks
                        .into_iter()
                        .map(|rank| Member { namespace, rank })
                        .collect(),
                };
                let entry = Entry {
                    tag: RequestTag::pmi(id),
                    contribution: Contribution {
                        blobs: vec![chunk],
                        group_info: Vec::new(),
                    },
                    timeout: None,
                    unknown_worlds: Vec::new(),
                };
                self.enter_collective(collective, entry);
            }
            Event::TopologyWanted => self.ranks.serve_topology(),
            Event::Request { rank, id, request } => {
                self.send_dynamic_report(DynamicReport::Request {
                    tag: RequestTag::pmi(id),
                    rank: Some(rank),
                    request,
                    unknown_worlds: Vec::new(),
                })
            }
        }
    }

    fn set_phase(&mut self, rank: u32, phase: Phase) {
        if let Some(rank) = self.local_ranks.find(rank) {
            rank.phase = phase;
        }
    }

    /// Reports this host's first use of `protocol`, and by which rank.
    fn announce(&mut self, protocol: Protocol, rank: u32) {
        if !std::mem::replace(&mut self.announced[protocol as usize], true) {
            let is_first_program = self
                .local_ranks
                .find(rank)
                .is_some_and(|rank| rank.phase == Phase::BeforeInit);
            self.reporter
                .send(Report::Speaks(protocol, is_first_program.then_some(rank)));
        }
    }
}
