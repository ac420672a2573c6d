//! A new proxy's first exchange: it greets whoever started it, moves to another parent if it is
//! [redirected](super::redirect), and waits for that parent's hello.

use std::sync::Arc;

use crate::link::{Link, greeting};
use crate::protocol::{
    Down, HostId, LinkFailure, ParentTicket, SchedulerVariables, Target, TreeSettings, Up, codec,
};

/// A proxy's place in the tree.
pub struct Joined {
    /// The link to its parent.
    pub link: Link,
    /// Its own host.
    pub host: Target,
    /// The settings of the whole tree.
    pub settings: Arc<TreeSettings>,
    /// Where to find the scheduler's variables, if a scheduler started a task on the host.
    pub scheduled: Option<Arc<SchedulerVariables>>,
}

/// Joins the tree through `link`. `dial` connects to another parent as the given host.
pub async fn join_parent<F: Future<Output = Result<Link, LinkFailure>>>(
    mut link: Link,
    dial: impl Fn(ParentTicket, HostId) -> F,
) -> Result<Joined, LinkFailure> {
    // Here and below, a link that has closed is reported when it is next read.
    let greeting = greeting::greeting();
    let _ = link.send_raw(&greeting).await;
    let mut scheduled = None;
    loop {
        match link.receive().await? {
            Down::Scheduled(variables) => scheduled = Some(variables),
            Down::Redirect { host, ticket } => {
                let mut dialed = dial(ticket, host).await;
                if let Ok(parent) = &mut dialed {
                    let _ = parent.send_raw(&greeting).await;
                }
                let answer = Up::Redirected(dialed.as_ref().err().cloned());
                let _ = link.send_raw(&codec::encode(answer).head).await;
                link = dialed.unwrap_or(link);
            }
            Down::Hello { host, settings } => {
                return Ok(Joined {
                    link,
                    host,
                    settings,
                    scheduled,
                });
            }
            _ => return Err(LinkFailure::Junk("it did not start with a hello".into())),
        }
    }
}
