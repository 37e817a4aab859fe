//! What a call costs: as far as its request tells, and then as its reply does.

use std::sync::Arc;

use crate::call::{Arguments, Code, Cost, Item, Refusal};
use crate::config::{Price, ToolConfig};
use crate::json::{Scaled, Value};

const UNIT: u128 = 1_000_000_000;
/// Prose in English has about four bytes a token, and JSON and other languages have fewer.
const BYTES_A_TOKEN: u128 = 3;
/// Set aside for the answer where the request does not bound it.
const USUAL_OUTPUT: u128 = 1024;

/// Where OpenAI's, Anthropic's and Google's APIs bound the answer, and ask for several.
const MAX_OUTPUT: [&[&str]; 4] = [
    &["max_tokens"],
    &["max_completion_tokens"],
    &["max_output_tokens"],
    &["generationConfig", "maxOutputTokens"],
];
const CHOICES: [&[&str]; 2] = [&["n"], &["generationConfig", "candidateCount"]];
/// Where they report usage, in a whole reply or in an event.
const USAGE: [&[&str]; 4] =
    [&["usage"], &["response", "usage"], &["message", "usage"], &["usageMetadata"]];
/// The counts there, each with whether it is of output. Those on one line are names for one count.
const COUNTS: [(&[&str], bool); 5] = [
    (&["prompt_tokens", "input_tokens", "promptTokenCount"], false),
    (&["cache_creation_input_tokens"], false),
    (&["cache_read_input_tokens"], false),
    (&["completion_tokens", "output_tokens", "candidatesTokenCount"], true),
    (&["thoughtsTokenCount"], true),
];

/// Follows a reply, for the part of the cost that it tells.
#[derive(Debug)]
pub struct Meter {
    price: Arc<Price>,
    /// What the request settles.
    known: Cost,
    reserved: Cost,
    input_guess: u128,
    /// Streams report running totals, so the largest of each number counts.
    tokens: [Option<u128>; COUNTS.len()],
    units: Vec<Option<u128>>,
    pieces: u128,
    /// The stream has said that it is over, even if its client leaves before it closes.
    ended: bool,
}

/// The cost to reserve, and a meter if the reply can change it.
pub fn estimate(
    tool: &ToolConfig,
    item: &Item,
) -> Result<(Option<Cost>, Option<Box<Meter>>), Refusal> {
    let Some(price) = &tool.cost else { return Ok((None, None)) };
    let mut known = price.fixed;
    for (pointer, unit) in &price.arguments {
        let mut sum = None;
        let read = item.select(&pointer.steps, tool.input.fields(), &mut |value| {
            sum = Some(sum.unwrap_or(0_u128).saturating_add(quantity(value)?));
            Some(())
        });
        let reason = || {
            format!(
                "the call's cost is taken from `{}`, which must be given once, as a number that is not negative",
                pointer.text
            )
        };
        let sum = read.and(sum).ok_or_else(|| Refusal::new(Code::InvalidArguments, reason()))?;
        known = known.plus(unit.times(sum));
    }
    if !price.reads_reply() {
        return Ok((Some(known), None));
    }
    let bytes: usize = item.parts.iter().map(|part| part.raw().len()).sum();
    let input_guess = (bytes as u128).div_ceil(BYTES_A_TOKEN);
    let largest = |paths: &[&[&str]]| {
        let roots = item.arguments().map(|arguments| arguments.root);
        roots.flat_map(|root| paths.iter().filter_map(move |path| count(at(root, path)?))).max()
    };
    let output = largest(&MAX_OUTPUT).unwrap_or(USUAL_OUTPUT);
    let output = output.saturating_mul(largest(&CHOICES).unwrap_or(1).max(1));
    let reserved = price.reserve.unwrap_or_else(|| of_tokens(price, input_guess, output));
    let (tokens, units) = (Default::default(), vec![None; price.reply.len()]);
    let meter = Meter {
        price: price.clone(),
        known,
        reserved,
        input_guess,
        tokens,
        units,
        pieces: 0,
        ended: false,
    };
    // A budget does not stop what is free, and this may yet cost something.
    Ok((Some(known.plus(reserved).max(Cost::from_billionths(1))), Some(meter.into())))
}

impl Meter {
    /// Takes a whole reply, or one event or line of it.
    pub fn read(&mut self, item: &Item) {
        self.pieces += 1;
        self.ended |= item.parts.first().is_some_and(|part| part.raw().trim_ascii() == b"[DONE]");
        for root in item.arguments().map(|arguments| arguments.root) {
            let sort = root.get("type").and_then(Value::as_str);
            self.ended |= matches!(sort.as_deref(), Some("message_stop" | "response.completed"));
            for usage in USAGE.iter().filter_map(|path| at(root, path)) {
                for (most, (names, _)) in self.tokens.iter_mut().zip(COUNTS) {
                    *most =
                        (*most).max(names.iter().filter_map(|name| count(usage.get(name)?)).max());
                }
            }
        }
        for (most, (pointer, _)) in self.units.iter_mut().zip(&self.price.reply) {
            let mut sum = None;
            item.select(&pointer.steps, &[], &mut |value| {
                // Payment APIs often give amounts as strings.
                let units = quantity(Arguments { untyped: true, ..value })?;
                sum = Some(sum.unwrap_or(0_u128).saturating_add(units));
                Some(())
            });
            *most = (*most).max(sum);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    /// `whole` says that all of the reply was read. One that tells nothing, or is cut short, never
    /// costs less than was reserved: an agent must not gain by hiding its usage or by hanging up.
    pub fn settle(&self, status: Option<u16>, whole: bool) -> Cost {
        let side = |output| {
            let counts = self.tokens.iter().zip(COUNTS).filter(move |(_, (_, is))| *is == output);
            counts.filter_map(|(count, _)| *count).reduce(u128::saturating_add)
        };
        let (input, output) = (side(false), side(true));
        let told_tokens = self.price.tokens.is_none() || input.or(output).is_some();
        let told = told_tokens && self.units.iter().all(Option::is_some);
        let priced = self.units.iter().zip(&self.price.reply);
        let units = priced.fold(Cost::default(), |sum, (units, (_, unit))| {
            sum.plus(unit.times(units.unwrap_or(0)))
        });
        let (told_so_far, failed) = (
            of_tokens(&self.price, input.unwrap_or(0), output.unwrap_or(0)),
            status.is_some_and(|status| status >= 400),
        );
        self.known.plus(match (told || failed) && (whole || self.ended) {
            true => told_so_far.plus(units),
            // Each event of a stream holds about one token.
            false => {
                let (input, output) =
                    (input.unwrap_or(self.input_guess), output.unwrap_or(0).max(self.pieces));
                of_tokens(&self.price, input, output).plus(units).max(self.reserved)
            }
        })
    }
}

fn of_tokens(price: &Price, input: u128, output: u128) -> Cost {
    let [of_input, of_output] = price.tokens.unwrap_or_default();
    of_input.times(input.saturating_mul(UNIT)).plus(of_output.times(output.saturating_mul(UNIT)))
}

/// In billionths, rounded up.
fn quantity(value: Arguments<'_>) -> Option<u128> {
    value
        .number(9)
        .filter(|number| number.floor >= 0)
        .and_then(|number| number.ceil.try_into().ok())
}

fn count(value: Value<'_>) -> Option<u128> {
    Scaled::parse(value.raw().trim_matches('"'), 0)?.ceil.try_into().ok()
}

fn at<'a>(root: Value<'a>, path: &[&str]) -> Option<Value<'a>> {
    path.iter().try_fold(root, |value, key| value.get(key))
}
