//! The binding to libpmix: all the `unsafe` code that PMIx takes.
//!
//! The library is loaded at run time and never unloaded. The calls here block until its thread has
//! done the work, so they must not be made from inside an upcall.
#![allow(unsafe_code)]

pub(super) mod abi;
mod listener;
mod upcalls;
mod values;

pub(super) use self::values::{scalar_value, unsigned};

use std::ffi::{c_char, c_int, c_void};
use std::path::Path;
use std::ptr;

use libloading::os::unix as dl;

use super::error::{LoadError, ServerError};
use abi::{Cpuset, Module, PMIX_OPERATION_SUCCEEDED, PMIX_SUCCESS, PmixStatus, Proc};
use rankrun_pmi::Info;
use tokio::sync::mpsc::UnboundedSender;
pub(super) use upcalls::{Call, CallResults, Completion, QueryKey, SpawnApp, Upcall};
pub(super) use values::ProcName;
use values::{text, write_infos};

/// The two last arguments of most calls. Without a callback, a call blocks.
type NoCallback = *const c_void;
const BLOCK: NoCallback = ptr::null();

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// libpmix 4 or later.
        pub(super) struct Library {
            $($field: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Library {
            pub(super) fn load(path: &Path) -> Result<Self, LoadError> {
                // SAFETY: loading runs the library's initialisers, as it does in the ranks. Each
                // symbol has the type that `pmix_server.h` declares, and the library is leaked, so
                // the pointers stay valid. Its plugins need its symbols to be global.
                unsafe {
                    let library = dl::Library::open(Some(path), dl::RTLD_NOW | dl::RTLD_GLOBAL)
                        .map_err(LoadError::Open)?;
                    let functions = Self {
                        $($field: *library
                            .get(stringify!($symbol))
                            .map_err(|_| LoadError::MissingSymbol(path.into()))?,)*
                    };
                    library.into_raw();
                    Ok(functions)
                }
            }
        }
    };
}

functions! {
    init = PMIx_server_init(*mut Module, *mut abi::Info, usize) -> PmixStatus;
    finalize = PMIx_server_finalize() -> PmixStatus;
    error_string = PMIx_Error_string(PmixStatus) -> *const c_char;
    register_nspace = PMIx_server_register_nspace(
        *const u8, c_int, *mut abi::Info, usize, NoCallback, NoCallback) -> PmixStatus;
    deregister_nspace = PMIx_server_deregister_nspace(*const u8, NoCallback, NoCallback);
    register_client = PMIx_server_register_client(
        *const Proc, libc::uid_t, libc::gid_t, *const c_void, NoCallback, NoCallback) -> PmixStatus;
    dmodex_request = PMIx_server_dmodex_request(
        *const Proc, unsafe extern "C" fn(PmixStatus, *const u8, usize, usize), usize) -> PmixStatus;
    notify_event = PMIx_Notify_event(PmixStatus, *const Proc, u8, *const abi::Info, usize,
        unsafe extern "C" fn(PmixStatus, *mut Vec<abi::Info>), *mut Vec<abi::Info>) -> PmixStatus;
    define_process_set = PMIx_server_define_process_set(*const Proc, usize, *const u8) -> PmixStatus;
    parse_cpuset = PMIx_Parse_cpuset_string(*mut c_char, *mut Cpuset) -> PmixStatus;
    locality_string = PMIx_server_generate_locality_string(*const Cpuset, *mut *mut c_char) -> PmixStatus;
    compute_distances = PMIx_Compute_distances(
        *const c_void, *const Cpuset, *mut abi::Info, usize, *mut *mut c_void, *mut usize) -> PmixStatus;
}

/// Where a set of CPUs lies in the host's topology.
#[derive(Default)]
pub(super) struct Locality {
    /// The packages, caches and cores that it touches, in PMIx's notation.
    pub(super) objects: Option<Vec<u8>>,
    /// Whether libpmix can compute its distance to the network devices.
    pub(super) has_distances: bool,
}

impl Library {
    /// Starts the process's one server, listening at `socket`. Its upcalls go to `calls`.
    pub(super) fn start(
        &self,
        socket: &Path,
        settings: &[Info],
        calls: UnboundedSender<Upcall>,
    ) -> Result<(), ServerError> {
        upcalls::CALLS.get_or_init(|| calls);
        let module = Box::leak(Box::new(upcalls::module()));
        let settings = write_infos(settings).leak();
        listener::listen_at(socket, || {
            // SAFETY: both pointers are valid for good, and the module is as long as any version's.
            let status = unsafe { (self.init)(module, settings.as_mut_ptr(), settings.len()) };
            self.check("PMIx_server_init", status)
        })
    }

    /// Stops the server, which removes the files that its clients had registered.
    pub(super) fn stop(self) {
        // SAFETY: no arguments, and `self` is consumed, so no call follows.
        unsafe { (self.finalize)() };
    }

    /// Describes a world, and lets this user's processes join it as the ranks in `local`.
    pub(super) fn register(
        &self,
        namespace: &str,
        local: &[u32],
        facts: &[Info],
    ) -> Result<(), ServerError> {
        let name = Proc::new(namespace, 0).nspace;
        let mut facts = write_infos(facts);
        // SAFETY: the call blocks, so the arguments outlive their use.
        let status = unsafe {
            let (count, start) = (local.len() as c_int, facts.as_mut_ptr());
            (self.register_nspace)(name.as_ptr(), count, start, facts.len(), BLOCK, BLOCK)
        };
        self.check("PMIx_server_register_nspace", status)?;

        let (user, group) = (
            nix::unistd::geteuid().as_raw(),
            nix::unistd::getegid().as_raw(),
        );
        local.iter().try_for_each(|&rank| {
            let client = Proc::new(namespace, rank);
            // SAFETY: as above.
            let status =
                unsafe { (self.register_client)(&client, user, group, ptr::null(), BLOCK, BLOCK) };
            self.check("PMIx_server_register_client", status)
        })
    }

    pub(super) fn deregister(&self, namespace: &str) {
        let name = Proc::new(namespace, 0).nspace;
        // SAFETY: the call blocks, so the name outlives its use.
        unsafe { (self.deregister_nspace)(name.as_ptr(), BLOCK, BLOCK) };
    }

    /// Asks for a local rank's data, which comes as [`Upcall::Fetched`] once it is committed.
    pub(super) fn fetch(&self, namespace: &str, rank: u32, ticket: u64) -> Result<(), ServerError> {
        let target = Proc::new(namespace, rank);
        // SAFETY: libpmix copies the name, and only hands the context back.
        let status = unsafe { (self.dmodex_request)(&target, upcalls::fetched, ticket as usize) };
        self.check("PMIx_server_dmodex_request", status)
    }

    /// Raises an event for the local ranks that have, or will have, a handler for it.
    pub(super) fn notify(
        &self,
        code: PmixStatus,
        (namespace, rank): &ProcName,
        range: u8,
        infos: &[Info],
    ) -> Result<(), ServerError> {
        let (source, infos) = (Proc::new(namespace, *rank), Box::new(write_infos(infos)));
        let (start, count) = (infos.as_ptr(), infos.len());
        let start = if count == 0 { ptr::null() } else { start };
        // SAFETY: libpmix copies the source, and the details live until it calls `notified`.
        let status = unsafe {
            (self.notify_event)(
                code,
                &source,
                range,
                start,
                count,
                upcalls::notified,
                Box::into_raw(infos),
            )
        };
        self.check("PMIx_Notify_event", status)
    }

    /// Names a process set, so that its members find it under `PMIX_PSET_NAMES`.
    pub(super) fn define_process_set(
        &self,
        name: &str,
        members: &[ProcName],
    ) -> Result<(), ServerError> {
        let name = [name.as_bytes(), b"\0"].concat();
        let members: Vec<_> = members
            .iter()
            .map(|(namespace, rank)| Proc::new(namespace, *rank))
            .collect();
        // SAFETY: the call blocks, so the arguments outlive their use.
        let status =
            unsafe { (self.define_process_set)(members.as_ptr(), members.len(), name.as_ptr()) };
        self.check("PMIx_server_define_process_set", status)
    }

    /// The locality of a cpuset such as `hwloc:0,1`. libpmix 4 exports nothing that frees a parsed
    /// set or a list of distances, so a few bytes leak.
    pub(super) fn locality(&self, cpuset: &str) -> Locality {
        let mut cpuset = [cpuset.as_bytes(), b"\0"].concat();
        let mut parsed = Cpuset {
            source: ptr::null_mut(),
            bitmap: ptr::null_mut(),
        };
        let network = abi::PMIX_DEVTYPE_NETWORK | abi::PMIX_DEVTYPE_OPENFABRICS;
        let network = scalar_value(abi::PMIX_DEVTYPE, &network.to_ne_bytes());
        let mut wanted = write_infos(&[(abi::PMIX_DEVICE_TYPE.into(), network)]);
        let (mut string, mut list, mut count) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: the text is ours, for libpmix writes to it. The set is used only once it is
        // filled, a null topology means the server's, and `string` is null or from `malloc`.
        unsafe {
            if (self.parse_cpuset)(cpuset.as_mut_ptr().cast(), &mut parsed) != PMIX_SUCCESS {
                return Locality::default();
            }
            (self.locality_string)(&parsed, &mut string);
            let objects = text(string);
            libc::free(string.cast());
            let wanted = wanted.as_mut_ptr();
            (self.compute_distances)(ptr::null(), &parsed, wanted, 1, &mut list, &mut count);
            Locality {
                objects,
                has_distances: count > 0,
            }
        }
    }

    fn check(&self, function: &'static str, status: PmixStatus) -> Result<(), ServerError> {
        if let PMIX_SUCCESS | PMIX_OPERATION_SUCCEEDED = status {
            return Ok(());
        }
        // SAFETY: the result is a static string, for any status.
        let status = unsafe { text((self.error_string)(status)) }.unwrap_or_default();
        Err(ServerError::Call { function, status })
    }
}
