//! Headings, lines and tables, for a terminal or for a pull request.

use std::io::{self, Write};

use crate::cli::admin::{self, printable};

/// Of a table's rows, so that a comment on a pull request can take it. JSON has them all.
const MAX_ROWS: usize = 40;

#[derive(clap::Args)]
pub(super) struct Style {
    /// How to print it
    #[arg(long, value_enum, default_value = "text", ignore_case = true)]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    #[value(alias = "md")]
    Markdown,
    Json,
}

pub(super) struct Document<'a> {
    is_markdown: bool,
    out: &'a mut dyn Write,
}

impl Style {
    pub fn print<T: serde::Serialize>(
        &self,
        it: &T,
        out: &mut dyn Write,
        write: impl FnOnce(&T, &mut Document<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        match self.json || self.format == Format::Json {
            true => writeln!(out, "{}", serde_json::to_string(it)?),
            false => write(it, &mut Document { is_markdown: self.format == Format::Markdown, out }),
        }
    }
}

impl Document<'_> {
    pub fn title(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "{}{text}", if self.is_markdown { "## " } else { "" })
    }

    pub fn heading(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "\n{}{text}", if self.is_markdown { "### " } else { "" })?;
        if self.is_markdown { writeln!(self.out) } else { Ok(()) }
    }

    /// `text` is our own words.
    pub fn paragraph(&mut self, text: &str) -> io::Result<()> {
        writeln!(self.out, "\n{}", printable(text))
    }

    pub fn table<const N: usize>(
        &mut self,
        headings: [&str; N],
        rows: impl ExactSizeIterator<Item = [String; N]>,
    ) -> io::Result<()> {
        let more = rows.len().saturating_sub(MAX_ROWS);
        let rows = rows.take(MAX_ROWS).map(|row| row.map(|cell| printable(&cell)));
        if self.is_markdown {
            writeln!(self.out, "| {} |\n|{}", headings.join(" | "), "---|".repeat(N))?;
            rows.into_iter().try_for_each(|row| {
                writeln!(self.out, "| {} |", row.map(|it| as_text(&it)).join(" | "))
            })?;
        } else {
            let headings = headings.map(str::to_uppercase);
            admin::table(headings.each_ref().map(String::as_str), rows.collect(), self.out)?;
        }
        if more > 0 {
            self.paragraph(&format!("And {more} more, which --format json lists."))
        } else {
            Ok(())
        }
    }
}

pub(super) fn list(all: impl IntoIterator<Item = impl ToString>) -> String {
    all.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(", ")
}

/// A cell in which nothing is markup, a link or a mention. Only a code span stops the last two.
fn as_text(cell: &str) -> String {
    let is_plain =
        |c: char| c.is_ascii_alphanumeric() || " ,%-".contains(c) || ('▁'..='█').contains(&c);
    if cell
        .replace(|c: char| c == '.' && !cell.contains(char::is_alphabetic), "")
        .chars()
        .all(is_plain)
    {
        return cell.into();
    }
    let fence = "`".repeat(cell.split(|c| c != '`').map(str::len).max().unwrap_or_default() + 1);
    let space = if cell.contains('`') { " " } else { "" };
    // A backslash before the pipe's own would undo it.
    format!("{fence}{space}{}{space}{fence}", cell.replace("\\|", "\\ |").replace('|', "\\|"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn markup_stays_text() {
        let cells = ["1,200", "@team <img>", "a|b", "`](x)"].map(super::as_text);
        assert_eq!(cells, ["1,200", "`@team <img>`", r"`a\|b`", "`` `](x) ``"]);
    }
}
