//! The interface between a node and the ranks on its own host, which the proxy crate implements.

use std::time::Duration;

use crate::protocol::staging::Piece;
use crate::protocol::{Order, Query, QueryId, Target, Up, WorldId};

/// The ranks on a node's own host, which take orders and send reports as a child does.
pub trait LocalHost {
    /// The host's id and name.
    fn target(&self) -> &Target;

    /// Notes that this node starts other proxies, whose starters may leave processes behind.
    fn note_children(&self);

    /// Passes an order to one world.
    fn handle_order(&mut self, world: WorldId, order: Order);

    /// Starts to answer a query. The last reply must be `QueryReply::Done`.
    fn handle_query(&mut self, _id: QueryId, _query: Query) {}

    /// Takes file data for an open `Query::Stage`.
    fn handle_piece(&mut self, _id: QueryId, _piece: Piece) {}

    /// Stops working on a query.
    fn cancel_query(&mut self, _id: QueryId) {}

    /// The node has been told to shut down, and is about to wait for its children.
    fn note_shutdown(&self) {}

    /// The parent has been silent for the link timeout. If this returns, the node ends as if the
    /// link had closed.
    fn parent_timed_out(&mut self, _link_timeout: Duration) {}

    /// The next message for the parent. Dropping the future loses none.
    fn next_up(&mut self) -> impl Future<Output = Up> + Send;
}

/// The [`LocalHost`] of the root, which has no ranks: the launcher's host is one of its children.
#[derive(Debug)]
pub enum NoHost {}

impl LocalHost for NoHost {
    fn target(&self) -> &Target {
        match *self {}
    }

    fn note_children(&self) {}

    fn handle_order(&mut self, _: WorldId, _: Order) {}

    async fn next_up(&mut self) -> Up {
        match *self {}
    }
}
