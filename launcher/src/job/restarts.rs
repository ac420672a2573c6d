//! A job's settings for starting again after a failure.

use super::Job;

impl Job {
    /// Starts the job again after a failure, at most this many times. The program resumes from its
    /// own checkpoint, and finds the number of restarts so far in `RANKRUN_RESTART_COUNT`.
    ///
    /// Each restart is an [`Event::Restarted`](crate::Event::Restarted). A signal, the time limit
    /// and a failure that would only repeat, such as a missing program, end the job as usual.
    pub fn restarts(&mut self, restarts: u32) -> &mut Self {
        self.restarts = restarts;
        self
    }

    /// Gives no ranks to the last `count` of the job's hosts, and keeps their proxies ready. Each
    /// can take over the ranks of a host that cannot be reached, is lost, or fails the check before
    /// a [restart](Self::restarts).
    pub fn spare_hosts(&mut self, count: u32) -> &mut Self {
        self.spare_hosts = count;
        self
    }
}
