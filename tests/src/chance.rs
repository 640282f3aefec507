//! Seeded randomness for the endurance tests, whose long form `contrib/endure` runs.

use std::env;

use fastrand::Rng;
use serde_json::{Value, json};

/// `short` in the everyday run, and `long` under `contrib/endure`.
pub fn rounds(short: usize, long: usize) -> usize {
    if env::var_os("AGENTD_TEST_LONG").is_some() { long } else { short }
}

pub fn seeded() -> Rng {
    Rng::with_seed(env::var("AGENTD_TEST_SEED").map_or(1, |seed| seed.parse().unwrap()))
}

/// Changes one place in a value: to another type, to an extreme, or to nothing.
pub fn mutate(value: &mut Value, random: &mut Rng) {
    let size = value.as_object().map(|object| object.len()).or(value.as_array().map(Vec::len)).unwrap_or(0);
    let (place, action) = (random.usize(..size.max(1)), if size == 0 { 0 } else { random.u8(..8) });
    match (value, action) {
        (Value::Object(object), 1) => drop(object.remove(&object.keys().nth(place).unwrap().clone())),
        (Value::Array(array), 1) => array.insert(0, array[place].clone()),
        (Value::Object(object), 2..) => mutate(object.values_mut().nth(place).unwrap(), random),
        (Value::Array(array), 2..) => mutate(&mut array[place], random),
        (value, _) => {
            let odd = json!([null, true, 0, -1, 1.5, u64::MAX, 1e300, "", " ", "\0\u{1b}[2J🦀", "../x", [], [null], [[]], {}, {"type": 1}]);
            *value = odd[random.usize(..odd.as_array().unwrap().len())].clone();
        }
    }
}

/// Cuts, repeats or overwrites some bytes.
pub fn garble(bytes: &mut Vec<u8>, random: &mut Rng) {
    let start = random.usize(..=bytes.len());
    let range = start..random.usize(start..=bytes.len().min(start + 20));
    let replacement = match random.u8(..3) {
        0 => Vec::new(),
        1 => bytes[range.clone()].repeat(random.usize(2..200)),
        _ => range.clone().map(|_| random.u8(..)).collect(),
    };
    bytes.splice(range, replacement);
}
