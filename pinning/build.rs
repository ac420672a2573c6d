//! Links hwloc statically, so that one copied file runs on a host without it.
//!
//! Cargo searches its own output folders before the system's, so the `-lhwloc` that hwlocality
//! asks for finds the archive written here. In this copy, hwloc's calls to `getenv`, `udev_new` and
//! `modff` go to the replacements in `src/host/ffi.rs`, so that it loads no plugin, libudev or libm.

use std::{env, fs, path::Path, process::Command};

/// hwloc's calls whose C23 forms differ only in also reading binary numbers, such as `0b1`.
const C23_RENAMED: [&str; 5] = ["fscanf", "sscanf", "strtol", "strtoul", "strtoull"];

fn main() {
    let libdir = pkg_config::get_variable("hwloc", "libdir").expect("hwloc's development files");
    let archive = Path::new(&libdir).join("libhwloc.a");
    println!("cargo::rerun-if-changed=build.rs");
    if !archive.exists() {
        println!("cargo::warning={libdir} has no libhwloc.a, so every host will need libhwloc.so");
        return;
    }
    println!("cargo::rerun-if-changed={}", archive.display());

    let out = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let status = Command::new(env::var_os("OBJCOPY").unwrap_or("objcopy".into()))
        .arg("--redefine-sym=getenv=rankrun_hwloc_getenv")
        .arg("--redefine-sym=udev_new=rankrun_hwloc_udev_new")
        .arg("--redefine-sym=modff=rankrun_hwloc_modff")
        // Headers of glibc 2.38 and later rename these, which would rule out linking for an older one.
        .args(C23_RENAMED.map(|name| format!("--redefine-sym=__isoc23_{name}={name}")))
        // `udev_new` returns null, so hwloc calls no other udev function, and they may stay undefined.
        .args(["--wildcard", "--weaken-symbol=udev_device_*"])
        .arg("--weaken-symbol=udev_unref")
        .arg(&archive)
        .arg(Path::new(&out).join("libhwloc.a"))
        .status()
        .expect("objcopy, from binutils");
    assert!(status.success(), "objcopy failed on {}", archive.display());
    // An empty archive satisfies hwlocality's `-ludev`. The real library would tie the binary to
    // the build machine's glibc.
    fs::write(Path::new(&out).join("libudev.a"), "!<arch>\n").expect("OUT_DIR is writable");
    // zig's linker resolves `-l` only to a `.so`, so these linker scripts redirect it to the archives.
    for name in ["libhwloc", "libudev"] {
        let script = Path::new(&out).join(format!("{name}.so"));
        fs::write(script, format!("INPUT({name}.a)\n")).expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-link-search=native={out}");
}
