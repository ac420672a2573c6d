//! Resolves a request's host lists into distinct hosts, and each entry into a number of slots.
//!
//! Every spelling of a host becomes one [`Host`]. What a list means is decided before any host is
//! left out, so excluding one never changes the slots of another.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::{Distribution, Error, Host, PlacementRequest};
use crate::hosts::{Entry, HostList, LOCALHOST, NameIndex, ThisHost, fold, key};

/// A request's distinct hosts, and the lists that refer to them.
pub(super) struct Resolved {
    pub(super) hosts: Vec<Host>,
    pub(super) groups: Vec<Group>,
}

/// One list of hosts, and the parts that walk over it.
pub(super) struct Group {
    /// Never empty.
    pub(super) parts: Vec<usize>,
    pub(super) distribution: Distribution,
    /// Whether the list is the job's, which other groups may walk over too.
    pub(super) is_shared: bool,
    /// Never empty. For each entry of the list, its index into the hosts and its slots.
    pub(super) entries: Vec<(u32, Slots)>,
    /// Whether the slots are only weights, by which the ranks are cut into one block a host.
    pub(super) in_blocks: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Slots {
    /// Never zero.
    Count(u32),
    UsableCores,
}

impl Group {
    /// Whether the list's slots decide how many ranks a host gets.
    pub(super) fn goes_by_slots(&self) -> bool {
        self.distribution.ranks_per_host.is_none() && !self.distribution.fill_hosts
    }

    pub(super) fn needs_cores(&self) -> bool {
        self.entries
            .iter()
            .any(|(_, slots)| *slots == Slots::UsableCores)
    }
}

pub(super) fn resolve(request: &PlacementRequest) -> Result<Resolved, Error> {
    if request.parts.is_empty() {
        return Err(Error::NoParts);
    }
    let counts = |index: usize| {
        [
            request.parts[index].ranks,
            request.distribution_of(index).ranks_per_host,
        ]
    };
    if (0..request.parts.len())
        .flat_map(counts)
        .any(|count| count == Some(0))
    {
        return Err(Error::NoRanks);
    }
    let here: HostList = Entry::new(LOCALHOST).into_iter().collect();
    let here = here.bare_names_as_cores(true);
    let job_list = request.shared_hosts();

    let mut lists: Vec<(&HostList, Vec<usize>)> = Vec::new();
    let mut shared: Option<usize> = None;
    let rule = |index: usize| (request.distribution_of(index), &request.parts[index].cores);
    for (index, part) in request.parts.iter().enumerate() {
        shared.take_if(|last| part.hosts.is_none() && rule(lists[*last].1[0]) != rule(index));
        let mut add = |list| {
            lists.push((list, Vec::new()));
            lists.len() - 1
        };
        let position = match &part.hosts {
            Some(own) => add(own),
            None => *shared.get_or_insert_with(|| add(job_list.unwrap_or(&here))),
        };
        lists[position].1.push(index);
    }

    let mut resolver = Resolver::new(request);
    let mut groups = Vec::new();
    for (list, parts) in lists {
        groups.push(resolver.group(list, parts)?);
    }
    Ok(Resolved {
        hosts: resolver.hosts,
        groups,
    })
}

/// The names in the request that mean the host that launches, if that is to be left out.
fn skipped_names(request: &PlacementRequest) -> HashSet<&str> {
    if !request.skip_this_host {
        return HashSet::new();
    }
    let allocated = || request.allocation.iter().flat_map(|a| a.hosts.names());
    let in_allocation = NameIndex::new(allocated());
    let lists = request.parts.iter().filter_map(|part| part.hosts.as_ref());
    let listed = lists.chain(&request.hosts).flat_map(HostList::names);
    let names: Vec<_> = allocated().chain(listed).chain([LOCALHOST]).collect();
    let marked = names.iter().map(|&name| (name, in_allocation.covers(name)));
    let found = names
        .iter()
        .zip(ThisHost::new(&request.this_host).among(marked));
    found
        .filter_map(|(&name, is_this)| is_this.then_some(name))
        .collect()
}

/// What makes two entries one host.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Identity<'a> {
    /// The position of its first entry in the allocation.
    Allocated(usize),
    Named(Cow<'a, str>),
}

/// The distinct hosts met so far.
struct Resolver<'a> {
    request: &'a PlacementRequest,
    allocated: &'a [Entry],
    allocated_names: NameIndex<'a>,
    /// Each allocated host's slots, at the position of its first entry.
    allocated_slots: Vec<u32>,
    /// The full name that each short name of the allocation was taken to mean.
    full_names: HashMap<usize, &'a str>,
    unwanted: NameIndex<'a>,
    skipped: HashSet<&'a str>,
    hosts: Vec<Host>,
    positions: HashMap<Identity<'a>, u32>,
}

impl<'a> Resolver<'a> {
    fn new(request: &'a PlacementRequest) -> Self {
        let allocated = request
            .allocation
            .as_ref()
            .map_or(&[][..], |a| a.hosts.entries());
        let allocated_names = NameIndex::new(allocated.iter().map(Entry::name));
        let mut allocated_slots = vec![0u32; allocated.len()];
        for entry in allocated {
            if let Some(first) = allocated_names.find(entry.name()) {
                let slots = &mut allocated_slots[first];
                *slots = slots.saturating_add(entry.slots().unwrap_or(1));
            }
        }
        Self {
            request,
            allocated,
            allocated_names,
            allocated_slots,
            full_names: HashMap::new(),
            unwanted: NameIndex::new(request.exclude.names()),
            skipped: skipped_names(request),
            hosts: Vec::new(),
            positions: HashMap::new(),
        }
    }

    /// The name itself, or this host's for `localhost`.
    fn real_name(&self, name: &'a str) -> &'a str {
        let this_host = &self.request.this_host;
        if name == LOCALHOST && !this_host.is_empty() {
            this_host
        } else {
            name
        }
    }

    fn identify(&mut self, name: &'a str) -> Identity<'a> {
        let name = self.real_name(name);
        let found = self.allocated_names.find(name).filter(|&first| {
            // `a.one` and `a.two` cannot both be the allocation's `a`.
            name.len() <= self.allocated[first].name().len()
                || self
                    .full_names
                    .entry(first)
                    .or_insert(name)
                    .eq_ignore_ascii_case(name)
        });
        found.map_or_else(|| Identity::Named(key(name)), Identity::Allocated)
    }

    fn is_unwanted(&self, name: &'a str) -> bool {
        self.skipped.contains(name)
            || self.unwanted.covers(name)
            || self.unwanted.covers(self.real_name(name))
    }

    /// The index of a host, which is added if it is new.
    fn add(&mut self, identity: Identity<'a>, name: &str, entry: &Entry) -> Result<u32, Error> {
        let position = *self
            .positions
            .entry(identity)
            .or_insert_with_key(|identity| {
                let (name, node_id) = match *identity {
                    Identity::Allocated(first) => {
                        (self.allocated[first].name(), Some(first as u32))
                    }
                    Identity::Named(_) => (name, None),
                };
                self.hosts.push(Host {
                    name: name.to_owned(),
                    node_id,
                    ..Host::default()
                });
                self.hosts.len() as u32 - 1
            });
        let host = &mut self.hosts[position as usize];
        if let Some(user) = entry.user() {
            let first = host.user.get_or_insert_with(|| user.to_owned());
            if first != user {
                let (host, first) = (host.name.clone(), first.clone());
                return Err(Error::TwoUsers {
                    host,
                    first,
                    second: user.to_owned(),
                });
            }
        }
        if let Some(second) = entry.port() {
            let first = *host.port.get_or_insert(second);
            if first != second {
                let host = host.name.clone();
                return Err(Error::TwoPorts {
                    host,
                    first,
                    second,
                });
            }
        }
        for (key, known, listed) in [
            ("binding", &mut host.binding, entry.binding()),
            ("ifhn", &mut host.interface, entry.interface()),
        ] {
            if let Some(second) = listed
                && let first = known.get_or_insert_with(|| second.into())
                && first != second
            {
                return Err(Error::TwoValues {
                    host: host.name.clone(),
                    key,
                    first: first.clone(),
                    second: second.into(),
                });
            }
        }
        Ok(position)
    }

    fn group(&mut self, list: &'a HostList, parts: Vec<usize>) -> Result<Group, Error> {
        let request = self.request;
        let distribution = request.distribution_of(parts[0]);
        let is_shared = request.parts[parts[0]].hosts.is_none();
        let is_default = is_shared && request.shared_hosts().is_none();
        let identities: Vec<Identity> = list.names().map(|name| self.identify(name)).collect();
        let mut distinct = HashSet::new();
        let has_repeats = !identities.iter().all(|identity| distinct.insert(identity));
        let has_counts = list.entries().iter().any(|entry| entry.slots().is_some());
        let all_allocated = identities
            .iter()
            .all(|id| matches!(id, Identity::Allocated(_)));
        let size_is_given = parts
            .iter()
            .all(|&part| request.parts[part].ranks.is_some());
        let fills = distribution.fill_hosts && distribution.ranks_per_host.is_none();
        let sequential = distribution.sequential && distribution.ranks_per_host.is_none();
        let in_blocks = distribution.ranks_per_host.is_none()
            && !(fills || sequential || has_repeats || has_counts);

        let mut entries = Vec::new();
        let (mut known_slots, mut filled) = (HashMap::new(), HashSet::new());
        for (entry, identity) in list.entries().iter().zip(identities) {
            if entry.slots() == Some(0) || self.is_unwanted(entry.name()) {
                continue;
            }
            let allocated = match identity {
                Identity::Allocated(first) => Some(self.allocated_slots[first].max(1)),
                Identity::Named(_) => None,
            };
            let name = if is_default {
                self.real_name(entry.name())
            } else {
                entry.name()
            };
            let host = self.add(identity, name, entry)?;
            if distribution.ranks_per_host.is_some() && known_slots.contains_key(&host) {
                continue;
            }
            if fills {
                entries.extend(filled.insert(host).then_some((host, Slots::UsableCores)));
                continue;
            }
            // Where names repeat, as in lines taken from a nodefile, each line is one slot.
            let known = distribution
                .ranks_per_host
                .or(entry.slots())
                .or(has_repeats.then_some(1))
                .or(allocated);
            if let Some(count) = known {
                let sum: &mut u32 = known_slots.entry(host).or_default();
                *sum = sum.saturating_add(count);
            }
            let slots = match known {
                _ if sequential => Slots::Count(1),
                // Slots cannot serve as weights unless the allocation gives them for every host.
                _ if in_blocks && size_is_given && !all_allocated => Slots::Count(1),
                Some(count) => Slots::Count(count),
                None if list.bare_names_are_cores() && !size_is_given => Slots::UsableCores,
                None => Slots::Count(1),
            };
            entries.push((host, slots));
        }
        for (host, slots) in known_slots {
            let host = &mut self.hosts[host as usize];
            host.slots = host.slots.max(Some(slots));
        }
        if entries.is_empty() {
            let unwanted = list.names().filter(|name| self.is_unwanted(name));
            let unwanted = fold(unwanted.map(|name| self.real_name(name)));
            return Err(if unwanted.is_empty() {
                Error::NoHosts
            } else {
                Error::AllExcluded(unwanted)
            });
        }
        Ok(Group {
            parts,
            distribution,
            is_shared,
            entries,
            in_blocks,
        })
    }
}
