//! New data for a trained model, exports, and stored runs.

use std::fs;

use fulmen::Checkpoint;
use fulmen::nn::weights::{self, TensorFile};
use fulmen::prelude::{Kind, Tensor};
use serde_json::{Value, json};

use super::*;

/// Trains the run `r` on the columns `size`, `side` and `y`.
fn fit_prices() -> Shell {
    let shell = Shell::new();
    let format_row = |row| {
        let price = 300_000 + row % 50 * 2000 + row % 2 * 40_000;
        format!("{},{},{price}", row % 50, ["north", "south"][row as usize % 2])
    };
    shell.write("t.csv", build_csv("size,side,y", 400, format_row));
    let fit =
        "fit --data Table --data.path t.csv --data.target y --run_dir r --trainer.max_epochs 15";
    assert!(shell.run_json(fit)["val_mae"].as_f64() < Some(3000.0));
    shell
}

fn predict_values(shell: &Shell, options: &str) -> Vec<f64> {
    let output =
        shell.run_json(&format!("predict --run_dir r --data.predict_path new.csv {options}"));
    serde_json::from_value(output["prediction"].clone()).unwrap()
}

#[test]
fn checkpoint_predicts_and_tests_without_its_training_file() {
    let shell = Shell::new();
    shell.write("clean.csv", WINE.replace("class_0", "=first"));
    shell.write("german.csv", convert_wine_to_german().replace("class_0", "=first"));
    for name in ["clean", "german"] {
        let options = "--data Table --data.target cultivar --trainer.max_epochs 12";
        let output =
            shell.run_ok(&format!("fit {options} --data.path {name}.csv --run_dir {name}"));
        assert!(output.err.contains("3 classes: =first, class_1, class_2\n  numeric: alcohol"));
    }
    assert!(shell.have_equal_weights("clean", "german"));

    fs::remove_file(shell.path("clean.csv")).unwrap();
    let test = "test --run_dir clean --data.test_path german.csv --data.allow_trained_rows true";
    assert!(shell.run_json(test)["test_acc"].as_f64() > Some(0.95));
    // The first and the last row, with reversed columns and no target.
    let reverse_columns =
        |line: &str| line.rsplit(',').skip(1).collect::<Vec<_>>().join(",") + "\n";
    let lines: Vec<_> = WINE.lines().map(reverse_columns).collect();
    shell.write("new.csv", [&*lines[0], &lines[1], &lines[178]].concat());
    let predict =
        "predict --ckpt_path clean/checkpoints/best.safetensors --data.predict_path new.csv";
    assert_eq!(shell.run_json(predict)["prediction"], json!(["=first", "class_2"]));
    shell.run_ok(&format!("{predict} --output out.csv"));
    assert!(shell.read("out.csv").starts_with("sample,prediction,probability\n2,'=first,0."));
    shell.write("new.csv", "alcohol,ash\n1,2\n");
    shell.assert_fails(predict, 2, &["no column `malic_acid`"]);
}

#[test]
fn unknown_values_are_imputed_but_unusable_columns_are_rejected() {
    let shell = fit_prices();
    shell.write("new.csv", "side,size\nNORTH,24\nwest,24\n,\nsouth,\n");
    let actual = predict_values(&shell, "");
    let expected = [(348e3, 6e3), (368e3, 20e3), (389e3, 6e3)];
    assert_eq!(actual.len(), expected.len());
    for (value, (expected, tolerance)) in actual.iter().zip(expected) {
        assert!((value - expected).abs() < tolerance, "{actual:?}");
    }
    for (rows, column) in
        [("N,24\nS,30\n", "side"), (",24\n,30\n", "side"), ("north,NA\nsouth,\n", "size")]
    {
        shell.write("new.csv", format!("side,size\n{rows}"));
        let expected = [&format!("column `{column}`")[..], "`allow_unknown`"];
        shell.assert_fails("predict --run_dir r --data.predict_path new.csv", 1, &expected);
        assert_eq!(predict_values(&shell, &format!("--data.allow_unknown {column}")).len(), 2);
    }
}

#[test]
fn init_weights_matches_columns_and_classes_by_name() {
    let shell = Shell::new();
    let get_cells = |row| {
        let (x, z) = (hash_below(row, 1000), hash_below(!row, 1000));
        (format!("{x}.5"), format!("{z}.5"), if x < 500 { "low" } else { "high" })
    };
    shell.write(
        "t.csv",
        build_csv("x,z,y", 200, |row| {
            let (x, z, y) = get_cells(row);
            format!("{x},{z},{y}")
        }),
    );
    shell.run_ok(&format!("{FIT} --data.path t.csv --run_dir first --trainer.max_epochs 15"));
    let reordered = build_csv("y,extra,z,x", 200, |row| {
        let (x, z, y) = get_cells(row + 200);
        format!("{y},0.5,{z},{x}")
    });
    shell.write("new.csv", &reordered);
    let fit = format!(
        "{FIT} --data.path new.csv --init_weights first/checkpoints/last.safetensors \
         --optimizer.lr 1e-6 --trainer.max_epochs 1 --data.val_fraction 0.5"
    );
    assert!(shell.run_json(&fit)["val_acc"].as_f64() > Some(0.9));
    shell.assert_fails(&format!("{fit} --data.ignore z"), 2, &["`z` as a numeric input"]);
    shell.assert_fails(&format!("{fit} --data.target extra"), 2, &["`target` y"]);
    shell.write("new.csv", reordered.replace("high", "tall"));
    shell.assert_fails(&fit, 1, &["`tall`, which is not one of the model's classes"]);
}

#[test]
fn export_alone_reproduces_predictions() {
    let shell = fit_prices();
    shell.write("new.csv", "size,side\n31,south\n");
    shell.run_ok("export --run_dir r --output exported");
    shell.run_ok("export --run_dir r --output model.safetensors");
    let schema: Value = serde_json::from_str(&shell.read("exported/table.json")).unwrap();
    let metadata = TensorFile::read(&shell.path("model.safetensors")).unwrap().metadata;
    assert_eq!(serde_json::from_str::<Value>(&metadata["table"]).unwrap(), schema);
    assert_eq!(
        schema["categorical"],
        json!([{ "name": "side", "categories": ["north", "south"] }])
    );

    let get_scale = |column: &Value| ["mean", "std"].map(|key| column[key].as_f64().unwrap());
    let ([size_mean, size_std], [mean, std]) =
        (get_scale(&schema["numeric"][0]), get_scale(&schema["target"]));
    let weights = weights::read(&shell.path("model.safetensors")).unwrap();
    let apply_layer = |x: Tensor, name: &str| {
        x.linear(&weights[&format!("{name}.weight")], Some(&weights[&format!("{name}.bias")]))
    };
    let inputs =
        Tensor::from_slice(&[(31.0 - size_mean) / size_std, 0.0, 1.0]).to_kind(Kind::Float);
    let hidden = apply_layer(apply_layer(inputs, "layers.0").relu(), "layers.1").relu();
    let actual = apply_layer(hidden, "head").double_value(&[0]) * std + mean;
    assert!((actual - predict_values(&shell, "")[0]).abs() < 0.5, "{actual}");
}

/// The table has a row counter, stray quotes, an unlabelled totals row, `NA` labels, dates and case
/// variants, all of which release 0.1.0 read differently.
#[test]
fn version_1_run_keeps_its_rows_schema_and_split() {
    let shell = Shell::from_fixture("table/version-1");
    shell.run_ok("fit --ckpt_path stopped.safetensors --data.path rows.csv --run_dir r --trainer.max_steps 9");
    shell.run_ok("fit --run_dir r --trainer.max_steps -1");
    let [actual, expected] = ["r/checkpoints/final", "expected"]
        .map(|name| Checkpoint::read(shell.path(format!("{name}.safetensors"))).unwrap().weights);
    assert!(actual.keys().eq(expected.keys()));
    for (name, weight) in &actual {
        // The fixture was written on AVX2, and other instruction sets round differently.
        assert!(weight.allclose(&expected[name], 0.0, 1e-5, false), "`{name}` differs");
    }
    shell.run_ok("test --run_dir r");

    let format_row =
        |row| format!("{},{row}.5,blue,2024-01-15,ok,{}", row % 5, ["yes", "no"][row as usize % 2]);
    shell.write("new.csv", build_csv("customer,amount,colour,day,note,label", 20, format_row));
    let fit = "fit --data Table --data.target label --data.path new.csv --model.hidden=[4] \
               --init_weights stopped.safetensors --trainer.max_epochs 1";
    shell.assert_fails(fit, 2, &["does not record its training rows"]);
    shell.run_ok(&format!("{fit} --data.allow_trained_rows true"));
}
