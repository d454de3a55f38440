use std::collections::BTreeMap;

use fulmen_nn::weights::Rules;
use fulmen_nn::{BatchNorm1d, Linear, Module, ModuleExt};
use tch::kind::FLOAT_CPU;
use tch::{Kind, Tensor};

use crate::{assert_fails_with, ones};

#[derive(Module)]
struct Net {
    blocks: Vec<Linear>,
    head: Linear,
}

fn create_net() -> Net {
    Net { blocks: vec![Linear::new(2, 2)], head: Linear::no_bias(2, 3) }
}

/// Weights in GPT-2's layout: a prefix, a square transposed matrix, and a mask named `bias`.
fn create_file() -> BTreeMap<String, Tensor> {
    let tensors = [
        ("model.h.0.attn.proj.weight", Tensor::arange(4, FLOAT_CPU).view([2, 2])),
        ("model.h.0.attn.proj.bias", ones(&[2]).to_kind(Kind::Half)),
        ("model.h.0.attn.bias", ones(&[5, 5])),
        ("model.head.weight", ones(&[1000, 2])),
    ];
    tensors.map(|(name, tensor)| (name.to_owned(), tensor)).into()
}

fn create_rules() -> Rules {
    let stripped = Rules::new().rename("model", "").ignore("h.*.attn.bias");
    stripped.transpose("h.*.attn.proj.weight").rename("h.*.attn.proj", "blocks.*")
}

#[test]
fn rules_load_report_and_export_renamed_weights() {
    let (net, file) = (create_net(), create_file());
    let head = net.head.weight.copy();
    let report = create_rules().keep("head").load(&net, &file).unwrap();
    assert_eq!(net.blocks[0].weight.double_value(&[0, 1]), 2.0);
    assert!(net.head.weight.equal(&head));
    assert_eq!(report.loaded["blocks.0.bias"], "model.h.0.attn.proj.bias");
    assert_eq!(
        report.to_string(),
        "2 tensors loaded (2 renamed, 1 transposed); 2 ignored: model.h.0.attn.bias, \
         model.head.weight; 1 left as they were: head.weight"
    );
    let exported = create_rules().export(&net).unwrap();
    assert!(exported.keys().eq(file.keys().filter(|name| *name != "model.h.0.attn.bias")));
    assert!(exported["model.h.0.attn.proj.weight"].equal(&file["model.h.0.attn.proj.weight"]));
}

#[test]
fn mismatch_is_rejected_without_copying() {
    let net = create_net();
    let before = net.blocks[0].weight.copy();
    for (rules, message) in [
        (create_rules(), "head.weight is [1000, 2] but the model's is [3, 2]"),
        (Rules::new(), "unexpected: model.h.0.attn.bias"),
        (create_rules().ignore("head"), "missing: head.weight"),
        (create_rules().keep("haed"), "no `haed` to keep"),
        (
            create_rules().transpose("h.*.attn.proj.weight"),
            "no `h.*.attn.proj.weight` to transpose",
        ),
        (create_rules().transpose("blocks"), "only a matrix"),
        (create_rules().rename("head", "blocks.0"), "rename both"),
        (create_rules().rename("blocks.*", "block"), "same number of `*`"),
    ] {
        assert_fails_with(rules.load(&net, &create_file()), message);
    }
    let mut quantised = net.weights();
    quantised.insert("head.weight".into(), ones(&[3, 2]).to_kind(Kind::Int8));
    assert_fails_with(Rules::new().load(&net, &quantised), "quantised");
    assert!(net.blocks[0].weight.equal(&before));
}

#[test]
fn num_batches_tracked_is_optional() {
    let mut file = BatchNorm1d::new(2).weights();
    file.remove("num_batches_tracked");
    assert_eq!(
        Rules::new().load(&BatchNorm1d::new(2), &file).unwrap().kept,
        ["num_batches_tracked"]
    );
}
