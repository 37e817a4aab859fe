//! The report as one page that loads nothing and runs nothing.

use super::{Activity, Body, graph};
pub(super) use crate::approval::escape;
use crate::clock::Time;
use crate::incident::summary::grouped;

const STYLE: &str = "body{font:15px/1.5 system-ui,sans-serif;max-width:72rem;margin:2rem auto;padding:0 1rem}\
    h2{margin:2rem 0 .5rem;font-size:1.15rem}.wide{overflow-x:auto}table{border-collapse:collapse}\
    th,td{text-align:left;vertical-align:top;padding:.2rem 1.2rem .2rem 0;border-bottom:1px solid #8884}\
    svg{font-size:13px;fill:currentColor}rect{fill:#8881;stroke:#888}.edge{fill:none;stroke:#888;stroke-width:1.5}\
    .bar{fill:#888;stroke:none}.title{font-weight:600}.lasting{fill:light-dark(#b3261e,#ff8a80)}small{opacity:.75}";

pub(super) fn render(body: &Body<'_>) -> String {
    let (root, items, count) =
        (body.summary.root, &body.items, |number: usize| grouped(number as u64));
    let mut html = format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <meta name=color-scheme content=\"light dark\"><title>Incident at record {seq}</title><style>{STYLE}</style>\n\
         <h1>Incident at record {seq}</h1><p>At {}, {}. {}<br><small>{}, reported at {}</small>\n",
        time(root.time),
        escape(&root.name()),
        escape(&body.in_short()),
        escape(&root.record),
        time(body.made),
        seq = root.seq,
    );
    let mut section = |title: &str, content: String| {
        html += &format!("<h2>{title}</h2><div class=wide>{content}</div>\n")
    };
    section("What needs a person", list(body.needs_a_person.iter().map(|it| &**it)));
    section(
        "Lineage",
        graph::draw(&body.summary)
            + "<br><small>Each box is an agent's sessions and what they did afterwards. Red cannot be undone.</small>",
    );
    let moments =
        body.timeline.iter().map(|it| [time(it.time), it.seq.to_string(), it.what.clone()]);
    section("Timeline", bars(&body.activity) + &table(["Time", "Record", "What"], moments));
    let states = [
        ("Undone", items.unchanged),
        ("Yet to be rolled back", items.restored + items.deleted),
        ("Changed by someone else since", items.conflicts),
        ("Cannot be restored", items.failed),
    ];
    let left = body.left.iter().map(|it| [it.item.clone(), it.why.clone().unwrap_or_default()]);
    let left = if body.left.is_empty() {
        String::new()
    } else {
        format!("<p>{}", table(["Item", "Why it is left"], left))
    };
    section(
        "What was undone",
        table(
            ["State", "Items"],
            states.into_iter().map(|(state, items)| [state.into(), count(items)]),
        ) + &left,
    );
    let agents = body.agents.iter().map(|(name, it)| {
        [
            (*name).into(),
            grouped(it.sessions),
            grouped(it.writes),
            grouped(it.calls),
            grouped(it.stopped),
        ]
    });
    section("Agents", table(["Agent", "Sessions", "Writes", "Calls", "Stopped"], agents));
    let votes = body.approvals.iter().flat_map(|it| {
        it.approvers.iter().map(move |by| {
            [
                it.seq.to_string(),
                it.action.to_string(),
                by.operator.to_string(),
                by.record.clone(),
                by.comment.clone().unwrap_or_default(),
            ]
        })
    });
    let more = (body.approved_calls > body.approvals.len())
        .then(|| format!("<p>These are the first of {}.", count(body.approved_calls)));
    section(
        "Approvals",
        table(["Call", "Action", "Approved by", "In record", "Comment"], votes)
            + &more.unwrap_or_default(),
    );
    section(
        "Policy versions",
        table(
            ["Version", "Decisions"],
            body.policy_versions
                .iter()
                .map(|(version, decided)| [(*version).into(), grouped(*decided)]),
        ),
    );
    let bounds = serde_json::to_string(body.summary.query)
        .map(|query| format!("It was asked for as {query}."))
        .unwrap_or_default();
    section("What this rests on", list(body.summary.caveats.iter().copied().chain([&*bounds])));
    section("Proof", "This file carries the records in the timeline with their inclusion proofs, and its own digest is in the trace. Check it with <code>aegis trace verify --report FILE --key KEY</code>.".into());
    html
}

fn time(time: Time) -> String {
    format!("{:.19} UTC", time.to_string().replacen('T', " ", 1))
}

fn list<'a>(lines: impl Iterator<Item = &'a str>) -> String {
    match lines.map(|line| format!("<li>{}", escape(line))).collect::<String>() {
        none if none.is_empty() => "Nothing.".into(),
        some => format!("<ul>{some}</ul>"),
    }
}

fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    match rows
        .map(|row| format!("<tr>{}", row.map(|cell| format!("<td>{}", escape(&cell))).concat()))
        .collect::<String>()
    {
        none if none.is_empty() => "None.".into(),
        some => {
            format!("<table><tr>{}{some}</table>", headings.map(|it| format!("<th>{it}")).concat())
        }
    }
}

fn bars(Activity { from, to, calls }: &Activity) -> String {
    let Some(most) = calls.iter().max().filter(|most| **most > 1) else { return String::new() };
    let each = (0..).zip(calls).map(|(at, count): (u64, _)| {
        let height = (count * 60).div_ceil(*most);
        format!(r#"<rect class="bar" x="{}" y="{}" width="9" height="{height}"><title>{}</title></rect>"#, at * 10, 60 - height, grouped(*count))
    });
    format!(
        r#"<svg role="img" aria-label="Calls over time" width="600" height="60">{}</svg><p><small>Calls from {} to {}; the tallest bar is {}.</small></p>"#,
        each.collect::<String>(),
        time(*from),
        time(*to),
        grouped(*most)
    )
}
