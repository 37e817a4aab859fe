//! From a request's path to a route. It is a guess, which a person reviews.

use crate::call::vocabulary;

/// `path` is as it was captured, or a record's template. Gives it with `{}` for what looks like a value.
pub(super) fn generalise(path: &str) -> String {
    let mut in_collection = false;
    let mut shown = |step: &str| {
        let is_word = step.len() <= 32
            && step.starts_with(|c: char| c.is_ascii_lowercase())
            && step.chars().all(|c| c.is_ascii_alphabetic() || "_-.".contains(c));
        // What follows a plural, as in `/users/alice`, is one of them.
        let is_fixed = vocabulary::is_common(step) || (is_word && !in_collection);
        in_collection = is_fixed && step.ends_with('s');
        is_fixed
    };
    let steps = path.split('/').filter(|step| !step.is_empty());
    let route: String =
        steps.flat_map(|step| ["/", if shown(step) { step } else { "{}" }]).collect();
    if route.is_empty() || path.ends_with('/') { route + "/" } else { route }
}

/// A tool's name, and its route with named parameters. `is_taken` tells the names of its fields.
pub(super) fn name(method: &str, route: &str, is_taken: impl Fn(&str) -> bool) -> (String, String) {
    let (mut words, mut parameters, mut before) =
        (vec![method.to_ascii_lowercase()], Vec::<String>::new(), "");
    let steps = route.split('/').map(|step| {
        let word = std::mem::replace(&mut before, step).replace(['-', '.'], "_");
        if step != "{}" {
            words.extend((!step.is_empty()).then(|| step.replace(['-', '.'], "_")));
            return step.to_owned();
        }
        let mut own = word.strip_suffix('s').map_or("id".into(), |one| format!("{one}_id"));
        while is_taken(&own) || parameters.contains(&own) {
            own += "_in_path";
        }
        parameters.push(own.clone());
        format!("{{{own}}}")
    });
    let named = steps.collect::<Vec<_>>().join("/");
    let ending = if route.trim_end_matches('/').ends_with("{}") { "_by_id" } else { "" };
    (format!("{:.100}{ending}", words.join("_")), format!("{method} {named}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_become_parameters_and_words_stay() {
        let route = generalise("/v1/zebras/alice/feed/4711");
        assert_eq!(route, "/v1/zebras/{}/feed/{}");
        let (tool, route) = name("GET", &route, |it| it == "id");
        assert_eq!(
            [tool, route],
            ["get_v1_zebras_feed_by_id", "GET /v1/zebras/{zebra_id}/feed/{id_in_path}"]
        );
    }
}
