//! Open MPI's parameter files: the installation's, the user's, and those of `--tune` and `-am`.
//!
//! A line is `name = value`, or any number of `--mca name value` and `-x NAME[=VALUE]`. The default
//! files are read only when rankrun stands in for Open MPI, and its library reads them itself too.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::files::read_text;
use super::mca::{Parameter, Source};
use super::peer::PeerLauncher;
use super::values::{Assignment, Variables};
use crate::os::describe;
use crate::pinning::Peer;

/// The parameters for which rankrun gives ranks a default. That variable would override the user's
/// file in the library, so the file's value is passed as a variable too.
const DEFAULTED: [&str; 4] = [
    "btl_vader_backing_directory",
    "ess_base_stream_buffering",
    "mpi_yield_when_idle",
    "ompi_stream_buffering",
];

/// Where the files of `--tune` are looked for, after the current directory.
const SEARCH_PATHS: [&str; 2] = [
    "OMPI_MCA_mca_base_param_file_path_force",
    "OMPI_MCA_mca_base_param_file_path",
];

/// The settings of all files, in rising order of precedence.
#[derive(Default)]
pub(super) struct ParameterFiles {
    pub(super) parameters: Vec<Parameter>,
    /// The parameters that the ranks need as variables, unless those are already set.
    pub(super) for_ranks: Vec<Assignment>,
    /// The values of `-x`.
    pub(super) exports: Vec<OsString>,
    pub(super) notices: Vec<String>,
}

/// One setting in a file.
#[derive(Debug, PartialEq)]
enum Entry {
    Parameter(String, OsString),
    Export(OsString),
}

impl ParameterFiles {
    /// `tuned` has the values of `--tune` and `-am`.
    pub(super) fn read(variables: &Variables, tuned: &[OsString]) -> Self {
        let is_open_mpi =
            |peer: &&PeerLauncher| matches!(peer.family, Some(Peer::OpenMpi4 | Peer::OpenMpi5));
        let open_mpi = variables.peer().filter(is_open_mpi);
        let mut settings = Self::default();
        match (variables.get("OMPI_MCA_mca_base_param_files"), open_mpi) {
            (Some(list), _) if list == "none" => {}
            (Some(list), _) => {
                for path in last_to_first(&list) {
                    settings.add_if_present(path, Source::UserFile);
                }
            }
            (None, Some(peer)) => settings.add_defaults(peer),
            (None, None) => {}
        }

        let named = [
            "OMPI_MCA_mca_base_param_file_prefix",
            "OMPI_MCA_mca_base_envar_file_prefix",
        ];
        let named: Vec<_> = named
            .iter()
            .filter_map(|name| variables.get(name))
            .collect();
        for name in named
            .iter()
            .chain(tuned)
            .flat_map(|list| last_to_first(list))
        {
            let search = SEARCH_PATHS.iter().filter_map(|name| variables.get(name));
            let search: Vec<_> = search.collect();
            let mut directories: Vec<_> = search.iter().flat_map(std::env::split_paths).collect();
            directories
                .extend(open_mpi.map(|peer| prefix(peer).join("share/openmpi/amca-param-sets")));
            let mut elsewhere = directories.iter().map(|directory| directory.join(name));
            let found = elsewhere.find(|path| !name.exists() && path.exists());
            if let Err(cause) =
                settings.add(found.as_deref().unwrap_or(name), Source::UserFile, true)
            {
                let name = name.display();
                settings
                    .notices
                    .push(format!("--tune {name} has no effect: {}", describe(&cause)));
            }
        }
        settings
    }

    fn add_defaults(&mut self, peer: &PeerLauncher) {
        let etc = configuration_directory(peer);
        // Open MPI 5 passes its files' settings to PRRTE, whose own files override them.
        let prrte = (peer.family == Some(Peer::OpenMpi5)).then(|| prrte_directory(peer, &etc));
        let home = std::env::home_dir();
        self.add_host_file(match &prrte {
            Some(prrte) => prrte.join("prte-default-hostfile"),
            None => etc.join("openmpi-default-hostfile"),
        });
        self.add_if_present(
            &etc.join("openmpi-mca-params.conf"),
            Source::InstallationFile,
        );
        if let Some(prrte) = &prrte {
            self.add_if_present(
                &prrte.join("prte-mca-params.conf"),
                Source::InstallationFile,
            );
        }
        if let Some(home) = home {
            self.add_if_present(&home.join(".openmpi/mca-params.conf"), Source::UserFile);
            if prrte.is_some() {
                self.add_if_present(&home.join(".prte/mca-params.conf"), Source::UserFile);
            }
        }
        self.add_if_present(
            &etc.join("openmpi-mca-params-override.conf"),
            Source::OverrideFile,
        );
    }

    /// The installation's default host file counts if a site has listed hosts in it.
    fn add_host_file(&mut self, path: PathBuf) {
        let is_host = |line: &[u8]| line.trim_ascii().first().is_some_and(|&byte| byte != b'#');
        if read_text(&path).is_ok_and(|text| text.split(|&byte| byte == b'\n').any(is_host)) {
            self.parameters.push(Parameter::new(
                "orte_default_hostfile",
                path.as_os_str(),
                Source::InstallationFile,
                "Open MPI's default host file".into(),
            ));
        }
    }

    fn add_if_present(&mut self, path: &Path, source: Source) {
        if let Err(cause) = self.add(path, source, false)
            && !matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
        {
            self.notices.push(format!(
                "{} has no effect: {}",
                path.display(),
                describe(&cause)
            ));
        }
    }

    /// `is_tuned` is for a file that the ranks' library will not read.
    fn add(&mut self, path: &Path, source: Source, is_tuned: bool) -> io::Result<()> {
        // Settings that were pasted from a web page have no-break spaces.
        let text = match String::from_utf8(read_text(path)?) {
            Ok(text) => text.replace('\u{a0}', " ").into_bytes(),
            Err(other) => other.into_bytes(),
        };
        if text.contains(&0) {
            return Err(io::Error::other(
                "it is not a text file; Intel MPI's tuning data goes in I_MPI_TUNING_BIN",
            ));
        }
        let (entries, bad_line) = parse(&text);
        let path = path.display();
        self.notices.extend(bad_line.map(|number| {
            format!("{path}, line {number} has no effect; write NAME = VALUE, --mca NAME VALUE or -x NAME[=VALUE]")
        }));
        for entry in entries {
            match entry {
                Entry::Export(word) => self.exports.push(word),
                Entry::Parameter(name, value) => {
                    let label = format!("{name} in {path}");
                    self.parameters
                        .push(Parameter::new(&name, &value, source, label));
                    if is_tuned || DEFAULTED.contains(&name.as_str()) {
                        self.for_ranks
                            .push((format!("OMPI_MCA_{name}").into(), value));
                    }
                }
            }
        }
        Ok(())
    }
}

/// The files of a comma-separated list, in which an earlier file overrides a later one.
fn last_to_first(list: &OsStr) -> impl Iterator<Item = &Path> {
    let names = list.as_bytes().rsplit(|&byte| byte == b',');
    names
        .filter(|name| !name.is_empty())
        .map(|name| Path::new(OsStr::from_bytes(name)))
}

fn directory_variable(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name).filter(|value| !value.is_empty());
    value.map(PathBuf::from)
}

/// The directory above a program's `bin`.
fn prefix_of(program: &Path) -> PathBuf {
    program.ancestors().nth(2).unwrap_or(program).into()
}

fn prefix(peer: &PeerLauncher) -> PathBuf {
    directory_variable("OPAL_PREFIX").unwrap_or_else(|| prefix_of(&peer.resolved))
}

/// Open MPI's `sysconfdir`. Only its library knows it, so this goes by convention.
fn configuration_directory(peer: &PeerLauncher) -> PathBuf {
    directory_variable("OPAL_SYSCONFDIR").unwrap_or_else(|| {
        let prefix = prefix(peer);
        match prefix.to_str() {
            Some("/usr") => "/etc/openmpi".into(),
            // Fedora and Red Hat.
            Some("/usr/lib64/openmpi") => format!("/etc/openmpi-{}", std::env::consts::ARCH).into(),
            _ => prefix.join("etc"),
        }
    })
}

/// PRRTE's `sysconfdir`. It is Open MPI's, `shared`, unless PRRTE was installed by itself.
fn prrte_directory(peer: &PeerLauncher, shared: &Path) -> PathBuf {
    let prefix = directory_variable("PRTE_PREFIX").or_else(|| {
        if peer.resolved.with_file_name("prterun").exists() {
            return None;
        }
        let path = std::env::var_os("PATH")?;
        let prterun = std::env::split_paths(&path)
            .map(|directory| directory.join("prterun"))
            .find(|program| program.exists())?;
        Some(prefix_of(&prterun.canonicalize().ok()?))
    });
    directory_variable("PRTE_SYSCONFDIR")
        .or(prefix.map(|prefix| prefix.join("etc")))
        .unwrap_or_else(|| shared.into())
}

/// The settings of a file, and the number of the first line that is not understood.
fn parse(text: &[u8]) -> (Vec<Entry>, Option<usize>) {
    let (mut entries, mut bad_line) = (Vec::new(), None);
    let mut in_comment = false;
    for (mut line, number) in text.split(|&byte| byte == b'\n').zip(1..) {
        line = line.trim_ascii();
        if in_comment || line.starts_with(b"/*") {
            let end = memchr::memmem::find(line, b"*/");
            in_comment = end.is_none();
            line = end.map_or(&[], |end| line[end + 2..].trim_ascii());
        }
        if line.is_empty() || line.starts_with(b"#") || line.starts_with(b"//") {
            continue;
        }
        let parsed = match line.starts_with(b"-") {
            true => flags(line),
            false => assignment(line).map(|entry| vec![entry]),
        };
        match parsed {
            Some(parsed) => entries.extend(parsed),
            None => _ = bad_line.get_or_insert(number),
        }
    }
    (entries, bad_line)
}

/// `name = value`. The value runs to the end of the line or to a comment, and may contain spaces.
fn assignment(line: &[u8]) -> Option<Entry> {
    let (name, value) = line.split_at(memchr::memchr(b'=', line)?);
    let comment = value
        .windows(2)
        .position(|pair| matches!(pair, [b' ' | b'\t', b'#']));
    let value = match value[1..comment.unwrap_or(value.len())].trim_ascii() {
        [b'"', quoted @ .., b'"'] if !quoted.contains(&b'"') => quoted,
        bare => bare,
    };
    parameter(name.trim_ascii(), value)
}

fn parameter(name: &[u8], value: &[u8]) -> Option<Entry> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    let name = str::from_utf8(name)
        .ok()
        .filter(|_| !name.is_empty() && name.iter().all(is_allowed))?;
    Some(Entry::Parameter(
        name.into(),
        OsStr::from_bytes(value).into(),
    ))
}

/// A line of `--mca` and `-x` flags. Spaces may surround the `=` of `-x`.
fn flags(line: &[u8]) -> Option<Vec<Entry>> {
    let mut words = shlex::bytes::split(line)?.into_iter().peekable();
    let mut entries = Vec::new();
    while let Some(flag) = words.next() {
        entries.push(match &flag[..] {
            b"-mca" | b"--mca" | b"--omca" | b"--prtemca" => {
                parameter(&words.next()?, &words.next()?)?
            }
            b"-x" | b"--x" => {
                let mut word = words.next()?;
                word.extend(
                    words
                        .next_if(|next| next.starts_with(b"="))
                        .unwrap_or_default(),
                );
                if word.ends_with(b"=") {
                    word.extend(
                        words
                            .next_if(|next| !next.starts_with(b"-"))
                            .unwrap_or_default(),
                    );
                }
                Entry::Export(OsStr::from_bytes(&word).into())
            }
            _ => return None,
        });
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_line_is_read_and_the_first_bad_one_is_named() {
        let text = "# a\n// b\n/* c\nd = 1\n*/\n a = ssh -p 22  # why\nb=\nc = \"x y\"\noops\n\
                    -mca d 'x y' --mca e 1 -x A -x B=1 -x C = 2 -x D= -x E\n--mca f\n";
        let parameters = [
            ("a", "ssh -p 22"),
            ("b", ""),
            ("c", "x y"),
            ("d", "x y"),
            ("e", "1"),
        ];
        let parameters =
            parameters.map(|(name, value)| Entry::Parameter(name.into(), value.into()));
        let exports = ["A", "B=1", "C=2", "D=", "E"].map(|word| Entry::Export(word.into()));
        let expected = parameters.into_iter().chain(exports).collect();
        assert_eq!(parse(text.as_bytes()), (expected, Some(9)));
    }
}
