//! The model of a rank's output pipe: a bounded queue, which blocks a writer that gets ahead.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use nix::errno::Errno;
use rankrun_proxy::OutputPipe;
use tokio::sync::mpsc::{Receiver, Sender, channel};

/// The largest write. A pipe holds two writes: one that is being read, and the next.
pub(super) const PIPE_SIZE: usize = 64 << 10;

/// The reading end.
#[derive(Clone)]
pub(super) struct MemoryPipe(Arc<Mutex<Contents>>);

struct Contents {
    unread: VecDeque<u8>,
    writes: Receiver<Vec<u8>>,
}

impl MemoryPipe {
    pub(super) fn open() -> (Sender<Vec<u8>>, Self) {
        let ((writer, writes), unread) = (channel(1), VecDeque::new());
        (writer, Self(Arc::new(Contents { unread, writes }.into())))
    }

    /// Whether there is data or end-of-file to read.
    fn is_ready(&self, context: &mut Context<'_>) -> bool {
        let mut pipe = self.0.lock().unwrap();
        if pipe.unread.is_empty() {
            let Poll::Ready(write) = pipe.writes.poll_recv(context) else {
                return false;
            };
            pipe.unread = write.unwrap_or_default().into();
        }
        true
    }
}

impl OutputPipe for MemoryPipe {
    type Poller = Vec<(usize, Self)>;

    fn new_poller() -> io::Result<Self::Poller> {
        Ok(Vec::new())
    }

    fn ready(poller: &Self::Poller) -> impl Future<Output = Vec<usize>> + Send {
        std::future::poll_fn(|context| {
            let ready = poller.iter().filter(|(_, pipe)| pipe.is_ready(context));
            match Vec::from_iter(ready.map(|&(token, _)| token)) {
                tokens if tokens.is_empty() => Poll::Pending,
                tokens => Poll::Ready(tokens),
            }
        })
    }

    fn watch(&self, poller: &mut Self::Poller, token: usize) -> io::Result<()> {
        poller.push((token, self.clone()));
        Ok(())
    }

    fn unwatch(&self, poller: &mut Self::Poller) {
        poller.retain(|(_, pipe)| !Arc::ptr_eq(&pipe.0, &self.0));
    }

    fn read(&self, buffer: &mut [u8]) -> nix::Result<usize> {
        let mut pipe = self.0.lock().unwrap();
        if pipe.unread.is_empty() {
            match pipe.writes.try_recv() {
                Ok(write) => pipe.unread = write.into(),
                Err(_) if pipe.writes.is_closed() => return Ok(0),
                Err(_) => return Err(Errno::EAGAIN),
            }
        }
        Ok(pipe.unread.read(buffer).unwrap())
    }
}
