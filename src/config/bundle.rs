//! A config with the files that it reads, so that a gateway elsewhere can judge by it without
//! opening any of its own.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Config, Origin};
use crate::source::{Problem, Source};

/// It holds no secrets, since a config only names those.
#[derive(Debug, Serialize, Deserialize)]
pub struct Bundle {
    text: Source,
    /// By their paths as the config gives them.
    #[serde(default)]
    files: BTreeMap<String, Source>,
}

pub(super) enum Files<'a> {
    Disk,
    Gathering(RefCell<BTreeMap<String, Source>>),
    Bundled(&'a BTreeMap<String, Source>),
}

impl Bundle {
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let (text, files) = (Source::read(path)?, Files::Gathering(RefCell::default()));
        let folder = path.parent().unwrap_or(Path::new(""));
        Config::parse_with(Origin { source: &text, folder, files: &files })?;
        let files = if let Files::Gathering(all) = files { all.take() } else { BTreeMap::new() };
        Ok(Self { text, files })
    }

    pub fn config(&self) -> Result<Config, Problem> {
        let files = &Files::Bundled(&self.files);
        Config::parse_with(Origin { source: &self.text, folder: Path::new(""), files })
    }
}

impl Origin<'_> {
    /// A file that the config names, by way of `read` if it comes from the disk.
    pub(super) fn file(
        &self,
        given: &str,
        read: fn(&Path) -> Result<Source, Problem>,
    ) -> Result<Source, Problem> {
        match self.files {
            Files::Disk => read(&self.path(given)),
            Files::Gathering(all) => read(&self.path(given))
                .inspect(|file| drop(all.borrow_mut().insert(given.into(), file.clone()))),
            Files::Bundled(all) => all.get(given).cloned().ok_or_else(|| {
                Problem::error(format!("the file {given} did not come with the config"))
            }),
        }
    }
}
