//! Prepares the process for the command, in place of the Rust runtime's start-up.
//!
//! That start-up reads `/proc/self/maps` and gives every thread a second stack, only to report a
//! stack overflow. With loading `libgcc_s`, it is a twentieth of a one-rank launch.
#![allow(unsafe_code)]

// The unwinder, so that the binary needs no library but libc.
#[cfg(target_env = "gnu")]
#[link(name = "gcc_eh", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {}

/// Must be the first call in `main`.
pub(crate) fn prepare() {
    // SAFETY: the command forks its proxy and its keepers before it starts a thread. Threads of a
    // preloaded profiler must not keep it from running.
    unsafe { rankrun::os::skip_thread_check() };
    // SAFETY: plain C calls with valid arguments, while there is one thread and no descriptor has
    // an owner.
    unsafe {
        // A closed standard stream must not be taken by the next file that is opened.
        for fd in 0..3 {
            if libc::fcntl(fd, libc::F_GETFD) == -1 {
                libc::open(c"/dev/null".as_ptr(), libc::O_RDWR);
            }
        }
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        // An inherited "ignore" would make the kernel discard the exit status of ssh.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        #[cfg(target_env = "gnu")]
        {
            // Avoid page faults: the few other threads share one arena, and freed output buffers
            // are reused instead of being returned to the kernel.
            libc::mallopt(libc::M_ARENA_MAX, 1);
            libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 8 << 20);
        }
    }
    if let Some(address) = crate::launcher_names::lost_pool_address() {
        // SAFETY: the command has not started a thread yet.
        unsafe { std::env::set_var(rankrun::POOL_VARIABLE, address) };
    }
}
