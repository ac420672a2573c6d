//! Example programs for rankrun.
