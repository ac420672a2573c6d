//! MPIR's C symbols, and the debug information that gives tools their types.
//!
//! rustc describes a static only in a build with debug information, and then as a Rust item inside
//! its module, where tools do not look. So one DWARF 4 unit is written out here, as a C compiler
//! would write it. Stripping the executable removes it, so the profiles in `Cargo.toml` do not.
#![allow(unsafe_code, non_upper_case_globals, non_snake_case)]

use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicI32, AtomicPtr};

/// The values of [`MPIR_debug_state`].
pub(super) const DEBUG_SPAWNED: c_int = 1;
pub(super) const DEBUG_ABORTING: c_int = 2;

/// `MPIR_PROCDESC`: where one rank runs.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct ProcDesc {
    pub(super) host_name: *const c_char,
    pub(super) executable_name: *const c_char,
    pub(super) pid: c_int,
}

impl ProcDesc {
    pub(super) const EMPTY: Self = Self {
        host_name: ptr::null(),
        executable_name: ptr::null(),
        pid: 0,
    };
}

/// Defines each variable, with the label of its type in the DWARF unit, and `MPIR_Breakpoint`.
macro_rules! symbols {
    ($($(#[$doc:meta])* $name:ident: $rust:ty => $c:literal;)*) => {
        $(
            $(#[$doc])*
            #[unsafe(no_mangle)]
            pub(super) static $name: $rust = <$rust>::new(0 as _);
        )*

        /// Tools set a breakpoint here. The body keeps the compiler from dropping the call, and the
        /// linker from dropping a variable that only tools use.
        #[unsafe(no_mangle)]
        #[inline(never)]
        pub(super) extern "C" fn MPIR_Breakpoint() {
            std::hint::black_box(($(&$name),*));
        }

        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        std::arch::global_asm!(
            include_str!("types.s"),
            $(concat!("mpir_variable ", stringify!($name), ", ", $c, ", {", stringify!($name), "}"),)*
            "mpir_end",
            size = const size_of::<ProcDesc>(),
            host_name = const std::mem::offset_of!(ProcDesc, host_name),
            executable_name = const std::mem::offset_of!(ProcDesc, executable_name),
            pid = const std::mem::offset_of!(ProcDesc, pid),
            $($name = sym $name,)*
        );
    };
}

symbols! {
    /// An entry for each rank, in rank order.
    MPIR_proctable: AtomicPtr<ProcDesc> => "table";
    MPIR_proctable_size: AtomicI32 => "int";
    /// Set by the tool.
    MPIR_being_debugged: AtomicI32 => "int";
    /// Why [`MPIR_Breakpoint`] is called.
    MPIR_debug_state: AtomicI32 => "int";
    MPIR_debug_abort_string: AtomicPtr<c_char> => "string";
    /// Its presence says that this process is not a rank itself.
    MPIR_i_am_starter: AtomicI32 => "int";
    /// Its presence says that the launcher releases the ranks, so a tool need not attach to all.
    MPIR_partial_attach_ok: AtomicI32 => "int";
}
