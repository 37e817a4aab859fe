//! Where a config's gateway is, read without checking the rest of the file.

use std::path::{Path, PathBuf};

use toml::de::DeTable;

use crate::source::Source;

#[derive(Debug)]
pub struct Whereabouts {
    pub data_dir: PathBuf,
    /// The file seems to name another folder, in a way that cannot be read.
    pub is_doubtful: bool,
    pub admin_certificate: Option<PathBuf>,
}

impl Whereabouts {
    /// What cannot be read has its default.
    pub fn read(config: &Path) -> Self {
        let source = Source::read(config).ok();
        let (table, _mistakes) =
            DeTable::parse_recoverable(source.as_ref().map_or("", Source::text));
        let (table, folder) = (table.get_ref(), config.parent().unwrap_or(Path::new("")));
        let data_dir = table.get("data_dir").and_then(|value| value.get_ref().as_str());
        let certificate = table
            .get("admin_tls")
            .and_then(|tls| tls.get_ref().get("cert_file")?.get_ref().as_str());
        let letters =
            |line: &str| line.to_lowercase().replace(|c: char| !c.is_alphabetic() && c != '#', "");
        let mut lines = source.iter().flat_map(|source| source.text().lines());
        Self {
            is_doubtful: data_dir.is_none() && lines.any(|line| letters(line).starts_with("data")),
            data_dir: folder.join(data_dir.unwrap_or("data").trim()),
            admin_certificate: certificate.map(|file| folder.join(file.trim())),
        }
    }
}
