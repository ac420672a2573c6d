//! The JSON form of a pool's events, which `docs/events.md` describes. Each kind is new to a reader
//! of a job's events, or has the same fields there.

use std::time::Instant;

use serde::Serialize;

use super::json_events::{encode, seconds};
use crate::{FinishedLaunch, Notice, PoolEvent, PoolLaunch, PoolSummary};

/// Turns what a pool reports into lines, each with its newline.
#[derive(Clone, Copy)]
pub struct JsonPoolEvents {
    start: Instant,
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum Body<'a> {
    LaunchStarted(Launch<'a>),
    LaunchFinished(Finished<'a>),
    Notice {
        message: String,
    },
    PoolFinished {
        status: u8,
        success: bool,
        wall_time: f64,
        succeeded: u64,
        failed: u64,
        unfinished: u64,
        slots: u32,
        utilization: f64,
    },
}

#[derive(Serialize)]
struct Launch<'a> {
    launch: u32,
    command: &'a str,
    size: u32,
    hosts: &'a [String],
    slots: u32,
    waited: f64,
}

#[derive(Serialize)]
struct Finished<'a> {
    #[serde(flatten)]
    launch: Launch<'a>,
    run_time: f64,
    status: Option<u8>,
    success: bool,
    message: Option<&'a str>,
}

impl JsonPoolEvents {
    /// Times count from now.
    pub fn start() -> Self {
        Self {
            start: Instant::now(),
        }
    }

    /// The line for the start or end of a launch.
    pub fn line(&self, event: &PoolEvent) -> Option<Vec<u8>> {
        let body = match event {
            PoolEvent::Started(started) => Body::LaunchStarted(launch(started)),
            PoolEvent::Finished(ended) => Body::LaunchFinished(finished(ended)),
        };
        encode(body, self.start)
    }

    /// The line for a notice of the pool itself.
    pub fn notice(&self, notice: &Notice) -> Option<Vec<u8>> {
        let message = notice.to_string();
        encode(Body::Notice { message }, self.start)
    }

    /// The last line, for a pool that exits with `status`.
    pub fn last_line(&self, summary: &PoolSummary, status: u8) -> Option<Vec<u8>> {
        let body = Body::PoolFinished {
            status,
            success: status == 0 && summary.succeeded == summary.launches(),
            wall_time: seconds(summary.wall_time),
            succeeded: summary.succeeded,
            failed: summary.failed,
            unfinished: summary.unfinished,
            slots: summary.slots,
            utilization: summary.utilization(),
        };
        encode(body, self.start)
    }
}

fn launch(launch: &PoolLaunch) -> Launch<'_> {
    Launch {
        launch: launch.number,
        command: &launch.command,
        size: launch.ranks,
        hosts: &launch.hosts,
        slots: launch.slots,
        waited: seconds(launch.waited),
    }
}

fn finished(ended: &FinishedLaunch) -> Finished<'_> {
    Finished {
        launch: launch(&ended.launch),
        run_time: seconds(ended.run_time),
        status: ended.status,
        success: ended.failure.is_none(),
        message: ended.failure.as_deref(),
    }
}
