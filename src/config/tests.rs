use super::*;

pub fn parse(text: &str) -> Result<Config, Problem> {
    Config::parse(&Source::new("aegis.toml", text.into()), Path::new("/etc/aegis"))
}

fn problem(text: &str) -> String {
    parse(text).unwrap_err().brief()
}

const PAY: &str = "[upstreams.pay]\nurl = \"http://127.0.0.1:9000\"\n";

#[test]
fn an_empty_file_gives_the_defaults() {
    let config = parse("").unwrap();
    assert_eq!(config.listen.to_string(), "127.0.0.1:7070");
    assert_eq!(config.data_dir, Path::new("/etc/aegis/data"));
    assert_eq!((config.http.max_body, config.http.max_json_depth), (8 << 20, 64));
}

#[test]
fn an_unknown_key_names_its_line_and_the_nearest_key() {
    assert_eq!(
        problem("[agents.a]\n\ntoken_fil = \"t\""),
        "aegis.toml:3: unknown key `token_fil` (did you mean `token_file`?)"
    );
    assert!(problem("mode = \"Shadow\"").contains("did you mean `shadow`"));
    assert!(problem("default_agent = \"biling\"\n[agents.billing]").contains("`billing`?"));
}

#[test]
fn a_negative_or_non_numeric_cost_is_refused() {
    for cost in ["-0.01", "\"free\"", "nan", "inf", "true"] {
        let text = format!("{PAY}[upstreams.pay.tools.a]\nroute = \"GET /\"\ncost = {cost}");
        assert!(problem(&text).starts_with("aegis.toml:5:"), "{cost}");
    }
}

#[test]
fn a_setting_that_could_have_no_effect_is_refused() {
    for setting in ["ca_file = \"ca.pem\"", "token_header = \"x-key\"", "shared = true"] {
        assert!(problem(&format!("{PAY}{setting}")).starts_with("aegis.toml:3:"), "{setting}");
    }
    let opaque = "[upstreams.pay.tools.a]\nroute = \"PUT /\"\nopaque = true\ninput.n = \"integer\"";
    assert!(problem(&format!("{PAY}{opaque}")).contains("opaque"));
    assert!(problem("[checks.a]\nall = \"/to\"").contains("needs `matches`"));
}

#[test]
fn two_tools_may_not_share_a_route() {
    let tools = "[upstreams.pay.tools]\na.route = \"GET /x/{a}\"\nb.route = \"get /x/{b}\"";
    assert!(problem(&format!("{PAY}{tools}")).contains("`a` has the same route"));
}

#[test]
fn nested_input_may_be_written_in_any_toml_form() {
    let shape = |input: &str| {
        let text = format!("{PAY}[upstreams.pay.tools.a]\nroute = \"POST /\"\n{input}");
        parse(&text).unwrap().upstreams["pay"].tools["a"].input.clone()
    };
    let inline = shape("input = { card = { owner = { name = \"string\" } } }");
    assert_eq!(shape("input.card.owner.name = \"string\""), inline);
    assert_eq!(shape("[upstreams.pay.tools.a.input.card.owner]\nname = \"string\""), inline);
}

#[test]
fn sizes_take_units() {
    for (text, bytes) in [("1024", 1024), ("\"2 KiB\"", 2048), ("\"1.5mb\"", 1_500_000)] {
        assert_eq!(parse(&format!("http.max_body = {text}")).unwrap().http.max_body, bytes);
    }
    assert!(problem("[http]\nmax_body = \"8 parsecs\"").starts_with("aegis.toml:2:"));
}

/// A line for each key, with what it takes, as the parser's own errors tell.
fn schema(path: &str, place: &dyn Fn(&str) -> String, lines: &mut String) {
    let complaint = |value: &str| {
        let error = toml::from_str::<super::File>(&place(value)).err();
        error.map(|it| it.message().to_owned()).unwrap_or_default()
    };
    for (step, open, close) in [("", "", ""), (".NAME", "{ a = ", " }"), ("[]", "[", "]")] {
        let within = |value: &str| format!("{open}{value}{close}");
        if let Some(known) = complaint(&within("{ zzz = 1 }")).strip_prefix("unknown field `zzz`") {
            for key in known.split('`').skip(1).step_by(2) {
                let place = |value: &str| place(&within(&format!("{{ {key} = {value} }}")));
                schema(&format!("{path}{step}.{key}"), &place, lines);
            }
            return;
        }
    }
    let expected = ["'zzz'", "{ a = 'zzz' }", "['zzz']", "true", "[[1]]", "{ a = [[1]] }"]
        .into_iter()
        .find_map(|value| Some(complaint(value).split_once("expected ")?.1.to_owned()));
    *lines +=
        &format!("{}: {}\n", path.trim_start_matches('.'), expected.as_deref().unwrap_or("any"));
}

#[test]
fn the_keys_are_as_released() {
    let (mut now, file) =
        (String::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released/config.txt"));
    let document = |table: &str| table.get(1..table.len() - 1).unwrap().trim().to_owned();
    schema("", &document, &mut now);
    if std::env::var_os("BLESS").is_some() {
        std::fs::write(file, &now).unwrap();
    }
    let then = std::fs::read_to_string(file).unwrap();
    let difference = similar::TextDiff::from_lines(&then, &now).unified_diff().to_string();
    assert!(then == now, "the keys have changed. If nothing breaks, set BLESS=1.\n{difference}");
}
