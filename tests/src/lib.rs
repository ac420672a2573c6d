//! Test hosts and black-box tests for rankrun.
