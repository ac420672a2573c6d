//! Terminals for ranks, tested with a real tmux whose sockets are in the testbed.

mod debuggers;
mod panes;
mod pty;

use std::cell::RefCell;
use std::fs;

use rankrun_tests::{Run, Running, Testbed, eventually, require};

pub(crate) fn require_programs(names: &[&str]) -> Option<()> {
    let is_there = |name| fs::exists(format!("/usr/bin/{name}")).unwrap();
    (names.iter()).try_for_each(|name| require(is_there(name), name))
}

/// rankrun as a batch job runs it: with no terminal, and outside tmux.
fn batch<'bed>(bed: &'bed Testbed, args: &str) -> Run<'bed> {
    bed.rankrun(args).env("TMUX_TMPDIR", bed.dir())
}

/// Fails if a private server has left its socket behind.
fn assert_no_socket(bed: &Testbed) {
    let found = bed.sh("find . -type s -name 'rankrun-*'").run();
    found.success().prints("");
}

/// A tmux server on the testbed's first host.
struct Tmux<'bed> {
    bed: &'bed Testbed,
    socket: String,
}

impl<'bed> Tmux<'bed> {
    /// The private server that `job` says to attach to.
    fn of(bed: &'bed Testbed, job: &Running<'_>) -> Self {
        Self::named_in(bed, &job.wait_for(" attach\n", 1).stderr())
    }

    fn named_in(bed: &'bed Testbed, said: &str) -> Self {
        let (_, rest) = said.split_once("tmux -S ").unwrap();
        let socket = rest.split(' ').next().unwrap().into();
        Self { bed, socket }
    }

    /// The user's own server, with a shell in the pane `%0`.
    fn start(bed: &'bed Testbed) -> (Self, Running<'bed>) {
        let socket = bed.dir().join("own").display().to_string();
        let server = bed.command("tmux").args(["-S", &socket, "-D"]);
        let server = server.env("TMUX_TMPDIR", bed.dir()).start();
        let tmux = Self { bed, socket };
        let lists = || tmux.command(&["list-sessions"]).run().code == 0;
        server.wait_until("tmux listens", lists);
        tmux.run("new-session -d -x 160 -y 60 bash --norc");
        (tmux, server)
    }

    fn command(&self, args: &[&str]) -> Run<'bed> {
        let tmux = self.bed.command("tmux");
        tmux.args(["-S", &self.socket]).args(args)
    }

    #[track_caller]
    fn run(&self, words: &str) -> String {
        let done = self.command(&Vec::from_iter(words.split(' '))).run();
        done.success().stdout.clone()
    }

    /// Types a line.
    fn enter(&self, pane: &str, line: &str) {
        let keys = ["send-keys", "-t", pane, line, "Enter"];
        self.command(&keys).run().success();
    }

    /// Waits until the output of a tmux command has `text`, and returns that output.
    #[track_caller]
    fn wait_for(&self, words: &str, text: &str) -> String {
        /// Shows the last output if the wait fails.
        struct Last(RefCell<String>);
        impl Drop for Last {
            fn drop(&mut self) {
                if std::thread::panicking() {
                    eprintln!("{}", self.0.borrow().trim_end());
                }
            }
        }
        let last = Last(RefCell::default());
        eventually(&format!("{words} shows {text:?}"), || {
            last.0.replace(self.run(words));
            last.0.borrow().contains(text)
        });
        last.0.take()
    }

    #[track_caller]
    fn shows(&self, pane: &str, text: &str) -> String {
        self.wait_for(&format!("capture-pane -p -J -S - -t {pane}"), text)
    }

    /// Waits for a pane whose title starts with `title`, and returns its id.
    #[track_caller]
    fn pane(&self, title: &str) -> String {
        let title = format!(":{title}");
        let panes = self.wait_for("list-panes -a -F #{pane_id}:#{pane_title}", &title);
        let found = panes.lines().find_map(|line| line.split_once(&title));
        found.unwrap().0.into()
    }
}
