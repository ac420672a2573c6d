//! Makes up a cluster out of this machine: `custom-bootstrap HOSTS PROGRAM [ARGS]`.
//!
//! Each host is a namespace with a name of its own. A bootstrap is any command that runs the proxy
//! somewhere and passes standard input and output through, so `kubectl exec -i` or a site's own
//! remote shell would go in the same place.

use std::error::Error;
use std::ffi::OsString;
use std::process::ExitCode;

use rankrun::{Job, Launcher, Output, Sink, blocking};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    rankrun::serve_if_proxy();

    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let [hosts, program, args @ ..] = &args[..] else {
        return Err("usage: custom-bootstrap HOSTS PROGRAM [ARGS]".into());
    };
    let mut launcher = Launcher::default();
    launcher.custom(|host, proxy| {
        // The name and the proxy are the script's arguments, so that the shell reads neither.
        let script = r#"hostname "$0" && exec "$@""#;
        let prefix = [
            "unshare",
            "--map-root-user",
            "--uts",
            "sh",
            "-c",
            script,
            host,
        ];
        prefix
            .into_iter()
            .map(OsString::from)
            .chain(proxy.iter().cloned())
            .collect()
    });

    let mut job = Job::new(program);
    job.args(args)
        .hosts(hosts.to_string_lossy().parse()?)
        .launcher(launcher);
    job.stdout(Output::Sink(Sink::stdout()))
        .stderr(Output::Sink(Sink::stderr()));
    let outcome = blocking::run(&job);
    for failure in &outcome.failures {
        eprintln!("{failure}");
    }
    Ok(outcome.code().into())
}
