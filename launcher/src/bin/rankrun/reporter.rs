//! Turns a job's events into rankrun's messages.
//!
//! They queue behind the ranks' output, and so never land inside one of its lines.

use std::io::{self, IsTerminal};
use std::time::Duration;

use rankrun::hosts::fold;
use rankrun::pinning::BindRequest;
use rankrun::{Event, Failure, Job, Sink, StallReason};

use crate::{binding_map, message};

/// Returns to the start of the line, and erases it.
const ERASE_LINE: &str = "\r\x1b[K";

pub(crate) struct Reporter {
    grace: Duration,
    pinning: BindRequest,
    summary: bool,
    running: i64,
    /// A failure that a stall report has already printed.
    reported: Option<Failure>,
    shows_progress: bool,
}

impl Reporter {
    pub(crate) fn new(job: &Job, summary: bool) -> Self {
        Self {
            grace: job.grace_period(),
            pinning: job.pinning_request().clone(),
            summary,
            running: 0,
            reported: None,
            shows_progress: false,
        }
    }

    /// Queues the message for `event`, if it has one. The future resolves when it is written.
    pub(crate) fn report(
        &mut self,
        event: &Event,
    ) -> Option<impl Future<Output = io::Result<()>> + use<>> {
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

    fn message_for(&mut self, event: &Event) -> Option<String> {
        match event {
            Event::Reaching { answered, waiting } => return self.progress(*answered, waiting),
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
                return Some(message(stall));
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
                return Some(message(format!(
                    "{failure}; its ranks have {grace} s to finish, and a second Ctrl-C kills them now"
                )));
            }
            Event::Failed(failure) => return Some(message(failure)),
            Event::Notice(notice) => return Some(message(notice)),
            Event::Finished(outcome) if self.summary => return outcome.summary().map(message),
            _ => {}
        }
        None
    }

    /// The progress line, which the next event erases. `None` unless rankrun is in the foreground
    /// of a terminal.
    fn progress(&mut self, answered: usize, waiting: &[String]) -> Option<String> {
        let stderr = io::stderr();
        let is_foreground = || nix::unistd::tcgetpgrp(&stderr) == Ok(nix::unistd::getpgrp());
        if !stderr.is_terminal()
            || !is_foreground()
            || std::env::var_os("TERM").is_some_and(|t| t == "dumb")
        {
            return None;
        }
        self.shows_progress = true;
        let all = answered + waiting.len();
        let line = message(format!(
            "{answered} of {all} hosts are up; waiting for {}",
            fold(waiting)
        ));
        // A line that wraps could not be erased.
        let width = Sink::stderr()
            .terminal_size()
            .map_or(0, |(_, columns)| columns);
        let width = usize::from(if width == 0 { 80 } else { width }) - 1;
        Some(line.trim_end().chars().take(width).collect())
    }
}
