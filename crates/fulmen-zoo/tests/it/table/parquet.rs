//! Parquet's declared types, directories and limits.

use std::fs;

use super::*;
use crate::shell::get_fixture_path;

fn read_fixture(name: &str, configure: impl FnOnce(&mut Table)) -> Result<Splits> {
    read_path(&get_fixture_path("table").join(name), "label", configure)
}

#[test]
fn types_and_nulls_match_csv() {
    let names = ["types.csv", "types.parquet"];
    let [csv, parquet] = names.map(|name| fetch_all(read_fixture(name, |_| {})));
    assert_eq!((parquet.0[0].len(), &parquet.1[..]), (12, &[0.0, 1.0, 0.0, 1.0][..]));
    assert_eq!(csv, parquet);
    let [csv, with_marker] = names.map(|name| {
        fetch_all(read_fixture(name, |table| table.format.missing = vec!["200".into()]))
    });
    assert!(csv == with_marker && with_marker != parquet);
}

#[test]
fn time_units_do_not_change_the_schema_or_inputs() {
    let read = |name: &str| {
        let splits = read_fixture(name, |_| {}).unwrap();
        (splits.shapes.table.clone().unwrap(), fetch_all(Ok(splits)))
    };
    let expected = read("times.csv");
    let mean_wait = expected.0.to_json()["numeric"][1]["mean"].as_f64().unwrap();
    assert!((mean_wait - 200_161.0 / 5.0).abs() < 1e-6, "{mean_wait}");
    for unit in ["s", "ms", "us", "ns"] {
        assert_eq!(read(&format!("times-{unit}.parquet")), expected, "{unit}");
    }
}

#[test]
fn declared_strings_large_integers_and_the_pandas_index_are_respected() {
    let splits =
        read_fixture("codes.parquet", |table| table.columns.categorical = vec!["account".into()]);
    let schema = splits.unwrap().shapes.table.unwrap();
    assert_eq!(schema.input_names(), ["agent", "account"]);
    assert_eq!(schema.class_names(), ["NA", "yes"]);
    let columns = &schema.to_json()["categorical"];
    assert_eq!(columns[0]["categories"], serde_json::json!(["007", "07", "7"]));
    assert_eq!(
        columns[1]["categories"],
        serde_json::json!(["4611686018427387905", "4611686018427387906"])
    );
}

#[test]
fn directory_is_read_as_one_table() {
    let expected =
        read_bytes("size,label\n1.5,a b\n2.5,a b\n4.5,c\n8.5,c\n", "label", |_| {}).unwrap();
    let partitioned = read_fixture("partitioned", |_| {}).unwrap();
    assert_eq!(partitioned.shapes, expected.shapes);
    assert_eq!(fetch_all(Ok(partitioned)), fetch_all(Ok(expected)));

    let (shell, part) =
        (Shell::new(), fs::read(get_fixture_path("table/times-ns.parquet")).unwrap());
    for name in ["a.parquet", "b.parquet", "_temporary/c.parquet", "_d.parquet", ".e.parquet"] {
        shell.write(&format!("parts/{name}"), &part);
    }
    let read_parts = || read_path(&shell.path("parts"), "label", |_| {});
    assert_eq!(fetch_all(read_parts()).1.len(), 12);
    shell.write("parts/f.parquet", fs::read(get_fixture_path("table/times-us.parquet")).unwrap());
    assert_rejected(read_parts(), "column `created` has a different type");
    shell.write("parts/f.parquet", fs::read(get_fixture_path("table/codes.parquet")).unwrap());
    assert_rejected(read_parts(), "every part file must have each column");
}

#[test]
fn table_larger_than_memory_is_rejected_from_its_footers() {
    let (shell, part) =
        (Shell::new(), fs::read(get_fixture_path("table/null-rows.parquet")).unwrap());
    (0..1000).for_each(|index| shell.write(&format!("parts/{index}.parquet"), &part));
    assert_rejected(read_path(&shell.path("parts"), "label", |_| {}), "needs at least 7247924 MiB");
}
