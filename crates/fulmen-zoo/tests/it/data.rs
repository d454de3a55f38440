//! The built-in data modules: their batches, and their errors for invalid files.

use std::collections::BTreeSet;
use std::fs;
use std::io::Read;

use fulmen::data::{Dataset, Sample};
use fulmen::nn::weights::RawTensor;
use fulmen::{Kind, Tensor};
use fulmen_zoo::{Digits, Idx, Npz, Pairs, Shapes, Source, Target, Text};

use crate::shell::{Shell, encode_npy, get_fixture_path};

const IMAGES: &str = "train-images-idx3-ubyte.gz";
const LABELS: &str = "train-labels-idx1-ubyte.gz";

fn fetch_all(data: Option<Pairs>) -> (Tensor, Tensor) {
    let data = data.unwrap();
    data.fetch(&(0..data.len()).map(|index| Sample { index, seed: 0 }).collect::<Vec<_>>()).unwrap()
}

#[test]
fn digits_are_split_without_overlap() {
    let splits = Digits::default().read().unwrap();
    assert_eq!(splits.shapes, Shapes::new(vec![1, 8, 8], Target::Classes(10)));
    let (train, test) = (fetch_all(splits.train).0, fetch_all(splits.test).0);
    assert_eq!([train.size()[0], test.size()[0]], [1438, 359]);
    let all = Tensor::cat(&[train, test], 0);
    // scikit-learn's `load_digits().data.sum()`.
    assert_eq!(all.sum(Kind::Double).double_value(&[]) * 16.0, 561_718.0);
    let images =
        all.unbind(0).into_iter().map(|image| RawTensor::from_tensor(&image).unwrap().bytes);
    assert_eq!(images.collect::<BTreeSet<_>>().len(), 1797);
}

#[test]
fn idx_files_are_found_decompressed_and_under_other_names() {
    let shell = Shell::from_fixture("cnn");
    let mut images = Vec::new();
    flate2::read::GzDecoder::new(&fs::read(shell.path(IMAGES)).unwrap()[..])
        .read_to_end(&mut images)
        .unwrap();
    let expected = fetch_all(Idx::new(get_fixture_path("cnn")).unwrap().read().unwrap().train);
    let read_train = || fetch_all(Idx::new(shell.path("")).unwrap().read().unwrap().train);
    shell.write("train-images-idx3-ubyte", &images);
    assert_eq!(read_train(), expected);
    fs::remove_file(shell.path(IMAGES)).unwrap();
    fs::rename(shell.path("train-images-idx3-ubyte"), shell.path("train-images.idx3-ubyte"))
        .unwrap();
    assert_eq!(read_train(), expected);
}

#[test]
fn uint8_images_are_scaled_and_transposed_to_channels_first() {
    let shell = Shell::new();
    shell.write_npz(
        "d.npz",
        &[
            ("X_train", encode_npy(&[1, 1, 2, 3], [0u8, 51, 102, 153, 204, 255])),
            ("Y_train", encode_npy(&[1, 1], [2i32])),
        ],
    );
    let mut source = Npz::new(shell.path("d.npz")).unwrap();
    source.channels_last = true;
    let (x, y) = fetch_all(source.read().unwrap().train);
    assert_eq!(x, Tensor::from_slice(&[0f32, 0.6, 0.2, 0.8, 0.4, 1.0]).view([1, 3, 1, 2]));
    assert_eq!(y, Tensor::from_slice(&[2i64]));
}

#[test]
fn text_windows_are_independent_of_encoding_and_line_endings() {
    let shell = Shell::new();
    let text = "né\nab\ncd\n";
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect();
    let to_tokens = |bytes: &[u8]| Tensor::from_slice(bytes).to_kind(Kind::Int64).view([2, 4]);
    for content in [
        text.into(),
        text.replace('\n', "\r").into(),
        format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(),
        utf16,
    ] {
        shell.write("text.txt", content);
        let mut source = Text::new(shell.path("text.txt")).unwrap();
        source.context = 4.try_into().unwrap();
        let expected = (to_tokens(&text.as_bytes()[..8]), to_tokens(&text.as_bytes()[1..9]));
        assert_eq!(fetch_all(source.read().unwrap().train), expected);
    }
}

#[test]
fn augmentation_and_drop_last_apply_only_to_training() {
    let shell = Shell::new();
    let fit = |flags: &str| {
        let metrics = shell.run_json(&format!(
            "fit --trainer.max_epochs 1 --optimizer SGD --optimizer.lr 0 {flags}"
        ));
        (metrics["train_loss"].clone(), metrics["val_loss"].clone())
    };
    let (plain, augmented) = (fit(""), fit("--data.augment=[{random_crop:~2},flip]"));
    assert_ne!(plain.0, augmented.0);
    assert_eq!(plain.1, augmented.1);
    assert_eq!(plain.1, fit("--data.drop_last true").1);
}

#[test]
fn missing_truncated_and_empty_idx_files_are_reported() {
    let shell = Shell::from_fixture("cnn");
    let fit = "fit --data Idx --data.path .";
    shell.assert_fails("fit --data Idx --data.path absent", 1, &["absent", "No such file"]);
    let bytes = fs::read(shell.path(IMAGES)).unwrap();
    shell.write(IMAGES, &bytes[..bytes.len() / 2]);
    shell.assert_fails(fit, 1, &[IMAGES, "truncated"]);
    shell.write(IMAGES, "<html>Not found</html>");
    shell.assert_fails(fit, 1, &[IMAGES, "not an IDX file"]);
    shell.write(IMAGES, [0, 0, 8, 3, 0, 0, 0, 0, 0, 0, 0, 8, 0, 0, 0, 8]);
    shell.assert_fails(fit, 1, &[IMAGES, "empty"]);
    fs::remove_file(shell.path(LABELS)).unwrap();
    shell.assert_fails(fit, 1, &["no train-labels"]);
}

#[test]
fn invalid_arrays_are_reported() {
    let shell = Shell::from_fixture("mlp");
    let fit = "fit --data Npz --data.path d.npz";
    shell.assert_fails(fit, 1, &["d.npz", "No such file"]);
    shell.write("d.npz", &fs::read(shell.path("data.npz")).unwrap()[..1000]);
    shell.assert_fails(fit, 1, &["d.npz", "truncated"]);
    let (x, y) = (|| encode_npy(&[2, 2], [0f32; 4]), || encode_npy(&[2], [0i64, 1]));
    let cases: [(_, _, &[&str]); 6] = [
        (encode_npy::<f32>(&[0, 2], []), encode_npy::<i64>(&[0], []), &["x_train", "empty"]),
        (encode_npy(&[2, 2], [0.0, 0.0, f64::NAN, 0.0]), y(), &["x_train", "NaN", "row 1"]),
        (x(), encode_npy(&[3], [0i64; 3]), &["3 targets", "2 samples"]),
        (x(), encode_npy(&[2], [1i64, -1]), &["y_train", "-1 in row 1"]),
        (x(), encode_npy(&[2, 2], [0i64, 1, 1, 0]), &["y_train", "argmax"]),
        (encode_npy(&[1, 2], [0f32; 2]), encode_npy(&[1], [0i64]), &["val_fraction"]),
    ];
    for (x, y, fragments) in cases {
        shell.write_npz("d.npz", &[("x_train", x), ("y_train", y)]);
        shell.assert_fails(fit, 1, fragments);
    }
    shell.write_npz("d.npz", &[("arr_0", x()), ("arr_1", y())]);
    shell.assert_fails(fit, 1, &["arr_0", "x_train="]);
    shell.write_npz(
        "d.npz",
        &[("x_train", encode_npy(&[2, 8, 8, 3], [0u8; 384])), ("y_train", y())],
    );
    shell.assert_fails(&format!("{fit} --model Cnn"), 2, &["channels_last"]);
}

#[test]
fn missing_empty_and_short_text_is_reported() {
    let shell = Shell::new();
    let fit = "fit --model Gpt --data Text --data.path t.txt";
    shell.assert_fails(fit, 1, &["t.txt", "No such file"]);
    shell.write("t.txt", "");
    shell.assert_fails(fit, 1, &["t.txt", "empty"]);
    shell.write("t.txt", "x".repeat(64));
    shell.assert_fails(fit, 1, &["t.txt", "`context`"]);
}

#[test]
fn text_that_is_not_utf8_is_rejected_with_its_line() {
    let shell = Shell::new();
    let text = "one\ntwo\n".repeat(50);
    shell.write("valid.txt", &text);
    let fit = "fit --model Gpt --model.layers 0 --data Text --trainer.max_steps 1";
    shell.run_ok(&format!("{fit} --data.path valid.txt --run_dir run"));
    let utf16_without_bom = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let gzip = fs::read(get_fixture_path("cnn").join(IMAGES)).unwrap();
    let latin1 = [text.as_bytes(), b"caf\xe9\n"].concat();
    for (contents, line) in
        [(latin1, "line 101"), (utf16_without_bom, "line 1 "), (gzip, "line 1 ")]
    {
        shell.write("invalid.txt", contents);
        for command in [
            &*format!("{fit} --data.path"),
            "test --run_dir run --data.test_path",
            "predict --run_dir run --data.predict_path",
        ] {
            shell.assert_fails(
                &format!("{command} invalid.txt"),
                1,
                &["invalid.txt", "UTF-8", line],
            );
        }
    }
}

#[test]
fn data_larger_than_memory_is_rejected_before_reading() {
    let shell = Shell::from_fixture("cnn");
    // A sparse file, and headers without values.
    fs::File::create(shell.path("large.txt")).unwrap().set_len(1 << 42).unwrap();
    shell.write(IMAGES, [0, 0, 8, 3, 0x10, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 0]);
    let header = "{'descr': '<f4', 'fortran_order': False, 'shape': (4000000000, 1000)}\n";
    let array = [b"\x93NUMPY\x01\0", &[header.len() as u8, 0][..], header.as_bytes()].concat();
    shell.write_npz("large.npz", &[("x_train", array)]);
    for (data, path) in [("Text", "large.txt"), ("Idx", "."), ("Npz", "large.npz")] {
        let output =
            shell.command(&format!("fit --data {data} --data.path {path}")).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{stderr}");
        assert!(stderr.contains("does not fit in memory") && stderr.contains("MiB"), "{stderr}");
        assert!(!stderr.contains("batch_size") && !stderr.contains("panic"), "{stderr}");
    }
}
