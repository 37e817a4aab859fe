//! Where a token comes from.

use std::fs::File;
use std::io::ErrorKind;
use std::path::PathBuf;

use crate::source::{self, Problem};

#[derive(Clone, Debug)]
pub enum Secret {
    File(PathBuf),
    Env(String),
}

impl Secret {
    /// Whether its file cannot be opened for a passing reason, such as a lack of descriptors.
    pub fn is_out_of_reach(&self) -> bool {
        let lasting = [ErrorKind::NotFound, ErrorKind::PermissionDenied];
        matches!(self, Self::File(path) if File::open(path).is_err_and(|error| !lasting.contains(&error.kind())))
    }

    /// Reads the current value. Errors name its source and never quote it.
    pub fn read(&self) -> Result<String, Problem> {
        let (place, text) = match self {
            Self::File(path) => (
                format!("the token file {}", path.display()),
                source::read_text(path).map_err(|error| error.to_string()),
            ),
            Self::Env(name) => (
                // Someone may have put the token itself here.
                if name.len() >= 20 && name.contains(char::is_lowercase) {
                    "the variable that a key such as `token_env` names".into()
                } else {
                    format!("the environment variable {name}")
                },
                std::env::var(name).map_err(|_| "it is not set, or is not UTF-8".to_owned()),
            ),
        };
        let text = text.map_err(|why| Problem::error(format!("cannot read {place}: {why}")))?;
        let token = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{FEFF}');
        if token.is_empty() {
            return Err(Problem::error(format!("{place} is empty")));
        }
        if !token.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
            return Err(Problem::error(format!("{place} must hold one line of printable ASCII")));
        }
        Ok(token.to_owned())
    }
}
