//! `aegis policy key` and `aegis policy bundle`.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::Folder;
use crate::call::is_name;
use crate::cli::{ConfigFile, Failure, count, report, usage};
use crate::clock::Time;
use crate::config::Secret;
use crate::policy::{BundleKey, Signed};
use crate::rollout::Suite;
use crate::segment::write_durably;
use crate::source::Problem;

const KEY_VARIABLE: &str = "AEGIS_BUNDLE_KEY";

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// The file to write
    #[arg(value_name = "FILE")]
    out: PathBuf,
    /// The private key; left out, $AEGIS_BUNDLE_KEY holds it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// What gateways know it by; left out, the config's `bundle.name`
    #[arg(long)]
    name: Option<String>,
    /// Greater than that of every earlier bundle; left out, the time in milliseconds
    #[arg(long, value_name = "N")]
    serial: Option<u64>,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    config: ConfigFile,
}

pub(super) fn key(file: &Path, out: &mut dyn Write) -> Result<(), Failure> {
    if file.symlink_metadata().is_err() {
        let made = BundleKey::invent().and_then(|text| write_durably(file, text.as_bytes()));
        made.map_err(|error| Problem::error(format!("cannot write {}: {error}", file.display())))?;
    }
    Ok(writeln!(out, "{}", BundleKey::parse(&Secret::File(file.into()).read()?)?.public())?)
}

pub(super) fn run(
    Arguments { out: file, key, name, serial, folder, config }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let secret = key.clone().map_or(Secret::Env(KEY_VARIABLE.into()), Secret::File).read();
    let key =
        BundleKey::parse(&secret.map_err(|it| {
            it.help("name the key with --key; `aegis policy key FILE` makes one")
        })?)?;
    let offline = folder.load(config)?;
    let name =
        name.as_deref().map(str::trim).or(offline.config.bundle.as_ref().map(|it| &*it.name));
    let name = name
        .filter(|it| is_name(it))
        .ok_or_else(|| usage("give the bundle a --name, of letters, digits and `_-.:`"))?;
    report(offline.policies.warnings());
    let (cases, _) = Suite::load(offline.bench()).map_err(Failure::Problems)?.run(offline.bench());
    let failed = cases.iter().filter(|it| it.failure.is_some()).count();
    let written = offline
        .policies
        .written()
        .filter(|_| failed == 0 && !cases.is_empty())
        .cloned()
        .ok_or_else(|| {
            let why = if failed == 0 {
                "the policies have no test cases".into()
            } else {
                count(failed, "case fails", "cases fail")
            };
            Problem::error(format!("{why}, so nothing was signed")).help("see `aegis policy test`")
        })?;
    let serial = serial.unwrap_or(Time::now().micros().unsigned_abs() / 1000);
    let text = key.sign(&Signed { name: name.into(), serial, written });
    // A server that reads it meanwhile gets the old one or the new.
    let replace = || {
        let draft = file.with_extension("draft");
        std::fs::write(&draft, text).and_then(|()| std::fs::rename(&draft, file))
    };
    replace()
        .map_err(|error| Problem::error(format!("cannot write {}: {error}", file.display())))?;
    let (policies, cases) =
        (count(offline.policies.len(), "policy", "policies"), count(cases.len(), "case", "cases"));
    Ok(writeln!(
        out,
        "Wrote {}: `{name}`, serial {serial}, {policies} of version {}, tested by {cases}.",
        file.display(),
        offline.policies.version()
    )?)
}
