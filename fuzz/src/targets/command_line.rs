//! The command line, with the variables and files that it reads. The input is [`Settings`]: `args`
//! has the arguments with a space between them, and the rest are variables.
//!
//! - A refusal gives its cause alone, in rankrun's words and not in clap's.
//! - Words after the program are its own, whatever they look like.
//! - A dry run gives each program the ranks that it asks for, and a binding for every rank.
//! - The same words in a config file place the ranks alike.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use rankrun::Job;
use rankrun::cli::{Environment, Invocation, LaunchOptions, parse_for};
use rankrun::placement::Placement;

use super::Target;
use super::settings::Settings;

pub(super) const TARGET: Target = Target {
    name: "command-line",
    run,
    seeds,
    findings: &[],
};

/// A larger job is not planned, since that would take the time of thousands of inputs.
const MAX_PLANNED: u32 = 300;
const PROGRAMS_OWN: [&str; 4] = ["-n", "", "--help", "--"];

fn run(input: &[u8]) -> bool {
    let (settings, file) = Settings::read(input);
    let owned = |(name, value): &(&OsStr, &OsStr)| (name.into(), value.into());
    let environment: Environment = settings.0.iter().map(owned).collect();
    let line = settings.get("args").unwrap_or_default().as_bytes();
    let words = line.split(|&byte| byte == b' ');
    let words = Vec::from_iter(words.map(|word| OsStr::from_bytes(word).to_owned()));

    let launch = match parse(words.clone(), &environment) {
        Ok(Some(launch)) if launch.pool.is_none() => launch,
        other => return other.is_ok(),
    };
    let Some(placement) = place(&launch.job) else {
        return true;
    };
    check_dry_run(&launch.job);
    // With a config file or `--check`, the line may have no program.
    if !file.is_empty() || launch.check {
        return true;
    }

    let longer = [&words[..], &PROGRAMS_OWN.map(OsString::from)].concat();
    let longer = parse(longer, &environment).unwrap().unwrap().job;
    let mut expected = launch.job.programs().last().unwrap().clone();
    assert_eq!(
        format!("{:?}", longer.programs().last().unwrap()),
        format!("{:?}", expected.args(PROGRAMS_OWN))
    );

    // A config file cannot quote a carriage return, which ends its line.
    if !line.contains(&b'\r') {
        let quoted = shlex::bytes::try_join(words.iter().map(|word| word.as_bytes())).unwrap();
        std::fs::write("config", quoted).unwrap();
        let from_file = parse(vec!["-configfile".into(), "config".into()], &environment);
        std::fs::remove_file("config").unwrap();
        assert_eq!(place(&from_file.unwrap().unwrap().job), Some(placement));
    }
    true
}

/// `None` if the line asks for no launch.
fn parse(
    words: Vec<OsString>,
    environment: &Environment,
) -> Result<Option<Box<LaunchOptions>>, String> {
    match parse_for(words, Vec::new(), Vec::new(), environment) {
        Ok(Invocation::Launch(launch)) => Ok(Some(launch)),
        Ok(Invocation::Print(_) | Invocation::Status(_)) => Ok(None),
        Err(error) => {
            let message = error.to_string();
            let is_claps = message.starts_with("error:") || message.contains("\nUsage:");
            assert!(!message.is_empty() && !is_claps, "{message}");
            Err(message)
        }
    }
}

/// The placement on hosts of 8 cores, if there is one and it is small.
fn place(job: &Job) -> Option<Placement> {
    let request = job.placement_request();
    let hosts = request.hosts().ok()?.len();
    let placement = request.place(&vec![8; hosts]).ok()?;
    for (part, request) in (0..).zip(&request.parts) {
        let runs = placement.runs.iter().filter(|run| run.part == part);
        let ranks: u32 = runs.map(|run| run.count).sum();
        assert!(ranks > 0 && request.ranks.is_none_or(|wanted| wanted == ranks));
    }
    (placement.size().max(hosts as u32) <= MAX_PLANNED).then_some(placement)
}

fn check_dry_run(job: &Job) {
    let Ok(plan) = job.plan_for("package:2 core:4 pu:1") else {
        return;
    };
    for (host, ranks) in plan.hosts.iter().zip(plan.placement.ranks_by_host()) {
        let bound = host.iter().flat_map(|host| &host.ranks);
        assert_eq!(bound.count(), ranks as usize);
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "args=-np 3 -hosts a:2,b -rr -l -genv A 1 -genvlist A,B prog x : -n 1 -env C=2 -wdir /tmp prog",
        "args=--np=4 -H a,a,b --map-by node --bind-to none -x A=1 --mca btl self --tag-output -- prog -n",
        "args=-n 4 -ppn 2 --hosts n[1-3] --exclude n2 --timeout 1.5 --grace 2 --dry-run --json prog",
        "args=-n 2 --cpu-bind depth -d 2 -s all -prepend-pattern %r: --stall-timeout 5 --fan-out 2 prog",
        "args=-n 2 --bind-to core prog : -n 1 --map-by socket --gpus-per-rank 1 prog",
        "args=-launcher ssh -launcher-exec rsh --restarts 2 --spare-hosts 1 --stage x -hosts a,b -n 1 prog",
        "args=--pool -hosts a:2 -- script : x",
        "args=--check -hostfile f\nFILE\na:2\nb slots=2\n",
        "args=-configfile f\nFILE\n-genv A 'x y' # note\n-n 1 -host a \\\n prog\n-n 2 -host b prog\n",
        "args=--rankfile f prog\nFILE\nrank 0=a slot=0\nrank 1=b slot=1\n",
        "args=--tune f prog\nFILE\nrmaps_base_mapping_policy = node\n-x A=1 --mca btl self\n",
        "args=prog\nSLURM_JOB_NODELIST=n[1-2]\nSLURM_TASKS_PER_NODE=2(x2)\nI_MPI_PERHOST=1\nMPIEXEC_TIMEOUT=9",
        "args=--gpus-per-rank 1 prog\nPBS_GPUFILE=f\nFILE\na-gpu0\n",
    ];
    seeds.map(Vec::from).into()
}
