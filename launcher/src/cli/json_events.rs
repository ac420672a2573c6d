//! The JSON form of events, which `docs/events.md` describes. Outside programs rely on it: fields
//! and kinds of event may be added, and any other change needs a new [`VERSION`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use serde::Serialize;

use crate::pinning::HostBindings;
use crate::placement::Placement;
use crate::{
    Activity, Event, Failure, Job, Outcome, Phase, RankExit, RankStatus, StallReason, Status,
};

const VERSION: u32 = 1;

/// Turns events into lines, and remembers what the last line needs of them.
pub struct JsonEvents {
    start: Instant,
    programs: Vec<String>,
    placement: Arc<Placement>,
    /// By world and rank.
    started: BTreeMap<(u32, u32), (Arc<str>, u32)>,
}

#[derive(Serialize)]
struct Line<B> {
    #[serde(flatten)]
    body: B,
    time: f64,
    version: u32,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Body<'a> {
    Placed {
        size: u32,
        placement: Vec<Block<'a>>,
    },
    Started {
        world: u32,
        rank: u32,
        host: &'a str,
        pid: u32,
    },
    Output {
        world: u32,
        rank: u32,
        stream: &'static str,
        #[serde(flatten)]
        data: Data<'a>,
    },
    Bound {
        ranks: Vec<Binding<'a>>,
    },
    Exited(RankRecord<'a>),
    Stalled {
        message: String,
        ending: bool,
        ranks: Vec<Suspect<'a>>,
        withheld: &'a [String],
    },
    Notice {
        message: String,
    },
    Failed(Cause<'a>),
    Restarted {
        restart: u32,
        limit: u32,
        message: String,
        failures: Vec<Cause<'a>>,
        replacements: Vec<Spare<'a>>,
    },
    Finished {
        status: u8,
        success: bool,
        restarts: usize,
        wall_time: f64,
        startup: Startup,
        cpu_time: f64,
        peak_memory: u64,
        failures: Vec<Cause<'a>>,
        placement: Vec<Block<'a>>,
        ranks: Vec<RankRecord<'a>>,
    },
}

#[derive(Serialize)]
struct Startup {
    reaching: f64,
    staging: Option<f64>,
    loading: f64,
    first_fence: Option<f64>,
}

/// Consecutive ranks of one program on one host.
#[derive(Serialize)]
struct Block<'a> {
    host: &'a str,
    program: &'a str,
    first_rank: u32,
    count: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Data<'a> {
    Text(&'a str),
    Base64(String),
}

/// One rank. A field that is not known is null.
#[derive(Default, Serialize)]
struct RankRecord<'a> {
    world: u32,
    rank: u32,
    host: &'a str,
    pid: Option<u32>,
    status: Option<u8>,
    signal: Option<i32>,
    phase: Option<&'static str>,
    cpu_time: Option<f64>,
    peak_memory: Option<u64>,
}

#[derive(Serialize)]
struct Binding<'a> {
    rank: u32,
    host: &'a str,
    cpus: Option<Vec<u32>>,
    gpus: &'a [String],
}

/// A rank that the others wait for.
#[derive(Serialize)]
struct Suspect<'a> {
    world: u32,
    rank: u32,
    host: &'a str,
    pid: u32,
    phase: &'static str,
    activity: &'static str,
}

/// A spare host that has taken over the ranks of `host`.
#[derive(Serialize)]
struct Spare<'a> {
    host: &'a str,
    spare: &'a str,
    problem: Option<&'a str>,
}

#[derive(Serialize)]
struct Cause<'a> {
    kind: &'static str,
    status: u8,
    message: String,
    hosts: &'a [String],
    ranks: &'a [u32],
}

impl JsonEvents {
    /// Starts the clock for the events of `job`.
    pub fn new(job: &Job) -> Self {
        let programs = job
            .programs()
            .iter()
            .map(|program| program.name().display().to_string());
        Self {
            start: Instant::now(),
            programs: programs.collect(),
            placement: Arc::default(),
            started: BTreeMap::new(),
        }
    }

    /// The line for `event`, with its newline. `None` for an event that only shows progress on a
    /// terminal.
    pub fn line(&mut self, event: &Event) -> Option<Vec<u8>> {
        let body = match *event {
            Event::Placed(ref placement) => {
                self.placement = placement.clone();
                Body::Placed {
                    size: placement.size(),
                    placement: self.blocks(),
                }
            }
            Event::Started {
                world,
                rank,
                ref host,
                pid,
                ..
            } => {
                self.started.insert((world, rank), (host.clone(), pid));
                Body::Started {
                    world,
                    rank,
                    host,
                    pid,
                }
            }
            Event::Output {
                world,
                rank,
                stream,
                ref bytes,
            } => {
                let encode =
                    |_| Data::Base64(base64::engine::general_purpose::STANDARD.encode(bytes));
                let data = str::from_utf8(bytes).map_or_else(encode, Data::Text);
                Body::Output {
                    world,
                    rank,
                    stream: stream.name(),
                    data,
                }
            }
            Event::Bound(ref hosts) => Body::Bound {
                ranks: hosts.iter().flat_map(bindings).collect(),
            },
            Event::Exited(ref exit) => Body::Exited(self.rank(exit)),
            Event::Stalled(ref stall) => Body::Stalled {
                message: stall.to_string(),
                ending: !matches!(stall.reason, StallReason::StartUp { .. }),
                ranks: stall.suspects().map(suspect).collect(),
                withheld: &stall.withheld,
            },
            Event::Notice(ref notice) => Body::Notice {
                message: notice.to_string(),
            },
            Event::Failed(ref failure) => Body::Failed(cause(failure)),
            Event::Restarted(ref restart) => {
                self.started.clear();
                let replacements = restart.replacements.iter().map(|made| Spare {
                    host: &made.host,
                    spare: &made.spare,
                    problem: made.problem.as_deref(),
                });
                Body::Restarted {
                    restart: restart.number,
                    limit: restart.limit,
                    message: restart.to_string(),
                    failures: restart.failures.iter().map(cause).collect(),
                    replacements: replacements.collect(),
                }
            }
            Event::Finished(ref outcome) => self.record(outcome),
            _ => return None,
        };
        encode(body, self.start)
    }

    fn blocks(&self) -> Vec<Block<'_>> {
        let blocks = self.placement.runs.iter().scan(0, |next, run| {
            Some(Block {
                host: &self.placement.hosts[run.host as usize].name,
                program: &self.programs[run.part as usize],
                first_rank: std::mem::replace(next, *next + run.count),
                count: run.count,
            })
        });
        blocks.collect()
    }

    fn rank<'a>(&self, exit: &'a RankExit) -> RankRecord<'a> {
        RankRecord {
            world: exit.world,
            rank: exit.rank,
            host: &exit.host,
            pid: self
                .started
                .get(&(exit.world, exit.rank))
                .map(|(_, pid)| *pid),
            status: Some(exit.status.code()),
            signal: match exit.status {
                Status::Killed { signal, .. } => Some(signal),
                Status::Exited(_) => None,
            },
            phase: Some(phase(exit.phase)),
            cpu_time: Some(seconds(exit.usage.cpu_time)),
            peak_memory: Some(exit.usage.peak_memory),
        }
    }

    /// The final record. It lists every rank, including those that never started or whose host was
    /// lost.
    fn record<'a>(&'a self, outcome: &'a Outcome) -> Body<'a> {
        let placed = self.placement.ranks().map(|placed| {
            let host = &self.placement.hosts[placed.host as usize].name;
            RankRecord {
                rank: placed.rank,
                host,
                ..RankRecord::default()
            }
        });
        let started = self
            .started
            .iter()
            .map(|(&(world, rank), (host, pid))| RankRecord {
                world,
                rank,
                host,
                pid: Some(*pid),
                ..RankRecord::default()
            });
        let mut ranks = BTreeMap::new();
        for rank in placed
            .chain(started)
            .chain(outcome.exits.iter().map(|exit| self.rank(exit)))
        {
            ranks.insert((rank.world, rank.rank), rank);
        }
        let usages = || outcome.exits.iter().map(|exit| exit.usage);
        Body::Finished {
            status: outcome.code(),
            success: outcome.success(),
            restarts: outcome.restarts.len(),
            wall_time: seconds(outcome.wall_time),
            startup: Startup {
                reaching: seconds(outcome.startup.reaching),
                staging: outcome.startup.staging.map(seconds),
                loading: seconds(outcome.startup.loading),
                first_fence: outcome.startup.first_fence.map(seconds),
            },
            cpu_time: seconds(usages().map(|usage| usage.cpu_time).sum()),
            peak_memory: usages().map(|usage| usage.peak_memory).max().unwrap_or(0),
            failures: outcome.failures.iter().map(cause).collect(),
            placement: self.blocks(),
            ranks: ranks.into_values().collect(),
        }
    }
}

/// One line with its newline: `body`, and the fields that every line has.
pub(super) fn encode(body: impl Serialize, start: Instant) -> Option<Vec<u8>> {
    let line = Line {
        body,
        time: seconds(start.elapsed()),
        version: VERSION,
    };
    let mut line = serde_json::to_vec(&line).ok()?;
    line.push(b'\n');
    Some(line)
}

pub(super) fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

fn phase(phase: Phase) -> &'static str {
    match phase {
        Phase::BeforeInit => "before_init",
        Phase::Initialized => "initialized",
        Phase::Finalized => "finalized",
    }
}

fn bindings(host: &HostBindings) -> impl Iterator<Item = Binding<'_>> {
    host.ranks
        .iter()
        .zip(&host.plan.ranks)
        .map(|(&rank, plan)| Binding {
            rank,
            host: &host.host,
            cpus: plan.cpus.as_ref().map(|cpus| cpus.iter().collect()),
            gpus: &plan.gpus,
        })
}

fn suspect(rank: &RankStatus) -> Suspect<'_> {
    Suspect {
        world: rank.world,
        rank: rank.view.rank,
        host: &rank.host,
        pid: rank.view.process.pid,
        phase: phase(rank.view.phase),
        activity: match rank.view.process.activity {
            Activity::Running => "running",
            Activity::Sleeping => "sleeping",
            Activity::Stopped => "stopped",
            Activity::Blocked => "blocked",
            _ => "unknown",
        },
    }
}

fn cause(failure: &Failure) -> Cause<'_> {
    let (kind, hosts, ranks): (_, &[_], &[_]) = match failure {
        Failure::Placement(_) | Failure::Invalid(_) => ("invalid", &[], &[]),
        Failure::Unreachable { hosts, .. } => ("unreachable", hosts, &[]),
        Failure::HostLost { hosts, .. } => ("host_lost", hosts, &[]),
        Failure::Host { hosts, .. } => ("host", hosts, &[]),
        Failure::Ranks { hosts, ranks, .. } => ("ranks", hosts, ranks),
        Failure::Aborted { host, rank, .. } => (
            "aborted",
            std::slice::from_ref(host),
            std::slice::from_ref(rank),
        ),
        Failure::Signalled { host, .. } => ("signalled", host.as_slice(), &[]),
        Failure::TimeLimit(_) => ("time_limit", &[], &[]),
        Failure::IdleTimeout(_) => ("idle_timeout", &[], &[]),
        Failure::Cancelled => ("cancelled", &[], &[]),
        Failure::BrokenPipe(_) => ("broken_pipe", &[], &[]),
        _ => ("other", &[], &[]),
    };
    Cause {
        kind,
        status: failure.code(),
        message: failure.to_string(),
        hosts,
        ranks,
    }
}
