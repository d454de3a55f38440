//! Every data row is read, and no other row.

use super::*;

#[test]
fn stray_quotes_are_rejected_unless_quoting_is_set() {
    for (first, second) in [("\"wide", "\"tall"), ("\"wide", "12\"")] {
        let text = build_csv("width,note,y", 12, |row| {
            let note = match row {
                3 => first,
                5 => second,
                _ => "none",
            };
            format!("{row}.5,{note},{}", row % 2)
        });
        assert_rejected(read_default(&text), "stray quote in line 5");
        let unquoted = read_bytes(&text, "y", |table| table.format.quoting = Some(false));
        assert_eq!(fetch_all(unquoted).1.len(), 12);
    }
}

#[test]
fn quoted_cells_may_span_lines() {
    let text = "size,address,y\n1.5,\"2 Elm St, Flat \"\"B\"\"\nLeeds, UK\",p\n2.5,\"a\r\nb\" ,q\n";
    assert_eq!(fetch_all(read_default(text)).1, [0.0, 1.0]);
}

#[test]
fn totals_rows_are_skipped_under_any_label() {
    for row_count in [30, 1500] {
        let get_values = |row| [hash_below(row, 900) as f64 / 4.0, hash_below(!row, 5000) as f64];
        let text = build_csv("shop,units,y", row_count, |row| {
            format!(
                "{},{},{}",
                ["east", "west"][row as usize % 2],
                get_values(row)[0],
                get_values(row)[1]
            )
        });
        let [units, y] =
            [0, 1].map(|column| (0..row_count).map(|row| get_values(row)[column]).sum::<f64>());
        let means =
            format!("Moyenne,{:.1},{:.0}\n", units / row_count as f64, y / row_count as f64);
        let expected = fetch_all(read_default(&text));
        assert_eq!(expected.1.len() as u64, row_count);
        for footer in [
            format!("Итого,{units},{y}\n"),
            format!(",,{y}\n"),
            format!("east,{units},{y}\n{means}Source: till\n"),
            means.clone(),
        ] {
            assert!(fetch_all(read_default(format!("{text}{footer}"))) == expected, "{footer}");
        }
        let outlier = format!("{text}north,{},{}\n", units / 2.0, y * 3.0);
        assert_eq!(fetch_all(read_default(outlier)).1.len() as u64, row_count + 1);
        let kept = read_bytes(format!("{text}Total,{units},{y}\n"), "y", |table| {
            table.format.keep_totals = true
        });
        assert_eq!(fetch_all(kept).1.len() as u64, row_count + 1);
    }
}

#[test]
fn subtotal_rows_are_rejected() {
    let group = "a,1.5,10\na,2.5,20\na,2,15\na,3,25\nall of a,9,70\n";
    assert_rejected(read_default(format!("shop,units,y\n{group}{group}")), "row 6 holds the sums");
}

#[test]
fn file_without_header_needs_column_names() {
    let body = "5.1,red,yes\n4.9,blue,no\n6.2,red,no\n5.8,red,yes\n5.0,blue,no\n";
    for target in ["y", "yes", "5.1"] {
        assert_rejected(read_bytes(body, target, |_| {}), "set `column_names`");
    }
    let set_names = |table: &mut Table| {
        table.format.column_names = ["size", "colour", "y"].map(String::from).into()
    };
    let with_header = format!("size,colour,y\n{body}");
    let expected = fetch_all(read_default(&with_header));
    for text in [body.to_owned(), body.replace(',', ";"), with_header] {
        assert_eq!(fetch_all(read_bytes(text, "y", set_names)), expected);
    }
}

#[test]
fn header_cells_may_be_numbers_or_values_of_their_column() {
    assert_eq!(fetch_all(read_default("a,y\n1.5,y\n2.5,n\n")).1, [1.0, 0.0]);
    assert_eq!(fetch_all(read_bytes("0,1,2\n0.5,7,2.5\n0.7,9,3.5\n", "2", |_| {})).1, [2.5, 3.5]);
}

#[test]
fn predictions_name_their_lines_and_repeated_labels_are_not_totals() {
    let shell = Shell::new();
    let rows = "good,1,+\npoor,-1,-\naverage,1,+\n".repeat(4);
    shell.write("t.csv", format!("state,2024,y\n{rows}"));
    let fit = "fit --data Table --data.path t.csv --data.target y --data.numeric 2024 --run_dir r";
    assert!(!shell.run_ok(fit).err.contains("totals"));
    shell.write("new.csv", "state,2024\ngood,1\n,\naverage,1\naverage,1\nTotal,3\n");
    let output = shell.run_ok("predict --run_dir r --data.predict_path new.csv");
    let prefixes = Vec::from_iter(output.out.lines().map(|line| line.rsplit_once(',').unwrap().0));
    assert_eq!(prefixes, ["sample,prediction", "2,+", "4,+", "5,+"]);
    assert!(output.err.contains("line 6 (`Total`)"));
}
