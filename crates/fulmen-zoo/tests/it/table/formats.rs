//! File formats, and errors for malformed files.

use std::fs::{self, File};
use std::io::Write;

use flate2::write::GzEncoder;
use fulmen::data::table::DecimalMark;
use proptest::prelude::*;

use super::*;
use crate::shell::get_fixture_path;

fn map_wine_lines(transform: impl Fn(usize, &str) -> String) -> String {
    WINE.lines().enumerate().map(|(index, line)| transform(index, line) + "\n").collect()
}

#[test]
fn all_spreadsheet_formats_give_identical_inputs() {
    let utf16 = format!("\u{feff}{}", WINE.replace(',', "\t"));
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(WINE.as_bytes()).unwrap();
    let prepend_index = |name: &str| {
        map_wine_lines(
            |row, line| if row == 0 { format!("{name},{line}") } else { format!("{row},{line}") },
        )
    };
    let variants: [Vec<u8>; _] = [
        convert_wine_to_german().into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        gzip.finish().unwrap(),
        WINE.replace('\n', "\r").into(),
        WINE.replace(',', " , ").replace("cultivar", "Cultivar").into(),
        format!("sep=|\n{}", WINE.replace(',', "|")).into(),
        format!("{WINE}Total,1,1,1,1,1,1,1,1,1,1,1,1,\n").into(),
        map_wine_lines(|_, line| format!("\"{}\"", line.replace(',', "\",\"").replace('.', ",")))
            .into(),
        map_wine_lines(|_, line| format!(",{line},,\n,,,\n")).into(),
        prepend_index("").into(),
        prepend_index("bottle").into(),
        WINE.replace(",1065,", ",\"$1,065.00\",").into(),
        fs::read(get_fixture_path("table/wine.parquet")).unwrap(),
    ];
    let expected = fetch_all(read_bytes(WINE, "cultivar", |_| {}));
    assert_eq!((expected.0.len(), expected.0[0].len()), (178, 13));
    // The value of scikit-learn's StandardScaler for the first cell.
    assert!((expected.0[0][0] - 1.518_612_5).abs() < 1e-6);
    for (index, variant) in variants.iter().enumerate() {
        assert!(fetch_all(read_bytes(variant, "cultivar", |_| {})) == expected, "variant {index}");
    }
}

#[test]
fn errors_name_the_line_and_column() {
    for (text, expected) in [
        (&b"a,y\r\n\r\n1,p\r\n2,q\r\n3o,p\r\n"[..], "line 5 of"),
        (b"a,y\n1,p\n2,q\n3o,p\n", "column `a` has `3o`, which is not a number"),
        (b"a,y\n1,p\ninf,q\n", "`inf`, which exceeds the float32 range"),
        (b"a;y\n1,234;p\n2,500;q\n", "set `decimal`"),
        (b"a;y\n1,5;p\n2,5;q\n3.5;q\n", "has `3.5`"),
        (b"a,b,y\n1,2,p\n1,q\n1,2,p\n", "line 3 has 2 cells"),
        (b"a,y\n1,p\n1,5,q\n", "line 3 has 3 cells"),
        (b"a,y\n1,p\n2,\"q\n3,p\n", "quote in line 3"),
        (b"a,a,y\n1,2,p\n", "two columns are named `a`"),
        (b"a,yy\n1,p\n", "the closest match is"),
        (b"a,y\n1,caf\xe9\n2,tea\n", "set `encoding`"),
        (b"a,y\n1,p\n2,p\n", "at least 2 classes"),
        (b"a,y\n", "no rows"),
        (b"", "empty"),
        (b"PK\x03\x04", "save the table as CSV"),
        (b"PAR1 truncated", "in the Parquet file"),
        (b"\x1f\x8b\x08\x00 truncated", "could not read"),
    ] {
        assert_rejected(read_default(text), expected);
    }
    let splits = read_bytes(b"a;y\n1,234;caf\xe9\n2,500;tea\n", "y", |table| {
        (table.format.decimal, table.format.encoding) =
            (Some(DecimalMark::Comma), Some("latin1".into()));
    });
    assert_eq!(splits.unwrap().shapes.class_names, ["café", "tea"]);
}

#[test]
fn csv_above_the_size_limits_is_rejected() {
    assert_rejected(
        read_default("a,".repeat(20_000) + "y\n"),
        "20001 columns, and the limit is 20000",
    );
    let shell = Shell::new();
    // A sparse file of 8 TiB.
    File::create(shell.path("t.csv")).unwrap().set_len(1 << 43).unwrap();
    assert_rejected(
        read_path(&shell.path("t.csv"), "y", |_| {}),
        "MiB of memory, and the limit is",
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn arbitrary_text_gives_finite_inputs_or_an_error(body in "([0-2]{1,3}[,;][0-2]{0,2}[,;][pq]\n|[0-9e.,;:/\"% é\r\n-]{0,6}){0,12}") {
        if let Ok(splits) = read_default(format!("a,b,y\n1,2,p\n2,1,q\n{body}")) {
            prop_assert!(fetch_all(Ok(splits)).0.concat().iter().all(|value| value.is_finite()));
        }
    }
}
