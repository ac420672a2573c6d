//! Turns a job's events into rankrun's messages.
//!
//! They queue behind the ranks' output, and so never land inside one of its lines.

use std::fmt::Display;
use std::io::{self, IsTerminal};
use std::time::Duration;

use bytesize::ByteSize;
use rankrun::cli::{LaunchOptions, is_inside_pool};
use rankrun::hosts::fold;
use rankrun::pinning::BindRequest;
use rankrun::{Event, Failure, Notice, Sink, StallReason};
use tokio::sync::watch;

use crate::{binding_map, message};

/// Returns to the start of the line, and erases it.
const ERASE_LINE: &str = "\r\x1b[K";

/// What starts a launch's messages. In a pool, many launches share one standard error.
pub(crate) fn launch_label(launch: &LaunchOptions) -> String {
    match is_inside_pool() && launch.pool.is_none() {
        true => format!("{}: ", launch.job.command_line()),
        false => String::new(),
    }
}

pub(crate) struct Reporter {
    label: String,
    awaits_slots: watch::Sender<bool>,
    grace: Duration,
    pinning: BindRequest,
    summary: bool,
    running: i64,
    /// A failure that a stall report has already printed.
    reported: Option<Failure>,
    shows_progress: bool,
}

impl Reporter {
    pub(crate) fn new(launch: &LaunchOptions) -> Self {
        let job = &launch.job;
        Self {
            label: launch_label(launch),
            awaits_slots: watch::Sender::new(is_inside_pool()),
            grace: job.grace_period(),
            pinning: job.pinning_request().clone(),
            summary: launch.summary,
            running: 0,
            reported: None,
            shows_progress: false,
        }
    }

    /// Follows whether the launch waits for its pool, to be accepted or for slots.
    pub(crate) fn awaits_slots(&self) -> watch::Receiver<bool> {
        self.awaits_slots.subscribe()
    }

    /// Queues the message for `event`, if it has one. The future resolves when it is written.
    pub(crate) fn report(
        &mut self,
        event: &Event,
    ) -> Option<impl Future<Output = io::Result<()>> + use<>> {
        if let Event::Admitted | Event::Reaching { .. } | Event::Notice(Notice::NoPool(_)) = event {
            self.awaits_slots.send_replace(false);
        }
        let erases = std::mem::take(&mut self.shows_progress);
        let text = self.message_for(event).unwrap_or_default();
        let start = match erases {
            true => ERASE_LINE,
            false if !text.is_empty() && Sink::stderr().is_mid_line() => "\n",
            false => "",
        };
        let text = [start, &text].concat();
        (!text.is_empty()).then(|| Sink::stderr().write(text))
    }

    fn message(&self, text: impl Display) -> String {
        message(format_args!("{}{text}", self.label))
    }

    fn message_for(&mut self, event: &Event) -> Option<String> {
        match event {
            Event::Reaching { answered, waiting } => {
                let (all, waiting) = (answered + waiting.len(), fold(&waiting[..]));
                let text = format!("{answered} of {all} hosts are up; waiting for {waiting}");
                return self.progress(&text);
            }
            Event::Staging { total: 0, .. } => return self.progress("staging"),
            Event::Staging { sent, total } => {
                let (sent, total) = (ByteSize(*sent), ByteSize(*total));
                return self.progress(&format!("staging: {sent} of {total} sent"));
            }
            Event::Started { .. } => self.running += 1,
            Event::Bound(hosts) => {
                let colour = binding_map::has_colour(&io::stderr());
                return Some(binding_map::draw(&self.pinning, hosts, colour));
            }
            Event::Exited(_) => self.running -= 1,
            Event::Stalled(stall) => {
                if let StallReason::Ending(failure) = &stall.reason {
                    self.reported = Some(failure.clone());
                }
                return Some(self.message(stall));
            }
            // As for any command in a pipeline, this is an ordinary way to end.
            Event::Failed(Failure::BrokenPipe(_)) => {}
            Event::Failed(failure) if self.reported.as_ref() == Some(failure) => {}
            Event::Failed(
                failure @ Failure::Signalled {
                    signal: libc::SIGINT,
                    host: None,
                },
            ) if self.running > 0 => {
                let grace = self.grace.as_secs_f64();
                return Some(self.message(format!(
                    "{failure}; its ranks have {grace} s to finish, and a second Ctrl-C kills them now"
                )));
            }
            Event::Failed(failure) => return Some(self.message(failure)),
            Event::Restarted(restart) => {
                (self.running, self.reported) = (0, None);
                return Some(self.message(restart));
            }
            Event::Notice(notice) => return Some(self.message(notice)),
            Event::Finished(outcome) if self.summary => {
                return outcome.summary().map(|summary| self.message(summary));
            }
            _ => {}
        }
        None
    }

    /// The progress line, which the next event erases. `None` unless rankrun is in the foreground
    /// of a terminal.
    fn progress(&mut self, text: &str) -> Option<String> {
        let stderr = io::stderr();
        let is_foreground = || nix::unistd::tcgetpgrp(&stderr) == Ok(nix::unistd::getpgrp());
        if !stderr.is_terminal()
            || !is_foreground()
            || std::env::var_os("TERM").is_some_and(|t| t == "dumb")
        {
            return None;
        }
        self.shows_progress = true;
        let line = message(text);
        // A line that wraps could not be erased.
        let width = Sink::stderr()
            .terminal_size()
            .map_or(0, |(_, columns)| columns);
        let width = usize::from(if width == 0 { 80 } else { width }) - 1;
        Some(line.trim_end().chars().take(width).collect())
    }
}
