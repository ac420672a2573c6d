//! Open MPI 5's `--runtime-options`, a list of directives that mostly have flags of their own.

use std::ffi::OsStr;

use super::UsageError;
use super::values;

/// Each directive, and the flag that it stands for. With none, it asks for what rankrun does anyway.
const DIRECTIVES: [(&str, &str); 22] = [
    ("abort-nonzero-status", "--abort-on-failure"),
    ("aggregate-help-messages", ""),
    ("autorestart", "--autorestart"),
    ("continuous", "--continuous"),
    ("default-exec-agent", ""),
    ("donotlaunch", "--dry-run"),
    ("error-nonzero-status", "--abort-on-failure"),
    ("exec-agent", "--exec-agent="),
    ("fwd-environment", ""),
    ("get-stack-traces", "--stacks"),
    ("max-restarts", "--max-restarts="),
    ("notifyerrors", "--notifyerrors"),
    ("output-proctable", "--output-proctable"),
    ("recoverable", "--recoverable"),
    (
        "report-child-jobs-separately",
        "--report-child-jobs-separately",
    ),
    ("report-state-on-timeout", ""),
    ("show-progress", ""),
    ("spawn-timeout", "--start-timeout="),
    ("stop-in-app", "--stop-in-app"),
    ("stop-in-init", "--stop-in-init"),
    ("stop-on-exec", "--stop-on-exec"),
    ("timeout", "--timeout="),
];

/// The flags that `word` stands for, if it is a `--runtime-options=LIST`.
pub(super) fn expand(word: &OsStr) -> Option<Result<Vec<String>, UsageError>> {
    let list = word.to_str()?.strip_prefix("--runtime-options=")?;
    let flags = list.split(',').map(flag_for);
    Some(flags.filter_map(Result::transpose).collect())
}

/// As in Open MPI, case does not matter, and a name may be cut short while it stays unambiguous.
fn flag_for(directive: &str) -> Result<Option<String>, UsageError> {
    let invalid = |why: &str| {
        let directive = directive.escape_debug();
        UsageError(format!(
            "invalid value '{directive}' for --runtime-options: {why}"
        ))
    };
    let (name, value) = directive.split_once('=').unwrap_or((directive, ""));
    let name = name.to_ascii_lowercase();
    let mut known = DIRECTIVES.iter().filter(|it| it.0.starts_with(&name));
    let (Some((_, flag)), None) = (known.next(), known.next()) else {
        return Err(invalid("it does not name one of Open MPI's directives"));
    };
    if flag.ends_with("timeout=") {
        let seconds = seconds(value).ok_or_else(|| invalid("give [[HOURS:]MINUTES:]SECONDS"))?;
        return Ok((seconds > 0).then(|| format!("{flag}{seconds}")));
    }
    if flag.ends_with('=') {
        return Ok(Some(format!("{flag}{value}")));
    }
    let is_off = values::boolean(value) == Ok(false);
    Ok((!flag.is_empty() && !is_off).then(|| (*flag).into()))
}

/// Reads `[[[DAYS:]HOURS:]MINUTES:]SECONDS`.
fn seconds(text: &str) -> Option<u64> {
    let mut units = [1, 60, 3600, 86_400].into_iter();
    let field = |field: &str| Some(u64::from(field.parse::<u32>().ok()?) * units.next()?);
    text.rsplit(':').map(field).sum()
}
