//! `aegis init`.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::Failure;
use crate::keys::new_token;
use crate::segment::write_durably;
use crate::source::Problem;

const CONFIG: &str = include_str!("../../config.example.toml");
const POLICIES: [(&str, &str); 2] = [
    ("policies/memory.cedar", include_str!("../../policies/memory.cedar")),
    ("policies/payments.cedar", include_str!("../../policies/payments.cedar")),
];
const TOKEN: &str = "billing.token";

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Where to write it
    #[arg(default_value = ".")]
    folder: PathBuf,
}

pub(super) fn run(Arguments { folder }: &Arguments, out: &mut dyn Write) -> Result<(), Failure> {
    write(folder)?;
    let enter =
        if folder == Path::new(".") { String::new() } else { format!("cd {}\n  ", quoted(folder)) };
    writeln!(
        out,
        "Wrote aegis.toml, policies/ and {TOKEN}. Start the gateway:\n\n  {enter}aegis serve\n\n\
         Then, from that folder in another terminal:\n\n  \
         curl -X PUT http://127.0.0.1:7070/v1/memory/profile/note \\\n    \
         -H \"Authorization: Bearer $(cat {TOKEN})\" -d '{{\"value\": \"write to ana@example.com\"}}'\n  \
         aegis trace list"
    )?;
    Ok(())
}

/// Writes the starter files, and gives the agent's token. Nothing that exists is replaced.
pub(super) fn write(folder: &Path) -> Result<String, Problem> {
    let files = || POLICIES.into_iter().chain([("aegis.toml", CONFIG)]);
    let mut paths = files().map(|(name, _)| name).chain([TOKEN]).map(|name| folder.join(name));
    if let Some(taken) = paths.rfind(|path| path.symlink_metadata().is_ok()) {
        let problem =
            Problem::error(format!("{} already exists, so nothing was written", taken.display()));
        return Err(problem.help("name an empty folder: aegis init DIR"));
    }
    let write_all = || {
        fs::create_dir_all(folder.join("policies"))?;
        files().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
        if !folder.join(".gitignore").exists() {
            fs::write(folder.join(".gitignore"), "/data/\n*.token\n")?;
        }
        let token = new_token()?;
        write_durably(&folder.join(TOKEN), format!("{token}\n").as_bytes())?;
        Ok(token)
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
