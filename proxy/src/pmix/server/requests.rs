//! Takes each call for which a client waits to whoever can answer it, and completes it afterwards.

use bytes::Bytes;
use rankrun_pmi::{
    Answer, Collective, Info, LauncherRequest, Member, Namespace, Notification, Operation,
};
use rankrun_tree::protocol::dynamic::{DynamicReport, Entry, RequestTag};

use super::binding::abi::{
    PMIX_ERR_BAD_PARAM, PMIX_ERR_NOT_FOUND, PMIX_RANGE_NAMESPACE, PmixStatus,
};
use super::binding::{Call, CallResults, Completion, ProcName};
use super::{PmixServer, calls, queries};
use crate::pmix::channel::ServerEvent;

/// A call that waits for its answer.
pub(super) struct PendingCall {
    pub(super) completion: Completion,
    /// The local world through which the request was sent.
    pub(super) world: u32,
    /// A fetch or a query. libpmix does not say which rank makes one, so it is sent again through
    /// another world if `world` closes.
    pub(super) repeat: Option<Call>,
    /// The members of a group.
    members: Vec<ProcName>,
}

impl PmixServer<'_> {
    pub(super) fn handle_call(&mut self, call: Call, completion: Completion) {
        let (repeat, members) = match &call {
            Call::Query(keys) if !queries::need_worlds(keys) => {
                let (status, results) = queries::answer(keys, &self.launch, &[], &self.node_names);
                return completion.complete(status, results);
            }
            Call::Query(keys) => (Some(Call::Query(keys.clone())), Vec::new()),
            Call::Fetch(target) => (Some(Call::Fetch(target.clone())), Vec::new()),
            Call::Collective(Operation::Construct(_), names, ..) => (None, names.clone()),
            _ => (None, Vec::new()),
        };
        self.next_id += 1;
        match self.translate(self.next_id, call) {
            Err(status) => completion.complete(status, CallResults::default()),
            Ok((world, event)) => {
                let pending = PendingCall {
                    completion,
                    world,
                    repeat,
                    members,
                };
                self.pending.insert(self.next_id, pending);
                self.send_event(world, event);
            }
        }
    }

    pub(super) fn complete(&mut self, id: u64, answer: Answer) {
        let Some(pending) = self.pending.remove(&id) else {
            return;
        };
        let (status, results) = match (answer, pending.repeat) {
            (Answer::Worlds(worlds), Some(Call::Query(keys))) => {
                queries::answer(&keys, &self.launch, &worlds, &self.node_names)
            }
            (answer, _) => calls::results(self.secret, answer, pending.members),
        };
        pending.completion.complete(status, results);
    }

    /// Translates a call into an event, and picks the local world that gets it.
    fn translate(&self, id: u64, call: Call) -> Result<(u32, ServerEvent), PmixStatus> {
        // Only the target of a fetch and the members of a collective may be another launch's.
        let member = |name: &ProcName| {
            let member = calls::member(name)?;
            (member.namespace.launch == self.secret)
                .then_some(member)
                .ok_or(PMIX_ERR_NOT_FOUND)
        };
        let this_host = self.oldest_world().map(|world| Member {
            namespace: self.secret.namespace(world),
            rank: None,
        });
        let this_host = this_host.ok_or(PMIX_ERR_BAD_PARAM);
        let mut unknown_worlds = Vec::new();
        let (sender, request) = match call {
            Call::Finalize(client) => {
                return Ok((
                    member(&client)?.namespace.world,
                    ServerEvent::Finalize { id, rank: client.1 },
                ));
            }
            // This is never answered: the rank waits until the job is ended, with its code.
            Call::Abort(client, code, message) => {
                // Open MPI 4 sends this placeholder with every abort.
                let message = message.filter(|text| text != b"N/A");
                let message = message.and_then(|text| rankrun_pmi::printable(&text));
                let rank = client.1;
                return Ok((
                    member(&client)?.namespace.world,
                    ServerEvent::Abort {
                        rank,
                        code,
                        message,
                    },
                ));
            }
            Call::Log(client, entries) => {
                let (rank, text) = (client.1, calls::message(entries)?);
                return Ok((
                    member(&client)?.namespace.world,
                    ServerEvent::Message { id, rank, text },
                ));
            }
            Call::Collective(operation, names, infos, data) => {
                let mut members = names
                    .iter()
                    .map(calls::member)
                    .collect::<Result<Vec<_>, _>>()?;
                members.sort_unstable();
                members.dedup();
                return self.enter(id, Collective { operation, members }, infos, data);
            }
            Call::Fetch(target) => {
                let target = calls::member(&target)?;
                unknown_worlds = self.unknown_worlds(&[target]);
                (this_host?, LauncherRequest::Fetch(target))
            }
            Call::Query(keys) => {
                unknown_worlds.extend(keys.iter().filter_map(queries::world_to_resolve));
                unknown_worlds.retain(|world| !self.known_worlds.contains(world));
                (this_host?, LauncherRequest::Worlds)
            }
            Call::Notify(source, code, range, infos) => {
                let (source, is_for_own_world) = (member(&source)?, range == PMIX_RANGE_NAMESPACE);
                let notification = Notification {
                    code,
                    source,
                    range,
                    is_for_own_world,
                    infos,
                };
                (source, LauncherRequest::Notify(notification))
            }
            Call::Publish(client, infos) => (member(&client)?, calls::publish(infos)?),
            Call::Lookup(client, keys, infos) => (member(&client)?, calls::lookup(keys, &infos)),
            Call::Unpublish(client, keys) => {
                (member(&client)?, LauncherRequest::Unpublish { keys })
            }
            Call::Spawn(client, infos, programs) => {
                (member(&client)?, calls::spawn(&infos, programs))
            }
        };
        let upward = DynamicReport::Request {
            tag: RequestTag::pmix(id),
            rank: sender.rank,
            request,
            unknown_worlds,
        };
        Ok((sender.namespace.world, ServerEvent::Launcher(upward)))
    }

    fn enter(
        &self,
        id: u64,
        collective: Collective,
        infos: Vec<Info>,
        data: Bytes,
    ) -> Result<(u32, ServerEvent), PmixStatus> {
        let timeout = calls::timeout(&infos);
        // The tree's own fence streams its data, but cannot end without every host.
        if let (
            Operation::Fence,
            &[
                Member {
                    namespace,
                    rank: None,
                },
            ],
        ) = (&collective.operation, &collective.members[..])
            && timeout.is_none()
            && !self.launch.is_fault_tolerant
        {
            return Ok((namespace.world, ServerEvent::Fence { id, data }));
        }
        let local = collective
            .members
            .iter()
            .find(|member| self.is_local(member));
        let world = local.ok_or(PMIX_ERR_BAD_PARAM)?.namespace.world;
        let entry = Entry {
            tag: RequestTag::pmix(id),
            contribution: calls::contribution(infos, data),
            timeout,
            unknown_worlds: self.unknown_worlds(&collective.members),
        };
        Ok((world, ServerEvent::Entered(collective, entry)))
    }

    /// The worlds of the sorted `members` that libpmix has not been told of.
    fn unknown_worlds(&self, members: &[Member]) -> Vec<Namespace> {
        let mut worlds: Vec<_> = members.iter().map(|member| member.namespace).collect();
        worlds.dedup();
        worlds.retain(|world| !self.known_worlds.contains(world));
        worlds
    }

    fn is_local(&self, member: &Member) -> bool {
        let Namespace { launch, world } = member.namespace;
        let ranks = self
            .local_worlds
            .get(&world)
            .filter(|_| launch == self.secret);
        ranks.is_some_and(|ranks| {
            member
                .rank
                .is_none_or(|rank| ranks.binary_search(&rank).is_ok())
        })
    }
}
