//! Intel MPI: the `I_MPI_PIN` variables, and `-binding`, which sets the same things.

use super::{BindOptionsError, Choice, Resolved, Setting, listed, parse_switch, threads};
use crate::model::{
    Amount, CpuSet, Env, Layout, Level, Policy, RankOrder, Rotation, ThreadOrder, parse_list,
};

#[derive(Default)]
struct IntelSettings {
    pin: Option<Setting>,
    domain: Option<Setting>,
    order: Option<Setting>,
    cell: Option<Setting>,
    list: Option<Setting>,
}

pub(super) fn choose(env: Env, out: &mut Resolved) -> Result<Option<Choice>, BindOptionsError> {
    let variable = |name| Setting::variable(&[name], env);
    if let Some(excluded) = variable("I_MPI_PIN_PROCESSOR_EXCLUDE_LIST") {
        out.request.exclude_cpus = Some(excluded.set(&excluded.value)?);
    }
    let escapes = variable("I_MPI_PIN_RESPECT_CPUSET").filter(|it| switch(it) != Ok(true));
    let follows_adapter = variable("I_MPI_PIN_RESPECT_HCA").filter(|it| switch(it) != Ok(false));
    for (setting, cause) in [
        (escapes, "ranks never leave the job's CPUs"),
        (follows_adapter, "network adapters play no part in binding"),
    ] {
        let note = |it: Setting| format!("{} has no effect, because {cause}", it.written);
        out.without_effect.extend(setting.map(note));
    }
    let settings = IntelSettings {
        pin: variable("I_MPI_PIN"),
        domain: variable("I_MPI_PIN_DOMAIN"),
        order: variable("I_MPI_PIN_ORDER"),
        cell: variable("I_MPI_PIN_CELL"),
        list: Setting::variable(&["I_MPI_PIN_PROCESSOR_LIST", "I_MPI_PIN_PROCS"], env),
    };
    settings.choose(env, out)
}

/// `-binding "pin=1;domain=socket;order=scatter"`
pub(super) fn choose_by_flag(
    flag: &Setting,
    env: Env,
    out: &mut Resolved,
) -> Result<Option<Choice>, BindOptionsError> {
    let mut settings = IntelSettings::default();
    for parameter in flag
        .value
        .split(';')
        .filter(|parameter| !parameter.trim().is_empty())
    {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        let mut value = value.trim().to_owned();
        let field = match name.trim() {
            "pin" => &mut settings.pin,
            "domain" => &mut settings.domain,
            "order" => &mut settings.order,
            "cell" => &mut settings.cell,
            "map" if value.starts_with('[') => &mut settings.domain,
            "map" => {
                if value.starts_with(char::is_alphabetic) {
                    value = format!("allcores:map={value}");
                }
                &mut settings.list
            }
            name => return Err(flag.expected(name, "pin, domain, order, cell, map")),
        };
        *field = Some(Setting {
            source: flag.source,
            written: format!("-binding {parameter}"),
            value,
        });
    }
    settings.choose(env, out)
}

pub(super) fn switch(setting: &Setting) -> Result<bool, BindOptionsError> {
    parse_switch(&setting.value).ok_or_else(|| {
        let word = setting.value.to_ascii_lowercase();
        setting.expected(&word, "on, off, yes, no, enable, disable, 1, 0")
    })
}

fn object(word: &str) -> Option<Level> {
    Some(match word {
        "core" => Level::Core,
        "cache1" => Level::L1,
        "cache2" => Level::L2,
        "cache3" | "cache" => Level::L3,
        "numa" => Level::Numa,
        "socket" | "sock" => Level::Socket,
        "node" => Level::Host,
        _ => return None,
    })
}

impl IntelSettings {
    fn choose(&self, env: Env, out: &mut Resolved) -> Result<Option<Choice>, BindOptionsError> {
        let [pin, domain, order, cell, list] =
            [&self.pin, &self.domain, &self.order, &self.cell, &self.list].map(Option::as_ref);
        let mut beats = |winner: &Setting, losers: &[Option<&Setting>]| {
            for loser in losers.iter().flatten() {
                loser.loses_to(winner, out);
            }
        };
        if let Some(pin) = pin
            && !switch(pin)?
        {
            beats(pin, &[domain, order, cell, list]);
            return Ok(Some(Choice::new(Policy::Unbound, [Some(pin)])));
        }
        let whole_cores = match cell.map(|cell| (cell, cell.value.to_ascii_lowercase())) {
            Some((cell, word)) if word != "core" && word != "unit" => {
                return Err(cell.expected(&word, "unit, core"));
            }
            cell => cell.is_some_and(|(_, word)| word == "core"),
        };
        // Intel's manual has the domain win, but its launcher obeys the list.
        if let Some(list) = list {
            beats(list, &[domain, order]);
            return Ok(Some(Choice::new(
                processor_list(list, whole_cores)?,
                [Some(list), cell],
            )));
        }
        let policy = match domain {
            Some(domain) => domains(domain, order, whole_cores, env)?,
            None if order.is_some() || cell.is_some() => equal_domains(order, whole_cores)?,
            // Site modules set `I_MPI_PIN=on`, which only restates the default.
            None => return Ok(None),
        };
        Ok(Some(Choice::new(policy, [domain, order, cell])))
    }
}

/// Applies `I_MPI_PIN_ORDER`, or a `map=`.
fn ordered(layout: Layout, setting: &Setting, order: &str) -> Result<Layout, BindOptionsError> {
    let sockets = Level::Socket.into();
    Ok(match order.to_ascii_lowercase().as_str() {
        "compact" => layout,
        "spread" => Layout {
            gaps: true,
            ..layout
        },
        "bunch" | "range" => Layout {
            map: sockets,
            ..layout
        },
        "scatter" => Layout {
            map: sockets,
            gaps: true,
            ..layout.cyclic()
        },
        word => return Err(setting.expected(word, "compact, scatter, spread, bunch, range")),
    })
}

fn is_scattered(layout: &Layout) -> bool {
    layout.order == RankOrder::Dealt
}

fn equal_domains(order: Option<&Setting>, first_threads: bool) -> Result<Policy, BindOptionsError> {
    let layout = order.map(|order| ordered(Layout::new(Level::Core), order, &order.value));
    let cyclic = layout
        .transpose()?
        .is_some_and(|layout| is_scattered(&layout));
    Ok(Policy::Split {
        cyclic,
        first_threads,
    })
}

fn domains(
    domain: &Setting,
    order: Option<&Setting>,
    whole_cores: bool,
    env: Env,
) -> Result<Policy, BindOptionsError> {
    let value = domain.value.to_ascii_lowercase();
    if let Some(masks) = value
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'))
    {
        return Ok(listed(domain.masks(masks)?, true));
    }
    let layout = match object(&value) {
        Some(Level::Core) => Layout::new(Level::Core),
        Some(level) => {
            let asked = order.map(|order| ordered(Layout::new(level), order, &order.value));
            let cyclic = asked.transpose()?.is_none_or(|asked| is_scattered(&asked));
            let layout = Layout::new(level);
            return Ok(Policy::Layout(if cyclic {
                layout.cyclic()
            } else {
                layout
            }));
        }
        None => {
            let (size, members) = value.split_once(':').unwrap_or((&value, "compact"));
            let count = match size {
                "auto" => 0,
                // The first of a list is for the outermost parallel region.
                "omp" => match Setting::variable(&["OMP_NUM_THREADS"], env) {
                    Some(omp) => omp.count(omp.value.split(',').next().unwrap_or_default())?,
                    None => 0,
                },
                size if size.starts_with(|c: char| c.is_ascii_digit()) => domain.count(size)?,
                word => {
                    let forms = "core, cache1, cache2, cache3, numa, socket, node, auto, omp, a size, [MASKS]";
                    return Err(domain.expected(word, forms));
                }
            };
            match members {
                "compact" if count == 0 => return equal_domains(order, whole_cores),
                "compact" if whole_cores => threads(count, ThreadOrder::FirstOnly),
                "compact" => threads(count, ThreadOrder::Siblings),
                "scatter" => threads(count, ThreadOrder::Far),
                "platform" => threads(count, ThreadOrder::Kernel),
                word => return Err(domain.expected(word, "compact, scatter, platform")),
            }
        }
    };
    Ok(Policy::Layout(match order {
        Some(order) => ordered(layout, order, &order.value)?,
        // These two have said how their domains lie across the sockets.
        None if matches!(layout.threads, ThreadOrder::Far | ThreadOrder::Kernel) => layout,
        None => ordered(layout, domain, "bunch")?,
    }))
}

fn processor_list(list: &Setting, whole_cores: bool) -> Result<Policy, BindOptionsError> {
    let value = list.value.to_ascii_lowercase();
    if value.starts_with(|c: char| c.is_ascii_digit()) {
        let cpus = parse_list(&value).map_err(|error| list.error(error))?;
        return Ok(listed(
            cpus.into_iter()
                .map(|cpu| CpuSet::from_iter([cpu]))
                .collect(),
            true,
        ));
    }
    let (set, parameters) = match value.split_once(':') {
        Some(both) => both,
        None if value.contains('=') => ("", value.as_str()),
        None => (value.as_str(), ""),
    };
    let mut layout = match set {
        "all" if !whole_cores => threads(1, ThreadOrder::CoresFirst),
        "all" | "allcores" | "" => threads(1, ThreadOrder::FirstOnly),
        "allsocks" | "allsockets" => Layout::new(Level::Socket).cyclic(),
        word => return Err(list.expected(word, "a list of CPUs, all, allcores, allsocks")),
    };
    let (one, none) = (Amount::Count(1), Amount::Count(0));
    let mut rotation = Rotation {
        grain: one,
        shift: one,
        preoffset: none,
        postoffset: none,
    };
    for parameter in parameters
        .split(',')
        .filter(|parameter| !parameter.is_empty())
    {
        let (name, value) = parameter.split_once('=').unwrap_or((parameter, ""));
        let field = match name.trim() {
            "map" => {
                let mapped = ordered(layout, list, value.trim())?;
                // Here, unlike in an order of domains, scatter leaves no gaps.
                layout = Layout {
                    gaps: mapped.gaps && !is_scattered(&mapped),
                    ..mapped
                };
                continue;
            }
            "grain" => &mut rotation.grain,
            "shift" => &mut rotation.shift,
            "preoffset" => &mut rotation.preoffset,
            "postoffset" | "offset" => &mut rotation.postoffset,
            word => return Err(list.expected(word, "map, grain, shift, preoffset, postoffset")),
        };
        *field = amount(list, value.trim())?;
        layout.rotation = Some(rotation);
    }
    if layout.rotation.is_some() && parameters.contains("map=") {
        return Err(list.error("map= does not go with grain, shift or an offset"));
    }
    Ok(Policy::Layout(layout))
}

fn amount(list: &Setting, word: &str) -> Result<Amount, BindOptionsError> {
    Ok(match word {
        "fine" => Amount::Count(1),
        "half" | "mid" => Amount::Part(Level::Socket, 2),
        "third" => Amount::Part(Level::Socket, 3),
        "quarter" => Amount::Part(Level::Socket, 4),
        "octavo" => Amount::Part(Level::Socket, 8),
        word => {
            let amount = object(word).map(|level| Amount::Part(level, 1));
            let forms = "a number, fine, core, cache1, cache2, cache3, socket, half, third, quarter, octavo";
            amount
                .or(word.parse().ok().map(Amount::Count))
                .ok_or_else(|| list.expected(word, forms))?
        }
    })
}
