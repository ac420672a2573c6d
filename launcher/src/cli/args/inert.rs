//! Other launchers' flags and default files that rankrun does not obey.
//!
//! A flag is ignored silently if it asks for what rankrun does anyway, or tunes a launcher's
//! internals. One that changes only diagnostics or speed gets a notice. One on which a job's result
//! depends is refused. A name that ends in `=` takes a value.

use clap::{Arg, ArgAction, Command};

use super::UsageError;
use super::table::{Group, Word};
use super::values::{Variables, split_at_equals};
use crate::pinning::Peer;

const SILENT: &str = "\
    allow-run-as-root demux= disable-hostname-propagation disable-recovery disable-x \
    do-not-resolve enable-auto-cleanup enable-hostname-propagation enable-instant-on-support \
    fwd-mpirun-port hetero-nodes hybrid-hosts leave-session-attached \
    localhost= no-app-prefix no-vni noconf noprefix novm ordered-output \
    personality= pmi= q quiet report-state-on-timeout show-progress silent-abort topolib= use-regexp";

/// Each group of names, with what to do instead.
const NOTICED: &[(&str, &str)] = &[
    (
        "trace-pt2pt trace-collectives",
        "name the collector's configuration file in VT_CONFIG",
    ),
    (
        "dapl DAPL ib IB mx MX ofi OFI psm PSM psm2 PSM2 rdma RDMA tmi TMI",
        "choose the fabric with I_MPI_FABRICS and FI_PROVIDER",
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
    ("output-proctable", "see --status"),
    ("print-all-exitcodes", "see --events"),
    (
        "single-node-vni",
        "rankrun allocates no VNI, and ranks get the scheduler's",
    ),
    ("pmix-prefix=", "RANKRUN_LIBPMIX chooses the libpmix"),
    ("tmpdir=", SET_TMPDIR),
    ("arch= configuration= file= gpu-support= profile prot", ""),
];

pub(super) const USE_A_WRAPPER: &str =
    "put the tool or agent in front of the program, for some ranks with ':'";
pub(super) const USE_A_POOL: &str = "launches share names and connect inside rankrun --pool";
pub(super) const USE_EVENTS: &str = "--events writes the ranks' pids, output and ends as JSON";
pub(super) const USE_HOSTS: &str = "choose the hosts with -hosts, --exclude or --skip-bad-hosts";
pub(super) const USE_PROXY: &str = "--proxy names a wrapper for rankrun's own daemon";
pub(super) const USE_RECOVERY: &str =
    "--restarts starts a failed job again, and --with-ft ulfm lets its other ranks go on";
pub(super) const SET_TMPDIR: &str = "TMPDIR chooses the place of Open MPI's session folders";
pub(super) const ONE_STATUS: &str = "the exit status covers spawned ranks too";
pub(super) const FORWARDS_SIGNALS: &str = "rankrun always forwards SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGWINCH, SIGTSTP and SIGCONT, and no others";

/// Each group of names, with what to do instead.
const REFUSED: &[(&str, &str)] = &[
    ("aps exec-agent= gtool= gtoolfile= mps", USE_A_WRAPPER),
    (
        "debug debugger= stop-in-app stop-in-init stop-on-exec tv",
        "use -gdb, or start rankrun under a debugger that uses MPIR",
    ),
    ("gdba=", "attach gdb to a pid that --status shows"),
    (
        "autorestart continuous enable-recovery max-restarts= notifyerrors recoverable",
        USE_RECOVERY,
    ),
    ("nameserver= ompi-server= report-uri=", USE_A_POOL),
    ("procinfo-file= xml xml-file=", USE_EVENTS),
    ("report-pid=", "start rankrun with &, and read $!"),
    ("report-child-jobs-separately", ONE_STATUS),
    ("forward-signals=", FORWARDS_SIGNALS),
    ("launch-agent=", USE_PROXY),
    ("max-vm-size=", USE_HOSTS),
    (
        "order-nodes= rankmap=",
        "list the hosts in the order of the ranks, as in -hosts b,b,a",
    ),
    ("enable-x", "pass -X to ssh with --launcher-args"),
    (
        "app-pmix-prefix=",
        "put that PMIx's lib in LD_LIBRARY_PATH, with -genv",
    ),
    (
        "index-argv-by-rank",
        "a wrapper script can add $PMI_RANK to the name with exec -a",
    ),
];

/// Each name of `groups`, with its advice.
fn each(groups: &'static [(&str, &str)]) -> impl Iterator<Item = (&'static str, &'static str)> {
    groups
        .iter()
        .flat_map(|&(names, advice)| names.split(' ').map(move |name| (name, advice)))
}

/// The notice for a flag, variable or parameter. `advice` may be empty.
pub(super) fn no_effect(setting: &str, advice: &str) -> String {
    let separator = if advice.is_empty() { "" } else { "; " };
    format!("{setting} has no effect{separator}{advice}")
}

/// The error for a setting on which the job's result depends.
pub(super) fn unsupported(setting: &str, advice: &str) -> UsageError {
    UsageError(format!("{setting} is not supported; {advice}"))
}

/// Whether a launch agent is only Open MPI's daemon, and not a wrapper that ranks would run under.
pub(super) fn is_plain_daemon(agent: &str) -> bool {
    !agent.contains(' ') && matches!(agent.rsplit('/').next(), Some("orted" | "prted"))
}

/// Whether rankrun forwards all of these signals anyway.
pub(super) fn are_forwarded(signals: &str) -> bool {
    const FORWARDED: [&str; 7] = ["USR1", "USR2", "ALRM", "XCPU", "WINCH", "TSTP", "CONT"];
    let signals = signals.to_ascii_uppercase();
    let mut names = signals.split(',').map(|it| it.trim_start_matches("SIG"));
    names.all(|name| FORWARDED.contains(&name))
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
            .chain(each(NOTICED).chain(each(REFUSED)).map(|(name, _)| name))
            .map(flag),
    )
}

/// Refuses a flag, or returns the notices. These flags are looked for among the words, and never parsed.
pub(super) fn check(words: &[Word]) -> Result<Vec<String>, UsageError> {
    let mut notices = Vec::new();
    for (_, word) in words.iter().filter(|(group, _)| *group == Group::Inert) {
        let (name, value) = split_at_equals(word);
        let (name, value) = (name.to_string_lossy(), value.unwrap_or_default());
        let (name, value) = (name.trim_start_matches('-'), value.to_string_lossy());
        let is_default = match name {
            "max-restarts" => value == "0",
            "launch-agent" => is_plain_daemon(&value),
            "forward-signals" => are_forwarded(&value),
            _ => false,
        };
        let advice_in = |groups| Some(each(groups).find(|it| bare(it.0) == name)?.1);
        if let Some(advice) = advice_in(REFUSED).filter(|_| !is_default) {
            return Err(unsupported(&format!("-{name}"), advice));
        }
        let notice = advice_in(NOTICED).map(|advice| no_effect(&format!("-{name}"), advice));
        notices.extend(notice.filter(|notice| !notices.contains(notice)));
    }
    Ok(notices)
}

/// A notice for each default file of Hydra's or Intel MPI's that the launcher which rankrun stands in
/// for would read, unless Intel's `-noconf` is among the `words`.
pub(super) fn unread_files(words: &[Word], variables: &Variables) -> Vec<String> {
    let reads_files = words.iter().all(|(_, word)| word != "--noconf");
    let Some(peer) = variables.peer().filter(|_| reads_files) else {
        return Vec::new();
    };
    let name = match peer.family {
        Some(Peer::Hydra) => "mpiexec.hydra.conf",
        Some(Peer::OpenMpi4 | Peer::OpenMpi5) => return Vec::new(),
        None => "mpiexec.conf",
    };
    let in_home = std::env::home_dir().map(|home| home.join(format!(".{name}")));
    let prefix = peer.resolved.ancestors().nth(2);
    let installed = prefix.map(|prefix| prefix.join("etc").join(name));
    let files = in_home.into_iter().chain(installed);
    let advice = "put its flags on the command line, with -noconf to silence this";
    files
        .filter(|file| file.metadata().is_ok_and(|it| it.len() > 0))
        .map(|file| no_effect(&file.to_string_lossy(), advice))
        .collect()
}

/// The three lists, for the man page.
pub(super) fn summary() -> String {
    let list = |names: Vec<&str>| {
        names
            .into_iter()
            .map(|name| format!("-{}", bare(name)))
            .collect::<Vec<_>>()
            .join(", ")
    };
    format!(
        "Accepted, and not needed: {}.\n\nAccepted, with a notice that they have no effect: {}.\n\nRefused: {}.",
        list(SILENT.split(' ').collect()),
        list(each(NOTICED).map(|(name, _)| name).collect()),
        list(each(REFUSED).map(|(name, _)| name).collect()),
    )
}
