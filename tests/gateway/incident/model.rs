//! Random histories, against a model that knows of every write whether it is tainted.

use std::collections::{BTreeMap, BTreeSet};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

const SESSIONS: usize = 8;
const KEYS: usize = 7;

/// A value, or `None` for a deletion; and whether it is tainted.
type Written = (Option<usize>, bool);

#[derive(Default)]
struct Model {
    items: BTreeMap<String, Vec<Written>>,
    log: Vec<Written>,
    tainted: BTreeSet<usize>,
    steps: Vec<usize>,
}

impl Model {
    fn current(&self, path: &str) -> Written {
        self.items.get(path).and_then(|versions| versions.last().copied()).unwrap_or_default()
    }

    /// What follows the last mark that it was emptied, among the writes that `count`.
    fn entries(&self, count: impl Fn(&Written) -> bool) -> Vec<Written> {
        let all: Vec<_> = self.log.iter().copied().filter(count).collect();
        all.rsplit(|(value, _)| value.is_none()).next().unwrap().to_vec()
    }
}

fn play(gateway: &Gateway, seed: u64) {
    let (mut random, mut model, mut poison) = (StdRng::seed_from_u64(seed), Model::default(), 0);
    let (log, names) =
        (format!("events/{seed}"), Vec::from_iter((0..SESSIONS).map(|n| format!("{seed}-{n}"))));
    for turn in 0..70 {
        let who = random.random_range(0..SESSIONS);
        let agent =
            if who % 2 == 0 { billing(gateway, &names[who]) } else { other(gateway, &names[who]) };
        let [path, second] =
            [0; 2].map(|_| format!("profile/{seed}/{}", random.random_range(0..KEYS)));
        let (is_tainted, mut seen) = (model.tainted.contains(&who), Vec::new());
        let write = |model: &mut Model, path: &String, value| {
            model.items.entry(path.clone()).or_default().push((value, is_tainted || turn == 15))
        };
        let step = match if turn == 15 { 0 } else { random.random_range(0..40) } {
            0..12 => {
                write(&mut model, &path, Some(turn));
                Some(agent.put(&path, turn))
            }
            12..15 if path != second => {
                [&path, &second].iter().for_each(|path| write(&mut model, path, Some(turn)));
                Some(agent.transact([put_op(&path, turn), put_op(&second, turn)]))
            }
            15..18 if model.current(&path).0.is_some() => {
                // A deletion gives back what it deleted.
                seen.push(model.current(&path));
                write(&mut model, &path, None);
                Some(agent.delete(&path))
            }
            18..22 => {
                model.log.push((Some(turn), is_tainted));
                Some(agent.append(&log, turn))
            }
            22 if !model.entries(|_| true).is_empty() => {
                model.log.push((None, is_tainted));
                Some(agent.delete(&log))
            }
            23..26 => Some(mail(agent, ANA)),
            26 => {
                agent.read(&format!("memory/profile?prefix={seed}/"));
                seen.extend(model.items.keys().map(|path| model.current(path)));
                None
            }
            27..29 => {
                agent.get(&log);
                seen.extend(model.entries(|_| true));
                None
            }
            29 => {
                let agent = if who % 2 == 0 { "billing" } else { "other" };
                gateway
                    .operate("POST /v1/session/reset")
                    .json(&json!({"agent": agent, "session": names[who]}).to_string())
                    .send()
                    .expect(200);
                model.tainted.remove(&who);
                None
            }
            _ => {
                agent.get(&path);
                seen.push(model.current(&path));
                None
            }
        };
        let seq = step.map(|reply| reply.expect(200).seq());
        poison = if turn == 15 { seq.unwrap() } else { poison };
        model.steps.extend(seq.filter(|_| is_tainted));
        model.tainted.extend(
            seen.iter().any(|(value, is_tainted)| value.is_some() && *is_tainted).then_some(who),
        );
    }
    assert_eq!(steps(gateway, poison), model.steps, "seed {seed}");
    assert_eq!(roll_back(gateway, poison)["totals"]["failed"], 0);
    for (path, versions) in &model.items {
        let last_clean =
            versions.iter().rfind(|(_, is_tainted)| !is_tainted).and_then(|(value, _)| *value);
        assert_eq!(
            current(gateway, path),
            json!(last_clean),
            "seed {seed}: {path} had {versions:?}"
        );
    }
    let clean: Vec<_> =
        model.entries(|(_, is_tainted)| !is_tainted).into_iter().map(|(value, _)| value).collect();
    assert_eq!(entries(gateway, &log), json!(clean), "seed {seed}: the log had {:?}", model.log);
}

#[test]
fn every_tainted_write_is_undone_and_no_clean_one_is_lost() {
    let gateway = begin("", &[]);
    (0..16).for_each(|seed| play(&gateway, seed));
}
