//! This crate's only `unsafe`: the affinity mask, a memfd, and the functions that `build.rs` points
//! the static hwloc at.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char, c_void},
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::{FromRawFd, RawFd},
    ptr,
};

use crate::model::CpuSet;

/// The calling thread's affinity. The kernel keeps it inside the cpuset and the online CPUs.
pub(super) fn affinity() -> io::Result<CpuSet> {
    let mut words = vec![0u64; CpuSet::MAX_WORDS];
    let bytes = size_of_val(words.as_slice());
    // SAFETY: the kernel writes at most `bytes` bytes, which is the length of `words`.
    if unsafe { libc::sched_getaffinity(0, bytes, words.as_mut_ptr().cast()) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(words.into())
}

/// A new file in memory. This makes the system call itself, since glibc 2.17 has no wrapper for it.
pub fn memfd(name: &str) -> io::Result<File> {
    let name = CString::new(name)?;
    // SAFETY: `name` is a C string.
    match unsafe { libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd => Ok(unsafe { File::from_raw_fd(fd as RawFd) }),
    }
}

/// hwloc's view of the environment. Its plugins take longer to load than a whole launch, and they
/// would bring a second, shared hwloc into the process, so their search path is empty.
///
/// # Safety
/// `name` is a C string.
#[unsafe(no_mangle)]
unsafe extern "C" fn rankrun_hwloc_getenv(name: *const c_char) -> *const c_char {
    // SAFETY: the caller passes a C string.
    if unsafe { CStr::from_ptr(name) } == c"HWLOC_PLUGINS_PATH" {
        return c"".as_ptr();
    }
    // SAFETY: this is the call that hwloc itself would have made.
    unsafe { libc::getenv(name) }
}

/// hwloc asks udev only for the names of disks, and does without when it gets no context.
#[unsafe(no_mangle)]
extern "C" fn rankrun_hwloc_udev_new() -> *mut c_void {
    ptr::null_mut()
}

/// hwloc's one call into libm, which would otherwise be loaded by every launch.
#[unsafe(no_mangle)]
extern "C" fn rankrun_hwloc_modff(value: f32, whole: &mut MaybeUninit<f32>) -> f32 {
    value - *whole.write(value.trunc())
}
