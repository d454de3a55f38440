//! No input reveals the row order, and no trained row is scored as held out.

use std::collections::BTreeSet;

use super::*;

#[test]
fn row_counters_are_excluded_under_any_name() {
    let read_column = |name: &str, format_value: &dyn Fn(u64) -> String| {
        let format_row = |row| format!("{},{}.5,{}", format_value(row), row % 9, row / 140);
        read_default(build_csv(&format!("{name},x,y"), 280, format_row))
    };
    let counters: [&dyn Fn(u64) -> String; _] = [
        &|row| (row + 1).to_string(),
        &|row| (9000 - 10 * row).to_string(),
        &|row| (row * 3 / 2).to_string(),
        &|row| (row * 97 % 280).to_string(),
        &|row| if row == 7 { String::new() } else { row.min(277).to_string() },
        &|row| format!("2024-{}-{}", 1 + row / 28, 1 + row % 28),
    ];
    for (index, counter) in counters.into_iter().enumerate() {
        assert_eq!(get_input_names(read_column("Laufnummer", counter)), ["x"], "counter {index}");
    }
    let amounts = read_column("ROW_ID", &|row| hash_below(row, 10_000_000).to_string());
    assert_eq!(get_input_names(amounts), ["ROW_ID", "x"]);
    let sorted = read_column("key", &|row| (row * 1000 + hash_below(row, 900)).to_string());
    assert_rejected(sorted, "list it in `ignore`, or in `numeric`");

    let text = build_csv("year,y", 30, |row| format!("{},{row}.5", 1990 + row));
    assert_rejected(read_default(&text), "year (row counter)");
    let declared = read_bytes(text, "y", |table| table.columns.numeric = vec!["year".into()]);
    assert_eq!(get_input_names(declared), ["year"]);
}

#[test]
fn scaling_and_categories_are_fitted_on_training_rows_only() {
    let text = build_csv("a,kind,y", 10, |row| format!("{},k{row},{}", row * row, row % 2));
    let (inputs, _) = fetch_all(read_bytes(text, "y", |table| table.loading.val_fraction = 0.3));
    assert_eq!((inputs.len(), inputs[0].len()), (7, 1 + 7));
    assert!(inputs.iter().map(|row| row[0]).sum::<f32>().abs() < 1e-6);
}

fn format_unique_row(row: u64) -> String {
    format!("{}.5,{}", hash_below(row, 1_000_000), row % 2)
}

#[test]
fn evaluation_rejects_a_changed_split() {
    let shell = Shell::new();
    shell.write("t.csv", build_csv("x,y", 100, format_unique_row));
    shell.run_ok(&format!(
        "{FIT} --data.path t.csv --data.test_fraction 0.2 --trainer.max_epochs 1 --run_dir r"
    ));
    let (expected, message) = (shell.run_json("test --run_dir r"), ["was trained on"]);
    shell.assert_fails("validate --run_dir r --data.test_fraction 0.5", 2, &message);
    assert_eq!(shell.run_json("test --run_dir r --data.val_fraction 0.3"), expected);
    shell.write("t.csv", build_csv("x,y", 101, format_unique_row));
    shell.assert_fails("test --run_dir r", 2, &message);
}

#[test]
fn training_rows_are_rejected_in_val_path_and_test_path() {
    let shell = Shell::new();
    shell.write("t.csv", build_csv("x,y", 100, format_unique_row));
    // The last 20 training rows and 80 new ones, with another delimiter.
    shell.write(
        "mixed.csv",
        build_csv("x,y", 100, |row| format_unique_row(row + 80)).replace(',', ";"),
    );
    shell.write("new.csv", build_csv("x,y", 100, |row| format_unique_row(row + 100)));
    let fit = format!("{FIT} --data.path t.csv --trainer.max_epochs 1");
    shell.assert_fails(
        &format!("{fit} --data.val_path mixed.csv"),
        2,
        &["20 of the 100 rows of `val_path`"],
    );
    shell.assert_fails(
        &format!("{fit} --data.test_path t.csv"),
        2,
        &["`test_path` are training rows"],
    );

    shell.run_ok(&format!("{fit} --run_dir r"));
    std::fs::remove_file(shell.path("t.csv")).unwrap();
    shell.assert_fails("test --run_dir r --data.test_path mixed.csv", 2, &["`allow_trained_rows`"]);
    shell.run_ok("test --run_dir r --data.test_path mixed.csv --data.allow_trained_rows true");
    shell.run_ok("test --run_dir r --data.test_path new.csv");
}

#[test]
fn rows_that_are_equal_by_chance_are_not_a_leak() {
    let shell = Shell::new();
    let format_row = |row| format!("{},{}", hash_below(row, 5), hash_below(!row, 2));
    shell.write("t.csv", build_csv("x,y", 200, format_row));
    shell.write("new.csv", build_csv("x,y", 200, |row| format_row(row + 200)));
    let read_with_test = |name: &str| {
        let test_path = fulmen::cli::AbsolutePath::new(shell.path(name)).unwrap();
        read_path(&shell.path("t.csv"), "y", |table| table.test_path = Some(test_path))
    };
    assert_eq!(read_with_test("new.csv").unwrap().test.unwrap().len(), 200);
    assert_rejected(read_with_test("t.csv"), "are training rows");
}

#[test]
fn init_weights_never_holds_out_rows_that_were_trained_on() {
    let shell = Shell::new();
    let options = format!("{FIT} --data.path t.csv --data.val_fraction 0 --trainer.max_epochs 1");
    shell.write("t.csv", build_csv("x,y", 100, format_unique_row));
    shell.run_ok(&format!("{options} --data.test_fraction 0.2 --run_dir first"));

    // Rows are added and reordered, and the seed and the fraction change.
    shell.write("t.csv", build_csv("x,y", 130, |row| format_unique_row(129 - row)));
    let continue_from = |previous: &str, run: &str| {
        let init = format!("--init_weights {previous}/checkpoints/last.safetensors");
        shell
            .run_ok(&format!(
                "{options} {init} --data.test_fraction 0.5 --data.split_seed 3 --run_dir {run}"
            ))
            .err
    };
    let expected = "80 training, 0 validation and 50 test rows";
    assert!(continue_from("first", "second").contains(expected));
    assert!(continue_from("second", "third").contains(expected));
    assert!(shell.run_ok("fit --run_dir second --trainer.max_epochs 2").err.contains(expected));

    // With the first run's weights, the test set is its own 20 test rows and the 30 new rows.
    let predict = |arguments: &str| {
        let output = shell.run_ok(&format!("predict {arguments} --data.batch_size 1")).out;
        let probabilities = output.lines().skip(1).filter_map(|line| line.rsplit(',').next());
        BTreeSet::from_iter(probabilities.map(String::from))
    };
    let actual = predict(
        "--data Table --data.target y --model.hidden=[8] --data.path t.csv --data.val_fraction 0 \
         --data.test_fraction 0.5 --init_weights first/checkpoints/last.safetensors",
    );
    shell.write("t.csv", build_csv("x,y", 100, format_unique_row));
    shell.write("new.csv", build_csv("x,y", 30, |row| format_unique_row(100 + row)));
    let expected =
        &predict("--run_dir first") | &predict("--run_dir first --data.predict_path new.csv");
    assert_eq!((actual.len(), actual), (50, expected));
}
