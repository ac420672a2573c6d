//! Properties of a launch that hold for any tree, any order of events and any fault, and its costs
//! at scale.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use rankrun_process::Status;
use rankrun_tree::flow_control::WINDOW;
use rankrun_tree::protocol::{Bootstrap, Phase};

use super::cluster::{Model, TakenStep};
use super::pipe::PIPE_SIZE;
use super::script::{Step, VALUE_SIZE, text};
use super::{Record, Simulation};

/// A cluster with 10 Gbit/s links.
pub(super) const CLUSTER: Model = Model {
    delay: Duration::from_micros(100),
    jitter: Duration::ZERO,
    bytes_per_second: 1.25e9,
    ssh_start: Duration::from_millis(5),
    ssh_login: Duration::from_millis(200),
    reaches_only_root: None,
    read_time: Duration::ZERO,
};
/// A cluster in which events on different links happen in any order, and the output is read slowly.
const JITTERY: Model = Model {
    jitter: Duration::from_millis(10),
    read_time: Duration::from_millis(20),
    ..CLUSTER
};
const SUCCESS: Step = Step::End(Status::Exited(0));
const LARGEST_PRINT: usize = 200_000;
/// Far longer than a healthy job takes on [`JITTERY`].
const TIME_LIMIT: Duration = Duration::from_secs(20);
/// The most that a report takes over one link of [`JITTERY`], behind any output.
const HOP: Duration = Duration::from_millis(15);
/// The positions in [`exchange`] of the first step after init, and of the last fence.
const AFTER_INIT: usize = 2;
const LAST_FENCE: usize = 7;

/// The script of a healthy rank.
fn exchange(rank: u32, size: u32, print: usize) -> Vec<Step> {
    use Step::{Fence, Finalize, Get, Init, Print, Put};
    let (next, far) = ((rank + 1) % size, (rank + size / 2) % size);
    vec![
        Print(print),
        Init,
        Put,
        Fence,
        Get(next),
        Get(far),
        Print(print / 2),
        Fence,
        Finalize,
        SUCCESS,
    ]
}

#[derive(Clone, Debug)]
struct Shape {
    seed: u64,
    hosts: u32,
    bootstrap: Bootstrap,
    /// See [`Model::reaches_only_root`].
    reaches_only_root: Option<u32>,
    fan_out: u32,
    cyclic: bool,
    /// How many bytes each rank prints first.
    prints: Vec<usize>,
}

impl Shape {
    fn scripts(&self) -> Vec<Vec<Step>> {
        let size = self.prints.len() as u32;
        (0..)
            .zip(&self.prints)
            .map(|(rank, &print)| exchange(rank, size, print))
            .collect()
    }

    fn simulate(&self, scripts: Vec<Vec<Step>>) -> Record {
        let simulation = Simulation {
            model: Model {
                reaches_only_root: self.reaches_only_root,
                ..JITTERY
            },
            bootstrap: self.bootstrap,
            seed: self.seed,
            hosts: self.hosts,
            fan_out: self.fan_out,
            cyclic: self.cyclic,
            time_limit: TIME_LIMIT,
            scripts,
        };
        simulation.run()
    }

    fn simulate_faults(&self, faults: &[Fault]) -> Record {
        let mut scripts = self.scripts();
        // From the back, so that no insertion moves the place of another.
        let mut faults = faults.to_vec();
        faults.sort_by_key(|fault| std::cmp::Reverse(fault.before));
        for fault in faults {
            fault
                .rank
                .get_mut(&mut scripts)
                .insert(fault.before, fault.step);
        }
        self.simulate(scripts)
    }

    /// The most that a report takes from any host to the launcher.
    fn latency(&self) -> Duration {
        let depth = match self.fan_out {
            1 => self.hosts,
            fan_out => self.hosts.ilog(fan_out) + 1,
        };
        HOP * depth
    }
}

fn shape() -> impl Strategy<Value = Shape> {
    let start = prop_oneof![
        2 => Just((Bootstrap::Ssh, None)),
        1 => Just((Bootstrap::Slurm, None)),
        1 => (1..=5u32).prop_map(|every| (Bootstrap::Slurm, Some(every))),
    ];
    (any::<u64>(), 1..=24u32, start, 1..=4u32, any::<bool>()).prop_flat_map(
        |(seed, hosts, (bootstrap, reaches_only_root), fan_out, cyclic)| {
            let prints = vec(
                prop_oneof![3 => 2..100usize, 1 => 2..LARGEST_PRINT],
                hosts as usize..=3 * hosts as usize,
            );
            prints.prop_map(move |prints| Shape {
                seed,
                hosts,
                bootstrap,
                reaches_only_root,
                fan_out,
                cyclic,
                prints,
            })
        },
    )
}

/// A step that is inserted into the script of one rank.
#[derive(Clone, Debug)]
struct Fault {
    rank: Index,
    before: usize,
    step: Step,
}

fn fault() -> impl Strategy<Value = Fault> {
    let killed = |signal| {
        Step::End(Status::Killed {
            signal,
            core_dumped: false,
        })
    };
    let last = exchange(0, 1, 0).len() - 1;
    let own = vec![
        SUCCESS,
        Step::End(Status::Exited(3)),
        killed(libc::SIGSEGV),
        killed(libc::SIGHUP),
        Step::Hang,
    ];
    let outside = vec![Step::CutLink, Step::Terminate(libc::SIGTERM), Step::Cancel];
    let placed = prop_oneof![
        5 => (select(own), 0..=last),
        1 => (Just(Step::Abort(42)), AFTER_INIT..=last),
        // No rank can finish before this one is in the last fence, so these never come too late.
        3 => (select(outside), 0..=LAST_FENCE),
    ];
    (any::<Index>(), placed).prop_map(|(rank, (step, before))| Fault { rank, before, step })
}

/// The exit statuses that are right for a run in which the ranks took `steps`.
///
/// It is that of the first failure that the launcher learns of, or 0 if there is none. There are
/// several only if the reports of failures may have overtaken each other, within `latency`.
fn right_statuses(steps: &[TakenStep], latency: Duration) -> Vec<u8> {
    let first = |wanted| Some(steps.iter().find(|taken| taken.step == wanted)?.time);
    // A failure's status, and the earliest and latest time at which the launcher learns of it.
    let failure = |taken: &TakenStep| {
        let (status, time) = match (taken.step, taken.phase) {
            (Step::Hang, _) => return Some((124, TIME_LIMIT, TIME_LIMIT)),
            (Step::Terminate(signal), _) => {
                return Some((128 + signal as u8, taken.time, taken.time));
            }
            (Step::Cancel, _) => return Some((137, taken.time, taken.time)),
            (Step::CutLink, _) => return Some((125, taken.time, taken.time + latency)),
            (SUCCESS, Phase::Finalized) => return None,
            // A rank that never called init is missed only once another waits for it.
            (SUCCESS, Phase::BeforeInit) => (1, taken.time.max(first(Step::Fence)?)),
            (Step::End(status), _) => (status.code().max(1), taken.time),
            (Step::Abort(code), _) => (code as u8, taken.time),
            _ => return None,
        };
        let may_be_lost = first(Step::CutLink).is_some_and(|cut| cut <= time + latency);
        let latest = if may_be_lost {
            Duration::MAX
        } else {
            time + latency
        };
        Some((status, time, latest))
    };
    let failures: Vec<_> = steps.iter().filter_map(failure).collect();
    let Some(known_by) = failures.iter().map(|&(.., latest)| latest).min() else {
        return vec![0];
    };
    let in_time = failures.iter().filter(|(_, time, _)| *time <= known_by);
    in_time.map(|&(status, ..)| status).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, max_shrink_iters: 100, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_healthy_job_exchanges_its_keys_and_loses_no_output(shape in shape()) {
        let record = shape.simulate(shape.scripts());
        prop_assert_eq!(record.outcome.failures, []);
        prop_assert_eq!(record.outcome.exits.len(), shape.prints.len());
        for (rank, &print) in (0..).zip(&shape.prints) {
            prop_assert!(record.output[&rank] == [text(rank, print), text(rank, print / 2)].concat());
        }
        prop_assert!(record.most_unread <= WINDOW + LARGEST_PRINT as u32 + 128);
        prop_assert!(record.root_links <= shape.fan_out as usize || shape.reaches_only_root.is_some());
    }

    #[test]
    fn one_fault_gives_exactly_its_status(shape in shape(), fault in fault()) {
        let record = shape.simulate_faults(&[fault]);
        prop_assert_eq!(right_statuses(&record.steps, shape.latency()), [record.outcome.code()]);
        prop_assert_eq!(record.survivors, 0);
    }

    #[test]
    fn several_faults_give_the_status_of_the_first(shape in shape(), faults in vec(fault(), 2..4)) {
        let record = shape.simulate_faults(&faults);
        let right = right_statuses(&record.steps, shape.latency());
        prop_assert!(right.contains(&record.outcome.code()), "{:?}, not {:?}", record.reported, right);
        prop_assert_eq!(record.reported, record.outcome.failures);
        prop_assert_eq!(record.survivors, 0);
    }

    #[test]
    fn a_rank_that_fails_before_finalize_sets_the_status_and_keeps_its_output(
        shape in shape(),
        rank in any::<Index>(),
        at in 1..9usize,
        code in any::<u8>(),
    ) {
        let (mut scripts, rank) = (shape.scripts(), rank.index(shape.prints.len()));
        prop_assume!(scripts.len() > 1);
        scripts[rank][at] = Step::End(Status::Exited(code));
        let record = shape.simulate(scripts);
        prop_assert_eq!(record.outcome.code(), code.max(1));
        prop_assert!(record.output[&(rank as u32)].starts_with(&text(rank as u32, shape.prints[rank])));
        prop_assert_eq!(record.survivors, 0);
    }
}

/// One rank on one host.
fn lone_rank(script: Vec<Step>) -> Record {
    let shape = Shape {
        seed: 0,
        hosts: 1,
        bootstrap: Bootstrap::Ssh,
        reaches_only_root: None,
        fan_out: 1,
        cyclic: false,
        prints: Vec::new(),
    };
    shape.simulate(vec![script])
}

#[test]
fn a_slow_reader_holds_back_the_rank_and_loses_nothing() {
    let size = 8 * WINDOW as usize;
    let record = lone_rank(vec![Step::Print(size), SUCCESS]);
    assert!(record.output[&0] == text(0, size));
    // Three senders have a window each: the world, its node, and the root.
    let most = 3 * WINDOW as usize + 4 * PIPE_SIZE;
    assert!(record.largest_backlog <= most, "{}", record.largest_backlog);
}

#[test]
fn a_job_whose_only_rank_cannot_start_is_no_success() {
    assert_eq!(lone_rank(vec![Step::FailToStart]).outcome.code(), 127);
}

/// A job of one fence on [`CLUSTER`], with a key exchange or with no data.
fn at_scale(
    bootstrap: Bootstrap,
    hosts: u32,
    ranks_per_host: u32,
    fan_out: u32,
    has_data: bool,
) -> Record {
    let size = hosts * ranks_per_host;
    let script = |rank| match has_data {
        true => vec![
            Step::Init,
            Step::Put,
            Step::Fence,
            Step::Get((rank + size / 2) % size),
            Step::Finalize,
            SUCCESS,
        ],
        false => vec![Step::Init, Step::Fence, Step::Finalize, SUCCESS],
    };
    let simulation = Simulation {
        model: CLUSTER,
        bootstrap,
        seed: 0,
        hosts,
        fan_out,
        cyclic: false,
        time_limit: Duration::from_secs(600),
        scripts: (0..size).map(script).collect(),
    };
    let record = simulation.run();
    assert_eq!(record.outcome.failures, []);
    record
}

#[test]
fn the_root_sends_the_data_once_for_each_child_and_not_for_each_host() {
    let (hosts, fan_out) = (120, 4);
    let record = at_scale(Bootstrap::Ssh, hosts, 2, fan_out, true);
    let data = 2 * hosts as usize * VALUE_SIZE;
    assert_eq!(record.root_links, fan_out as usize);
    assert!(
        (4 * data..5 * data).contains(&record.root_bytes_sent),
        "{} bytes",
        record.root_bytes_sent
    );
}

#[test]
fn the_root_sends_the_result_of_a_collective_of_some_ranks_once_for_each_child() {
    let (hosts, fan_out, size) = (120, 4, 240);
    let script = |rank| match rank % 2 {
        0 => vec![
            Step::Init,
            Step::Put,
            Step::EvenBarrier(size),
            Step::Get((rank + size / 2) % size),
            Step::Finalize,
            SUCCESS,
        ],
        _ => vec![SUCCESS],
    };
    let simulation = Simulation {
        bootstrap: Bootstrap::Ssh,
        model: CLUSTER,
        seed: 0,
        hosts,
        fan_out,
        cyclic: false,
        time_limit: Duration::from_secs(600),
        scripts: (0..size).map(script).collect(),
    };
    let record = simulation.run();
    assert_eq!(record.outcome.failures, []);
    let (sent, data) = (record.root_bytes_sent, hosts as usize * VALUE_SIZE);
    assert!((4 * data..6 * data).contains(&sent), "{sent} bytes");
}

#[test]
fn launch_time_grows_with_the_depth_of_the_tree() {
    // Full trees of fan-out 4, one to four levels deep.
    let times =
        [4, 20, 84, 340].map(|hosts| at_scale(Bootstrap::Ssh, hosts, 1, 4, false).last_join);
    for (depth, time) in (1..).zip(times) {
        let logins = (CLUSTER.ssh_start * 4 + CLUSTER.ssh_login) * depth;
        assert!(
            time >= logins && time < logins + Duration::from_millis(2),
            "{time:?} at depth {depth}"
        );
    }
}

/// From the first rank's entry into the fence to the last rank's release.
fn fence_time(record: &Record) -> Duration {
    let entered = record.steps.iter().find(|taken| taken.step == Step::Fence);
    record.last_fence_end - entered.unwrap().time
}

#[test]
fn a_fence_of_1000_hosts_under_a_scheduler_is_within_a_quarter_of_the_ssh_trees() {
    let [ssh, slurm] = [Bootstrap::Ssh, Bootstrap::Slurm].map(|by| at_scale(by, 1000, 1, 32, true));
    assert_eq!(slurm.root_links, 32);
    let times = [&ssh, &slurm].map(fence_time);
    assert!(times[1] <= times[0].mul_f64(1.25), "{times:?}");
}

#[test]
fn a_scheduler_starts_a_deep_tree_in_the_time_of_one_start() {
    let record = at_scale(Bootstrap::Slurm, 126, 1, 2, false);
    assert_eq!(record.root_links, 2);
    let most = CLUSTER.ssh_login + Duration::from_millis(15);
    assert!(record.last_join < most, "{:?}", record.last_join);
}

#[test]
#[ignore = "prints the simulated figures of docs/performance.md; needs a release build"]
fn figures_at_scale() {
    println!(
        "| Hosts | Ranks | Fence | Started by | Fan-out | Proxies up | Fence time | Root's links | Root sends |"
    );
    let with_data = [32, 100, 320, 1000].map(|hosts| (hosts, 10, true));
    for (hosts, each, has_data) in with_data
        .into_iter()
        .chain([100, 1000, 10_000].map(|hosts| (hosts, 1, false)))
    {
        for (bootstrap, fan_out) in [
            (Bootstrap::Ssh, 32),
            (Bootstrap::Slurm, 32),
            (Bootstrap::Ssh, hosts),
        ] {
            let record = at_scale(bootstrap, hosts, each, fan_out, has_data);
            println!(
                "| {hosts} | {} | {} | {bootstrap:?} | {fan_out} | {:.2} s | {:.1} ms | {} | {:.2} MB |",
                hosts * each,
                if has_data { "exchange" } else { "empty" },
                record.last_join.as_secs_f64(),
                fence_time(&record).as_secs_f64() * 1e3,
                record.root_links,
                record.root_bytes_sent as f64 / 1e6,
            );
        }
    }
}
