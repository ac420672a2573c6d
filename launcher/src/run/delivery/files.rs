//! The files of [`Output::Files`], for each world of a launch: which of them the launcher writes,
//! which an earlier world has written, and whether one is also the events file.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rankrun_tree::output::{file_names, varies_by_rank, varies_by_world};
use rankrun_tree::protocol::{HostId, Stream, WorldSpec};

use crate::launch::spec::from_callers_directory;
use crate::{Failure, Job, Output, Sink, escape_pattern};

/// For each stream that the launcher writes: one sink, or one for each rank.
pub(super) type Sinks = [Vec<Sink>; 2];

pub(super) struct OutputFiles {
    /// The absolute file name pattern of each stream.
    patterns: [Option<OsString>; 2],
    umask: u32,
    /// The events file with its canonical path, if it is a regular file.
    events: Option<(Sink, PathBuf)>,
    /// The files of the worlds so far, of all attempts. Empty until the first spawn, unless the job
    /// may be restarted.
    used: HashSet<PathBuf>,
}

impl OutputFiles {
    pub(super) fn new(job: &Job) -> Result<Self, Failure> {
        let pattern = |stream: Stream| match &job.outputs[stream as usize] {
            Output::Files(pattern) => absolute_pattern(job, pattern.as_ref()).map(Some),
            _ => Ok(None),
        };
        let events = job.events_file.clone();
        let events = events.filter(|sink| sink.regular_file().is_some());
        Ok(Self {
            patterns: [pattern(Stream::Stdout)?, pattern(Stream::Stderr)?],
            umask: job.caller.inheritance.umask,
            events: events.map(|sink| (sink.clone(), sink.real_path().unwrap_or_default())),
            used: HashSet::new(),
        })
    }

    /// A stream's pattern, if each host writes its own ranks' files. Names such as `/dev/fd/%r`
    /// mean the launcher's descriptors, so the launcher writes those.
    pub(super) fn on_hosts(&self, stream: Stream) -> Option<&OsString> {
        let names_descriptors = |pattern: &Path| {
            let directories = ["/dev/fd", "/proc/self/fd"].map(|name| Some(Path::new(name)));
            directories.contains(&pattern.parent())
        };
        let pattern = self.patterns[stream as usize].as_ref();
        pattern.filter(|pattern| varies_by_rank(pattern) && !names_descriptors(pattern.as_ref()))
    }

    /// The files that the launcher writes for one stream of a world: none, one, or one for each rank.
    fn written_here(&self, spec: &WorldSpec, world: u32, stream: Stream) -> Vec<PathBuf> {
        let pattern = self.patterns[stream as usize].as_ref();
        let Some(pattern) = pattern.filter(|_| self.on_hosts(stream).is_none()) else {
            return Vec::new();
        };
        let count = match varies_by_rank(pattern) {
            true => usize::MAX,
            false => usize::from(world == 0 || varies_by_world(pattern)),
        };
        let names = file_names(pattern, spec, world, stream).take(count);
        names.map(|(_, path)| path).collect()
    }

    fn written_on_hosts<'a>(
        &'a self,
        spec: &'a WorldSpec,
        world: u32,
    ) -> impl Iterator<Item = (HostId, PathBuf)> + 'a {
        Stream::BOTH.into_iter().flat_map(move |stream| {
            let pattern = self.on_hosts(stream).into_iter();
            pattern.flat_map(move |pattern| file_names(pattern, spec, world, stream))
        })
    }

    /// Opens what the launcher writes for world 0, and truncates nothing. This blocks.
    pub(super) fn open(
        &self,
        job: &Job,
        spec: &WorldSpec,
        local: Option<HostId>,
    ) -> Result<Sinks, Failure> {
        let mut sinks = Sinks::default();
        for stream in Stream::BOTH {
            if let Output::Sink(sink) = &job.outputs[stream as usize] {
                self.refuse_events_file(sink)?;
                sinks[stream as usize].push(sink.clone());
            }
            for path in self.written_here(spec, 0, stream) {
                let sink = Sink::open_output(&path, self.umask)
                    .map_err(|error| super::cannot_write(&path, &error))?;
                self.refuse_events_file(&sink)?;
                let known = [Sink::stdout(), Sink::stderr()].into_iter();
                let known = known.chain(job.events_file.clone());
                let sink = sink.or_same(known.chain(sinks.iter().flatten().cloned()));
                sinks[stream as usize].push(sink);
            }
        }
        if let Some((events, events_path)) = &self.events {
            // rankrun's own messages go to standard error, wherever the ranks' output goes.
            self.refuse_events_file(&Sink::stderr())?;
            // Skip most remote ranks' files: a `stat` of each would be slow, and NFS would cache on
            // this host that they do not exist.
            let is_candidate = |(host, path): &(HostId, PathBuf)| {
                Some(*host) == local || path.file_name() == events_path.file_name()
            };
            let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
            let mut candidates = self.written_on_hosts(spec, 0).filter(is_candidate);
            if candidates.any(|(_, path)| identity(&path) == events.regular_file()) {
                return Err(Failure::EventsFile(events_path.clone()));
            }
        }
        Ok(sinks)
    }

    /// Fails if `output` is the events file. Two inherited descriptors of one file, as after
    /// `3>&1`, are allowed: they share one sink.
    fn refuse_events_file(&self, output: &Sink) -> Result<(), Failure> {
        match &self.events {
            Some((events, path))
                if events.regular_file() == output.regular_file()
                    && (events.is_named() || output.is_named()) =>
            {
                Err(Failure::EventsFile(path.clone()))
            }
            _ => Ok(()),
        }
    }

    /// The sinks of a spawned world's own files. This does not block.
    pub(super) fn open_later(&mut self, spec: &WorldSpec, world: u32) -> Sinks {
        let mut opened = HashMap::new();
        Stream::BOTH.map(|stream| {
            let paths = self.written_here(spec, world, stream);
            let open = |path: PathBuf| {
                let sink = opened.entry(path).or_insert_with_key(|path| {
                    let sink = Sink::open_output_later(path, self.umask);
                    if spec.restarts.limit > 0 && !self.used.insert(path.clone()) {
                        sink.keep_contents();
                    }
                    sink
                });
                sink.clone()
            };
            paths.into_iter().map(open).collect()
        })
    }

    /// Refuses a spawned world that would write to the events file. Only names are compared, since
    /// the dispatcher must not block.
    pub(super) fn check_spawned(&self, spec: &WorldSpec, world: u32) -> Result<(), Failure> {
        let Some((_, events)) = &self.events else {
            return Ok(());
        };
        let here = Stream::BOTH.map(|stream| self.written_here(spec, world, stream));
        let on_hosts = self.written_on_hosts(spec, world).map(|(_, path)| path);
        match on_hosts.chain(here.concat()).any(|path| path == *events) {
            true => Err(Failure::EventsFile(events.clone())),
            false => Ok(()),
        }
    }

    /// The files of a spawned world that are in use already, and that its hosts must not truncate.
    /// `first` is world 0.
    pub(super) fn shared(
        &mut self,
        first: &WorldSpec,
        spec: &WorldSpec,
        world: u32,
    ) -> Vec<OsString> {
        if self.used.is_empty() {
            self.note_used(first, 0);
        }
        let shared = self.used_before(spec, world);
        self.note_used(spec, world);
        shared
    }

    /// The files that the hosts of a world write, and that an earlier world or attempt has used.
    pub(super) fn used_before(&self, spec: &WorldSpec, world: u32) -> Vec<OsString> {
        let own = self.written_on_hosts(spec, world).map(|(_, path)| path);
        let own: HashSet<_> = own.collect();
        own.intersection(&self.used).map(Into::into).collect()
    }

    pub(super) fn note_used(&mut self, spec: &WorldSpec, world: u32) {
        let own: Vec<_> = self.written_on_hosts(spec, world).collect();
        self.used.extend(own.into_iter().map(|(_, path)| path));
        self.used
            .extend(self.events.iter().map(|(_, path)| path.clone()));
    }
}

/// Makes `pattern` absolute. A `%` in the caller's directory is escaped, since it is not a field.
fn absolute_pattern(job: &Job, pattern: &Path) -> Result<OsString, Failure> {
    if pattern.is_absolute() {
        return Ok(pattern.into());
    }
    let directory = from_callers_directory(job, Path::new(""))?;
    Ok(Path::new(&escape_pattern(directory)).join(pattern).into())
}
