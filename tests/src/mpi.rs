//! The MPI libraries that `scripts/setup` installs, and compiling programs against them.
//!
//! A compiled program is cached by its source and compiler command. It finds its library by itself.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::workspace::output;
use crate::{cache, repository, require};

/// A library that ranks can be linked to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mpi {
    /// Debian's MPICH, the one with Fortran.
    Mpich4,
    /// conda-forge's MPICH.
    Mpich5,
    /// conda-forge's MVAPICH.
    Mvapich,
    /// Intel MPI, from PyPI.
    Intel,
    /// Debian's Open MPI.
    OpenMpi4,
    /// conda-forge's Open MPI.
    OpenMpi5,
    /// Slurm's `libpmi2`, which is a PMI client without MPI.
    SlurmPmi2,
}

impl Mpi {
    /// A name for files and tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mpich4 => "mpich4",
            Self::Mpich5 => "mpich5",
            Self::Mvapich => "mvapich",
            Self::Intel => "intel",
            Self::OpenMpi4 => "openmpi4",
            Self::OpenMpi5 => "openmpi5",
            Self::SlurmPmi2 => "pmi2",
        }
    }

    /// The folder with its `bin`, `include` and `lib`.
    pub fn prefix(self) -> PathBuf {
        match self {
            Self::Mpich4 | Self::OpenMpi4 | Self::SlurmPmi2 => "/usr".into(),
            _ => cache().join(self.name()),
        }
    }

    /// The launcher that comes with it.
    pub fn launcher(self) -> PathBuf {
        self.prefix().join(match self {
            Self::OpenMpi4 => "bin/mpirun.openmpi",
            Self::OpenMpi5 => "bin/mpirun",
            Self::SlurmPmi2 => "bin/srun",
            _ => "bin/mpiexec.hydra",
        })
    }

    /// Whether programs can be compiled against it.
    pub fn is_installed(self) -> bool {
        let sign = match self {
            Self::Mpich4 => "bin/mpicc.mpich",
            Self::OpenMpi4 => "bin/mpicc.openmpi",
            Self::SlurmPmi2 => "include/slurm/pmi2.h",
            _ => ".installed",
        };
        self.prefix().join(sign).exists()
    }

    /// The variables that its own set-up script exports.
    pub fn environment(self) -> Vec<(&'static str, PathBuf)> {
        match self {
            Self::Intel => vec![
                ("I_MPI_ROOT", self.prefix()),
                ("LD_LIBRARY_PATH", self.prefix().join("lib")),
                ("FI_PROVIDER_PATH", self.prefix().join("lib")),
            ],
            _ => Vec::new(),
        }
    }

    /// Compiles the program `name`, with the files of `tests/programs` in `extra_sources`.
    pub(crate) fn compile(self, name: &str, extra_sources: &[&str]) -> Option<PathBuf> {
        require(self.is_installed(), self.name())?;
        let places = ["tests/programs", "examples"].map(|f| repository().join(f).join(name));
        let source = places.iter().find(|place| place.exists());
        let source = source.unwrap_or_else(|| panic!("there is no program {name}"));

        let mut hasher = DefaultHasher::new();
        let mut compiler = self.compiler(source);
        let programs = repository().join("tests/programs");
        compiler.args(extra_sources.iter().map(|extra| programs.join(extra)));
        for arg in compiler.get_args() {
            // A source counts by its text, so that all checkouts share the result.
            fs::read(arg).map_err(|_| arg).hash(&mut hasher);
        }

        // A folder for each user, because the tests may run both with sudo and without.
        let user = nix::unistd::geteuid();
        let folder = cache().join(format!("programs-{user}/{:016x}", hasher.finish()));
        let program = folder.join(format!("{}-{}", source.file_stem()?.display(), self.name()));
        if !program.exists() {
            fs::create_dir_all(&folder).expect("a writable cache");
            let drafts = tempfile::tempdir_in(&folder).expect("a writable cache");
            output(compiler.current_dir(&drafts).args(["-O1", "-o", "draft"]));
            fs::rename(drafts.path().join("draft"), &program).expect("a writable cache");
        }
        Some(program)
    }

    fn compiler(self, source: &Path) -> Command {
        let is_c = source.extension().is_some_and(|extension| extension == "c");
        let mut command = Command::new(match self {
            Self::Mpich4 if is_c => "mpicc.mpich",
            Self::Mpich4 => "mpifort.mpich",
            Self::OpenMpi4 if is_c => "mpicc.openmpi",
            Self::OpenMpi4 => "mpifort.openmpi",
            // The others' wrappers call compilers that are not installed.
            _ => "gcc",
        });
        command.arg(source);
        if is_c {
            command.args(["-Wall", "-Werror"]);
        }
        if source
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"pmix_"))
        {
            // Debian's headers serve for Open MPI 5's libpmix too, which comes without any.
            let debians = format!(
                "/usr/lib/{}-linux-gnu/pmix2/include",
                std::env::consts::ARCH
            );
            command.args(["-isystem", &debians, "-lpmix"]);
        }
        match self {
            Self::Mpich4 | Self::OpenMpi4 => {}
            Self::SlurmPmi2 => _ = command.arg("-lpmi2"),
            _ => {
                let prefix = self.prefix();
                let prefix = prefix.display();
                command.args([format!("-I{prefix}/include"), format!("-L{prefix}/lib")]);
                command.arg(format!("-Wl,-rpath,{prefix}/lib")).arg("-lmpi");
            }
        }
        command
    }
}
