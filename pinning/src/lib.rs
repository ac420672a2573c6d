//! Plans the CPUs, memory and GPUs of MPI ranks inside what a job was given.
