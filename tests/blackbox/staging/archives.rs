//! `--preload-files` unpacks tar archives, as Open MPI does.

use super::{hosts, leftovers, sh};

const PACK: &str = "mkdir -p src/data && echo one >src/data/a && ln -s data/a src/link &&
    printf '#!/bin/sh\ncat \"$@\"' >src/app && chmod +x src/app && chmod 555 src/data &&
    tar czf in.tar.gz -C src . && mkdir -p more/data && echo two >more/data/b &&
    tar cf ~/more.tar -C more data && chmod 755 src/data && rm -r src more";

#[test]
fn archives_are_unpacked_together_where_the_ranks_start_and_leave_nothing() {
    let Some(bed) = hosts(2) else { return };
    sh(&bed, PACK).run().success();
    bed.write("data/a", "stale\n");
    bed.write("data/own", "three\n");
    let launch = "rankrun -hosts a,b --preload-files in.tar.gz,$HOME/more.tar";
    sh(&bed, &format!("{launch} ./app link data/b data/own"))
        .run()
        .success()
        .lines(["one", "two", "three"].repeat(2));
    assert_eq!(bed.read("data/a"), "stale\n");
    assert!(!bed.dir().join("app").exists());
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn each_launch_of_a_pool_gets_the_archives_current_contents() {
    let Some(bed) = hosts(2) else { return };
    let script = "for text in old new; do echo $text >f; tar cf in.tar f; rm f
        rankrun -n 2 --preload-files in.tar cat f; done";
    bed.script("launches", script);
    sh(&bed, "rankrun --pool -hosts a,b launches")
        .run()
        .success()
        .prints("old\nold\nnew\nnew\n");
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn a_damaged_archive_is_named_and_other_compressed_files_stay_as_they_are() {
    let Some(bed) = hosts(2) else { return };
    bed.write("bad.tar", "text\n".repeat(500));
    sh(&bed, "rankrun -hosts a,b --preload-files bad.tar echo ran")
        .run()
        .status(125)
        .prints("")
        .says(["unpack", "bad.tar", "--stage"]);
    let launch = "rankrun -hosts a,b --set-cwd-to-session-dir --preload-files t.csv.gz ls";
    sh(&bed, &format!("echo 1 | gzip >t.csv.gz; {launch}"))
        .run()
        .success()
        .lines(["t.csv.gz"; 2]);
    assert_eq!(leftovers(&bed), [""; 0]);
}
