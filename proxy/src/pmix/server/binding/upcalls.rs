//! The functions that libpmix calls, on its own thread, and the way to complete each call.
//!
//! A function copies its arguments, posts them, and returns. Their signatures are those of
//! `pmix_server.h`; each relies on libpmix for pointers that are valid during the call.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use bytes::Bytes;

use super::abi;
use super::abi::*;
use super::values::{ProcName, items, read_infos, text, texts, to_field, write_infos};
use rankrun_pmi::{Info, Operation, Value};
use tokio::sync::mpsc::UnboundedSender;

/// Where calls go. libpmix has one server in a process, and passes no context to it.
pub(super) static CALLS: OnceLock<UnboundedSender<Upcall>> = OnceLock::new();

/// The keys of a query that can be answered.
const QUERY_KEYS: [&str; 8] = [
    PMIX_QUERY_NUM_PSETS,
    PMIX_QUERY_PSET_NAMES,
    PMIX_QUERY_PSET_MEMBERSHIP,
    PMIX_QUERY_NAMESPACES,
    PMIX_QUERY_NAMESPACE_INFO,
    PMIX_QUERY_RESOLVE_NODE,
    PMIX_QUERY_SPAWN_SUPPORT,
    PMIX_JOB_SIZE,
];

/// A call from libpmix, with its arguments copied.
pub(in crate::pmix) enum Upcall {
    Connected(ProcName),
    /// The result of [`Library::fetch`](super::Library::fetch).
    Fetched(u64, Option<Bytes>),
    /// A client waits until this is completed.
    Waiting(Call, Completion),
}

pub(in crate::pmix) enum Call {
    Finalize(ProcName),
    Abort(ProcName, i32, Option<Vec<u8>>),
    Log(ProcName, Vec<Info>),
    Collective(Operation, Vec<ProcName>, Vec<Info>, Bytes),
    Fetch(ProcName),
    Publish(ProcName, Vec<Info>),
    Lookup(ProcName, Vec<Vec<u8>>, Vec<Info>),
    Unpublish(ProcName, Vec<Vec<u8>>),
    Spawn(ProcName, Vec<Info>, Vec<SpawnApp>),
    /// The source, code, range and details of an event.
    Notify(ProcName, PmixStatus, u8, Vec<Info>),
    Query(Vec<QueryKey>),
}

/// One key of a query, with the query's qualifiers.
#[derive(Clone)]
pub(in crate::pmix) struct QueryKey {
    pub(in crate::pmix) key: String,
    pub(in crate::pmix) qualifiers: Vec<Info>,
}

pub(in crate::pmix) struct SpawnApp {
    pub(in crate::pmix) command: Vec<u8>,
    pub(in crate::pmix) argv: Vec<Vec<u8>>,
    pub(in crate::pmix) variables: Vec<Vec<u8>>,
    pub(in crate::pmix) directory: Option<Vec<u8>>,
    pub(in crate::pmix) count: i32,
    pub(in crate::pmix) info: Vec<Info>,
}

/// The results of a call. Each kind of callback reads only its own field.
#[derive(Default)]
pub(in crate::pmix) struct CallResults {
    pub(in crate::pmix) data: Vec<u8>,
    pub(in crate::pmix) infos: Vec<Info>,
    pub(in crate::pmix) found: Vec<(ProcName, Vec<u8>, Value)>,
    pub(in crate::pmix) namespace: String,
}

type Context = *mut c_void;
type Release = unsafe extern "C" fn(Context);
type OpDone = unsafe extern "C" fn(PmixStatus, Context);
type DataDone = unsafe extern "C" fn(PmixStatus, *const u8, usize, Context, Release, Context);
type InfoDone = unsafe extern "C" fn(PmixStatus, *mut abi::Info, usize, Context, Release, Context);
type LookupDone = unsafe extern "C" fn(PmixStatus, *mut Pdata, usize, Context);
type SpawnDone = unsafe extern "C" fn(PmixStatus, *mut u8, Context);

enum Callback {
    Op(OpDone),
    Data(DataDone),
    Info(InfoDone),
    Lookup(LookupDone),
    Spawn(SpawnDone),
}

/// The callback and context that complete one call.
pub(in crate::pmix) struct Completion(Option<Callback>, Context);

// SAFETY: libpmix lets its host complete a call from any thread.
unsafe impl Send for Completion {}

impl Completion {
    pub(in crate::pmix) fn complete(self, status: PmixStatus, results: CallResults) {
        /// Lends a vector to libpmix, which frees it by calling the returned release function.
        fn lend<T>(items: Vec<T>) -> (*mut T, usize, Release, Context) {
            unsafe extern "C" fn release<T>(owner: Context) {
                // SAFETY: libpmix passes back, once, the box that `lend` gave it.
                drop(unsafe { Box::from_raw(owner.cast::<Vec<T>>()) });
            }
            let mut items = Box::new(items);
            let start = if items.is_empty() {
                std::ptr::null_mut()
            } else {
                items.as_mut_ptr()
            };
            (
                start,
                items.len(),
                release::<T>,
                Box::into_raw(items).cast(),
            )
        }

        let Self(Some(callback), context) = self else {
            return;
        };
        // SAFETY: the callback and its context came together from libpmix, and are used once. It
        // copies what is not lent to it before it returns.
        unsafe {
            match callback {
                Callback::Op(done) => done(status, context),
                Callback::Data(done) => {
                    let (start, size, release, owner) = lend(results.data);
                    done(status, start, size, context, release, owner);
                }
                Callback::Info(done) => {
                    let (start, size, release, owner) = lend(write_infos(&results.infos));
                    done(status, start, size, context, release, owner);
                }
                Callback::Lookup(done) => {
                    let entry =
                        |((namespace, rank), key, value): &(ProcName, Vec<u8>, Value)| Pdata {
                            proc: Proc::new(namespace, *rank),
                            key: to_field(key),
                            value: abi::Value::new(value),
                        };
                    let mut found: Vec<_> = results.found.iter().map(entry).collect();
                    done(status, found.as_mut_ptr(), found.len(), context);
                }
                Callback::Spawn(done) => {
                    let mut namespace = Proc::new(&results.namespace, 0).nspace;
                    done(status, namespace.as_mut_ptr(), context);
                }
            }
        }
    }
}

pub(super) fn module() -> Module {
    let mut module = [0; 64];
    for (slot, function) in [
        (Slot::ClientConnected, connected as *const ()),
        (Slot::ClientFinalized, finalized as _),
        (Slot::Abort, abort as _),
        (Slot::FenceNb, fence as _),
        (Slot::DirectModex, direct_modex as _),
        (Slot::Publish, publish as _),
        (Slot::Lookup, lookup as _),
        (Slot::Unpublish, unpublish as _),
        (Slot::Spawn, spawn as _),
        (Slot::Connect, connect::<true> as _),
        (Slot::Disconnect, connect::<false> as _),
        (Slot::NotifyEvent, notify_event as _),
        (Slot::Query, query as _),
        (Slot::Log, log as _),
        (Slot::JobControl, job_control as _),
        (Slot::Group, group as _),
    ] {
        module[slot as usize] = function as usize;
    }
    module
}

fn post(upcall: Upcall) {
    if let Some(calls) = CALLS.get() {
        let _ = calls.send(upcall);
    }
}

fn wait(call: Call, callback: Option<Callback>, context: Context) -> PmixStatus {
    post(Upcall::Waiting(call, Completion(callback, context)));
    PMIX_SUCCESS
}

/// # Safety
/// The pointers are as [`items`] needs them.
unsafe fn collective(
    operation: Operation,
    (procs, count): (*const Proc, usize),
    (infos, info_count): (*const abi::Info, usize),
    data: Bytes,
) -> Call {
    // SAFETY: the caller's promise.
    let (procs, infos) = unsafe { (items(procs, count), read_infos(infos, info_count)) };
    Call::Collective(
        operation,
        procs.iter().map(Proc::name).collect(),
        infos,
        data,
    )
}

extern "C" fn connected(client: &Proc, _: Context, _: Option<OpDone>, _: Context) -> PmixStatus {
    post(Upcall::Connected(client.name()));
    PMIX_OPERATION_SUCCEEDED
}

extern "C" fn finalized(
    client: &Proc,
    _: Context,
    done: Option<OpDone>,
    context: Context,
) -> PmixStatus {
    wait(
        Call::Finalize(client.name()),
        done.map(Callback::Op),
        context,
    )
}

unsafe extern "C" fn abort(
    client: &Proc,
    _: Context,
    code: c_int,
    message: *const c_char,
    _targets: *const Proc,
    _count: usize,
    done: Option<OpDone>,
    context: Context,
) -> PmixStatus {
    // SAFETY: see the top of this file.
    let call = Call::Abort(client.name(), code, unsafe { text(message) });
    wait(call, done.map(Callback::Op), context)
}

unsafe extern "C" fn log(
    client: &Proc,
    entries: *const abi::Info,
    count: usize,
    _infos: *const abi::Info,
    _info_count: usize,
    done: Option<OpDone>,
    context: Context,
) {
    // SAFETY: see the top of this file.
    let call = Call::Log(client.name(), unsafe { read_infos(entries, count) });
    wait(call, done.map(Callback::Op), context);
}

unsafe extern "C" fn fence(
    procs: *const Proc,
    count: usize,
    infos: *const abi::Info,
    info_count: usize,
    data: *const u8,
    size: usize,
    done: Option<DataDone>,
    context: Context,
) -> PmixStatus {
    // SAFETY: see the top of this file.
    let call = unsafe {
        let data = Bytes::copy_from_slice(items(data, size));
        collective(Operation::Fence, (procs, count), (infos, info_count), data)
    };
    wait(call, done.map(Callback::Data), context)
}

unsafe extern "C" fn connect<const JOIN: bool>(
    procs: *const Proc,
    count: usize,
    infos: *const abi::Info,
    info_count: usize,
    done: Option<OpDone>,
    context: Context,
) -> PmixStatus {
    let operation = if JOIN {
        Operation::Connect
    } else {
        Operation::Disconnect
    };
    // SAFETY: see the top of this file.
    let call = unsafe { collective(operation, (procs, count), (infos, info_count), Bytes::new()) };
    wait(call, done.map(Callback::Op), context)
}

unsafe extern "C" fn group(
    operation: c_int,
    name: *const c_char,
    procs: *const Proc,
    count: usize,
    infos: *const abi::Info,
    info_count: usize,
    done: Option<InfoDone>,
    context: Context,
) -> PmixStatus {
    // SAFETY: see the top of this file.
    let call = unsafe {
        let name = String::from_utf8_lossy(&text(name).unwrap_or_default()).into_owned();
        let operation = match operation {
            PMIX_GROUP_CONSTRUCT => Operation::Construct(name),
            _ => Operation::Destruct(name),
        };
        collective(operation, (procs, count), (infos, info_count), Bytes::new())
    };
    // libpmix 5.0 repeats this call for a group of one host, and then completes it twice, unless it
    // is done on return. There is nothing to do for it.
    if let Call::Collective(Operation::Destruct(_), _, infos, _) = &call
        && infos.iter().any(|(key, _)| key == PMIX_GROUP_LOCAL_ONLY)
    {
        return PMIX_OPERATION_SUCCEEDED;
    }
    wait(call, done.map(Callback::Info), context)
}

extern "C" fn direct_modex(
    target: &Proc,
    _infos: *const abi::Info,
    _count: usize,
    done: Option<DataDone>,
    context: Context,
) -> PmixStatus {
    wait(
        Call::Fetch(target.name()),
        done.map(Callback::Data),
        context,
    )
}

unsafe extern "C" fn publish(
    client: &Proc,
    infos: *const abi::Info,
    count: usize,
    done: Option<OpDone>,
    context: Context,
) -> PmixStatus {
    // SAFETY: see the top of this file.
    let call = Call::Publish(client.name(), unsafe { read_infos(infos, count) });
    wait(call, done.map(Callback::Op), context)
}

unsafe extern "C" fn lookup(
    client: &Proc,
    keys: *const *const c_char,
    infos: *const abi::Info,
    count: usize,
    done: Option<LookupDone>,
    context: Context,
) -> PmixStatus {
    // SAFETY: see the top of this file.
    let call = unsafe { Call::Lookup(client.name(), texts(keys), read_infos(infos, count)) };
    wait(call, done.map(Callback::Lookup), context)
}

unsafe extern "C" fn unpublish(
    client: &Proc,
    keys: *const *const c_char,
    _infos: *const abi::Info,
    _count: usize,
    done: Option<OpDone>,
    context: Context,
) -> PmixStatus {
    // SAFETY: see the top of this file.
    let call = Call::Unpublish(client.name(), unsafe { texts(keys) });
    wait(call, done.map(Callback::Op), context)
}

unsafe extern "C" fn spawn(
    client: &Proc,
    infos: *const abi::Info,
    info_count: usize,
    apps: *const App,
    count: usize,
    done: Option<SpawnDone>,
    context: Context,
) -> PmixStatus {
    // SAFETY: see the top of this file.
    let call = unsafe {
        let programs = items(apps, count).iter().map(|app| SpawnApp {
            command: text(app.cmd).unwrap_or_default(),
            argv: texts(app.argv),
            variables: texts(app.env),
            directory: text(app.cwd),
            count: app.maxprocs,
            info: read_infos(app.info, app.ninfo),
        });
        Call::Spawn(
            client.name(),
            read_infos(infos, info_count),
            programs.collect(),
        )
    };
    wait(call, done.map(Callback::Spawn), context)
}

unsafe extern "C" fn notify_event(
    code: PmixStatus,
    source: &Proc,
    range: u8,
    infos: *const abi::Info,
    count: usize,
    _done: Option<OpDone>,
    context: Context,
) -> PmixStatus {
    // An event for the launcher alone has nobody to go to.
    if range != PMIX_RANGE_RM {
        // SAFETY: see the top of this file.
        let call = Call::Notify(source.name(), code, range, unsafe {
            read_infos(infos, count)
        });
        wait(call, None, context);
    }
    // libpmix 4.2 frees the context on return, so this call cannot be completed later.
    PMIX_OPERATION_SUCCEEDED
}

unsafe extern "C" fn query(
    _client: *const Proc,
    queries: *const Query,
    count: usize,
    done: Option<InfoDone>,
    context: Context,
) -> PmixStatus {
    let mut all = Vec::new();
    // SAFETY: see the top of this file.
    unsafe {
        for query in items(queries, count) {
            all.extend(texts(query.keys).iter().map(|key| QueryKey {
                key: String::from_utf8_lossy(key).into_owned(),
                qualifiers: read_infos(query.qualifiers, query.nqual),
            }));
        }
    }
    // libpmix 5 asks here for `PMIx_Resolve_peers`. It answers that from the worlds that it knows,
    // but only if it is refused on return.
    if !all.iter().any(|query| QUERY_KEYS.contains(&&*query.key)) {
        return PMIX_ERR_NOT_SUPPORTED;
    }
    wait(Call::Query(all), done.map(Callback::Info), context)
}

/// Frees the details of an event that libpmix has delivered. The context is their box.
pub(super) unsafe extern "C" fn notified(_: PmixStatus, infos: *mut Vec<abi::Info>) {
    // SAFETY: libpmix passes back, once, the box that it was given.
    drop(unsafe { Box::from_raw(infos) });
}

/// libpmix handles the ranks' clean-up requests (`PMIX_REGISTER_CLEANUP`) itself, but only if its
/// host provides this function. The requests that it passes on are not supported.
extern "C" fn job_control(
    _client: *const Proc,
    _targets: *const Proc,
    _count: usize,
    _infos: *const abi::Info,
    _info_count: usize,
    _done: Option<InfoDone>,
    _: Context,
) -> PmixStatus {
    PMIX_ERR_NOT_SUPPORTED
}

/// Receives the result of `PMIx_server_dmodex_request`, whose context is a ticket.
pub(super) unsafe extern "C" fn fetched(
    status: PmixStatus,
    data: *const u8,
    size: usize,
    ticket: usize,
) {
    // SAFETY: see the top of this file.
    let data = Bytes::copy_from_slice(unsafe { items(data, size) });
    post(Upcall::Fetched(
        ticket as u64,
        (status == PMIX_SUCCESS).then_some(data),
    ));
}
