//! The MPIR process acquisition interface, by which a parallel debugger finds a job's ranks.
//!
//! A tool reads and writes this process's [`symbols`]. To launch a job, it sets
//! `MPIR_being_debugged`, and the ranks then start stopped. Once the table is complete,
//! `MPIR_Breakpoint` is called, and the ranks are continued when it returns. A tool may also attach
//! at any later time, so the table is filled for every job. It has the ranks of world 0 only.

mod symbols;

use std::ffi::{CString, c_char};
use std::path::Path;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use rankrun::os::c_string;
use rankrun::{Event, Failure, Job, RunningJob};

use self::symbols::*;

/// Owns what the symbols point to.
#[derive(Default)]
pub(crate) struct Mpir {
    starts_stopped: bool,
    table: Vec<ProcDesc>,
    /// How many entries of the table are still to be filled.
    missing: usize,
    /// The host and executable of the last rank, which the next one usually shares, and its entry.
    last: Option<(Arc<str>, Arc<Path>, ProcDesc)>,
    strings: Vec<CString>,
}

impl Mpir {
    /// Adapts `job` if a tool is launching it.
    pub(crate) fn new(job: &mut Job) -> Self {
        let mut mpir = Self::default();
        mpir.starts_stopped = MPIR_being_debugged.load(SeqCst) != 0;
        if mpir.starts_stopped {
            // A rank at a breakpoint is not a stalled start-up.
            job.start_stopped(true).stall_timeout(None);
        }
        mpir
    }

    pub(crate) fn observe(&mut self, event: &Event, job: &RunningJob) {
        match event {
            Event::Placed(placement) => {
                self.withdraw_table();
                self.missing = placement.size() as usize;
                self.table = vec![ProcDesc::EMPTY; self.missing];
            }
            Event::Started {
                world: 0,
                rank,
                host,
                pid,
                executable,
            } => {
                let names = self.names(host, executable);
                if let Some(entry) = self.table.get_mut(*rank as usize) {
                    let pid = *pid as i32;
                    *entry = ProcDesc { pid, ..names };
                    self.missing = self.missing.saturating_sub(1);
                    if self.missing == 0 {
                        self.publish_table(job);
                    }
                }
            }
            Event::Failed(failure @ Failure::Aborted { .. }) => {
                let reason = self.keep(c_string(failure.to_string()));
                MPIR_debug_abort_string.store(reason.cast_mut(), SeqCst);
                MPIR_debug_state.store(DEBUG_ABORTING, SeqCst);
                MPIR_Breakpoint();
            }
            _ => {}
        }
    }

    /// An entry with these names, and no pid yet.
    fn names(&mut self, host: &Arc<str>, executable: &Arc<Path>) -> ProcDesc {
        if let Some((last_host, last_executable, entry)) = &self.last
            && Arc::ptr_eq(last_host, host)
            && Arc::ptr_eq(last_executable, executable)
        {
            return *entry;
        }
        let entry = ProcDesc {
            host_name: self.keep(c_string(&**host)),
            executable_name: self.keep(c_string(&**executable)),
            pid: 0,
        };
        self.last = Some((host.clone(), executable.clone(), entry));
        entry
    }

    fn keep(&mut self, text: CString) -> *const c_char {
        self.strings.push(text);
        self.strings[self.strings.len() - 1].as_ptr()
    }

    fn publish_table(&mut self, job: &RunningJob) {
        MPIR_proctable.store(self.table.as_mut_ptr(), SeqCst);
        MPIR_proctable_size.store(self.table.len() as i32, SeqCst);
        MPIR_debug_state.store(DEBUG_SPAWNED, SeqCst);
        MPIR_Breakpoint();
        if self.starts_stopped {
            job.controller().resume();
        }
    }

    /// A tool may attach at any instruction, so the size is cleared before what it describes.
    fn withdraw_table(&mut self) {
        MPIR_debug_state.store(0, SeqCst);
        MPIR_proctable_size.store(0, SeqCst);
        MPIR_proctable.store(ptr::null_mut(), SeqCst);
        MPIR_debug_abort_string.store(ptr::null_mut(), SeqCst);
        self.last = None;
        self.strings.clear();
    }
}

impl Drop for Mpir {
    fn drop(&mut self) {
        self.withdraw_table();
    }
}
