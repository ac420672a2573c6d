//! What a modelled rank does: a list of steps, most of which are PMI-1 requests.

use rankrun_process::Status;

/// The length of each rank's value, like that of a fabric address.
pub(super) const VALUE_SIZE: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Step {
    /// As the first step: the program is missing, so the rank never runs.
    FailToStart,
    Init,
    Put,
    Fence,
    /// A group barrier of the even ranks below this number.
    EvenBarrier(u32),
    /// Panics unless it gets what that rank put.
    Get(u32),
    Finalize,
    Abort(i32),
    /// Writes this many bytes of [`text`].
    Print(usize),
    End(Status),
    /// Runs for ever, and ignores every signal but SIGKILL.
    Hang,
    /// The link from the rank's host to its parent breaks. This fault and the next two are not the
    /// rank's doing, but as steps they strike at a known point of the job.
    CutLink,
    /// The job's owner ends it with this signal.
    Terminate(i32),
    /// The job's owner cancels it.
    Cancel,
}

impl Step {
    /// The PMI-1 request of this step, if it is one, and what the reply must contain.
    pub(super) fn request(self, world: &str, rank: u32) -> Option<(String, String)> {
        let value = |rank| format!("{rank:0VALUE_SIZE$}");
        let (command, reply) = match self {
            Self::Init => ("init pmi_version=1 pmi_subversion=1".into(), "rc=0".into()),
            Self::Put => {
                let put = format!("put kvsname={world} key=k{rank} value={}", value(rank));
                (put, "rc=0".into())
            }
            Self::Fence => ("barrier_in".into(), "barrier_out".into()),
            Self::EvenBarrier(size) => {
                let ranks: Vec<_> = (0..size).step_by(2).map(|rank| rank.to_string()).collect();
                (
                    format!("barrier_in group={}:1", ranks.join(",")),
                    "tag=1".into(),
                )
            }
            Self::Get(other) => (format!("get kvsname={world} key=k{other}"), value(other)),
            Self::Finalize => ("finalize".into(), "finalize_ack".into()),
            Self::Abort(code) => (format!("abort exitcode={code}"), String::new()),
            _ => return None,
        };
        Some((format!("cmd={command}\n"), reply))
    }
}

/// What [`Step::Print`] writes: lines of at most 1,000 bytes.
pub(super) fn text(rank: u32, size: usize) -> Vec<u8> {
    let mut text = vec![b'a' + ((rank as usize + size) % 26) as u8; size];
    text.rchunks_mut(1000)
        .for_each(|line| line[line.len() - 1] = b'\n');
    text
}
