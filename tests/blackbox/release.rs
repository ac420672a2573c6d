//! What `scripts/release` builds: that it can be linked, and that it runs on aarch64.

use std::collections::HashSet;
use std::fs;

use rankrun_tests::{DEADLINE, Guest, Testbed, binaries, cache, repository, require};

use crate::kernel::SHOW_BINDING;

/// Functions that a newer glibc exports, and that the release link gets elsewhere or does not need. An
/// older glibc has the `stat` family in a static library. The last is called by this machine's libgcc.
const LINKED_OTHERWISE: [&str; 9] = [
    "stat",
    "stat64",
    "fstat",
    "fstat64",
    "fstatat",
    "fstatat64",
    "lstat",
    "lstat64",
    "_dl_find_object",
];

/// The glibc symbols that `nm` lists, each with its kind and the second number of its version.
fn glibc_symbols(bed: &Testbed, files: &str) -> Vec<(String, String, u32)> {
    let symbol = |line: &str| {
        let (rest, version) = line.split_once("@GLIBC_2.")?;
        let mut words = rest.trim_end_matches('@').rsplit(' ').map(String::from);
        let minor = version.split('.').next()?.parse().ok()?;
        Some((words.next()?, words.next()?, minor))
    };
    let listed = bed.sh(&format!("nm --dynamic {files}")).run();
    listed.success().stdout.lines().filter_map(symbol).collect()
}

/// A release build takes minutes. But glibc keeps every old version of a symbol, so this machine's tells
/// which functions the oldest one has.
#[test]
fn nothing_calls_a_function_that_the_oldest_glibc_lacks() {
    let script = fs::read_to_string(repository().join("scripts/release")).unwrap();
    let oldest = script.lines().find_map(|l| l.strip_prefix("glibc=2."));
    let oldest: u32 = oldest.unwrap().parse().unwrap();

    let bed = Testbed::local();
    let libraries = "$(gcc -print-file-name=libc.so.6) $(gcc -print-file-name=libm.so.6)";
    let glibc = glibc_symbols(&bed, &format!("--defined-only {libraries}"));
    let old = glibc.iter().filter(|(.., minor)| *minor <= oldest);
    let old: HashSet<_> = old.map(|(name, ..)| &**name).collect();

    let built = ["rankrun", "librankrun_python.so"].map(|name| binaries().join(name));
    let mut needed = Vec::new();
    for file in built {
        if require(file.exists(), &file.display().to_string()).is_some() {
            needed.extend(glibc_symbols(&bed, &format!("'{}'", file.display())));
        }
    }
    // A weak reference may stay undefined.
    needed.retain(|(_, kind, _)| kind == "U");
    assert!(needed.len() > 100, "nm listed only {needed:?}");
    needed.retain(|(name, _, minor)| {
        *minor > oldest && !old.contains(&**name) && !LINKED_OTHERWISE.contains(&&**name)
    });
    assert!(
        needed.is_empty(),
        "glibc 2.{oldest} lacks {needed:?}, so scripts/release would fail; use `libc::syscall`"
    );
}

#[test]
#[ignore = "needs a release build; scripts/test-aarch64 runs it"]
fn the_archive_and_the_wheel_run_jobs_on_aarch64() {
    let bed = Testbed::local();
    bed.write("show-binding", SHOW_BINDING);
    // The libraries' headers are the same for both architectures.
    let prepare = r#"set -e
        tar -C .. --strip-components=1 -xf "$DIST/rankrun-$VERSION-aarch64-unknown-linux-gnu.tar.gz"
        rm ../bin/rank
        "$CACHE/zig/bin/pip" install --quiet --disable-pip-version-check --root-user-action=ignore --no-index \
            --target site --platform manylinux2014_aarch64 --only-binary :all: --find-links "$DIST" "rankrun==$VERSION"
        compile() {
            "$CACHE/zig/bin/python" -m ziglang cc -target aarch64-linux-gnu -o "$1" "$SOURCE" \
                -I "/usr/lib/x86_64-linux-gnu/$1/include" "$CACHE/guest-aarch64/usr/lib/aarch64-linux-gnu/$2"
        }
        compile mpich libmpich.so.12; compile openmpi libmpi.so.40"#;
    bed.sh(prepare)
        .env("DIST", binaries().with_file_name("dist"))
        .env("VERSION", env!("CARGO_PKG_VERSION"))
        .env("CACHE", cache())
        .env("SOURCE", repository().join("tests/programs/placement.c"))
        .env("ZIG_GLOBAL_CACHE_DIR", bed.home().join("zig"))
        .timeout(DEADLINE * 5)
        .run()
        .success();
    let Some(mut guest) = Guest::boot(&bed, "aarch64") else {
        return;
    };
    let mut run = |script| guest.run("", script);

    run("uname -m").success().prints("aarch64\n");
    let bound = ["0 0-3 bind:0", "1 4-7 bind:1"];
    run("rankrun -n 2 --mem-bind local sh show-binding")
        .success()
        .lines(bound);
    let placed = || (0..4).map(|rank| format!("{rank} 4 guest {rank} 4 0"));
    run("../mpirun-links/mpiexec -n 4 ./mpich")
        .success()
        .lines(placed());
    run("rankrun --mca mca_base_component_show_load_errors 0 -n 4 ./openmpi")
        .success()
        .lines(placed());

    // The guest fails a run that leaves a process, such as this daemon.
    let failing = "rankrun -launcher fork -hosts a,b -n 4 sh -c \
        '[ $PMI_RANK = 3 ] && setsid sh -c \"sleep 999 &\" && kill -SEGV $$; exec sleep 999'";
    run(failing)
        .status(139)
        .says_once(["rank 3 on b", "SIGSEGV"]);

    let python = r#"PATH=/usr/bin:/busybox PYTHONPATH=site python3 -c 'import rankrun
rankrun.run(["sh", "show-binding"], ranks=2, flags=["--mem-bind", "local"], check=True)'"#;
    run(python).success().lines(bound);
}
