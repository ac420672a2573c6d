//! An MPI process manager: a replacement for mpirun, and a library for other launchers.

pub mod hosts;
pub mod placement;
