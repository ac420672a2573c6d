//! The name by which messages and a pool's reports tell one launch from another.

use std::ffi::OsString;

use super::Job;
use crate::Program;

/// How many characters are kept at each end of a longer command line.
const KEPT: usize = 150;

impl Job {
    /// The programs and their arguments on one line, quoted as for a shell. Control characters are
    /// escaped, and the middle of a line of over 300 characters is left out.
    pub fn command_line(&self) -> String {
        let of_program = |program: &Program| {
            let words = [&program.name].into_iter().chain(&program.args);
            words.map(quote).collect::<Vec<_>>().join(" ")
        };
        let line = Vec::from_iter(self.programs.iter().map(of_program)).join(" : ");
        let (head, tail) = (
            line.char_indices().nth(KEPT),
            line.char_indices().nth_back(KEPT - 1),
        );
        match head.zip(tail) {
            Some(((head, _), (tail, _))) if head < tail => {
                format!("{}...{}", &line[..head], &line[tail..])
            }
            _ => line,
        }
    }
}

fn quote(word: &OsString) -> String {
    let word = word.to_string_lossy();
    // shlex also quotes these, which are common in arguments and mean nothing to a shell there.
    let is_plain = |c: char| c.is_alphanumeric() || "-_./=,:+@%".contains(c);
    match shlex::try_quote(&word) {
        _ if !word.is_empty() && word.chars().all(is_plain) => word.to_string(),
        Ok(quoted) if !word.contains(char::is_control) => quoted.into(),
        _ => format!("{word:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_is_one_line_of_bounded_length_that_keeps_its_end() {
        let mut job = Job::new("./case");
        job.args(["n=1", "a b", "x\n"]).program(Program::new("io"));
        assert_eq!(job.command_line(), r#"./case n=1 'a b' "x\n" : io"#);
        let long = Job::new("case")
            .arg("é".repeat(999))
            .arg("17")
            .command_line();
        assert_eq!(long.chars().count(), 303);
        assert!(long.starts_with("case é") && long.ends_with("é 17"));
    }
}
