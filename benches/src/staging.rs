//! The rows that send a file to every host, over links whose speed is capped.

use rankrun_tests::Testbed;

use crate::rows::{Place, Row};
use crate::subject::Subject;

const BYTES: usize = 20_000_000;

/// Makes the file, and caps what each host sends at 400 Mbit/s.
pub(crate) fn prepare(bed: &Testbed) {
    let make = format!("head -c {BYTES} /dev/urandom > payload");
    bed.sh(&make).run().success();
    for host in bed.names() {
        let cap = "tc qdisc add dev eth0 root tbf rate 400mbit burst 256k latency 50ms";
        bed.sh(cap).on(host).run().success();
    }
}

/// The command that puts the file in every host's `/dev/shm`. `launch` is the subject's command
/// line up to the program. All but `scp` then start a rank on each host, which checks the size.
pub(crate) fn command(
    subject: Subject,
    row: &Row,
    bed: &Testbed,
    launch: &[String],
) -> Vec<String> {
    let check = |file: &str| format!("sh -c 'test $(stat -c %s {file}) = {BYTES}'");
    let script = match (subject, row.place) {
        (Subject::Copier, Place::Slurm(hosts)) => format!(
            "sbcast --force payload /dev/shm/payload && srun -n {hosts} {}",
            check("/dev/shm/payload")
        ),
        // The test hosts have no SFTP server, so scp uses its own protocol.
        (Subject::Copier, _) => format!(
            "printf '%s\\n' {} | xargs -P0 -I HOST scp -O -q payload HOST:/dev/shm/payload",
            bed.names()[1..].join(" ")
        ),
        _ => format!(
            "TMPDIR=/dev/shm exec {} --stage payload {}",
            launch.join(" "),
            check("$RANKRUN_STAGE_DIR$PWD/payload")
        ),
    };
    ["sh", "-c", &script].map(String::from).into()
}
