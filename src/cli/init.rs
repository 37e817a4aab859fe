//! `aegis init`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::Failure;
use crate::keys::new_token;
use crate::segment::write_durably;
use crate::source::Problem;

const CONFIG: &str = include_str!("../../config.example.toml");
/// Each starts the part of the config that one pack needs.
const SECTION: &str = "\n## For policies/";
const TOKEN: &str = "billing.token";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where to write it; left out, this folder, or with --from the folder of that file
    folder: Option<PathBuf>,
    /// Put Aegis in front of the `mcpServers` in a desktop client's JSON file, which is left alone
    #[arg(long, value_name = "FILE")]
    from: Option<PathBuf>,
    /// Only these starter packs, each with its policies, its tests and its part of the config
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true, conflicts_with = "from")]
    packs: Vec<Pack>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Pack {
    /// Caps and approvals for refunds
    Payments,
    /// Mail to customers whose addresses the agent never sees
    Email,
    /// An MCP file server, kept to one folder
    Files,
    /// No personal data in memory
    Memory,
    /// Approvals and a quarantine after untrusted input
    Untrusted,
}

impl Pack {
    /// Its name, its policies and its tests.
    fn files(self) -> (&'static str, &'static str, &'static str) {
        macro_rules! pack {
            ($name:literal) => {
                (
                    $name,
                    include_str!(concat!("../../policies/", $name, ".cedar")),
                    include_str!(concat!("../../policies/", $name, ".test.toml")),
                )
            };
        }
        match self {
            Self::Payments => pack!("payments"),
            Self::Email => pack!("email"),
            Self::Files => pack!("files"),
            Self::Memory => pack!("memory"),
            Self::Untrusted => pack!("untrusted"),
        }
    }
}

pub(super) fn run(
    Arguments { folder, from, packs }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    if let Some(file) = from {
        return super::import::run(file, folder.as_deref(), out);
    }
    let folder = folder.as_deref().unwrap_or(Path::new("."));
    let (chosen, others): (Vec<_>, Vec<_>) =
        Pack::value_variants().iter().partition(|it| packs.is_empty() || packs.contains(it));
    write(folder, &chosen)?;
    let names = |packs: &[Pack]| packs.iter().map(|it| it.files().0).collect::<Vec<_>>().join(", ");
    let offer = if others.is_empty() {
        "--packs picks fewer".into()
    } else {
        format!("there are also {}", names(&others))
    };
    writeln!(
        out,
        "Wrote aegis.toml, {TOKEN} and policies/, with the packs {} ({offer}).",
        names(&chosen)
    )?;
    let enter =
        if folder == Path::new(".") { String::new() } else { format!("cd {}\n  ", quoted(folder)) };
    writeln!(
        out,
        "Test the policies, and start the gateway:\n\n  {enter}aegis policy test\n  aegis serve\n"
    )?;
    writeln!(
        out,
        "The console is then at http://127.0.0.1:7071/console/, and data/admin.token signs you in."
    )?;
    if chosen.contains(&Pack::Memory) {
        writeln!(
            out,
            "From that folder, in another terminal:\n\n  \
             curl -X PUT http://127.0.0.1:7070/v1/memory/profile/note \\\n    \
             -H \"Authorization: Bearer $(cat {TOKEN})\" -d '{{\"value\": \"write to ana@example.com\"}}'\n  \
             aegis trace list"
        )?;
    }
    Ok(())
}

/// Writes the starter files, and gives the agent's token.
pub(super) fn write(folder: &Path, packs: &[Pack]) -> Result<String, Problem> {
    let (token, mut sections) =
        (new_token().map_err(|error| Problem::error(error.to_string()))?, CONFIG.split(SECTION));
    let (mut config, mut files) = (sections.next().unwrap_or_default().to_owned(), Vec::new());
    for (name, policies, tests) in packs.iter().map(|pack| pack.files()) {
        config.extend(
            sections.clone().filter(|it| it.starts_with(name)).flat_map(|it| [SECTION, it]),
        );
        files.extend([
            (format!("policies/{name}.cedar"), policies.into()),
            (format!("policies/{name}.test.toml"), tests.into()),
        ]);
    }
    files.push(("aegis.toml".into(), config));
    write_new(folder, &files, &[(TOKEN.into(), format!("{token}\n"))]).map(|()| token)
}

/// A file's path below the folder, and its text.
pub(super) type NewFile = (String, String);

pub(super) fn refuse_existing<'a>(
    folder: &Path,
    names: impl Iterator<Item = &'a str>,
) -> Result<(), Problem> {
    let Some(taken) =
        names.map(|name| folder.join(name)).filter(|path| path.symlink_metadata().is_ok()).last()
    else {
        return Ok(());
    };
    let problem =
        Problem::error(format!("{} already exists, so nothing was written", taken.display()));
    Err(problem.help("name an empty folder: aegis init DIR"))
}

/// Only their owner can read `secrets`. Nothing that exists is replaced.
pub(super) fn write_new(
    folder: &Path,
    files: &[NewFile],
    secrets: &[NewFile],
) -> Result<(), Problem> {
    refuse_existing(folder, secrets.iter().chain(files).map(|(name, _)| name.as_str()))?;
    let write_all = || {
        for (name, _) in files.iter().chain(secrets) {
            fs::create_dir_all(folder.join(name).parent().unwrap_or(folder))?;
        }
        files.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        if !folder.join(".gitignore").exists() {
            fs::write(
                folder.join(".gitignore"),
                "/data/\n/secrets/\n*.key\n*.secret\n*.tar\n*.token\n",
            )?;
        }
        secrets
            .iter()
            .try_for_each(|(name, text)| write_durably(&folder.join(name), text.as_bytes()))
    };
    write_all().map_err(|error: io::Error| {
        Problem::error(format!("cannot write to {}: {error}", folder.display()))
    })
}

/// A path as one word for a shell.
fn quoted(path: &Path) -> String {
    let text = path.display().to_string();
    let plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
