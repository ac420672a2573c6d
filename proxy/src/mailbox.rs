//! Queues between tasks, for senders that must never wait.
//!
//! A dispatcher that waited on a full queue could not pass on the signal that ends the wait. So
//! the protocol bounds these queues instead: output and input need credit, and a rank causes only
//! a few other messages at a time. The capacity is a backstop far above that, and takes no memory
//! until it is used.

use tokio::sync::mpsc;

const CAPACITY: usize = 1 << 26;

/// The receiving end of a mailbox.
pub type Inbox<T> = mpsc::Receiver<T>;

/// The sending end of a mailbox.
pub struct Mailbox<T>(mpsc::Sender<T>);

/// Both ends of a mailbox, for a task that hands out the sending one.
pub type Ends<T> = (Mailbox<T>, Inbox<T>);

/// A new, empty mailbox.
pub fn mailbox<T>() -> Ends<T> {
    let (sender, inbox) = mpsc::channel(CAPACITY);
    (Mailbox(sender), inbox)
}

impl<T> Mailbox<T> {
    /// Waits until the receiver is gone.
    pub async fn closed(&self) {
        self.0.closed().await;
    }

    /// Queues `message`. If the receiver is gone, so is the need for it.
    pub fn post(&self, message: T) {
        let full = matches!(
            self.0.try_send(message),
            Err(mpsc::error::TrySendError::Full(_))
        );
        assert!(!full, "a queue outgrew what the protocol allows");
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> std::fmt::Debug for Mailbox<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Mailbox")
    }
}
