//! Type inference and encoding of CSV values.

use fulmen::data::table::DateOrder;

use super::*;

#[test]
fn missing_inputs_get_an_indicator_and_missing_targets_are_skipped() {
    let splits = read_default("a,kind,y\n1,x,no\nNA,,yes\n9,z,\n3,x,no\n").unwrap();
    assert!(splits.notices[0].contains("missing: 1, the first at line 4"), "{:?}", splits.notices);
    assert!(splits.notices[1].contains("numeric: a\n  categorical: kind (2)"));
    let inputs = [[-1.0, 0.0, 0.0, 1.0], [0.0, 1.0, 1.0, 0.0], [1.0, 0.0, 0.0, 1.0]].map(Vec::from);
    assert_eq!(fetch_all(Ok(splits)), (inputs.into(), vec![0.0, 1.0, 0.0]));
}

#[test]
fn missing_markers_are_neither_classes_nor_categories() {
    let create_table =
        |marker: &str| format!("kind,y\nred,mild\n{marker},None\nblue,{marker}\nred,None\n");
    let expected = fetch_all(read_default(create_table("")));
    assert_eq!(expected.1, [0.0, 1.0, 1.0]);
    for marker in ["NA", "N/A", "null", "NaN", "?"] {
        assert_eq!(fetch_all(read_default(create_table(marker))), expected, "{marker}");
    }
    let regions = "a,y\n1.5,EU\n2.5,NA\n3.5,AS\n";
    assert_rejected(read_default(regions), "`not_missing`");
    let splits = read_bytes(regions, "y", |table| table.format.not_missing = vec!["NA".into()]);
    assert_eq!(splits.unwrap().shapes.class_names, ["AS", "EU", "NA"]);
}

#[test]
fn letter_case_is_merged_only_with_ignore_case() {
    let codes = read_default("code,y\na,IL6\nA,Il6\na,IL6\n");
    assert_eq!(
        fetch_all(codes),
        (vec![vec![0.0, 1.0], vec![1.0, 0.0], vec![0.0, 1.0]], vec![0.0, 1.0, 0.0])
    );

    let words = "a,y\n1,CAFÉ.\n2,café\n1,cafe\u{301}\n2,café\n1,tea\n";
    assert_rejected(read_default(words), "set `ignore_case`");
    let read = |ignore_case| {
        read_bytes(words, "y", |table| table.columns.ignore_case = Some(ignore_case)).unwrap()
    };
    assert_eq!(read(false).shapes.class_names, ["CAFÉ.", "café", "tea"]);
    let merged = read(true);
    assert!(merged.notices[0].contains("merged: `CAFÉ.` as `café`"), "{:?}", merged.notices);
    assert_eq!(fetch_all(Ok(merged)).1, [0.0, 0.0, 0.0, 0.0, 1.0]);
}

#[test]
fn dates_give_identical_inputs_in_any_format() {
    let read_dates = |dates: [&str; 3]| {
        read_default(build_csv("day,y", 3, |row| {
            format!("\"{}\",{}", dates[row as usize], row % 2)
        }))
    };
    let expected = fetch_all(read_dates(["2024-01-31", "2024-02-03", "2024-02-06"]));
    assert_eq!(expected.0, [[-1.5f32.sqrt()], [0.0], [1.5f32.sqrt()]]);
    for dates in [
        ["31/01/2024", "03/02/2024", "06/02/2024"],
        ["1/31/24", "2/3/24", "2/6/24"],
        ["31.01.2024", "3.2.2024", "06.02.24"],
        ["31 Jan 2024", "February 3, 2024", "06-FEB-24"],
        ["2024/01/31 00:00", "2024-02-03T05:30:00+05:30", "2024-02-05 7:00:00 PM -0500"],
    ] {
        assert_eq!(fetch_all(read_dates(dates)), expected, "{dates:?}");
    }
    assert_rejected(
        read_dates(["2024-01-31", "2024-02-30", "2024-02-06"]),
        "`2024-02-30`, which is not a date",
    );

    let ambiguous = "day,y\n01/02/2024,p\n02/01/2024,q\n";
    assert_rejected(read_default(ambiguous), "set `date_order`");
    for (order, first) in [(DateOrder::DayFirst, 1.0), (DateOrder::MonthFirst, -1.0)] {
        let splits = read_bytes(ambiguous, "y", |table| table.format.date_order = Some(order));
        assert_eq!(fetch_all(splits).0, [[first], [-first]]);
    }
}

#[test]
fn mixed_codes_are_text_but_numbers_with_units_are_rejected() {
    let create_table = |format_code: fn(u64) -> String| {
        build_csv("fare,code,y", 90, |row| {
            let code = 20_000 + hash_below(row, 70_000);
            let code = if row % 5 == 0 { format_code(code) } else { code.to_string() };
            format!("{}.25,{code},{}", row % 7, row % 2)
        })
    };
    assert_eq!(
        get_input_names(read_default(create_table(|code| format!("STON/O2. {code}")))),
        ["fare"]
    );
    assert_rejected(read_default(create_table(|code| format!("{code} kg"))), "is not a number");
    assert_rejected(read_default(create_table(|_| "unknown".into())), "is not a number");
}

#[test]
fn large_targets_keep_their_precision() {
    let shell = Shell::new();
    let get_target = |row: u64| 4e10 + (row % 20) as f64 * 3.0;
    shell.write("t.csv", build_csv("x,y", 200, |row| format!("{},{}", row % 20, get_target(row))));
    let fit = format!(
        "{FIT} --data.path t.csv --data.task regression --run_dir r --trainer.max_epochs 30"
    );
    // Consecutive f32 values are 4096 apart at this magnitude.
    let val_mae = shell.run_json(&fit)["val_mae"].as_f64().unwrap();
    assert!(val_mae > 0.0 && val_mae < 3.0, "{val_mae}");
    shell.write("new.csv", "x\n4\n15\n");
    let predictions =
        &shell.run_json("predict --run_dir r --data.predict_path new.csv")["prediction"];
    for (index, row) in [4, 15].into_iter().enumerate() {
        assert!(
            (predictions[index].as_f64().unwrap() - get_target(row)).abs() < 4.0,
            "{predictions}"
        );
    }
}

#[test]
fn one_hot_indices_do_not_depend_on_row_order() {
    let (forward, _) = fetch_all(read_default("c,y\nred,1.5\nblue,2.5\n"));
    let (reversed, _) = fetch_all(read_default("c,y\nblue,2.5\nred,1.5\n"));
    assert_eq!([&forward[0], &forward[1]], [&reversed[1], &reversed[0]]);
}
