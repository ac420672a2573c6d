//! NUMA nodes, hardware threads, offline CPUs, cgroup v2 and Yama, on a real kernel in a [`Guest`].
//!
//! The tests take turns in one guest. Its node 0 has the cores 0-1 and 2-3, and node 1 has 4-5 and 6-7.

use std::sync::{LazyLock, Mutex, PoisonError};

use rankrun_tests::{Finished, Guest, Mpi, Testbed, has_line, require};

/// A rank that prints its number, and the CPUs and memory policy that the kernel has for it.
pub(crate) const SHOW_BINDING: &str = r#"read -r _ policy _ </proc/self/numa_maps
while read -r key cpus; do
    [ "$key" != Cpus_allowed_list: ] || echo "$PMI_RANK $cpus $policy"
done </proc/self/status"#;

/// See [`Guest::run`]. It is `None` if the test must be skipped.
#[track_caller]
fn run(set_up: &str, script: &str) -> Option<Finished> {
    static GUEST: LazyLock<Option<Mutex<Guest>>> = LazyLock::new(|| {
        let bed = Testbed::local();
        bed.write("show-binding", SHOW_BINDING);
        bed.compile(Mpi::Mpich4, "single_copy.c")?;
        bed.compile(Mpi::OpenMpi4, "single_copy.c")?;
        Guest::boot(&bed, "x86_64").map(Mutex::new)
    });
    require(GUEST.is_some(), "a guest kernel")?;
    let guest = GUEST.as_ref()?.lock();
    let mut guest = guest.unwrap_or_else(PoisonError::into_inner);
    Some(guest.run(set_up, script))
}

/// Runs a job, and checks each rank's CPUs and memory policy. A policy of `default` is left out.
#[track_caller]
fn binds(set_up: &str, flags: &str, ranks: &[&str]) -> Option<Finished> {
    let done = run(set_up, &format!("rankrun {flags} sh show-binding"))?;
    let line = |(rank, binding): (usize, &&str)| match binding.contains(' ') {
        true => format!("{rank} {binding}"),
        false => format!("{rank} {binding} default"),
    };
    done.status(0).lines(ranks.iter().enumerate().map(line));
    Some(done)
}

/// As [`binds`], for jobs about which rankrun has nothing to say.
#[track_caller]
fn binds_silently(set_up: &str, jobs: &[(&str, &[&str])]) -> Option<()> {
    for (flags, ranks) in jobs {
        binds(set_up, flags, ranks)?.success();
    }
    Some(())
}

fn offline(cpus: &str) -> String {
    format!("for cpu in {cpus}; do echo 0 >/sys/devices/system/cpu/cpu$cpu/online; done")
}

fn ptrace_scope(scope: u8) -> String {
    format!("echo {scope} >/proc/sys/kernel/yama/ptrace_scope")
}

#[test]
fn the_default_keeps_siblings_together_and_crosses_no_numa_node() {
    let jobs: &[(_, &[_])] = &[
        ("", &["0-1", "2-3", "4-5", "6-7"]),
        ("-n 1", &["0-7"]),
        ("-n 2", &["0-3", "4-7"]),
        ("-n 3", &["0-1", "2-3", "4-7"]),
        ("-n 8", &["0", "1", "2", "3", "4", "5", "6", "7"]),
        ("-n 9", &["0-7"; 9]),
    ];
    binds_silently("", jobs);
}

#[test]
fn a_binding_gives_the_threads_of_the_object_that_it_names() {
    let jobs: &[(_, &[_])] = &[
        ("-n 3 --bind-to hwthread", &["0", "1", "2"]),
        ("-n 2 --bind-to core", &["0-1", "2-3"]),
        ("-n 2 --bind-to core --map-by socket", &["0-1", "4-5"]),
        ("-n 2 --bind-to l3cache", &["0-3", "4-7"]),
        ("-n 4 --bind-to numa", &["0-3", "0-3", "4-7", "4-7"]),
    ];
    binds_silently("", jobs);
}

#[test]
fn the_kernel_has_each_ranks_memory_policy() {
    let both = ["0-3 interleave:0-1", "4-7 interleave:0-1"];
    let jobs: &[(_, &[_])] = &[
        ("-n 2 --mem-bind local", &["0-3 bind:0", "4-7 bind:1"]),
        ("-n 2 --mem-bind list:1:0", &["0-3 bind:1", "4-7 bind:0"]),
        ("-n 2 -membind firsttouch", &["0-3 local", "4-7 local"]),
        ("-n 2 -membind interleave", &both),
    ];
    binds_silently("", jobs);
}

#[test]
fn even_a_ranks_first_pages_are_on_the_node_that_it_is_bound_to() {
    // The kernel fills the stack's first page before the program's first instruction.
    let nodes = "grep stack /proc/self/numa_maps";
    for (node, other) in [(0, 1), (1, 0)] {
        let flags = format!("-n 1 --cpu-bind list:{} -membind bind:{node}", other * 4);
        let Some(done) = run("", &format!("rankrun {flags} {nodes}")) else {
            return;
        };
        let has_pages_on = |node| done.stdout.contains(&format!(" N{node}="));
        let holds = has_pages_on(node) && !has_pages_on(other);
        done.success().check(holds, "pages on that node only");
    }
}

#[test]
fn ranks_stay_inside_a_cpuset_and_its_cgroup_is_named() {
    let cpuset = "echo 2-6 >$job/cpuset.cpus; echo 0 >$job/cpuset.mems";
    let jobs: &[(_, &[_])] = &[
        ("", &["2-3", "4-5", "6"]),
        // Rank 1's own node is not among the cpuset's.
        ("-n 2 --mem-bind local", &["2-3 bind:0", "4-6 local"]),
        ("-n 1 -membind interleave", &["2-6 interleave:0"]),
    ];
    if binds_silently(cpuset, jobs).is_none() {
        return;
    }
    let shared = binds(cpuset, "-n 4", &["2", "3", "4-5", "6"]).unwrap();
    shared.says_once([
        "4 ranks share 3 usable cores (5 hardware threads, CPUs 2-6)",
        "the cpuset of cgroup /job;",
    ]);
    for (flags, reason) in [
        ("--cpu-bind list:0", "CPU 0, but the usable CPUs are 2-6"),
        ("-membind bind:1", "node 1, but the usable nodes are 0"),
    ] {
        let refused = run(cpuset, &format!("rankrun -n 1 {flags} echo ran")).unwrap();
        refused.status(125).prints("").says_once([reason]);
    }
}

#[test]
fn a_quota_limits_the_default_count_and_its_cgroup_is_named() {
    let quota = "echo 200000 100000 >$job/cpu.max";
    if binds_silently(quota, &[("", &["0-3", "4-7"])]).is_none() {
        return;
    }
    let shared = binds(quota, "-n 3", &["0-1", "2-3", "4-7"]).unwrap();
    shared.says_once(["3 ranks share the time of 2 CPUs", "quota of cgroup /job;"]);
}

#[test]
fn offline_cpus_are_neither_counted_nor_used_nor_blamed_on_a_mask() {
    let offline = offline("1 6 7");
    let jobs: &[(_, &[_])] = &[
        ("", &["0", "2-3", "4-5"]),
        ("-n 2", &["0,2-3", "4-5"]),
        ("-n 6", &["0,2-5"; 6]),
    ];
    if binds_silently(&offline, jobs).is_none() {
        return;
    }
    let refused = run(&offline, "rankrun -n 1 --cpu-bind list:1 echo ran").unwrap();
    let reason = "CPU 1, but the usable CPUs are 0,2-5";
    refused.status(125).prints("").says_once([reason]);
}

#[test]
fn a_numa_node_without_cpus_gets_no_rank_and_can_hold_memory() {
    let jobs: &[(_, &[_])] = &[
        ("-n 2", &["0-3", "0-3"]),
        ("-n 2 --bind-to numa --mem-bind local", &["0-3 bind:0"; 2]),
        ("-n 1 -membind bind:1", &["0-3 bind:1"]),
    ];
    binds_silently(&offline("4 5 6 7"), jobs);
}

#[test]
fn a_pool_does_not_use_cpus_that_went_offline_after_its_start() {
    let set_up = "chown tester /sys/devices/system/cpu/cpu*/online";
    let launch = "rankrun -n 2 --bind-to core sh show-binding";
    let script = format!("{launch}; {}; {launch}", offline("1"));
    if let Some(done) = run(set_up, &format!("rankrun --pool -- sh -c '{script}'")) {
        let lines = ["0 0-1", "1 2-3", "0 0", "1 2-3"];
        done.success()
            .lines(lines.map(|line| format!("{line} default")));
    }
}

#[test]
fn the_oom_killer_is_named_with_the_limit_and_is_not_blamed_for_a_later_kill() {
    let script = "rankrun -n 1 rank hang : -n 1 dd if=/dev/zero of=/dev/null bs=200M count=1
        echo $?; rankrun -n 1 rank raise=SIGKILL 2>&1";
    if let Some(done) = run("echo 64M >$job/memory.max", script) {
        done.says_once(["rank 1", "OOM killer", "cgroup /job allows 64 MiB"]);
        done.prints("137\nrankrun: rank 0 on guest died of SIGKILL\n");
    }
}

#[test]
fn under_yama_ranks_may_read_each_others_memory_and_outsiders_may_not() {
    // Opening this file takes the same permission as `process_vm_readv`.
    let script = r#"cd "$(mktemp -d)"
        echo 'rank await=up; if true <"/proc/$(cat pid)/mem"; then echo $1 reads; fi 2>/dev/null' >try
        rankrun -n 1 sh -c 'echo $$ >pid; exec rank touch=up await=go' : -n 1 sh -c 'sh try rank; touch tried' &
        sh try outsider; rank await=tried touch=go; wait $!"#;
    for (scope, readers) in [(0, &["rank", "outsider"][..]), (1, &["rank"]), (2, &[])] {
        if let Some(done) = run(&ptrace_scope(scope), script) {
            let lines = readers.iter().map(|reader| format!("{reader} reads"));
            done.success().lines(lines);
        }
    }
}

#[test]
fn under_yama_mpi_libraries_pass_a_large_message() {
    // Open MPI warns if its single copy fails. It also warns about fabrics whose libraries the guest lacks.
    let script = "rankrun -n 2 ./single_copy-mpich4
        rankrun --mca mca_base_component_show_load_errors 0 -n 2 ./single_copy-openmpi4";
    if let Some(done) = run(&ptrace_scope(1), script) {
        done.success().prints("whole\nwhole\n");
    }
}

#[test]
fn under_yama_a_stack_is_shown_or_the_setting_is_named() {
    for (scope, exec, shown) in [
        (1, "exec", &["main"][..]),
        (1, "", &["ptrace_scope is 1", "have the wrapper exec"]),
        (2, "exec", &["ptrace_scope is 2, which forbids tracing"]),
    ] {
        let script = format!(
            r#"cd "$(mktemp -d)"
            rankrun -n 1 sh -c '{exec} rank touch=up await=go; exit' &
            rank await=up; rankrun --stacks; touch go; wait $!"#
        );
        if let Some(done) = run(&ptrace_scope(scope), &script) {
            has_line(&done.success().stdout, shown);
        }
    }
}
