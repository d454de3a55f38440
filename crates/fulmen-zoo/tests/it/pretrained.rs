//! Pretrained models and `export`, on the tiny files of `oracles/pretrained_fixtures.py`.

use std::collections::BTreeMap;
use std::fs;

use fulmen::nn::weights;
use fulmen::prelude::*;
use fulmen::pretrained::{Pretrained, Tokenizer};
use fulmen_zoo::{Gpt, ResNet, ResNetConfig, Shapes, Target};
use serde_json::{Value, json};

use crate::shell::{Shell, encode_npy, get_fixture_path};

pub const TEXT_FLAGS: &str =
    "--model Gpt --data Text --data.path text.txt --data.context 8 --data.test_path text.txt";

pub fn assert_gpt2_loss(metrics: &Value) {
    let loss = weights::read(&get_fixture_path("gpt2/expected.safetensors")).unwrap()["loss"]
        .double_value(&[]);
    assert!(
        (metrics["test_loss"].as_f64().unwrap() - loss).abs() < 1e-4,
        "{metrics}, expected {loss}"
    );
}

/// A directory with `text.txt`, and the tiny GPT-2 in `gpt2`.
pub fn create_gpt2_shell() -> Shell {
    let shell = Shell::from_fixture("gpt2");
    fs::create_dir(shell.path("gpt2")).unwrap();
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        fs::rename(shell.path(name), shell.path("gpt2").join(name)).unwrap();
    }
    shell
}

#[test]
fn gpt_and_tokenizer_match_transformers() {
    let expected = weights::read(&get_fixture_path("gpt2/expected.safetensors")).unwrap();
    let source = Pretrained::new(get_fixture_path("gpt2")).unwrap();
    let (tokenizer, text) = (
        Tokenizer::load(&source).unwrap(),
        fs::read_to_string(get_fixture_path("gpt2/text.txt")).unwrap(),
    );
    let tokens = tokenizer.encode(&text).unwrap();
    assert_eq!(tokenizer.decode(&tokens).unwrap(), text);
    assert!(
        Tensor::from_slice(&Vec::from_iter(tokens.into_iter().map(i64::from)))
            .equal(&expected["tokens"])
    );

    let config = serde_json::from_value(json!({ "pretrained": source })).unwrap();
    let gpt = Gpt::build(&config, &Shapes::new(vec![8], Target::Tokens(270))).unwrap();
    let logits = gpt.forward(&expected["tokens"].narrow(0, 0, 8).unsqueeze(0));
    assert!(logits.get(0).allclose(&expected["logits"], 0.0, 2e-5, false));
}

#[test]
fn fine_tuned_gpt_resumes_tests_and_exports_without_its_source() {
    let shell = create_gpt2_shell();
    let original = weights::read(&shell.path("gpt2/model.safetensors")).unwrap();
    let fit = format!(
        "fit {TEXT_FLAGS} --model.pretrained gpt2 --data.tokenizer gpt2 --data.val_fraction 0"
    );
    shell.run_ok(&format!("{fit} --trainer.max_epochs 3 --run_dir uninterrupted"));
    shell.run_ok(&format!("{fit} --trainer.max_epochs 1 --run_dir resumed"));
    fs::remove_dir_all(shell.path("gpt2")).unwrap();
    shell.run_ok("fit --run_dir resumed --trainer.max_epochs 3");
    assert!(shell.have_equal_weights("uninterrupted", "resumed"));
    Gpt::load_from_checkpoint(shell.path("resumed/checkpoints/last.safetensors")).unwrap();

    shell.run_ok("export --run_dir resumed --output tuned");
    let exported = weights::read(&shell.path("tuned/model.safetensors")).unwrap();
    assert!(exported["lm_head.weight"].equal(&exported["transformer.wte.weight"]));
    for (name, before) in original.iter().filter(|(name, _)| !name.ends_with(".attn.bias")) {
        // Three steps of Adam move each weight by about three times the learning rate.
        assert!(
            exported[name].size() == before.size()
                && exported[name].allclose(before, 0.0, 4e-3, false),
            "{name}"
        );
    }
    shell.write("new.txt", String::from_iter(shell.read("text.txt").chars().rev()));
    let exported_metrics = shell.run_json(&format!("test {TEXT_FLAGS} --model.pretrained tuned --data.tokenizer tuned/tokenizer.json --data.test_path new.txt"));
    assert_eq!(exported_metrics, shell.run_json("test --run_dir resumed --data.test_path new.txt"));
    shell.assert_fails(
        "test --run_dir resumed --data.tokenizer null",
        2,
        &["not the one that the model was trained with"],
    );
}

#[test]
fn shards_without_a_prefix_load_and_an_invalid_index_is_reported() {
    let shell = create_gpt2_shell();
    let file = shell.path("gpt2/model.safetensors");
    let (mut shards, mut index) = (BTreeMap::<_, BTreeMap<_, _>>::new(), json!({}));
    for (position, (name, tensor)) in weights::read(&file).unwrap().into_iter().enumerate() {
        let (name, shard) =
            (name.replace("transformer.", ""), format!("part-{}.safetensors", position % 2));
        index[&name] = json!(shard);
        shards.entry(shard).or_default().insert(name, tensor);
    }
    fs::remove_file(file).unwrap();
    let test = format!("test {TEXT_FLAGS} --model.pretrained gpt2 --data.tokenizer gpt2");
    shell.assert_fails(&test, 1, &["has no model.safetensors", "save_file"]);
    shards
        .iter()
        .for_each(|(name, shard)| weights::write(&shell.path("gpt2").join(name), shard).unwrap());
    let write_index = |index: &Value| {
        shell.write("gpt2/model.safetensors.index.json", json!({ "weight_map": index }).to_string())
    };
    write_index(&index);
    assert_gpt2_loss(&shell.run_json(&test));
    for (shard, message) in [
        ("part-0.safetensors", "does not contain it"),
        ("missing", "has no missing"),
        ("../text.txt", "not a valid file name"),
    ] {
        index["extra"] = json!(shard);
        write_index(&index);
        shell.assert_fails(&test, 1, &[message]);
    }
}

#[test]
fn options_that_conflict_with_the_pretrained_gpt_are_rejected() {
    let shell = create_gpt2_shell();
    let fit = format!("fit {TEXT_FLAGS} --model.pretrained gpt2");
    shell.assert_fails(&fit, 2, &["vocabulary of 270 tokens", "--data.tokenizer"]);
    let fit = format!("{fit} --data.tokenizer gpt2");
    shell.assert_fails(&format!("{fit} --data.context 13"), 2, &["at most 12 tokens"]);
    shell.assert_fails(&format!("{fit} --model.width 64"), 2, &["`width` is 8, not 64"]);
    shell.assert_fails(
        &format!("{fit} --model.pretrained ./gtp2"),
        1,
        &["no such file or directory", "gtp2"],
    );
    shell.write("gpt2/config.json", shell.read("gpt2/config.json").replace("gelu_new", "relu"));
    shell.assert_fails(&fit, 2, &["activation `relu`"]);
}

fn build_resnet(
    depth: u32,
    pretrained: Option<Pretrained>,
    channels: i64,
    classes: i64,
) -> Result<ResNet> {
    let mut config = ResNetConfig::default();
    (config.depth, config.pretrained) = (depth, pretrained);
    fulmen::seed_everything(1);
    ResNet::build(&config, &Shapes::new(vec![channels, 40, 33], Target::Classes(classes)))
        .inspect(ResNet::eval)
}

fn create_sine_image(channels: i64) -> Tensor {
    Tensor::arange(channels * 40 * 33, (Kind::Float, Device::Cpu)).sin().view([1, channels, 40, 33])
}

#[test]
fn resnet_matches_torchvision_in_names_initial_weights_logits_and_gradients() {
    let expected = weights::read(&get_fixture_path("resnet.safetensors")).unwrap();
    for depth in [18, 50] {
        let (net, get_expected) =
            (build_resnet(depth, None, 3, 3).unwrap(), |key| &expected[&format!("{depth}.{key}")]);
        let names: Vec<_> =
            net.weights().iter().map(|(name, t)| format!("{name}{:?}", t.size())).collect();
        assert_eq!(names.join(" ").as_bytes(), Vec::<u8>::try_from(get_expected("names")).unwrap());
        let logits = net.forward(&create_sine_image(3));
        logits.sum(Kind::Float).backward();
        let (_, bias) =
            net.named_parameters().into_iter().find(|(name, _)| name == "bn1.bias").unwrap();
        // Rounding can flip the sign of a ReLU input, which changes the gradient slightly.
        for (key, actual, tolerance) in
            [("logits", logits, 1e-4), ("grad", bias.grad().unwrap(), 1e-2)]
        {
            let error =
                ((actual - get_expected(key)).norm() / get_expected(key).norm()).double_value(&[]);
            assert!(error < tolerance, "the {key} of ResNet-{depth} differ by {error}");
        }
    }
}

#[test]
fn pretrained_resnet_adapts_to_grayscale_images_and_other_classes() {
    let (shell, pretrained) = (Shell::new(), build_resnet(18, None, 3, 5).unwrap());
    pretrained.export().unwrap().write(&shell.path("net")).unwrap();
    let source = || Pretrained::new(shell.path("net")).ok();
    let gray = build_resnet(18, source(), 1, 5).unwrap().forward(&create_sine_image(1));
    assert!(gray.allclose(
        &pretrained.forward(&create_sine_image(1).repeat([1, 3, 1, 1])),
        1e-4,
        1e-4,
        false
    ));

    shell.write_npz(
        "two.npz",
        &[
            ("x_train", encode_npy(&[4, 8, 8], (0..256).map(|i| i as f32))),
            ("y_train", encode_npy(&[4], [0i64, 1, 0, 1])),
            ("x_test", encode_npy(&[2, 8, 8], (0..128).map(|i| -i as f32))),
            ("y_test", encode_npy(&[2], [0i64, 1])),
        ],
    );
    let flags = "--model ResNet --model.pretrained net --data Npz --data.path two.npz";
    shell.assert_fails(&format!("test {flags}"), 2, &["predictions would be random"]);
    shell.run_ok(&format!("test {flags} --model.num_classes 5"));
    let fit = "fit --model ResNet --model.pretrained net --data Npz --data.path two.npz --trainer.fast_dev_run";
    assert!(shell.run_ok(fit).err.contains("2 left as they were: fc.bias, fc.weight"));
    assert!(
        !shell.run_ok(&format!("{fit} --model.num_classes 5")).err.contains("left as they were")
    );
    shell.assert_fails(&format!("{fit} --model.depth 34"), 2, &["--model.depth 18"]);
    shell.write("net/config.json", r#"{"architecture": "resnetblur18"}"#);
    shell.assert_fails(fit, 2, &["resnetblur18"]);
}

#[test]
fn export_contains_only_weights_and_never_replaces_a_checkpoint() {
    let shell = Shell::new();
    shell.run_ok("fit --run_dir run --trainer.max_epochs 1 --optimizer RMSprop");
    shell.run_ok("export --run_dir run --output out/mlp.safetensors");
    assert!(
        weights::read(&shell.path("out/mlp.safetensors"))
            .unwrap()
            .keys()
            .eq(shell.read_last_checkpoint("run").weights.keys())
    );
    assert_eq!(
        shell.run_json("test --init_weights out/mlp.safetensors"),
        shell.run_json("test --run_dir run")
    );
    shell.assert_fails(
        "export --run_dir run --output run/checkpoints/last.safetensors",
        2,
        &["is a checkpoint"],
    );
    shell.assert_fails("export --run_dir run --output mlp.pt", 1, &[".safetensors"]);
    shell.assert_fails("export --run_dir run", 2, &["--output"]);
}

#[test]
fn pretrained_resnet_head_is_matched_by_class_name() {
    let (shell, pretrained) = (Shell::new(), build_resnet(18, None, 3, 3).unwrap());
    pretrained.export().unwrap().write(&shell.path("net")).unwrap();
    shell.write("net/config.json", r#"{"label_names": ["cow", "ant", "bee"]}"#);
    let load_bias = |classes: &[&str]| {
        let mut shapes = Shapes::new(vec![3, 8, 8], Target::Classes(classes.len() as i64));
        shapes.class_names = classes.iter().map(|class| class.to_string()).collect();
        let config = ResNetConfig::pretrained(shell.path("net").to_str().unwrap()).unwrap();
        ResNet::build(&config, &shapes).unwrap().weights().remove("fc.bias").unwrap()
    };
    let bias = &pretrained.weights()["fc.bias"];
    assert!(
        load_bias(&["bee", "cow"]).equal(&bias.index_select(0, &Tensor::from_slice(&[2i64, 0])))
    );
    assert!(!load_bias(&["cow", "ant", "dog"]).equal(bias));
}
