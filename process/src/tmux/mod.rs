//! Opens tmux panes whose terminals this process reads and writes itself.
//!
//! They go into a new window of the tmux that the caller runs in, or else into a private server.
//! Each pane runs [`pane`]'s small process, and keeps its text once that has ended. A private server
//! lasts only until its panes have ended and nobody is attached.

mod client;
pub mod pane;

use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use self::client::Client;
use self::pane::Pane;
use crate::capture::{Helper, HelperError, last_line, printable};
use crate::private_socket::Listener;
use crate::{Status, clock, describe, lookup};

/// How long tmux may take over a command, and a new pane to connect.
const TIMEOUT: Duration = Duration::from_secs(30);
/// How long tmux may take to read what was written to a pane.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// Further panes go into another window.
const PANES_PER_WINDOW: usize = 9;
/// Sets up a private server, whatever the user's configuration says about clients.
const START_SERVER: &str = "start-server ; set -s exit-unattached off ; \
    set -g destroy-unattached off ; set -g history-limit 10000 ; unbind C-z ; \
    new-session -d -s rankrun -x 200 -y 50";

type Variables = Vec<(OsString, OsString)>;

/// Why tmux did not do what it was asked.
#[derive(Debug, thiserror::Error)]
pub enum TmuxError {
    /// It is not installed.
    #[error("tmux is not on PATH; install it on this host (the other hosts need none)")]
    Missing,
    /// It could not be run, or hung.
    #[error("tmux {0}")]
    NoAnswer(#[from] HelperError),
    /// It failed with this message.
    #[error("tmux says: {0}")]
    Refused(String),
    /// The process of a new pane did not connect.
    #[error("tmux did not run {0:?} in a new pane within {seconds} s", seconds = TIMEOUT.as_secs())]
    NoPane(PathBuf),
    /// A system call failed.
    #[error("{}", describe(.0))]
    System(#[from] io::Error),
}

/// One tmux server.
#[derive(Clone, Debug)]
pub struct Server {
    program: PathBuf,
    variables: Variables,
    /// `None` until a private server has started.
    socket: Option<PathBuf>,
    is_private: bool,
}

impl Server {
    /// The server that a caller with these `variables` runs in, or else a private one that starts
    /// with its first pane.
    pub async fn find(variables: Variables) -> Result<Self, TmuxError> {
        let path = variable(&variables, "PATH").unwrap_or(lookup::DEFAULT_PATH.as_ref());
        let program =
            lookup::find_program("tmux".as_ref(), std::env::split_paths(path), "".as_ref());
        let program = std::path::absolute(program.ok_or(TmuxError::Missing)?)?;
        if let Some((server, pid)) = Self::enclosing(&program, variables.clone(), false) {
            // A scheduler copies the variable to other hosts, where the same path may be another
            // server's socket.
            let found = server.run(words("display-message -p #{pid}")).await;
            if found.is_ok_and(|found| found.trim() == pid) {
                return Ok(server);
            }
        }
        let is_kept = |(name, _): &(OsString, _)| name != "TMUX" && name != "TMUX_PANE";
        Ok(Self {
            program,
            variables: variables.into_iter().filter(is_kept).collect(),
            socket: None,
            is_private: true,
        })
    }

    /// The server and the pid that `$TMUX` names, as `SOCKET,PID,SESSION`.
    fn enclosing(program: &Path, variables: Variables, is_private: bool) -> Option<(Self, String)> {
        let mut fields = variable(&variables, "TMUX")?.to_str()?.rsplitn(3, ',');
        let (pid, socket) = (fields.nth(1)?.to_owned(), fields.next()?.into());
        let server = Self {
            program: program.into(),
            socket: Some(socket),
            is_private,
            variables,
        };
        Some((server, pid))
    }

    /// Whether the server exists only for these panes.
    pub fn is_private(&self) -> bool {
        self.is_private
    }

    /// Opens `count` panes, each of which runs `helper`: a command that calls [`pane::serve`].
    pub async fn open_panes(
        &mut self,
        helper: &[OsString],
        count: usize,
    ) -> Result<Vec<Pane>, TmuxError> {
        let pid = std::process::id();
        // The random part keeps other users from taking the name first.
        let unique = format!("{pid}-{:08x}", RandomState::new().hash_one(pid) as u32);
        let name = format!("rankrun/panes/{unique}");
        let listener = Listener::bind(&name)?;
        let mut command = [helper, &[name.into()]].concat();
        command.extend(self.is_private.then(|| self.program.clone().into()));

        let (mut panes, mut in_window) = (Vec::<Pane>::new(), 0);
        while panes.len() < count {
            let split = match panes.last().filter(|_| in_window < PANES_PER_WINDOW) {
                // This fails if the window is too small for one more.
                Some(last) => self.split(&last.id, &command).await.ok(),
                None => None,
            };
            in_window = if split.is_some() { in_window + 1 } else { 1 };
            let id = match split {
                Some(id) => id,
                None => self.new_window(&unique, panes.is_empty(), &command).await?,
            };
            let connected = clock::within(TIMEOUT, Pane::accept(&listener, id)).await;
            panes.push(connected.ok_or_else(|| TmuxError::NoPane(helper[0].clone().into()))??);
        }
        Ok(panes)
    }

    /// Returns the new pane's id.
    async fn split(&self, last: &str, command: &[OsString]) -> Result<String, TmuxError> {
        let split = words(&format!("split-window -d -t {last} -P -F #{{pane_id}}"));
        let tile = words(&format!("; select-layout -t {last} tiled"));
        Ok(last_line(
            &self.run([&split, command, &tile].concat()).await?,
        ))
    }

    /// Returns the id of the window's pane. `unique` names a private server.
    async fn new_window(
        &mut self,
        unique: &str,
        is_first: bool,
        command: &[OsString],
    ) -> Result<String, TmuxError> {
        let mut args = match (&self.socket, is_first) {
            // tmux keeps such a socket in a folder that only the user can enter.
            (None, _) => words(&format!("-L rankrun-{unique} {START_SERVER}")),
            (Some(_), true) => words("new-window"),
            (Some(_), false) => words("new-window -d"),
        };
        args.extend(words("-n rankrun -P -F #{pane_id}#{socket_path}"));
        let answer = self.run([&args, command].concat()).await?;
        let answer = answer.lines().rfind(|line| line.starts_with('%'));
        let (id, socket) = answer
            .and_then(|line| line.split_at_checked(line.find('/')?))
            .ok_or_else(|| TmuxError::Refused("nothing about the new pane".into()))?;
        self.socket.get_or_insert_with(|| socket.into());
        let set = format!("set -w -t {id}");
        let mut options = words(&format!(
            "{set} remain-on-exit on ; {set} pane-border-status top ; {set} pane-border-format"
        ));
        options.push(" #{pane_title} ".into());
        self.run(options).await?;
        Ok(id.into())
    }

    /// Keeps from a pane the keys that `synchronize-panes` copies. tmux before 3.2 cannot.
    pub async fn unsynchronize(&self, pane: &str) {
        let _ = self
            .run(words(&format!("set -p -t {pane} synchronize-panes off")))
            .await;
    }

    /// The user's prefix key, as tmux writes it.
    pub async fn prefix_key(&self) -> Result<String, TmuxError> {
        Ok(last_line(&self.run(words("show -gv prefix")).await?))
    }

    /// The words of a command that attaches a terminal to a private server.
    pub fn attach_command(&self) -> Vec<OsString> {
        let program = std::iter::once("tmux".into());
        program
            .chain(self.address())
            .chain(words("attach"))
            .collect()
    }

    /// Whether any terminal shows the server.
    pub async fn has_clients(&self) -> bool {
        let clients = self.run(words("list-clients")).await;
        clients.is_ok_and(|clients| !clients.is_empty())
    }

    /// The end of what a pane shows and has scrolled away, as plain text. `write` must queue text
    /// for the pane: a new title shows when tmux has read all that came before it.
    pub async fn text_of(
        &self,
        pane: &str,
        write: impl FnOnce(String),
    ) -> Result<String, TmuxError> {
        write(title("ended"));
        let show_title = words(&format!("display-message -p -t {pane} #{{pane_title}}"));
        let catch_up = async {
            while self
                .run(show_title.clone())
                .await
                .is_ok_and(|it| it != "ended\n")
            {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        clock::within(CATCH_UP_TIMEOUT, catch_up).await;
        self.run(words(&format!("capture-pane -p -J -S - -t {pane}")))
            .await
    }

    /// Makes a private server exit once nobody is attached, and removes its socket, which tmux
    /// would leave behind.
    pub async fn release(&self) {
        if let Some(socket) = self.socket.as_ref().filter(|_| self.is_private) {
            // It fails if the server has exited already.
            let _ = self.run(words("set -s exit-unattached on")).await;
            let _ = std::fs::remove_file(socket);
        }
    }

    fn address(&self) -> impl Iterator<Item = OsString> {
        (self.socket.iter()).flat_map(|socket| ["-S".into(), socket.into()])
    }

    async fn run(&self, args: Vec<OsString>) -> Result<String, TmuxError> {
        let mut helper = Helper::new(&self.program, self.address().chain(args));
        helper.variables = self.variables.clone();
        match helper.capture_within(TIMEOUT).await? {
            (Status::Exited(0), text) => Ok(text),
            (_, text) => Err(TmuxError::Refused(last_line(&text))),
        }
    }
}

/// The escape sequence that sets a pane's title.
pub fn title(text: &str) -> String {
    format!("\x1b]2;{}\x07", printable(text))
}

fn words(text: &str) -> Vec<OsString> {
    text.split(' ').map(Into::into).collect()
}

fn variable<'a>(variables: &'a Variables, name: &str) -> Option<&'a OsStr> {
    let (_, value) = variables.iter().find(|(known, _)| known == name)?;
    Some(value)
}
