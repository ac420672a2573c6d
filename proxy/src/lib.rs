//! The tree of per-host proxies that starts and serves the ranks of rankrun jobs.
