//! The help, the man page and the completions, all made from the table of flags on demand.

use std::io;

use clap::{Arg, Command, ValueEnum, ValueHint};
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::{inert, peer, table};

const USAGE: &str = "rankrun [FLAGS] PROGRAM [ARGS]... [: [FLAGS] PROGRAM [ARGS]...]...";

const ABOUT: &str = "Start the ranks of an MPI job, on one host or many";

const INTRODUCTION: &str = "\
rankrun takes the flags of MPICH's Hydra, Intel MPI, Open MPI and Cray PALS. A flag has one dash or \
two, and its value follows a space or '='. Hosts come from the command line, else from the \
scheduler's allocation, else the job runs here.";

/// What follows the flags: headings, and lines that keep their columns.
const ENDING: [(&str, &str); 2] = [("Examples", EXAMPLES), ("Exit status", STATUSES)];

const EXAMPLES: &str =
    "  rankrun -n 4 ./a.out                    four ranks, here or in the allocation
  rankrun -f hosts -ppn 24 ./a.out        24 ranks on each host of a file
  rankrun -n 1 ./leader : -n 8 ./worker   two programs in one job
  rankrun --dry-run -f hosts ./a.out      see the placement first";

const MORE_HELP: &str = "A flag takes one dash or two. rankrun --help lists all flags.";

const STATUSES: &str = "  that of the first rank to fail, or 128 + its signal
  2    bad command line or host file      124  time limit, or idle timeout
  125  rankrun failed, or lost a host     126  program not executable
  127  program not found";

/// What `-h` lists: each heading, with the ids of its flags and a text that fits 80 columns.
const COMMON_FLAGS: [(&str, &[(&str, &str)]); 4] = [
    (
        "Placement",
        &[
            ("np", "Number of ranks [default: one for each slot]"),
            ("ppn", "Ranks on each host"),
            (
                "hostfile",
                "File of hosts [default: the allocation, or here]",
            ),
            ("hosts", "Hosts, such as a,b:4,n[01-08]"),
        ],
    ),
    (
        "Pinning",
        &[
            ("bind_to", "Bind each rank to none, core, numa, socket..."),
            ("map_by", "Distribute ranks by node, socket, numa, core..."),
            ("gpus_per_rank", "Give each rank its N nearest GPUs"),
            ("report_bindings", "Show each rank's CPUs"),
        ],
    ),
    (
        "Running",
        &[
            ("genv", "Set a variable for every rank"),
            ("wdir", "Working directory"),
            ("label", "Start each line of output with its rank"),
            ("launcher", "How to reach other hosts: ssh, slurm, pbs..."),
            ("timeout", "End the job after this long"),
        ],
    ),
    (
        "Diagnosis",
        &[
            ("dry_run", "Show where each rank would run, and start none"),
            ("check", "Test the hosts, and start no rank"),
            ("status", "Show the ranks of your running jobs"),
        ],
    ),
];

/// A text that rankrun can print about itself.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Document {
    #[value(skip)]
    Help,
    #[value(skip)]
    ShortHelp,
    #[value(skip)]
    Version,
    Man,
    Bash,
    Zsh,
    Fish,
}

impl Document {
    pub(super) fn render(self) -> Vec<u8> {
        let mut command = command();
        let mut text = Vec::new();
        let mut complete =
            |shell| clap_complete::generate(shell, &mut command, "rankrun", &mut text);
        match self {
            Self::Bash => complete(Shell::Bash),
            Self::Zsh => complete(Shell::Zsh),
            Self::Fish => complete(Shell::Fish),
            Self::Help => text.extend(command.render_help().to_string().bytes()),
            Self::ShortHelp => text.extend(short_help(command).bytes()),
            Self::Version => text.extend(command.render_version().bytes().chain(peer::version())),
            // Writing to memory cannot fail.
            Self::Man => drop(write_man_page(command, &mut text)),
        }
        text
    }
}

/// The [`COMMON_FLAGS`] of `full`, without their aliases.
fn short_help(full: Command) -> String {
    let mut short = full.mut_args(|flag| flag.hide(true).help_heading(None));
    for (heading, flags) in COMMON_FLAGS {
        for (position, &(id, help)) in flags.iter().enumerate() {
            // `mut_arg` moves the flag to the end, which puts the headings in order.
            short = short.mut_arg(id, |flag| {
                let flag = flag.hide(false).visible_alias(None);
                flag.help_heading(heading)
                    .display_order(position)
                    .help(help)
                    .long_help(None)
            });
        }
    }
    let template = format!(
        "{ABOUT}\n\nUsage: {USAGE}\n\n{{all-args}}\n\nExamples:\n{EXAMPLES}\n\n{MORE_HELP}"
    );
    short.help_template(template).render_help().to_string()
}

fn write_man_page(command: Command, text: &mut Vec<u8>) -> io::Result<()> {
    let page = Man::new(command);
    page.render_title(text)?;
    // No hyphenation, which would break the names of flags.
    Roff::new()
        .control("nh", [])
        .control("ad", ["l"])
        .to_writer(text)?;
    page.render_name_section(text)?;
    page.render_synopsis_section(text)?;
    page.render_description_section(text)?;
    page.render_options_section(text)?;
    let mut rest = Roff::new();
    rest.control("SH", ["OTHER LAUNCHERS' FLAGS"])
        .text([roman(inert::summary())]);
    for (heading, lines) in ENDING {
        rest.control("SH", [&*heading.to_uppercase()]);
        rest.control("nf", [])
            .text([roman(lines)])
            .control("fi", []);
    }
    rest.to_writer(text)
}

fn command() -> Command {
    let program = Arg::new("PROGRAM")
        .help("The program and its arguments; ':' starts the next program")
        .help_heading(None)
        .num_args(1..)
        .trailing_var_arg(true)
        .value_hint(ValueHint::CommandWithArguments);
    table::whole()
        .arg(program)
        .version(env!("CARGO_PKG_VERSION"))
        .about(ABOUT)
        .long_about(INTRODUCTION)
        .override_usage(USAGE)
        .max_term_width(100)
        .after_help(
            ENDING
                .map(|(heading, lines)| format!("{heading}:\n{lines}"))
                .join("\n\n"),
        )
        .help_template(format!(
            "{{about}}\n\nUsage: {{usage}}\n\n{INTRODUCTION}\n\n{{all-args}}{{after-help}}"
        ))
}
