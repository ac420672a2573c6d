//! The flags that make rankrun show something, beside a job or instead of one.

use clap::{ArgAction, Args};

use super::manual::Document;

#[derive(Args, Default)]
#[group(skip)]
#[command(next_help_heading = "Seeing what happens")]
pub(super) struct Flags {
    /// Show where each rank would run, and start none
    #[arg(long, visible_alias = "do-not-launch")]
    pub(super) dry_run: bool,
    /// With --dry-run, print JSON
    #[arg(long)]
    pub(super) json: bool,
    /// Print each host's ranks, then run the job
    #[arg(long, visible_alias = "display-map")]
    pub(super) print_rank_map: bool,
    /// Log what rankrun does to standard error; repeat for more
    #[arg(short, long, action = ArgAction::Count)]
    pub(super) verbose: u8,
    /// Print the man page, or a shell's completions
    #[arg(long, value_name = "WHAT")]
    generate: Option<Document>,
    /// Print the version
    #[arg(short = 'V', long, alias = "info")]
    version: bool,
    /// Print the most used flags
    #[arg(short = 'h')]
    short_help: bool,
    /// Print all flags
    #[arg(long)]
    help: bool,
}

impl Flags {
    /// The text to print in place of running a job.
    pub(super) fn document(&self) -> Option<Document> {
        self.help
            .then_some(Document::Help)
            .or(self.short_help.then_some(Document::ShortHelp))
            .or(self.version.then_some(Document::Version))
            .or(self.generate)
    }
}
