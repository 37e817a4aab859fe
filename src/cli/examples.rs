//! The example in each command's `--help`.

use clap::Command;

/// A line for each command that has no others below it.
const EXAMPLES: &str = include_str!("examples.txt");
const EXIT_CODES: &str = "\n\nExit codes: 0 success, 1 a failed check, 2 a wrong call.";

/// `path` is the command's words after `aegis`, each with a space after it.
pub(super) fn add(command: Command, path: &str) -> Command {
    let own = EXAMPLES.lines().filter(|line| format!("{line} ").starts_with(path));
    let lines: String = own.take(3).map(|line| format!("\n  aegis {line}")).collect();
    let command = command
        .after_help(format!("Example:{lines}{}", if path.is_empty() { EXIT_CODES } else { "" }));
    command.mut_subcommands(|inner| {
        let path = format!("{path}{} ", inner.get_name());
        add(inner, &path)
    })
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};

    use super::*;
    use crate::cli::Cli;

    #[test]
    fn every_command_has_an_example_that_parses() {
        let mut commands = vec![add(Cli::command(), "")];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.contains("\n  aegis "), "`{}` has no example", command.get_name());
            commands.extend(command.get_subcommands().cloned());
        }
        for line in EXAMPLES.lines() {
            let parsed = Cli::try_parse_from(["aegis"].into_iter().chain(line.split(' ')));
            assert_eq!(parsed.err().map(|it| it.to_string()), None, "{line}");
        }
    }
}
