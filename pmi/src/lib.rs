//! PMI-1 and PMI-2 for MPI launchers: a server that owns no socket, and a small client.
