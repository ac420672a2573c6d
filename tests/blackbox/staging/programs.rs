//! Staged programs, libraries, scripts and Python environments run from their copies.

use rankrun_tests::{Mpi, Testbed, cache, require};

use super::{hide, hosts, leftovers, sh};

#[test]
fn every_mpi_library_runs_from_its_copy_and_finds_its_plug_ins() {
    let Some(bed) = hosts(2) else { return };
    for mpi in [
        Mpi::Mpich4,
        Mpi::Mpich5,
        Mpi::Mvapich,
        Mpi::Intel,
        Mpi::OpenMpi4,
        Mpi::OpenMpi5,
    ] {
        let Some(hello) = bed.compile_with_mpich4_finalize_stub(mpi, "hello.c") else {
            continue;
        };
        let name = mpi.name();
        let launch = format!(
            "rankrun -hosts a,b --stage-program -genv LD_DEBUG libs -genv LD_DEBUG_OUTPUT {name} {hello} |
            grep -c ' of 2 on '; cat {name}.* | grep -c 'calling init: .*rankrun.stage-.*/libmpi.so'"
        );
        // Debian's two are the system's own. The PMIx server may load a library too.
        let copies_loaded = if mpi.prefix().as_os_str() == "/usr" {
            0
        } else {
            2
        };
        let done = sh(&bed, &launch).mpi(mpi).run();
        done.prints(&format!("2\n{copies_loaded}\n"))
            .check(done.stderr.is_empty(), "no complaint about a plug-in");
        assert_eq!(leftovers(&bed), [""; 0], "{name}");
    }
}

/// Builds `app/bin/main`, which needs `app/lib/libown.so`, and prints its own path.
fn build_app(bed: &Testbed, link_flags: &str) {
    bed.write("app/own.c", "int own(void) { return 0; }");
    let main = "#include <stdio.h>\nint own(void); int main(int, char **argv) { puts(argv[0]); return own(); }";
    bed.write("app/main.c", main.replace("(int,", "(int argc,"));
    let build = format!(
        "cd app; mkdir bin lib; gcc -shared own.c -o lib/libown.so.1 -Wl,-soname,libown.so
        ln -s libown.so.1 lib/libown.so; gcc main.c -o bin/main -Llib -lown {link_flags}"
    );
    bed.sh(&build).run().success();
}

#[test]
fn a_program_runs_with_its_libraries_on_a_host_that_has_neither() {
    let Some(bed) = hosts(2) else { return };
    build_app(&bed, "-Wl,-rpath,$PWD/lib");
    hide(&bed, "app");
    let launch =
        |command: &str| sh(&bed, &format!("{command} | grep -c stage-.*/app/bin/main")).run();
    launch("rankrun -hosts b --stage-program app/bin/main").success();
    launch("PATH=$PWD/app/bin:$PATH rankrun -hosts b --skip-bad-hosts --stage-program main")
        .success();
    launch("PATH=$PWD/app/bin:$PATH LD_LIBRARY_PATH=$PWD/app/lib rankrun -hosts b --stage app sh -c '$(which main)'")
        .success();
    launch("rankrun -hosts b --transfer app/bin/main").says(["libown.so"]);
}

#[test]
fn a_program_that_is_sent_alone_reaches_what_lies_beside_the_original() {
    let bed = Testbed::local();
    build_app(&bed, "-Wl,-rpath,'$ORIGIN/../lib'");
    for (command, is_copy) in [
        ("rankrun --preload-binary", true),
        ("rankrun --transfer", true),
        ("PALS_TRANSFER=1 rankrun", true),
        ("PALS_TRANSFER=1 rankrun --no-transfer", false),
        ("PALS_TRANSFER=false rankrun", false),
    ] {
        let done = sh(&bed, &format!("{command} -n 1 app/bin/main")).run();
        done.success()
            .check(done.stdout.contains("/rankrun.stage-") == is_copy, command);
    }
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn a_python_environment_imports_mpi4py_without_the_original() {
    let installed = cache().join("python");
    let Some(bed) = require(installed.exists(), "mpi4py").and_then(|()| hosts(3)) else {
        return;
    };
    let make = format!(
        r#"mkdir -p top/modules; cd top; /usr/bin/python3 -m venv --without-pip env
        cp -r {}/lib/python3*/site-packages/mpi4py env/lib/python3*/site-packages
        echo 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1), "stage-" in MPI.__file__)' > modules/work.py
        printf '#!%s/env/bin/python\nimport work\n' $PWD > env/bin/tool; chmod +x env/bin/tool"#,
        installed.display()
    );
    bed.sh(&make).run().success();
    hide(&bed, "top");
    for program in ["python -m work", "tool"] {
        let launch = format!(
            ". top/env/bin/activate; PYTHONPATH=$PWD/top/modules MPI4PY_LIBMPI=libmpi.so.40 \
            rankrun -hosts b,c --stage top/env --stage top/modules {program}"
        );
        sh(&bed, &launch).run().success().lines(["2 True"; 2]);
    }
    assert_eq!(leftovers(&bed), [""; 0]);
}

#[test]
fn a_spawn_on_another_host_gets_the_files_too() {
    let Some(bed) = hosts(2) else { return };
    let Some(program) = bed.compile(Mpi::Mpich5, "dynamic.c") else {
        return;
    };
    bed.sh(&format!("mkdir app; mv {program} app/"))
        .run()
        .success();
    hide(&bed, "app");
    let launch = format!("rankrun -hosts a:1,b:1 -n 1 --transfer app/{program} spawn 1");
    let done = sh(&bed, &launch).env("UCX_LOG_LEVEL", "error").run();
    done.success()
        .check(done.stdout.contains("met 2"), "the child meets its parent");
    assert_eq!(leftovers(&bed), [""; 0]);
}
