//! Carries out the launcher's orders for a world whose ranks are starting or running.

use nix::sys::signal::Signal;
use rankrun_tree::protocol::{HostError, Order, Report};

use super::{Ranks, World};
use crate::ranks::stdin;

impl<R: Ranks> World<R> {
    pub(super) fn handle_order(&mut self, order: Order) -> Result<(), HostError> {
        match order {
            Order::Credit(stream, amount) => self.outputs.refund(stream, amount),
            Order::LimitDrain => self.outputs.limit_drain(),
            Order::Survey(id, depth) => self.survey(id, depth),
            Order::EndTracing => self.end_tracing(),
            Order::Stdin(bytes) => _ = self.stdin.send(stdin::Piece::Data(bytes)),
            Order::StdinError(error) => _ = self.stdin.send(stdin::Piece::Error(error)),
            Order::Resize(rows, columns) => self.outputs.resize(rows, columns),
            Order::Keys(rank, keys) => self.press_keys(rank, keys),
            Order::ResizePane(rank, size) => self.resize_pane(rank, size),
            Order::HangUp(rank) => self.hang_up(rank),
            Order::Fence(piece) => return self.handle_fence(piece),
            Order::Dynamic(message) => return self.handle_dynamic_order(*message),
            Order::Signal(signal) if self.witness.take(signal) => {}
            Order::Signal(signal) => {
                self.standing_signal
                    .take_if(|s| *s == Signal::SIGSTOP && signal == libc::SIGCONT);
                if let Ok(signal) = Signal::try_from(signal) {
                    self.signal_ranks(signal);
                }
            }
            Order::Stop => {
                self.standing_signal.get_or_insert(Signal::SIGSTOP);
                self.signal_ranks(Signal::SIGSTOP);
                self.reporter.send(Report::Stopped);
            }
            Order::Terminate(signal) => {
                self.terminate(Signal::try_from(signal).unwrap_or(Signal::SIGKILL))
            }
            Order::End(ending) => return self.end(ending),
            Order::Start { .. } | Order::Go => {}
        }
        Ok(())
    }
}
