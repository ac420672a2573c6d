//! The Python package, put together from the workspace's own build.
//!
//! A wheel would compile everything a second time. This has the layout of `pip install --target`,
//! with the testbed's `rankrun` as the package's command.

use std::fs;

use crate::workspace::install;
use crate::{Run, Testbed, binaries, cache, repository, require};

impl Testbed {
    /// Installs the package, and returns the path of an interpreter that also has pytest, mpi4py,
    /// ipykernel and PSI/J. It is `None` if the test must be skipped.
    pub fn install_python_package(&self) -> Option<String> {
        let python = cache().join("pytest/bin/python");
        require(python.exists(), "pytest")?;
        let package = self.root().join("rankrun");
        fs::create_dir(&package).expect("a scratch directory");
        for file in fs::read_dir(repository().join("python/rankrun")).expect("the package") {
            let file = file.expect("the package").path();
            // An editable install leaves a native module there.
            if file.is_file() && file.extension().is_some_and(|kind| kind != "so") {
                let name = file.file_name().expect("a file's name");
                fs::copy(&file, package.join(name)).expect("a scratch directory");
            }
        }
        let module = binaries().join("librankrun_python.so");
        install(&module, &package.join("_native.abi3.so"));
        Some(python.display().to_string())
    }
}

impl Run<'_> {
    /// Lets Python import what [`Testbed::install_python_package`] installed.
    pub fn with_python_package(self) -> Self {
        let root = self.bed.root();
        self.env("PYTHONPATH", root)
    }
}
