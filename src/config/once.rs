//! A tool's `once` and `one_at_a_time`.

use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;
use toml::Spanned;

use super::Protocol;
use super::value::{List, Period, Pointer};
use crate::source::{Problem, Source};

/// What makes two calls to a tool the same, and for how long.
#[derive(Clone, Debug)]
pub struct Sameness {
    pub header: Option<HeaderName>,
    pub arguments: Vec<Pointer>,
    /// For `once`, the window. For `one_at_a_time`, how long a call whose outcome is unknown is
    /// taken to be still running.
    pub within: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct SamenessFile {
    header: Option<Spanned<String>>,
    #[serde(default)]
    arguments: List<Pointer>,
    within: Option<Period>,
}

impl SamenessFile {
    pub fn compile(
        self,
        protocol: Protocol,
        usual: Duration,
        source: &Source,
    ) -> Result<Sameness, Problem> {
        let header = self.header.map(|header| {
            let name = header.get_ref().trim().parse::<HeaderName>();
            let message = match name {
                _ if protocol == Protocol::Mcp => {
                    "an MCP call has no headers of its own; name `arguments`"
                }
                _ if !self.arguments.0.is_empty() => "give `header` or `arguments`, not both",
                Ok(name) => return Ok(name),
                Err(_) => "this is not a header's name",
            };
            Err(source.error(header.span(), message))
        });
        Ok(Sameness {
            header: header.transpose()?,
            arguments: self.arguments.0,
            within: self.within.map_or(usual, |period| period.0),
        })
    }
}
