//! `aegis policy draft`.

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use super::Past;
use crate::cli::admin::{self, printable};
use crate::cli::incident::Output;
use crate::cli::{Failure, usage};
use crate::incident::counted;
use crate::rollout::Draft;
use crate::source::Problem;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Write tools.toml and drafted.cedar to this folder; left out, they are printed
    #[arg(long, short, value_name = "DIR", conflicts_with = "json")]
    out: Option<PathBuf>,
    #[command(flatten)]
    past: Past,
    #[command(flatten)]
    output: Output,
}

pub(super) fn run(
    Arguments { out: folder, past, output }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let names = ["tools.toml", "drafted.cedar"];
    if let Some(file) = folder
        .iter()
        .flat_map(|it| names.map(|name| it.join(name)))
        .find(|it| it.symlink_metadata().is_ok())
    {
        return Err(usage(format!("{} already exists, so nothing was written", file.display())));
    }
    let reply = output.reach.connect()?.job("/v1/policy/draft", past)?;
    let Draft { calls, tools, policies, notes } = admin::parse(&reply)?;
    output.show(&reply, out, |_, out| {
        notes.iter().try_for_each(|note| writeln!(std::io::stderr(), "note: {}", printable(note)))?;
        if calls == 0 {
            let problem = Problem::error("no calls went through in that time, so there is nothing to draft from");
            return Err(problem.help(r#"let your agents work for a while with `mode = "shadow"`"#).into());
        }
        let calls = counted(calls, "call");
        let texts = [
            format!("\n# Drafted from {calls}. Add this to the end of the config; it closes these upstreams.\n{tools}"),
            format!("// Drafted from {calls}. It permits whatever was done, so strike what should not have been.\n{policies}"),
        ];
        let Some(folder) = folder else { return Ok(write!(out, "{}", texts.join("\n").trim_start())?) };
        let written = fs::create_dir_all(folder).and_then(|()| names.iter().zip(texts).try_for_each(|(name, text)| fs::write(folder.join(name), text)));
        written.map_err(|error| Problem::error(format!("cannot write to {}: {error}", folder.display())))?;
        let (config, folder) = (output.reach.config.config.display(), folder.display());
        Ok(writeln!(
            out,
            "Wrote {folder}/tools.toml and {folder}/drafted.cedar, from {calls}. Review them, add your other policies to {folder}, and then:\n\n  \
             cat {config} {folder}/tools.toml > next.toml\n  aegis policy backtest {folder} --with-config next.toml"
        )?)
    })
}
