//! The table of the worlds that run on one host. Each has a task, with a queue of orders.

use std::collections::HashMap;
use std::sync::Arc;

use rankrun_tree::protocol::{HostError, Order, Report, Target, Up, WorldId, WorldSpec};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::{Ranks, Setup, Start};
use crate::pmix::PmixServices;
use crate::reporter::ReportSender;

/// The worlds on one host. Dropping it ends their tasks.
pub struct Worlds {
    target: Target,
    orders: HashMap<WorldId, UnboundedSender<Order>>,
    report_sender: UnboundedSender<(WorldId, Report)>,
    reports: UnboundedReceiver<(WorldId, Report)>,
    pmix: PmixServices,
}

impl Worlds {
    /// An empty table for the host `target`.
    pub fn new(target: Target) -> Self {
        let (report_sender, reports) = unbounded_channel();
        Self {
            target,
            orders: HashMap::new(),
            report_sender,
            reports,
            pmix: PmixServices::default(),
        }
    }

    /// Whether every world is done.
    pub(crate) fn is_empty(&self) -> bool {
        self.orders.is_empty()
    }

    /// The host.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Starts a world's task, which calls `start_ranks` once the world is prepared.
    pub fn start<R: Ranks>(
        &mut self,
        id: WorldId,
        spec: Arc<WorldSpec>,
        start_ranks: impl FnOnce(Setup<'_, R::Pipe>) -> Result<R, HostError> + Send + 'static,
    ) {
        let (orders, inbox) = unbounded_channel();
        self.orders.insert(id, orders);
        let start = Start {
            spec,
            reporter: ReportSender::new(id, self.target.id, self.report_sender.clone()),
            pmix: self.pmix.of(id.launch),
            on_launchers_host: self.target.local,
            is_allocated: self.target.host.node_id.is_some(),
        };
        tokio::spawn(super::run(start, inbox, start_ranks));
    }

    /// Passes an order to a world, unless it has ended.
    pub fn handle_order(&self, world: WorldId, order: Order) {
        if let Some(orders) = self.orders.get(&world) {
            let _ = orders.send(order);
        }
    }

    /// Tells the launch of every world that this proxy has received `signal`.
    pub(crate) fn report_signal(&self, signal: i32) {
        for &world in self.orders.keys() {
            let report = Report::Signalled(self.target.id, signal);
            let _ = self.report_sender.send((world, report));
        }
    }

    /// The next report of any world. Cancel-safe.
    pub async fn next_report(&mut self) -> Up {
        let received = self.reports.recv().await;
        let (world_id, report) = received.expect("the table holds a sender");
        if report == Report::Done {
            self.orders.remove(&world_id);
        }
        Up::Report { world_id, report }
    }
}
