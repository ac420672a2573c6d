//! Who can use a pool.

use super::*;

#[test]
fn another_user_cannot_use_the_pool() {
    let Some(()) = require(nix::unistd::geteuid().is_root(), "root") else {
        return;
    };
    let script = "setpriv --reuid 65534 --regid 65534 --clear-groups rankrun -n 1 id -u";
    pool(&Testbed::local(), "", script)
        .run()
        .status(0)
        .prints("65534\n")
        .says_once(["another user"]);
}

#[test]
fn the_pool_hangs_up_on_another_user_and_on_junk() {
    let Some(()) = require(nix::unistd::geteuid().is_root(), "root") else {
        return;
    };
    let bed = Testbed::local();
    bed.script(
        "knock",
        r#"exec perl -MSocket -e '$SIG{PIPE} = "IGNORE"; socket(S, AF_UNIX, SOCK_STREAM, 0);
            connect(S, pack_sockaddr_un("\0$ENV{RANKRUN_POOL}")) or die; syswrite(S, "junk");
            local $/; print length(<S> // ""), "\n"'"#,
    );
    let script =
        "setpriv --reuid 65534 --regid 65534 --clear-groups knock; knock; rankrun -n 1 echo fine";
    // The owner gets the four bytes of the pool's version, and a stranger nothing.
    pool(&bed, "", script)
        .run()
        .success()
        .prints("0\n4\nfine\n");
}

#[test]
fn a_launch_that_cannot_find_its_pool_says_so_and_runs() {
    let bed = Testbed::local();
    let run = bed.rankrun("-n 1 echo fine");
    run.clone()
        .env("RANKRUN_POOL", "gone")
        .run()
        .status(0)
        .prints("fine\n")
        .says_once(["RANKRUN_POOL"]);
    run.env("RANKRUN_POOL", "").run().success().prints("fine\n");
}
