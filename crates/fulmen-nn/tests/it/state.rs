use std::collections::HashMap;

use fulmen_nn::State;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{assert_fails_with, ones};

fn serialize(state: &State) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(state.values(), &mut bytes).unwrap();
    bytes
}

fn create_state(number: usize) -> State {
    let mut state = State::new();
    state.put(&format!("value {number}"), &number).unwrap();
    state.put_tensor("tensor", &ones(&[number as i64]));
    state
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn serialization_is_bit_exact_and_deterministic(
        entries in prop::collection::hash_map("[a-c]{0,3}", prop::num::f64::ANY, 0..8),
    ) {
        let [first, second] = [(); 2].map(|()| {
            let rehashed: HashMap<_, _> = entries.clone().into_iter().collect();
            let mut state = State::new();
            state.put("maps", &[rehashed]).unwrap();
            serialize(&state)
        });
        prop_assert_eq!(&first, &second);
        let state = State::from_parts(ciborium::from_reader(&first[..]).unwrap(), Default::default());
        let [loaded]: [HashMap<String, f64>; 1] = state.get("maps").unwrap();
        prop_assert!(entries.iter().all(|(key, value)| loaded[key].to_bits() == value.to_bits()));
    }

    #[test]
    fn child_keys_never_collide(keys in prop::collection::btree_set("(a|/|%|2F){0,3}", 1..6)) {
        let mut all = State::new();
        for (number, key) in keys.iter().enumerate() {
            all.put_child(key, create_state(99));
            all.put_child(key, create_state(number));
        }
        for (number, key) in keys.iter().enumerate() {
            let child = all.child(key);
            prop_assert_eq!(serialize(&child), serialize(&create_state(number)));
            prop_assert_eq!(child.tensor("tensor").unwrap().numel(), number);
            prop_assert!(all.contains(key));
            all.remove(key);
            prop_assert!(!all.contains(key));
        }
        prop_assert!(all.is_empty());
    }
}

#[test]
fn only_deep_copies_are_isolated_from_mutation() {
    let mut live = ones(&[1]);
    let mut state = State::new();
    state.put_tensor("t", &live);
    let (shared, copied, taken) = (state.shallow_clone(), state.deep_copy(), state.tensor("t"));
    live += 1;
    let tensors = [shared.tensor("t"), copied.tensor("t"), taken];
    assert_eq!(tensors.map(|tensor| tensor.unwrap().double_value(&[0])), [2.0, 1.0, 1.0]);
}

#[test]
fn errors_name_the_key() {
    assert_fails_with(create_state(1).get::<u8>("count"), "no value `count`");
    assert_fails_with(create_state(1).get::<String>("value 1"), "`value 1` has a different type");
    assert_fails_with(create_state(1).tensor("mean"), "no tensor `mean`");
}
