//! Chooses the events of a job that Python logs, and words them.

use std::fmt::Display;

use rankrun::cli::{Environment, LaunchOptions};
use rankrun::{Event, Failure, POOL_VARIABLE, StallReason};

pub(crate) struct Messages {
    is_in_pool: bool,
    /// Failures are always in the result. This logs them too.
    shows_failures: bool,
    /// A failure that a stall report has named already.
    reported: Option<Box<Failure>>,
}

impl Messages {
    pub(crate) fn new(environment: &Environment, shows_failures: bool) -> Self {
        let mut variables = environment.iter();
        Self {
            is_in_pool: variables.any(|(name, value)| name == POOL_VARIABLE && !value.is_empty()),
            shows_failures,
            reported: None,
        }
    }

    /// In a pool, a message names its job, as the command's do.
    pub(crate) fn labelled(&self, launch: &LaunchOptions, text: impl Display) -> String {
        match self.is_in_pool {
            true => format!("{}: {text}", launch.job.command_line()),
            false => text.to_string(),
        }
    }

    pub(crate) fn of(&mut self, launch: &LaunchOptions, event: &Event) -> Option<String> {
        let text = match event {
            Event::Notice(notice) => notice.to_string(),
            Event::Restarted(restart) => restart.to_string(),
            Event::Stalled(stall) => {
                if let StallReason::Ending(failure) = &stall.reason {
                    self.reported = Some(Box::new(failure.clone()));
                }
                stall.to_string()
            }
            // The caller brought these about.
            Event::Failed(Failure::Cancelled | Failure::BrokenPipe(_)) => return None,
            Event::Failed(failure)
                if self.shows_failures && self.reported.as_deref() != Some(failure) =>
            {
                failure.to_string()
            }
            Event::Finished(outcome) if launch.summary => outcome.summary()?.to_string(),
            _ => return None,
        };
        Some(self.labelled(launch, text))
    }
}
