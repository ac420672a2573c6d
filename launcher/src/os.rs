//! Operating-system helpers for a program that wraps the library, as the `rankrun` command does.
//!
//! With them, such a program keeps time, reads signals, formats errors, restricts its sockets and
//! supervises a pool's script the way the command does. A program that only runs jobs needs none.

pub use rankrun_pinning::memfd;
pub use rankrun_process::clock::Clock;
pub use rankrun_process::debugger::takes_signal;
pub use rankrun_process::describe;
pub use rankrun_process::fork::skip_thread_check;
pub use rankrun_process::keeper::{KeptScript, Leftovers, ScriptError, ScriptNotice, ScriptSpec};
pub use rankrun_process::lookup::DEFAULT_PATH;
pub use rankrun_process::orphans::GracefulStop;
pub use rankrun_process::per_process::reset_after_fork;
pub use rankrun_process::private_socket::{Listener, connect};
pub use rankrun_process::signals::{SignalStream, is_pending};
pub use rankrun_process::spawn::c_string;
pub use rankrun_process::threads::{deep_thread, thread};
pub use rankrun_proxy::PMIX_SERVER;
pub use rankrun_virtual_hosts::{Launchers, cover_files};

pub use crate::job::ancestors::variable_of_an_ancestor;
