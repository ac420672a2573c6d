//! Times rankrun beside its peers and the floor.
