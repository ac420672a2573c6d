//! Bad flags, and machines that do not allow namespaces. No rank may run instead.

use rankrun_tests::{Testbed, docker_image};

use super::{rankrun, testbed};

#[test]
fn bad_flags_are_refused() {
    let bed = Testbed::local();
    for (flags, phrase) in [
        ("--virtual-hosts 0", "from 1 to 500"),
        ("--virtual-hosts 501", "from 1 to 500"),
        ("--inject kill:host1@1", "needs --virtual-hosts"),
        ("--virtual-hosts 2 --inject kill:host1", "KIND:HOST@SECONDS"),
        (
            "--virtual-hosts 2 --inject melt:host1@1",
            "kill, pause or cut",
        ),
        (
            "--virtual-hosts 3 --inject cut:host4@1",
            "only host1 to host3",
        ),
    ] {
        let run = bed.rankrun(&format!("{flags} echo ran")).run();
        run.status(2).prints("").says([phrase]);
    }
}

#[test]
fn real_hosts_and_launchers_are_not_used() {
    let Some(bed) = testbed() else { return };
    bed.script("ssh", "echo ssh ran >&2");
    let run = rankrun(
        &bed,
        "--virtual-hosts 2 -launcher ssh -hosts host1,other echo ran",
    )
    .run();
    run.status(125).prints("");
    run.says(["--launcher has no effect", "there is no virtual host"]);
}

/// The limits are lowered inside a user namespace of the test's own.
#[test]
fn a_limit_on_namespaces_is_named() {
    let Some(bed) = testbed() else { return };
    for (kind, value, pool) in [("user", 0, ""), ("user", 0, "--pool"), ("net", 2, "")] {
        let setting = format!("max_{kind}_namespaces");
        let script = format!(
            "echo {value} > /proc/sys/user/{setting}
            exec setpriv --bounding-set -sys_admin rankrun --virtual-hosts 3 {pool} echo ran"
        );
        let run = bed.command("unshare").unprivileged();
        let run = run.args(["--map-root-user", "sh", "-c", &script]).run();
        let cause = format!("user.{setting} is {value}");
        run.status(125)
            .prints("")
            .says_once([&*cause, "sudo sysctl"]);
    }
}

#[test]
fn in_a_container_each_message_gives_the_options_that_then_work() {
    let Some(image) = docker_image() else { return };
    let bed = Testbed::local();
    let docker = |options: &[&str]| {
        let bin = format!("--volume={}:/opt/bin:ro", bed.bin().display());
        let options = options
            .iter()
            .map(|it| format!("--security-opt={it}=unconfined"));
        let run = bed
            .command("docker")
            .args(["run", "--rm", "--network=none", &bin]);
        let run = run.args(options).args(["--user=1000", image]);
        run.args(["/opt/bin/rankrun", "--virtual-hosts", "2", "hostname"])
            .run()
    };
    let denied = docker(&[]);
    denied
        .status(125)
        .says_once(["a seccomp filter", "seccomp=unconfined"]);
    let masked = docker(&["seccomp", "apparmor"]);
    masked
        .status(125)
        .says_once(["hides parts of /proc", "systempaths=unconfined"]);
    let allowed = docker(&["seccomp", "apparmor", "systempaths"]);
    allowed.success().lines(["host1", "host2"]);
}
