//! Other launchers' flags that have no effect in rankrun. They are accepted, so that existing
//! scripts keep running.
//!
//! A flag is ignored silently if it asks for what rankrun does anyway, or tunes a launcher's
//! internals. One whose effect a user would miss gets a notice. A name that ends in `=` takes a
//! value.

use clap::{Arg, ArgAction, Command};

use super::table::{Group, Word};
use super::values::split_at_equals;

const SILENT: &str = "\
    allow-run-as-root byslot demux= disable-hostname-propagation disable-recovery disable-x \
    do-not-resolve enable-auto-cleanup enable-hostname-propagation enable-instant-on-support \
    fwd-mpirun-port hetero-nodes hybrid-hosts launch-agent= leave-session-attached \
    localhost= max-vm-size= no-app-prefix no-vni noconf noprefix novm ordered-output \
    personality= pmi= q quiet report-state-on-timeout show-progress silent-abort single-node-vni \
    topolib= use-regexp";

/// Each group of names, with what to do instead.
const NOTICED: &[(&str, &str)] = &[
    (
        "check_mpi check-mpi",
        "preload the checking library with -genv LD_PRELOAD libVTmc.so",
    ),
    (
        "trace trace-pt2pt trace-collectives trace-imbalance",
        "preload the tracing library with -genv LD_PRELOAD libVT.so",
    ),
    (
        "gtool= gtoolfile= aps mps gdba= debug debugger= tv",
        "put the tool in front of the program, for some ranks with ':'",
    ),
    (
        "prefix= pmix-prefix= app-pmix-prefix=",
        "ranks get your PATH and LD_LIBRARY_PATH",
    ),
    (
        "dapl DAPL ib IB mx MX ofi OFI psm PSM psm2 PSM2 rdma RDMA tmi TMI",
        "choose the fabric with I_MPI_FABRICS and FI_PROVIDER",
    ),
    ("enable-x", "pass -X to ssh with --launcher-args"),
    (
        "genvexcl= envexcl= unset-env=",
        "unset the variables first, or use -genvlist",
    ),
    (
        "rankmap= order-nodes=",
        "list the hosts in the order of the ranks",
    ),
    (
        "nooversubscribe no-oversubscribe",
        "rankrun never refuses a job for its size",
    ),
    (
        "display= display-allocation display-devel-allocation display-devel-map \
         display-diffable-map display-topo",
        "see --dry-run",
    ),
    (
        "debug-daemons debug-daemons-file debug-devel",
        "see --verbose",
    ),
    ("umask=", "ranks get your umask"),
    (
        "arch= configuration= continuous enable-recovery file= forward-signals= \
         gpu-support= ilp64 index-argv-by-rank initial-errhandler= max-restarts= \
         memory-alloc-kinds= nameserver= ompi-server= output-proctable print-all-exitcodes profile \
         prot report-child-jobs-separately report-pid= report-uri= runtime-options= \
         soft= spawn-timeout= tmpdir= \
         xml xml-file=",
        "",
    ),
];

fn noticed() -> impl Iterator<Item = (&'static str, &'static str)> {
    NOTICED
        .iter()
        .flat_map(|&(names, advice)| names.split(' ').map(move |name| (name, advice)))
}

fn bare(name: &str) -> &str {
    name.trim_end_matches('=')
}

pub(super) fn add_flags(command: Command) -> Command {
    let flag = |name: &'static str| {
        let arg = Arg::new(bare(name)).hide(true);
        let arg = arg.action(if name.ends_with('=') {
            ArgAction::Append
        } else {
            ArgAction::Count
        });
        match bare(name).as_bytes() {
            &[letter] => arg.short(char::from(letter)),
            _ => arg.long(bare(name)),
        }
    };
    command.args(
        SILENT
            .split(' ')
            .chain(noticed().map(|(name, _)| name))
            .map(flag),
    )
}

/// The values do not matter, so these flags are looked for among the words and never parsed.
pub(super) fn notices(words: &[Word]) -> Vec<String> {
    let own = words.iter().filter(|(group, _)| *group == Group::Inert);
    let typed: Vec<_> = own
        .filter_map(|(_, word)| split_at_equals(word).0.to_str()?.strip_prefix("--"))
        .collect();
    if typed.is_empty() {
        return Vec::new();
    }
    let notice = |(name, advice): (&str, &str)| {
        let separator = if advice.is_empty() { "" } else { "; " };
        format!("-{} has no effect{separator}{advice}", bare(name))
    };
    noticed()
        .filter(|(name, _)| typed.contains(&bare(name)))
        .map(notice)
        .collect()
}

/// Both lists, for the man page.
pub(super) fn summary() -> String {
    let list = |names: Vec<&str>| {
        names
            .into_iter()
            .map(|name| format!("-{}", bare(name)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    format!(
        "Accepted, and not needed: {}.\n\nAccepted, with a notice that they have no effect: {}.",
        list(SILENT.split(' ').collect()),
        list(noticed().map(|(name, _)| name).collect()),
    )
}
