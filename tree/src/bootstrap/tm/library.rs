//! The site's TM library, loaded at run time. All of TM's `unsafe` is here.
//!
//! The library keeps global state without locks, and writes task ids and statuses long after the
//! call that asked for them. So a [`TmSession`] cannot leave its thread, and owns that memory.
//! Only blocking polls are made: on Torque any other kind loses the connection.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::path::Path;
use std::rc::Rc;
use std::{fmt, ptr};

/// The number by which a MoM knows a process that it started.
pub(super) type Task = c_uint;
type Event = c_int;
type Strings = *const *const c_char;

const NO_EVENT: Event = 0;

#[repr(C)]
struct Roots {
    me: Task,
    parent: Task,
    nodes: c_int,
    tasks: c_int,
    pool: c_int,
    task_list: *mut Task,
}

/// One of TM's error numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Code(c_int);

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = match self.0 {
            17000 => "the MoM did not answer, or could not do it",
            17001 => "the MoM answered a request that was not made",
            17002 => "the MoM closed the connection",
            17005 => "a PBS variable of the job is missing",
            17006 => "the MoM does not know this task or host",
            _ => "the MoM refused",
        };
        write!(f, "{words} (TM error {})", self.0)
    }
}

fn check(code: c_int) -> Result<(), Code> {
    if code == 0 { Ok(()) } else { Err(Code(code)) }
}

/// The functions of `tm.h`, which OpenPBS, PBS Professional and Torque declare alike.
pub(super) struct Library {
    init: unsafe extern "C" fn(*mut c_void, *mut Roots) -> c_int,
    spawn: unsafe extern "C" fn(c_int, Strings, Strings, c_int, *mut Task, *mut Event) -> c_int,
    obit: unsafe extern "C" fn(Task, *mut c_int, *mut Event) -> c_int,
    poll: unsafe extern "C" fn(Event, *mut Event, c_int, *mut c_int) -> c_int,
    finalize: unsafe extern "C" fn() -> c_int,
    _loaded: libloading::Library,
}

impl Library {
    pub(super) fn load(path: &Path) -> Result<Self, libloading::Error> {
        // SAFETY: the site or the user names this file as a TM library, so it is fit to load and
        // its functions have these signatures. They do not outlive `_loaded`.
        unsafe {
            let loaded = libloading::Library::new(path)?;
            Ok(Self {
                init: *loaded.get(b"tm_init")?,
                spawn: *loaded.get(b"tm_spawn")?,
                obit: *loaded.get(b"tm_obit")?,
                poll: *loaded.get(b"tm_poll")?,
                finalize: *loaded.get(b"tm_finalize")?,
                _loaded: loaded,
            })
        }
    }

    /// Opens a session as the task that `PBS_TASKNUM` names.
    pub(super) fn open<T>(&mut self) -> Result<TmSession<'_, T>, Code> {
        let task_list = ptr::null_mut();
        let mut roots = Roots {
            me: 0,
            parent: 0,
            nodes: 0,
            tasks: 0,
            pool: 0,
            task_list,
        };
        // SAFETY: `roots` has the layout of `struct tm_roots`, and is written before this returns.
        check(unsafe { (self.init)(ptr::null_mut(), &mut roots) })?;
        Ok(TmSession {
            library: self,
            nodes: roots.nodes as usize,
            pending: HashMap::new(),
        })
    }

    /// Makes later sessions identify as `task`. Only for Torque, whose task numbers are decimal.
    pub(super) fn set_own_task(&mut self, task: Task) {
        // SAFETY: TM is driven in a process of its own, where no other thread uses the environment.
        unsafe { std::env::set_var("PBS_TASKNUM", task.to_string()) }
    }
}

/// A connection to the local MoM. Each request carries a `T`, which comes back with its answer.
pub(super) struct TmSession<'a, T> {
    library: &'a Library,
    nodes: usize,
    /// Each unanswered request, with the cell to which the library will write its answer.
    pending: HashMap<Event, (T, Rc<Cell<c_uint>>)>,
}

impl<T> TmSession<'_, T> {
    /// How many lines the job's own nodefile has.
    pub(super) fn nodes(&self) -> usize {
        self.nodes
    }

    /// Asks for a process on `node`. The answer is its [`Task`].
    pub(super) fn spawn(
        &mut self,
        node: usize,
        args: &[CString],
        env: &[CString],
        tag: T,
    ) -> Result<(), Code> {
        let [argv, envp] = [args, env].map(|strings| {
            Vec::from_iter(
                strings
                    .iter()
                    .map(|string| string.as_ptr())
                    .chain([ptr::null()]),
            )
        });
        let (spawn, argc, node) = (self.library.spawn, args.len() as c_int, node as c_int);
        // SAFETY: both lists end with null, and are sent before this returns.
        self.ask(tag, |task, event| unsafe {
            spawn(argc, argv.as_ptr(), envp.as_ptr(), node, task, event)
        })
    }

    /// Asks for the obit of `task`. The answer is its exit code, or 256 plus a signal.
    pub(super) fn obit(&mut self, task: Task, tag: T) -> Result<(), Code> {
        let obit = self.library.obit;
        // SAFETY: an `int` has the layout of the cell.
        self.ask(tag, |status, event| unsafe {
            obit(task, status.cast(), event)
        })
    }

    /// Calls `request` with a place for the answer that stays valid until the answer has come.
    fn ask(
        &mut self,
        tag: T,
        request: impl FnOnce(*mut c_uint, *mut Event) -> c_int,
    ) -> Result<(), Code> {
        let (answer, mut event) = (Rc::new(Cell::new(0)), NO_EVENT);
        check(request(answer.as_ptr(), &mut event))?;
        self.pending.insert(event, (tag, answer));
        Ok(())
    }

    /// Waits for the next answer, if any request is open. The outer error ends the session.
    pub(super) fn next(&mut self) -> Result<Option<TmAnswer<T>>, Code> {
        while !self.pending.is_empty() {
            let (mut event, mut error) = (NO_EVENT, 0);
            // SAFETY: every place that the library may write to is held in `pending`.
            check(unsafe { (self.library.poll)(NO_EVENT, &mut event, 1, &mut error) })?;
            // A signal ends the wait with no event.
            if let Some((tag, answer)) = self.pending.remove(&event) {
                return Ok(Some((tag, check(error).map(|()| answer.get()))));
            }
        }
        Ok(None)
    }
}

/// A request's tag, and its result.
pub(super) type TmAnswer<T> = (T, Result<c_uint, Code>);

impl<T> Drop for TmSession<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this makes the library forget the open requests, before their cells are freed.
        unsafe { (self.library.finalize)() };
    }
}
