//! Lets the static hwloc link into a shared library.
//!
//! Distributions compile `libhwloc.a` for executables. Its code expects three of the C library's
//! variables at a fixed distance, which a shared library cannot arrange. So this module defines
//! private variables of those names, and gives them the C library's values.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering};

std::arch::global_asm!(
    ".pushsection .bss.libc_variables, \"aw\", %nobits",
    ".balign 8",
    ".irp name, stdout, stderr, program_invocation_name",
    ".globl \\name",
    ".hidden \\name",
    "\\name: .zero 8",
    ".endr",
    ".popsection",
);

// SAFETY: each variable above has room for a pointer, is aligned for one, and starts as null.
unsafe extern "C" {
    safe static stdout: AtomicPtr<c_void>;
    safe static stderr: AtomicPtr<c_void>;
    safe static program_invocation_name: AtomicPtr<c_void>;
}

/// Call it before hwloc can run.
pub(crate) fn initialize() {
    for (name, own) in [
        (c"stdout", &stdout),
        (c"stderr", &stderr),
        (c"program_invocation_name", &program_invocation_name),
    ] {
        // SAFETY: the name is a C string. `dlsym` does not see hidden symbols, so it finds the C
        // library's variable, which holds a pointer.
        let value = unsafe {
            let variable = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
            variable.cast::<*mut c_void>().as_ref()
        };
        own.store(value.copied().unwrap_or_default(), Ordering::Relaxed);
    }
}
