//! Which declared tool a request is.

use std::cmp::Reverse;
use std::ops::Range;

use http::Method;
use rustc_hash::FxHashMap;

use crate::call::{Code, Name, Part, Refusal, vocabulary};
use crate::config::{Segment, ToolConfig};
use crate::protocol::path::{Path, decode};

/// Tools by their method and their number of segments, the most specific first.
#[derive(Debug)]
pub struct Routes(FxHashMap<(Method, usize), Vec<(Name, ToolConfig)>>);

#[derive(Debug)]
pub(in crate::protocol) struct Matched<'a> {
    pub name: &'a Name,
    pub tool: &'a ToolConfig,
}

impl Routes {
    pub fn new<'a>(tools: impl Iterator<Item = (Name, &'a ToolConfig)>) -> Self {
        let mut routes = FxHashMap::<_, Vec<_>>::default();
        for (name, tool) in tools {
            let key = (tool.route.method.clone(), tool.route.segments.len());
            routes.entry(key).or_default().push((name, tool.clone()));
        }
        let fixed = |segment: &Segment| {
            Reverse((segment.parameter.is_none(), segment.prefix.len() + segment.suffix.len()))
        };
        for tools in routes.values_mut() {
            tools.sort_by_cached_key(|(_, tool)| {
                tool.route.segments.iter().map(fixed).collect::<Vec<_>>()
            });
        }
        Self(routes)
    }

    fn unknown(&self) -> Refusal {
        let mut routes: Vec<_> =
            self.0.values().flatten().take(9).map(|(_, tool)| tool.route.to_string()).collect();
        routes.sort();
        let listed = if routes.len() < 9 {
            format!("; it has {}", routes.join(", "))
        } else {
            String::new()
        };
        Refusal::new(
            Code::UnknownTool,
            format!("no tool of this upstream has that method and path{listed}"),
        )
    }

    /// The tool of a request such as `GET /orders/7`, and its path's parameters.
    pub fn of_line(&self, line: &str) -> Result<(&Name, &ToolConfig, Vec<Part>), Refusal> {
        let (method, path) = line.split_once(' ').ok_or_else(|| self.unknown())?;
        let (method, path) = (method.parse().map_err(|_| self.unknown())?, Path::normalise(path));
        let matched = self.find(&method, &path)?.ok_or_else(|| self.unknown())?;
        Ok((matched.name, matched.tool, matched.parameters(&path)?))
    }

    /// Whether it matters to `of_line` what each `{}` in a record's template stood for.
    pub fn depends_on_blanks(&self, template: &str) -> bool {
        let (method, path) = template.split_once(' ').unwrap_or_default();
        let steps = Vec::from_iter(path.split('/').filter(|step| !step.is_empty()));
        let tools = method.parse().ok().and_then(|method| self.0.get(&(method, steps.len())));
        tools.into_iter().flatten().any(|(_, tool)| {
            let pairs = || tool.route.segments.iter().zip(&steps);
            let is_fixed = |it: &Segment| !(it.prefix.is_empty() && it.suffix.is_empty());
            let is_shown =
                |it: &Segment| it.parameter.is_none() && vocabulary::is_common(&it.prefix);
            pairs().all(|(it, step)| {
                if *step == "{}" { !is_shown(it) } else { value_span(it, step, str::eq).is_some() }
            }) && pairs().any(|(it, step)| *step == "{}" && is_fixed(it))
        })
    }

    /// `None` on an open upstream.
    pub(in crate::protocol) fn find(
        &self,
        method: &Method,
        path: &Path,
    ) -> Result<Option<Matched<'_>>, Refusal> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let tools = self
            .0
            .get(&(method.clone(), path.segments.len()))
            .map(Vec::as_slice)
            .unwrap_or_default();
        let best = |fits: fn(&Segment, &str) -> bool| {
            let mut fitting = tools.iter().filter(|(_, tool)| {
                tool.route.segments.iter().zip(&path.segments).all(|(a, b)| fits(a, b))
            });
            let first = fitting.next()?;
            let same = |tool: &ToolConfig| {
                tool.route.pattern().trim_end_matches('/')
                    == first.1.route.pattern().trim_end_matches('/')
            };
            let exact = (first.1.route.trailing_slash != path.trailing_slash)
                .then(|| fitting.find(|(_, tool)| same(tool)));
            Some(exact.flatten().unwrap_or(first))
        };
        let Some((name, tool)) =
            best(|segment, given| value_span(segment, &decode(given), str::eq).is_some())
        else {
            return Err(self.unknown());
        };
        // Express ignores case and Tomcat drops `;...`, so they might run a more specific tool.
        let loosely = |segment: &Segment, given: &str| {
            let given = decode(given);
            [Some(&*given), given.split(';').next()]
                .iter()
                .flatten()
                .any(|given| value_span(segment, given, str::eq_ignore_ascii_case).is_some())
        };
        if tool.route.parameters().next().is_some()
            && best(loosely).is_some_and(|(other, _)| other != name)
        {
            return Err(Refusal::new(
                Code::Ambiguous,
                "the path could be taken for that of another tool",
            ));
        }
        Ok(Some(Matched { name, tool }))
    }
}

/// Where the parameter's value is in a decoded segment, if the segment fits.
fn value_span(
    segment: &Segment,
    given: &str,
    equal: fn(&str, &str) -> bool,
) -> Option<Range<usize>> {
    let span = segment.prefix.len()..given.len().checked_sub(segment.suffix.len())?;
    let fits = equal(given.get(..span.start)?, &segment.prefix)
        && equal(given.get(span.end..)?, &segment.suffix);
    (fits && given.get(span.clone())?.is_empty() == segment.parameter.is_none()).then_some(span)
}

impl Matched<'_> {
    /// The path's parameters, in order, each as it is encoded in the path.
    pub fn parameters(&self, path: &Path) -> Result<Vec<Part>, Refusal> {
        let part = |(segment, given): (&Segment, &String)| {
            let name = segment.parameter.clone()?;
            Some(Part::path(split(segment, given)[1].to_owned().into(), Some(name)))
        };
        self.tool.route.segments.iter().zip(&path.segments).filter_map(part).collect()
    }

    /// The path to send: the route's own ending, and `values` in place of its parameters if given.
    pub fn path<'a>(&self, path: &'a Path, mut values: impl Iterator<Item = &'a str>) -> String {
        let mut out = String::new();
        for (segment, given) in self.tool.route.segments.iter().zip(&path.segments) {
            let [prefix, value, suffix] = split(segment, given);
            let value = segment.parameter.as_ref().and_then(|_| values.next()).unwrap_or(value);
            out.extend(["/", prefix, value, suffix]);
        }
        let slash = self.tool.route.trailing_slash || (out.is_empty() && path.trailing_slash);
        out + if slash { "/" } else { "" }
    }
}

/// Splits an encoded segment that fits into its prefix, value and suffix.
fn split<'a>(segment: &Segment, given: &'a str) -> [&'a str; 3] {
    let skip = |text: &'a str, bytes: usize| {
        let end = (0..bytes)
            .fold(0, |at, _| at + if text.as_bytes().get(at) == Some(&b'%') { 3 } else { 1 });
        text.split_at_checked(end).unwrap_or((text, ""))
    };
    let (prefix, rest) = skip(given, segment.prefix.len());
    let (value, suffix) = skip(rest, decode(rest).len().saturating_sub(segment.suffix.len()));
    [prefix, value, suffix]
}
