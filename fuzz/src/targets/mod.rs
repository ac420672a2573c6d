//! The targets, one for each kind of outside input. None may panic, overflow or hang, and each
//! asserts the properties that its file lists.

mod binding;
mod command_line;
mod frames;
mod hosts;
mod pmi;
mod settings;
mod staging;

pub(crate) struct Target {
    pub(crate) name: &'static str,
    /// Returns whether the input was accepted, and panics if it breaks a property.
    pub(crate) run: fn(&[u8]) -> bool,
    /// Inputs that are accepted, from which the fuzzer starts.
    pub(crate) seeds: fn() -> Vec<Vec<u8>>,
    /// Inputs that once broke a property. libFuzzer does not use them.
    #[cfg_attr(feature = "libfuzzer", expect(dead_code))]
    pub(crate) findings: &'static [&'static [u8]],
}

pub(crate) static ALL: [Target; 6] = [
    pmi::TARGET,
    frames::TARGET,
    staging::TARGET,
    hosts::TARGET,
    binding::TARGET,
    command_line::TARGET,
];
