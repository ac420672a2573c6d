//! `--status`: how one `rankrun` finds the others on its host, and asks what their ranks are doing.
//!
//! Each launcher listens on an abstract socket that admits only its user, and that the kernel
//! removes with the process. The request is one byte and the reply is text, so versions need not
//! match.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::time::Duration;

use rankrun::cli::StatusRequest;
use rankrun::os::{self, Listener};
use rankrun::{Controller, Job};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

/// How many `--status` clients a launcher serves at once.
const MAX_CLIENTS: usize = 4;
const MAX_ANSWER: u64 = 64 << 20;
/// How long a launcher may take to reply, without stack traces and with them. Both exceed the
/// launcher's own timeout for its hosts.
const REPLY_TIMEOUTS: [Duration; 2] = [Duration::from_secs(8), Duration::from_secs(130)];

/// Ends the reply of a launch that waits for its pool.
const AWAITS_SLOTS: &str = ", waiting for slots in its pool\n";

fn prefix() -> String {
    format!("rankrun/{}/job/", nix::unistd::geteuid())
}

/// Serves `--status` requests for `job` while the future is polled. If it cannot listen, the job
/// runs but is not listed.
pub(crate) fn serve(
    job: &Job,
    controller: Controller,
    awaits_slots: watch::Receiver<bool>,
) -> impl Future<Output = io::Result<()>> + use<> {
    // The random suffix separates containers that share a process id, and keeps other users from
    // taking the name first.
    let pid = std::process::id();
    let listener = Listener::bind(&format!(
        "{}{pid}/{:x}",
        prefix(),
        RandomState::new().hash_one(pid)
    ));
    let names = job
        .programs()
        .iter()
        .map(|program| program.name().to_string_lossy());
    // The launches of a pool often differ only in their arguments.
    let programs = match rankrun::cli::is_inside_pool() {
        true => job.command_line(),
        false => Vec::from_iter(names).join(" : ").escape_debug().to_string(),
    };
    async move {
        let (listener, mut clients) = (listener?, JoinSet::new());
        loop {
            let stream = listener.accept().await;
            clients.spawn(timeout(
                REPLY_TIMEOUTS[1],
                answer(
                    stream,
                    programs.clone(),
                    controller.clone(),
                    *awaits_slots.borrow(),
                ),
            ));
            if clients.len() >= MAX_CLIENTS {
                clients.join_next().await;
            }
        }
    }
}

async fn answer(
    mut stream: UnixStream,
    programs: String,
    job: Controller,
    awaits_slots: bool,
) -> io::Result<()> {
    let survey = match timeout(REPLY_TIMEOUTS[0], stream.read_u8()).await?? {
        0 => job.survey().await,
        1 => job.survey_with_stacks().await,
        _ => return Ok(()),
    };
    let text = match survey {
        Some(survey) => {
            let (seconds, ranks) = (survey.elapsed.as_secs(), survey.ranks.len());
            let plural = if ranks == 1 { "" } else { "s" };
            format!("{programs}, up {seconds} s, {ranks} rank{plural}\n{survey}")
        }
        None if awaits_slots => format!("{programs}{AWAITS_SLOTS}"),
        None => format!("{programs}, waiting for its hosts\n"),
    };
    stream.write_all(text.as_bytes()).await
}

/// Prints the jobs that `request` names, and gives the exit status.
pub(crate) async fn show(request: &StatusRequest) -> io::Result<u8> {
    let (sockets, prefix) = (std::fs::read("/proc/net/unix")?, prefix());
    // procfs-core rejects the whole table if any user's socket has a newline in its name.
    let sockets = String::from_utf8_lossy(&sockets);
    let launchers = sockets.lines().filter_map(|line| {
        let name = line.rsplit_once(" @")?.1;
        let pid: u32 = name
            .strip_prefix(&prefix)?
            .split_once('/')?
            .0
            .parse()
            .ok()?;
        (request.pids.is_empty() || request.pids.contains(&pid)).then(|| (pid, name.to_owned()))
    });
    // A pool may have more launches than the usual limit on descriptors.
    rankrun::make_room_for_descriptors();
    let stacks = request.stacks;
    let start = |(pid, name)| (pid, tokio::spawn(ask(name, stacks)));
    let asked: Vec<_> = launchers
        .collect::<BTreeSet<_>>()
        .into_iter()
        .map(start)
        .collect();
    let (mut shown, mut waiting, mut gap) = (Vec::new(), Vec::new(), "");
    let mut print = |text: String| {
        crate::print(|out| write!(out, "{}{text}", std::mem::replace(&mut gap, "\n")))
    };
    for (pid, answer) in asked {
        if let Some(text) = answer.await? {
            match text.strip_suffix(AWAITS_SLOTS) {
                Some(command) => waiting.push(format!("{command} (rankrun {pid})")),
                None => print(format!("rankrun {pid}: {text}"))?,
            }
            shown.push(pid);
        }
    }
    let row = match &waiting[..] {
        [] => None,
        [only] => Some(format!("1 launch waits for slots in a pool: {only}\n")),
        [first, .., last] => Some(format!(
            "{} launches wait for slots in a pool, from {first} to {last}\n",
            waiting.len()
        )),
    };
    row.map(print).transpose()?;
    Ok(match request.pids.iter().find(|pid| !shown.contains(pid)) {
        Some(pid) => crate::print_message(
            format!("process {pid} is not a rankrun of yours that runs a job"),
            1,
        ),
        None if shown.is_empty() => {
            crate::print_message("you have no job that was launched from this host", 0)
        }
        None => 0,
    })
}

/// `None` if the job has ended meanwhile, or the socket is another user's.
async fn ask(name: String, stacks: bool) -> Option<String> {
    let exchange = async {
        let mut stream = os::connect(&name).await?;
        stream.write_u8(stacks.into()).await?;
        let mut text = String::new();
        stream.take(MAX_ANSWER).read_to_string(&mut text).await?;
        io::Result::Ok(text)
    };
    match timeout(REPLY_TIMEOUTS[usize::from(stacks)], exchange).await {
        Ok(text) => text.ok().filter(|text| !text.is_empty()),
        Err(_) => Some("no answer; it may be stopped\n".into()),
    }
}
