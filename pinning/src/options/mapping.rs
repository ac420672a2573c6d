//! Hydra and Open MPI: from `--bind-to`, `--map-by`, `--rank-by` and related settings to one policy.
//!
//! This file settles their conflicts. [`super::peers`] fills in each launcher's defaults.

use std::path::{Path, PathBuf};

use super::grammar::{Bind, Map, parse_bind, parse_map, parse_rank};
use super::peers::{Binding, Peer, Ranking};
use super::{BindOptionsError, Choice, RankBy, Resolved, Setting, Source, rankfile};
use crate::model::{Level, Place, Policy, Span, parse_list};

/// The flag, or else the variable or parameter, behind each setting of Hydra and Open MPI.
#[derive(Default)]
pub(super) struct MappingSettings {
    pub(super) bind: Option<Setting>,
    pub(super) map: Option<Setting>,
    pub(super) rank: Option<Setting>,
    pub(super) cpu_set: Option<Setting>,
    pub(super) rankfile: Option<Setting>,
    /// The path of `--rankfile`, which need not be UTF-8.
    pub(super) rankfile_path: Option<PathBuf>,
    /// CPUs for each rank.
    pub(super) width: Option<Setting>,
    /// `bind` is Hydra's variable.
    pub(super) hydra: bool,
    /// A rank file's slots are the kernel's CPU numbers.
    pub(super) physical_slots: bool,
    /// The device of `--map-by dist`.
    pub(super) device: Option<Setting>,
    /// The job has at most two ranks.
    pub(super) few_ranks: bool,
}

fn drop_if_weaker(setting: &mut Option<Setting>, rival: Option<&Setting>, out: &mut Resolved) {
    if let Some(rival) = rival
        && let Some(loser) = setting.take_if(|setting| setting.source < rival.source)
    {
        loser.loses_to(rival, out);
    }
}

impl MappingSettings {
    /// Parses the binding and the mapping, less what conflicts with a stronger setting.
    fn parse(&mut self, out: &mut Resolved) -> Result<(Option<Bind>, Map), BindOptionsError> {
        drop_if_weaker(&mut self.rankfile, self.map.as_ref(), out);
        if let Some(file) = &self.rankfile
            && let Some(variable) = self.map.take_if(|map| !map.is_flag())
        {
            variable.loses_to(file, out);
        }
        let bind = self.bind.as_ref().map(|bind| parse_bind(bind, out));
        let mut bind = bind.transpose()?;
        let mut map = self
            .map
            .as_ref()
            .map_or(Ok(Map::default()), |map| parse_map(map, out))?;
        let refuses_width = bind.as_ref().is_some_and(|bind| !bind.takes_width());

        let binds_wider = self.bind.as_ref().filter(|_| refuses_width);
        let has_width = self.map.as_ref().filter(|_| map.width.is_some());
        drop_if_weaker(&mut self.width, has_width, out);
        drop_if_weaker(&mut self.width, binds_wider, out);
        if let Some((mapping, count)) = has_width.zip(map.width)
            && let Some(winner) =
                (self.width.iter().chain(binds_wider)).find(|it| it.source > mapping.source)
        {
            map.width = None;
            let loser = format!("PE={count} in {}", mapping.written);
            mapping.source.note_loss(&loser, &winner.written, out);
        }

        let map_decides = map.file.is_some() || map.ordered || map.width.is_some() && refuses_width;
        let rivals = [
            self.rankfile.as_ref(),
            self.map.as_ref().filter(|_| map_decides),
            self.width.as_ref().filter(|_| refuses_width),
        ];
        for rival in rivals {
            drop_if_weaker(&mut self.bind, rival, out);
        }
        if self.bind.is_none() {
            (bind, self.hydra) = (None, false);
        }
        Ok((bind, map))
    }

    pub(super) fn choose(
        mut self,
        find_peer: &dyn Fn() -> Option<Peer>,
        out: &mut Resolved,
    ) -> Result<Option<Choice>, BindOptionsError> {
        let (bind, map) = self.parse(out)?;
        let maps_by_object = map.by.is_some() && map.ranks_per_object.is_none();
        let mapping = self
            .map
            .as_ref()
            .filter(|_| maps_by_object && map.width.is_none());
        out.request.mapping = mapping.map(|mapping| mapping.value.clone());
        let ranking = self.rank.as_ref().map(|rank| parse_rank(rank, out));
        let ranking = ranking.transpose()?;
        let scatters = ranking.is_some_and(Ranking::scatters);
        let parameter = self.device.as_ref().map(|device| device.value.as_str());
        if map.by_distance {
            let device = map.device.as_deref().or(parameter).unwrap_or("auto");
            // `mlx5_0:1` names a port of the device.
            out.request.near_device = device.split(':').next().map(String::from);
        }
        let width = self
            .width
            .as_ref()
            .map(|width| width.count(&width.value))
            .transpose()?;
        let width = map.width.or(width);

        let cpu = if out.request.count_threads {
            Level::Thread
        } else {
            Level::Core
        };
        let logical = |indices| Place::Logical {
            sockets: None,
            level: cpu,
            indices: Some(indices),
        };
        let cpu_set = self.cpu_set.as_ref().map(|set| (set, &set.value));
        let mut ordered = None;
        if let Some((setting, list)) = self.map.as_ref().zip(map.cpu_list.as_ref()).or(cpu_set) {
            let list = parse_list(list).map_err(|error| setting.error(error))?;
            if map.ordered
                || self
                    .bind
                    .as_ref()
                    .is_some_and(|bind| bind.value.contains("ordered"))
            {
                let runs = list.chunks(width.unwrap_or(1) as usize);
                let places = runs
                    .map(|run| logical(run.iter().copied().collect()))
                    .collect();
                ordered = Some(Policy::Listed { places, wrap: true });
            } else {
                out.request.cpu_set = Some(logical(list.into_iter().collect()));
            }
        }

        let rankfile = self.rankfile.as_ref().map(|file| (file, &file.value));
        let mut fixed = ordered;
        if let Some((setting, path)) = rankfile.or(self.map.as_ref().zip(map.file.as_ref())) {
            let path = self.rankfile_path.as_deref().unwrap_or(Path::new(path));
            let (hosts, places) = rankfile::read(setting, path, cpu, self.physical_slots)?;
            if let Some(rank) = &self.rank
                && out.across_hosts.rank_by.take().is_some()
                && !scatters
            {
                rank.loses_to(setting, out);
            }
            out.across_hosts.hosts_by_rank = Some(hosts);
            fixed = Some(Policy::ByRank(places));
            match self.bind.as_ref().zip(bind.as_ref()) {
                Some((to, Bind::To(span))) if *span != cpu.into() => to.loses_to(setting, out),
                Some((to, Bind::Fixed(policy))) if *policy != Policy::Auto => {
                    out.without_effect.push(format!(
                        "the slots in {} have no effect, because {} decides",
                        setting.written, to.written
                    ));
                }
                _ => {}
            }
        }
        let bind = match (bind, fixed) {
            (Some(Bind::Fixed(policy)), _) if policy != Policy::Auto => Some(Bind::Fixed(policy)),
            (_, Some(policy)) => Some(Bind::Fixed(policy)),
            (Some(Bind::Fixed(_)), None) => None,
            (bind, None) => bind,
        };

        let settings = [
            &self.bind,
            &self.map,
            &self.rank,
            &self.width,
            &self.rankfile,
        ];
        // A flag that only spreads ranks over the hosts has no say in the binding.
        let maps_inside = map.by.is_some()
            || map.width.is_some()
            || map.ordered
            || map.file.is_some()
            || map.by_distance;
        let says = [true, maps_inside, scatters, true, true];
        let binding = settings.iter().zip(says).filter(|(_, says)| *says);
        let sources = binding.filter_map(|(setting, _)| Some(setting.as_ref()?.source));
        let source = sources.max().unwrap_or(Source::File);
        let choice = |policy| {
            Ok(Some(Choice {
                source,
                ..Choice::new(policy, settings.map(Option::as_ref))
            }))
        };
        let span = match (bind, width) {
            (Some(Bind::Fixed(policy)), _) => {
                let only_counts = policy == Policy::Unbound && map.ranks_per_object.is_some();
                let cause = match &self.bind {
                    Some(bind) if policy == Policy::Unbound => {
                        format!("{} leaves ranks unbound", bind.written)
                    }
                    _ => "the CPUs are listed".into(),
                };
                let written = |setting: &Option<Setting>, is_idle: bool| {
                    let setting = setting.as_ref().filter(|it| it.source != Source::File);
                    Some(setting.filter(|_| is_idle)?.written.clone())
                };
                let maps_in_vain = map.by.is_some() && !only_counts || map.by_distance;
                let idle = [
                    written(&self.map, maps_in_vain),
                    written(&self.map, !maps_in_vain && !map.ordered)
                        .and(map.width)
                        .map(|count| format!("PE={count}")),
                    written(&self.rank, scatters),
                    written(&self.width, true),
                ];
                let note = |setting| format!("{setting} has no effect, because {cause}");
                out.without_effect
                    .extend(idle.into_iter().flatten().map(note));
                if !only_counts {
                    return choice(policy);
                }
                // The count of ranks for each object still needs a layout.
                Some(Level::Host.into())
            }
            (Some(Bind::To(span)), None) => Some(span),
            (Some(ref bind @ Bind::To(span)), Some(count)) if bind.takes_width() => {
                Some(Span { count, ..span })
            }
            (Some(Bind::To(_)), Some(count)) => {
                let setting = Choice::new(Policy::Auto, settings.map(Option::as_ref)).origin;
                let cause =
                    format!("{count} CPUs for each rank go only with --bind-to core or hwthread");
                return Err(BindOptionsError { setting, cause });
            }
            (None, Some(count)) => Some(Span { level: cpu, count }),
            (None, None) if map.by.is_some() => None,
            (None, None) if map.by_distance => Some(Level::Numa.into()),
            (None, None) if scatters => {
                return choice(Policy::Split {
                    cyclic: true,
                    first_threads: false,
                });
            }
            (None, None) => return Ok(None),
        };

        let is_flag = |setting: &Option<Setting>| setting.as_ref().map(Setting::is_flag);
        let hydra_mapping = is_flag(&self.map) != Some(false) && map.ranks_per_object.is_none();
        let binding = Binding {
            bind: span,
            map: map.by.or(self.map.as_ref().map(|_| Level::Host.into())),
            ranks_per_object: map.ranks_per_object,
            ranking,
            spans_hosts: map.spans_hosts,
            few_ranks: self.few_ranks,
            cpu,
            suits_hydra: is_flag(&self.bind) == Some(true)
                && hydra_mapping
                && self.rank.is_none()
                && width.is_none(),
        };
        // Only Hydra has `HYDRA_BINDING` and `core:K`, and only Open MPI 4 has `dist`.
        let has_count = width.is_none() && span.is_some_and(|span| span.count > 1);
        let (layout, peer) = if map.by_distance {
            (binding.by_distance(), None)
        } else if self.rank.is_none() && (self.hydra || has_count) {
            (binding.layout(Some(Peer::Hydra)), None)
        } else {
            binding.resolve(find_peer)
        };
        if peer == Some(Peer::OpenMpi4) && map.spans_hosts && ranking.is_none() {
            out.across_hosts.rank_by = Some(RankBy::Slot);
        }
        let mut choice = choice(Policy::Layout(layout))?;
        if let Some((choice, peer)) = choice.as_mut().zip(peer) {
            choice.origin = format!("{} as in {peer}", choice.origin);
        }
        Ok(choice)
    }
}
