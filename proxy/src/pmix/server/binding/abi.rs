//! The constants and structures of `pmix_common.h` that we use, under their C names.
//!
//! They are the same in libpmix 4, 5 and 6. The test at the end has a C compiler confirm that.

use std::ffi::{c_char, c_int, c_void};

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {
        $(pub(in crate::pmix) const $name: $type = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, &dyn std::fmt::Debug)] = &[$((stringify!($name), &$name)),*];
    };
}

constants! {
    PMIX_SUCCESS: PmixStatus = 0;
    PMIX_ERROR: PmixStatus = -1;
    PMIX_ERR_TIMEOUT: PmixStatus = -24;
    PMIX_ERR_BAD_PARAM: PmixStatus = -27;
    PMIX_ERR_NOT_FOUND: PmixStatus = -46;
    PMIX_ERR_NOT_SUPPORTED: PmixStatus = -47;
    PMIX_ERR_PARTIAL_SUCCESS: PmixStatus = -52;
    PMIX_ERR_DUPLICATE_KEY: PmixStatus = -53;
    PMIX_OPERATION_SUCCEEDED: PmixStatus = -157;
    PMIX_ERR_PROC_TERM_WO_SYNC: PmixStatus = -200;
    PMIX_ERR_PROC_ABORTED_BY_SIG: PmixStatus = -402;

    PMIX_RANK_WILDCARD: u32 = u32::MAX - 1;
    PMIX_PERSIST_FIRST_READ: u8 = 1;
    PMIX_RANGE_RM: u8 = 1;
    PMIX_RANGE_LOCAL: u8 = 2;
    PMIX_RANGE_NAMESPACE: u8 = 3;
    PMIX_GROUP_CONSTRUCT: c_int = 0;
    PMIX_DEVTYPE_NETWORK: u64 = 4;
    PMIX_DEVTYPE_OPENFABRICS: u64 = 8;

    PMIX_UNDEF: u16 = 0;
    PMIX_BOOL: u16 = 1;
    PMIX_BYTE: u16 = 2;
    PMIX_STRING: u16 = 3;
    PMIX_SIZE: u16 = 4;
    PMIX_PID: u16 = 5;
    PMIX_INT: u16 = 6;
    PMIX_INT8: u16 = 7;
    PMIX_INT16: u16 = 8;
    PMIX_INT32: u16 = 9;
    PMIX_INT64: u16 = 10;
    PMIX_UINT: u16 = 11;
    PMIX_UINT8: u16 = 12;
    PMIX_UINT16: u16 = 13;
    PMIX_UINT32: u16 = 14;
    PMIX_UINT64: u16 = 15;
    PMIX_FLOAT: u16 = 16;
    PMIX_DOUBLE: u16 = 17;
    PMIX_STATUS: u16 = 20;
    PMIX_PROC: u16 = 22;
    PMIX_INFO: u16 = 24;
    PMIX_BYTE_OBJECT: u16 = 27;
    PMIX_PERSIST: u16 = 30;
    PMIX_DATA_RANGE: u16 = 33;
    PMIX_DATA_ARRAY: u16 = 39;
    PMIX_PROC_RANK: u16 = 40;
    PMIX_DEVICE_DIST: u16 = 54;
    PMIX_DEVTYPE: u16 = 57;

    PMIX_SERVER_NSPACE: &str = "pmix.srv.nspace";
    PMIX_SERVER_RANK: &str = "pmix.srv.rank";
    PMIX_SERVER_SHARE_TOPOLOGY: &str = "pmix.srvr.share";
    PMIX_SERVER_TMPDIR: &str = "pmix.srvr.tmpdir";
    PMIX_SYSTEM_TMPDIR: &str = "pmix.sys.tmpdir";

    PMIX_APPLDR: &str = "pmix.aldr";
    PMIX_APPNUM: &str = "pmix.appnum";
    PMIX_APP_ARGV: &str = "pmix.app.argv";
    PMIX_APP_INFO_ARRAY: &str = "pmix.app.arr";
    PMIX_APP_RANK: &str = "pmix.apprank";
    PMIX_APP_SIZE: &str = "pmix.app.size";
    PMIX_CPUSET: &str = "pmix.cpuset";
    PMIX_CREDENTIAL: &str = "pmix.cred";
    PMIX_DEVICE_DISTANCES: &str = "pmix.dev.dist";
    PMIX_DEVICE_TYPE: &str = "pmix.dev.type";
    PMIX_HOSTNAME: &str = "pmix.hname";
    PMIX_JOBID: &str = "pmix.jobid";
    PMIX_JOB_NUM_APPS: &str = "pmix.job.napps";
    PMIX_JOB_SIZE: &str = "pmix.job.size";
    PMIX_LOCALITY_STRING: &str = "pmix.locstr";
    PMIX_LOCAL_PROCS: &str = "pmix.lprocs";
    PMIX_LOCAL_RANK: &str = "pmix.lrank";
    PMIX_MAX_PROCS: &str = "pmix.max.size";
    PMIX_NODEID: &str = "pmix.nodeid";
    PMIX_NODE_MAP: &str = "pmix.nmap";
    PMIX_NODE_OVERSUBSCRIBED: &str = "pmix.ndosub";
    PMIX_NODE_RANK: &str = "pmix.nrank";
    PMIX_NODE_SIZE: &str = "pmix.node.size";
    PMIX_NSDIR: &str = "pmix.nsdir";
    PMIX_NSPACE: &str = "pmix.nspace";
    PMIX_PACKAGE_RANK: &str = "pmix.pkgrank";
    PMIX_PARENT_ID: &str = "pmix.parent";
    PMIX_PROCDIR: &str = "pmix.pdir";
    PMIX_PROC_DATA: &str = "pmix.pdata";
    PMIX_PROC_MAP: &str = "pmix.pmap";
    PMIX_RANK: &str = "pmix.rank";
    PMIX_REINCARNATION: &str = "pmix.reinc";
    PMIX_RM_NAME: &str = "pmix.rm.name";
    PMIX_RM_VERSION: &str = "pmix.rm.version";
    PMIX_SPAWNED: &str = "pmix.spawned";
    PMIX_TDIR_RMCLEAN: &str = "pmix.tdir.rmclean";
    PMIX_TMPDIR: &str = "pmix.tmpdir";
    PMIX_UNIV_SIZE: &str = "pmix.univ.size";

    PMIX_GROUP_CONTEXT_ID: &str = "pmix.grp.ctxid";
    PMIX_GROUP_ENDPT_DATA: &str = "pmix.grp.endpt";
    PMIX_GROUP_INFO: &str = "pmix.grp.info";
    PMIX_GROUP_LOCAL_ONLY: &str = "pmix.grp.lcl";
    PMIX_GROUP_MEMBERSHIP: &str = "pmix.grp.mbrs";
    PMIX_LOG_STDERR: &str = "pmix.log.stderr";
    PMIX_LOG_STDOUT: &str = "pmix.log.stdout";
    PMIX_EVENT_AFFECTED_PROC: &str = "pmix.evproc";
    PMIX_TIMEOUT: &str = "pmix.timeout";
    PMIX_PERSISTENCE: &str = "pmix.persist";
    PMIX_WAIT: &str = "pmix.wait";

    PMIX_CMD_LINE: &str = "pmix.cmd.line";
    PMIX_PSET_NAME: &str = "pmix.pset.nm";
    PMIX_QUERY_NAMESPACES: &str = "pmix.qry.ns";
    PMIX_QUERY_NAMESPACE_INFO: &str = "pmix.qry.nsinfo";
    PMIX_QUERY_NUM_PSETS: &str = "pmix.qry.psetnum";
    PMIX_QUERY_PSET_MEMBERSHIP: &str = "pmix.qry.pmems";
    PMIX_QUERY_PSET_NAMES: &str = "pmix.qry.psets";
    PMIX_QUERY_SPAWN_SUPPORT: &str = "pmix.qry.spawn";

    PMIX_ADD_HOST: &str = "pmix.addhost";
    PMIX_ADD_HOSTFILE: &str = "pmix.addhostfile";
    PMIX_HOST: &str = "pmix.host";
    PMIX_HOSTFILE: &str = "pmix.hostfile";
    PMIX_MAPBY: &str = "pmix.mapby";
    PMIX_PPR: &str = "pmix.ppr";
    PMIX_WDIR: &str = "pmix.wdir";
}

/// New in libpmix 5, so the test cannot check it against Debian's headers.
pub(in crate::pmix) const PMIX_QUERY_RESOLVE_NODE: &str = "pmix.qry.node";

pub(in crate::pmix) type PmixStatus = c_int;

#[repr(C)]
pub(super) struct Proc {
    pub(super) nspace: [u8; 256],
    pub(super) rank: u32,
}

#[repr(C)]
pub(super) struct Value {
    pub(super) kind: u16,
    pub(super) data: Data,
}

/// The members of `pmix_value_t`'s union that we use.
#[repr(C)]
pub(super) union Data {
    pub(super) scalar: [u8; 8],
    pub(super) pointer: *mut c_void,
    pub(super) bytes: Object,
    pub(super) whole: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Object {
    pub(super) bytes: *mut u8,
    pub(super) size: usize,
}

#[repr(C)]
pub(super) struct Array {
    pub(super) kind: u16,
    pub(super) size: usize,
    pub(super) array: *mut c_void,
}

#[repr(C)]
pub(super) struct Info {
    pub(super) key: [u8; 512],
    pub(super) flags: u32,
    pub(super) value: Value,
}

#[repr(C)]
pub(super) struct Pdata {
    pub(super) proc: Proc,
    pub(super) key: [u8; 512],
    pub(super) value: Value,
}

#[repr(C)]
pub(super) struct App {
    pub(super) cmd: *const c_char,
    pub(super) argv: *const *const c_char,
    pub(super) env: *const *const c_char,
    pub(super) cwd: *const c_char,
    pub(super) maxprocs: c_int,
    pub(super) info: *const Info,
    pub(super) ninfo: usize,
}

#[repr(C)]
pub(super) struct Query {
    pub(super) keys: *const *const c_char,
    pub(super) qualifiers: *const Info,
    pub(super) nqual: usize,
}

#[repr(C)]
pub(super) struct Cpuset {
    pub(super) source: *mut c_char,
    pub(super) bitmap: *mut c_void,
}

/// `pmix_server_module_t` is an array of function pointers that grows with each version.
pub(super) type Module = [usize; 64];

/// The places in a [`Module`] that we fill.
#[derive(Clone, Copy)]
pub(super) enum Slot {
    ClientConnected = 0,
    ClientFinalized = 1,
    Abort = 2,
    FenceNb = 3,
    DirectModex = 4,
    Publish = 5,
    Lookup = 6,
    Unpublish = 7,
    Spawn = 8,
    Connect = 9,
    Disconnect = 10,
    NotifyEvent = 14,
    Query = 15,
    Log = 17,
    JobControl = 19,
    Group = 25,
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::path::PathBuf;
    use std::process::Command;

    use super::*;

    /// C conditions that hold if the header agrees with this file.
    fn conditions() -> Vec<String> {
        let mut all = Vec::new();
        for (name, value) in CONSTANTS {
            all.push(match format!("{value:?}") {
                text if text.starts_with('"') => format!("!__builtin_strcmp({name}, {text})"),
                number => format!("{name} == {number}"),
            });
        }
        macro_rules! layout {
            ($ours:ty = $theirs:literal: $($field:ident $($name:literal)?),*) => {
                all.push(format!("sizeof({}) == {}", $theirs, size_of::<$ours>()));
                $(
                    let name = [$($name,)? stringify!($field)][0];
                    let offset = offset_of!($ours, $field);
                    all.push(format!("offsetof({}, {name}) == {offset}", $theirs));
                )*
            };
        }
        layout!(Proc = "pmix_proc_t": nspace, rank);
        layout!(Value = "pmix_value_t": kind "type", data);
        layout!(Object = "pmix_byte_object_t": bytes, size);
        layout!(Array = "pmix_data_array_t": kind "type", size, array);
        layout!(Info = "pmix_info_t": key, flags, value);
        layout!(Pdata = "pmix_pdata_t": proc, key, value);
        layout!(App = "pmix_app_t": cmd, argv, env, cwd, maxprocs, info, ninfo);
        layout!(Query = "pmix_query_t": keys, qualifiers, nqual);
        layout!(Cpuset = "pmix_cpuset_t": source, bitmap);

        all.push(format!(
            "sizeof(pmix_server_module_t) <= {}",
            size_of::<Module>()
        ));
        for (name, slot) in [
            ("client_connected", Slot::ClientConnected),
            ("client_finalized", Slot::ClientFinalized),
            ("abort", Slot::Abort),
            ("fence_nb", Slot::FenceNb),
            ("direct_modex", Slot::DirectModex),
            ("publish", Slot::Publish),
            ("lookup", Slot::Lookup),
            ("unpublish", Slot::Unpublish),
            ("spawn", Slot::Spawn),
            ("connect", Slot::Connect),
            ("disconnect", Slot::Disconnect),
            ("notify_event", Slot::NotifyEvent),
            ("query", Slot::Query),
            ("log", Slot::Log),
            ("job_control", Slot::JobControl),
            ("group", Slot::Group),
        ] {
            let offset = slot as usize * size_of::<usize>();
            all.push(format!(
                "offsetof(pmix_server_module_t, {name}) == {offset}"
            ));
        }
        all
    }

    /// Checks Debian's headers, and those in any folders that `RANKRUN_TESTS_PMIX_HEADERS` lists.
    #[test]
    fn libpmixs_headers_agree() {
        let debians = format!(
            "/usr/lib/{}-linux-gnu/pmix2/include",
            std::env::consts::ARCH
        );
        let mut folders = vec![PathBuf::from(debians)];
        if !folders[0].exists() && std::env::var_os("CI").is_none() {
            folders.clear();
            let _ = writeln!(
                std::io::stderr(),
                "SKIPPED: checking libpmix's headers needs libpmix-dev"
            );
        }
        folders.extend(
            std::env::var_os("RANKRUN_TESTS_PMIX_HEADERS")
                .iter()
                .flat_map(std::env::split_paths),
        );

        let mut source = String::from("#include <stddef.h>\n#include <pmix_server.h>\n");
        for condition in conditions() {
            source += &format!("_Static_assert({condition}, {condition:?});\n");
        }
        let scratch = tempfile::tempdir().unwrap();
        let file = scratch.path().join("abi.c");
        std::fs::write(&file, source).unwrap();

        for folder in folders {
            assert!(folder.join("pmix_server.h").is_file(), "{folder:?}");
            let mut compiler = Command::new("gcc");
            compiler
                .arg("-fsyntax-only")
                .arg("-I")
                .arg(&folder)
                .arg(&file);
            let output = compiler.output().unwrap();
            let errors = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success(), "{folder:?}: {errors}");
        }
    }
}
