//! Staged files on this host: receiving them, running ranks from them, and removing them.
//!
//! A proxy has one [`folder`] of copies, which the launches of a pool share. Each transfer has a
//! thread, which takes the stream apart ([`receive`]) and then puts all its entries in place at once
//! ([`store`]). [`archives`] are unpacked next, and [`redirect`] points a world to the copies. The
//! [`journal`] tells the copies from what ranks wrote, and is on disk so that the proxy's keeper can
//! clean up too.

mod archives;
mod folder;
mod journal;
mod receive;
mod redirect;
mod store;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, mpsc};

use rankrun_process::{describe, threads};
use rankrun_tree::protocol::staging::{EntryKind, Manifest, Piece};
use rankrun_tree::protocol::{HostError, HostId, QueryAnswer, QueryId, QueryReply, WorldSpec};
use tokio::sync::watch;

use self::receive::Receiver;
use self::store::Store;

/// This process's copies. `None` until something is staged.
static STORE: Mutex<Option<Store>> = Mutex::new(None);
/// A file in memory that holds the path of the folder of copies. The keeper has it open too.
static FOLDER_PATH: OnceLock<File> = OnceLock::new();

/// Lets a keeper that is forked after this call [`remove_copies`].
pub(crate) fn share_with_keeper() {
    if let Ok(file) = rankrun_pinning::memfd("staging") {
        FOLDER_PATH.get_or_init(|| file);
    }
}

/// Removes the copies, and leaves what ranks wrote. Call it only just before the process exits:
/// it blocks every transfer for good.
pub(crate) fn remove_copies() {
    let store = lock();
    let shared = || {
        let mut path = vec![0; libc::PATH_MAX as usize];
        let length = FOLDER_PATH.get()?.read_at(&mut path, 0).ok()?;
        path.truncate(length);
        (length > 0).then(|| PathBuf::from(std::ffi::OsString::from_vec(path)))
    };
    let own = store.as_ref().map(|store| store.folder.path.clone());
    if let Some(path) = own.or_else(shared) {
        folder::remove(&path);
    }
    std::mem::forget(store);
}

/// Starts to remove the copies, so that a proxy does that while it waits for its children to do
/// the same. [`remove_copies`] then waits until it is done.
pub(crate) fn start_removal() {
    if STORE.try_lock().is_ok_and(|store| store.is_some()) {
        let remove = || {
            lock()
                .iter()
                .for_each(|store| folder::remove(&store.folder.path))
        };
        let _ = threads::deep_thread("staging", remove);
    }
}

/// Removes the copies, so that the next transfer starts a new folder. None may be under way.
pub fn discard_copies() {
    if let Some(store) = lock().take() {
        folder::remove(&store.folder.path);
    }
}

fn lock() -> MutexGuard<'static, Option<Store>> {
    STORE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `step` on the store, which the first manifest creates.
fn with_store<T>(
    manifest: &Manifest,
    step: impl FnOnce(&mut Store) -> Result<T, HostError>,
) -> Result<T, HostError> {
    let mut store = lock();
    if let Some(store) = &mut *store {
        return step(store);
    }
    let folder = folder::Folder::create(manifest)?;
    if let Some(file) = FOLDER_PATH.get() {
        // If this fails and the proxy is killed, the user's next staging removes the folder.
        let _ = file.write_all_at(folder.path.as_os_str().as_bytes(), 0);
    }
    step(store.insert(Store::new(folder)))
}

/// The error for a failure to copy `path`. It names nothing that differs between hosts which fail
/// alike, so that they share one message.
fn cannot_stage(path: &Path) -> impl Fn(io::Error) -> HostError {
    move |error| match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => HostError::System {
            action: "stage files".into(),
            error: describe(&error) + MORE_ROOM,
        },
        _ => HostError::system(&format!("stage {path:?}"), error),
    }
}

const MORE_ROOM: &str = "; set TMPDIR to a local folder with more room";

/// The transfers that are under way on this host.
#[derive(Default)]
pub(crate) struct Transfers(BTreeMap<QueryId, Transfer>);

struct Transfer {
    manifest: Arc<Manifest>,
    /// Dropping it cancels the transfer. The launcher's window bounds its queue.
    pieces: mpsc::Sender<Piece>,
    /// Closes when the transfer's thread has ended.
    running: watch::Receiver<()>,
}

impl Transfers {
    /// Starts a transfer. The future gives its result; the replies before that go to `reply`.
    ///
    /// It first waits for earlier transfers of the same files, so that concurrent launches send a
    /// file once. That cannot deadlock, because all hosts get queries in the same order.
    pub(crate) fn start<R: Fn(QueryReply) + Send + 'static>(
        &mut self,
        id: QueryId,
        manifest: Arc<Manifest>,
        host: HostId,
        reply: R,
    ) -> impl Future<Output = Result<QueryAnswer, HostError>> + use<R> {
        let earlier = self.0.values();
        let earlier = earlier.map(|other| (other.manifest.clone(), other.running.clone()));
        let earlier: Vec<_> = earlier.collect();
        let ((pieces, stream), (is_running, running)) = (mpsc::channel(), watch::channel(()));
        let transfer = Transfer {
            manifest: manifest.clone(),
            pieces,
            running,
        };
        self.0.insert(id, transfer);
        async move {
            for (other, mut running) in earlier {
                if share_a_file(&manifest, &other) {
                    let _ = running.changed().await;
                }
            }
            // The thread outlives this future if the transfer is cancelled.
            let (sent, is_receiving) = (manifest.clone(), is_running.clone());
            on_thread(move || {
                let _is_receiving = is_receiving;
                transfer_files(&sent, stream, host, reply)
            })
            .await?;
            archives::unpack(manifest).await?;
            drop(is_running);
            Ok(QueryAnswer::Staged)
        }
    }

    pub(crate) fn handle_piece(&self, id: QueryId, piece: Piece) {
        if let Some(transfer) = self.0.get(&id) {
            let _ = transfer.pieces.send(piece);
        }
    }

    /// Forgets a transfer that is done, or cancels it.
    pub(crate) fn remove(&mut self, id: QueryId) {
        self.0.remove(&id);
    }
}

fn share_a_file(one: &Manifest, other: &Manifest) -> bool {
    let is_in_other = |path| other.find(path).is_some();
    let mut entries = one.entries.iter();
    entries.any(|entry| matches!(entry.kind, EntryKind::File(_)) && is_in_other(&entry.path))
}

/// Receives the files of `manifest` that this host lacks, and puts all its entries in place.
pub fn transfer_files(
    manifest: &Manifest,
    stream: mpsc::Receiver<Piece>,
    host: HostId,
    reply: impl Fn(QueryReply),
) -> Result<(), HostError> {
    receive::validate(manifest)?;
    let mut receiver = with_store(manifest, |store| {
        Receiver::new(manifest, store.lacking(manifest), &mut store.folder)
    })?;
    let lacking = QueryAnswer::Lacks(receiver.ranges());
    reply(QueryReply::Answer(host, Ok(lacking)));
    let mut taken = 0;
    while !receiver.is_complete() {
        let Ok(piece) = stream.recv() else {
            return Err(HostError::system("stage files", nix::Error::ECANCELED));
        };
        // Under the lock, so that no file is created while the folder is being removed.
        with_store(manifest, |_| receiver.write(&piece))?;
        taken += 1;
        reply(QueryReply::Taken(taken));
    }
    let originals = store::list_originals(manifest);
    with_store(manifest, |store| {
        store.install(manifest, &receiver.files(), originals)
    })
}

/// `spec`, with its programs, directories and search paths pointing to the copies.
pub(crate) async fn redirect(
    spec: Arc<WorldSpec>,
    on_launchers_host: bool,
) -> Result<Arc<WorldSpec>, HostError> {
    on_thread(move || {
        let root = lock().as_ref().map(|store| store.folder.copies());
        // A proxy that was restarted since the transfer has none.
        let root = root.ok_or(HostError::system(
            "find the staged files",
            nix::Error::ENOENT,
        ))?;
        Ok(Arc::new(redirect::world(&spec, &root, on_launchers_host)))
    })
    .await
}

/// The folder of copies, if ranks have written something there that no earlier call has found.
pub(crate) async fn folder_with_new_files() -> Option<PathBuf> {
    let find = || Ok(lock().as_mut().and_then(Store::folder_with_new_files));
    on_thread(find).await.ok()?
}

async fn on_thread<T: Send + 'static>(
    step: impl FnOnce() -> Result<T, HostError> + Send + 'static,
) -> Result<T, HostError> {
    let result = threads::on_thread("staging", step).await;
    result.map_err(|error| HostError::system("start a thread", error))?
}
