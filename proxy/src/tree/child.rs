//! The task behind one child: it starts the proxy, carries the link, and says how that ended.
//!
//! No rank starts before the whole tree has joined, so a start can be tried again safely.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::LinkId;
use crate::bootstrap::{Connection, Starter};
use crate::clock;
use crate::mailbox::{Inbox, Mailbox};
use crate::wire::codec::Frame;
use crate::wire::{LinkFailure, Target, Up};

/// The pauses before each further try, for an sshd that sheds connections under load.
const RETRY_PAUSES: [u64; 4] = [20, 100, 400, 1000];

/// What a child's task tells its node.
pub(super) enum News {
    Joined,
    Message(Up),
    /// The task's last word. Its starter process is gone.
    Failed(LinkFailure),
}

pub(super) struct Child {
    pub(super) link: LinkId,
    pub(super) host: Target,
    pub(super) starter: Arc<Starter>,
    pub(super) start_timeout: Duration,
    pub(super) outbox: Inbox<Frame>,
    pub(super) news: Mailbox<(LinkId, News)>,
}

impl Child {
    /// Runs until the link ends, or until the node gives up on it by using or dropping `hang_up`.
    pub(super) async fn run(self, hang_up: oneshot::Receiver<LinkFailure>) {
        let (link, news) = (self.link, self.news.clone());
        let failure = tokio::select! {
            biased;
            failure = self.start_and_carry() => failure,
            failure = hang_up => failure.unwrap_or(LinkFailure::Closed),
        };
        news.post((link, News::Failed(failure)));
    }

    async fn start_and_carry(self) -> LinkFailure {
        let Connection { link, carrier } = match self.start().await {
            Ok(connection) => connection,
            Err(failure) => return failure,
        };
        tracing::debug!(host = self.host.name, "the proxy has joined");
        self.news.post((self.link, News::Joined));
        let deliver = |message| self.news.post((self.link, News::Message(message)));
        let failure = link.run(self.outbox, deliver).await;
        carrier.explain(failure).await
    }

    async fn start(&self) -> Result<Connection, LinkFailure> {
        let mut pauses = RETRY_PAUSES.into_iter();
        loop {
            let failure = match self.try_start().await {
                Ok(connection) => return Ok(connection),
                Err(failure) => self.starter.diagnose(failure),
            };
            tracing::debug!(host = self.host.name, %failure, "the proxy did not start");
            match pauses.next().filter(|_| self.starter.may_pass(&failure)) {
                Some(pause) => tokio::time::sleep(Duration::from_millis(pause)).await,
                None => return Err(failure),
            }
        }
    }

    async fn try_start(&self) -> Result<Connection, LinkFailure> {
        let silent = || LinkFailure::Silent {
            after: self.start_timeout,
            said: String::new(),
        };
        let connecting = clock::within(self.start_timeout, self.starter.connect(&self.host));
        let mut connection = connecting.await.ok_or_else(silent)??;
        let greeted = clock::within(self.start_timeout, connection.link.await_greeting()).await;
        match greeted.unwrap_or_else(|| Err(silent())) {
            Ok(()) => Ok(connection),
            Err(failure) => Err(connection.carrier.explain(failure).await),
        }
    }
}
