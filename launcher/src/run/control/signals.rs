//! Forwards signals so that each rank gets each one once.
//!
//! A scheduler may send a signal to the launcher, the proxies and the ranks themselves, or to only
//! some of them. Inside an allocation the order to signal is therefore held back until the scheduler
//! has had time to finish, and a proxy whose ranks have had the signal by then ignores it. Different
//! processes that report the signal meanwhile share that order. A second report from one process is
//! a second signal, and gets an order of its own.

use std::collections::HashSet;
use std::time::Duration;

use rankrun_tree::protocol::{HostId, Order};

use super::Control;

/// The longest that a Ctrl-C is held back.
const INTERRUPT_DELAY: Duration = Duration::from_millis(200);

/// The process that received a signal: the launcher, or a proxy that reports it for one world.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Recipient {
    Launcher,
    Proxy { host: HostId, world: u32 },
}

/// An order to signal that waits for the scheduler to finish.
#[derive(Debug)]
pub(super) struct HeldSignal {
    order: Order,
    pub(super) due: Duration,
    recipients: HashSet<Recipient>,
}

impl Control {
    /// Sends the ranks a signal that came from outside the launch.
    pub(crate) fn forward_signal(&mut self, signal: i32, by: Recipient, now: Duration) {
        use libc::{SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};
        let may_be_schedulers = matches!(
            signal,
            SIGHUP | SIGINT | SIGTERM | SIGUSR1 | SIGUSR2 | SIGALRM | SIGXCPU
        );
        let delay = self.signal_delay() * u32::from(may_be_schedulers);
        self.hold_signal(Order::Signal(signal), by, delay, now);
    }

    /// A proxy got SIGUSR1 or SIGUSR2. Slurm's `--signal` reaches only the proxies that srun started.
    pub(super) fn handle_proxy_signal(&mut self, signal: i32, by: Recipient, now: Duration) {
        if !self.signal_delay().is_zero() {
            self.forward_signal(signal, by, now);
        }
    }

    /// How long to hold back the order to end on a signal, which the launcher or a proxy received.
    pub(super) fn termination_delay(&self, signal: i32, came_to_launcher: bool) -> Duration {
        match came_to_launcher && signal == libc::SIGINT {
            true => self.signal_delay().min(INTERRUPT_DELAY),
            false => self.signal_delay(),
        }
    }

    pub(super) fn hold_signal(
        &mut self,
        order: Order,
        by: Recipient,
        delay: Duration,
        now: Duration,
    ) {
        if delay.is_zero() {
            return self.order_all(&order);
        }
        let mut same = self
            .held_signals
            .iter_mut()
            .filter(|held| held.order == order);
        if !same.any(|held| held.recipients.insert(by)) {
            self.held_signals.push(HeldSignal {
                order,
                due: now + delay,
                recipients: [by].into(),
            });
        }
    }

    pub(super) fn release_signals(&mut self, now: Duration) {
        let due = self.held_signals.extract_if(.., |held| held.due <= now);
        for held in due.collect::<Vec<_>>() {
            self.order_all(&held.order);
        }
    }

    fn signal_delay(&self) -> Duration {
        self.worlds
            .get(0)
            .map_or(Duration::ZERO, |world| world.spec.signal_delay)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::control::ControlRules;

    #[test]
    fn one_signal_to_many_processes_is_one_order_and_a_repeat_is_another() {
        let mut control = Control::new(ControlRules::default());
        let proxy = |host| Recipient::Proxy { host, world: 0 };
        let mut orders_after = |by| {
            control.hold_signal(
                Order::Signal(libc::SIGUSR1),
                by,
                Duration::from_secs(1),
                Duration::ZERO,
            );
            control.held_signals.len()
        };
        let recipients = [
            Recipient::Launcher,
            proxy(0),
            proxy(0),
            proxy(1),
            proxy(1),
            proxy(1),
        ];
        assert_eq!(recipients.map(&mut orders_after), [1, 1, 2, 2, 2, 3]);
    }
}
