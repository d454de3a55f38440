//! Image files, transforms and `ImageFolder`, against Pillow and torchvision.

use std::fs;

use fulmen::data::images::read_image;
use fulmen::data::transforms;
use fulmen::nn::weights;
use fulmen::prelude::*;
use fulmen_zoo::{ImageFolder, Source};

use crate::shell::{Shell, get_fixture_path};

const FIT: &str =
    "fit --model Cnn --model.channels [4] --model.hidden 8 --data ImageFolder --data.size 8";

fn copy_image(shell: &Shell, path: &str, image: &str) {
    shell.write(path, fs::read(get_fixture_path("images").join(image)).unwrap());
}

/// Writes two classes under `root`, with the metadata files that such directories usually contain.
fn write_classes(shell: &Shell, root: &str) {
    for name in ["upper.JPG", "cmyk.jpg", "alpha.png", "turned.jpg"] {
        copy_image(shell, &format!("{root}/colour/{name}"), name);
        copy_image(shell, &format!("{root}/gray/deeper/{name}"), "gray.jpg");
    }
    for name in [
        ".DS_Store",
        "gray/._a.jpg",
        "gray/Thumbs.db",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/gray/a.jpg",
        "gray/notes.txt",
    ] {
        shell.write(&format!("{root}/{name}"), "no image");
    }
}

#[test]
fn all_formats_decode_as_in_pillow() {
    let mut expected = weights::read(&get_fixture_path("images.safetensors")).unwrap();
    expected.remove("prepared");
    assert_eq!(expected.len(), 13);
    for (name, expected) in expected {
        let image = read_image(&get_fixture_path("images").join(&name)).unwrap();
        assert_eq!(image.size(), expected.size(), "{name}");
        let difference = (image.to_kind(Kind::Int64) - expected).abs().max().int64_value(&[]);
        // JPEG decoders may round differently.
        assert!(
            difference <= if name.to_lowercase().contains(".jp") { 3 } else { 0 },
            "{name} differs by {difference}"
        );
    }
}

#[test]
fn truncated_image_is_rejected_with_its_name() {
    let shell = Shell::new();
    for name in ["upper.JPG", "progressive.jpeg", "turned.jpg", "plain.bmp"] {
        let bytes = fs::read(get_fixture_path("images").join(name)).unwrap();
        for length in (0..bytes.len()).step_by(7) {
            shell.write(name, &bytes[..length]);
            assert!(format!("{:#}", read_image(&shell.path(name)).unwrap_err()).contains(name));
        }
    }
}

#[test]
fn inputs_match_torchvision_and_classes_are_sorted() {
    let shell = Shell::new();
    ["train/a.png", "bus/a.png"].iter().for_each(|path| copy_image(&shell, path, "plain.png"));
    let mut source = ImageFolder::new(shell.path("")).unwrap();
    source.size = 8.try_into().unwrap();
    let splits = source.read().unwrap();
    assert_eq!(splits.shapes.class_names, ["bus", "train"]);
    let (x, y) = splits.train.unwrap().fetch(&[Sample { index: 1, seed: 0 }]).unwrap();
    let expected = &weights::read(&get_fixture_path("images.safetensors")).unwrap()["prepared"];
    // One level of 255, after normalising.
    assert!(x.get(0).allclose(expected, 0.0, 0.018, false));
    assert_eq!(y.int64_value(&[0]), 1);
}

#[test]
fn random_crops_match_torchvision_in_mean_offset_and_size() {
    const DRAW_COUNT: u64 = 2000;
    let expected: [f64; 4] =
        serde_json::from_slice(&fs::read(get_fixture_path("mean_crop.json")).unwrap()).unwrap();
    let axis = |length| Tensor::arange(length, (Kind::Uint8, Device::Cpu));
    // Each pixel holds its own row and column.
    let image = Tensor::stack(&Tensor::meshgrid_indexing(&[axis(60), axis(100)], "ij"), 0);
    let (mut sums, mut flips) = ([0.0; 4], 0);
    for seed in 0..DRAW_COUNT {
        let mut rng = Sample { index: 0, seed }.rng();
        let crop = transforms::random_resized_crop(&image, [60, 100], 0.3, &mut rng).unwrap();
        for axis in 0..2 {
            let [first, last] =
                [0, -1].map(|index| crop.double_value(&[axis as i64, index, index]));
            sums[axis] += first;
            sums[axis + 2] += last - first + 1.0;
        }
        flips += u64::from(!transforms::random_flip(&image, &mut rng).unwrap().equal(&image));
    }
    let means = sums.map(|sum| sum / DRAW_COUNT as f64);
    assert!(
        means.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 1.0),
        "{means:?}"
    );
    assert!((900..1100).contains(&flips));
}

#[test]
fn training_depends_on_the_seed_and_not_on_the_workers() {
    let shell = Shell::new();
    write_classes(&shell, "pets");
    let fit = format!(
        "{FIT} --data.path pets --data.batch_size 2 --data.shuffle false --trainer.max_epochs 2"
    );
    let stderr = shell.run_ok(&format!("{fit} --run_dir plain")).err;
    assert!(
        stderr.contains("have no class: 1, such as") && stderr.contains("notes.txt"),
        "{stderr}"
    );
    assert!(stderr.contains("8 images in 2 classes: colour (4), gray (4)."), "{stderr}");
    let fit = format!("{fit} --data.random_resized_crop 0.3 --data.augment [flip]");
    shell.run_ok(&format!("{fit} --run_dir serial"));
    shell.run_ok(&format!("{fit} --run_dir parallel --data.num_workers 3"));
    assert!(
        shell.have_equal_weights("serial", "parallel")
            && !shell.have_equal_weights("serial", "plain")
    );
}

#[test]
fn trained_model_keeps_its_classes_on_a_directory_with_fewer() {
    let shell = Shell::new();
    write_classes(&shell, "pets/Train");
    shell.run_ok(&format!("{FIT} --data.path pets --run_dir run --trainer.max_epochs 25 --optimizer Adam --optimizer.lr 0.02"));

    // Trailing bytes make it another file than the training image.
    shell.write(
        "new/test/gray/a.jpg",
        [fs::read(get_fixture_path("images/gray.jpg")).unwrap(), vec![0]].concat(),
    );
    assert_eq!(shell.run_json("test --run_dir run --data.path new")["test_acc"], 1.0);
    copy_image(&shell, "new/test/sepia/a.jpg", "upper.JPG");
    shell.assert_fails("test --run_dir run --data.path new", 1, &["`sepia`"]);
    let predict = "predict --run_dir run --data.predict_path new --data.batch_size 1";
    let table = shell.run_json(predict);
    assert_eq!(table["prediction"], serde_json::json!(["gray", "colour"]));
    let files = ["gray", "sepia"].map(|class| shell.path(format!("new/test/{class}/a.jpg")));
    assert_eq!(table["sample"], serde_json::json!(files));
    shell.run_ok(&format!("{predict} --output table.csv"));
    assert!(shell.read("table.csv").contains("sepia/a.jpg,colour,"));
    shell.run_ok(&format!("{predict} --output ranks.csv --trainer.devices 2"));
    assert_eq!(shell.read("ranks.csv"), shell.read("table.csv"));
}

#[test]
fn skipped_directory_beside_the_splits_is_reported() {
    let shell = Shell::new();
    write_classes(&shell, "pets/train");
    write_classes(&shell, "pets/holdout");
    assert!(shell.run_ok(&format!("{FIT} --data.path pets")).err.contains("or test: holdout."));
}

#[test]
fn corrupt_image_and_invalid_layout_are_reported() {
    let shell = Shell::new();
    write_classes(&shell, "pets");
    shell.assert_fails(&format!("{FIT} --data.path pets/colour"), 1, &["a subdirectory for each"]);
    shell.assert_fails(&format!("{FIT} --data.path pest"), 1, &["pest"]);
    shell.assert_fails(
        &format!("{FIT} --data.path pets --data.crop_fraction 2"),
        2,
        &["crop_fraction"],
    );
    shell.write("pets/gray/page.jpg", "<html>Not found</html>");
    shell.assert_fails(
        &format!("{FIT} --data.path pets"),
        1,
        &["cannot read the image", "page.jpg"],
    );
    shell.write("pets/empty/notes.txt", "");
    shell.assert_fails(&format!("{FIT} --data.path pets"), 1, &["empty contains no image"]);
}

/// Writes distinct 8×8 grayscale images, one for each level.
fn write_levels(shell: &Shell, directory: &str, levels: std::ops::Range<u8>) {
    for (index, level) in levels.enumerate() {
        shell.write(
            &format!("{directory}/{index}.pgm"),
            [&b"P5 8 8 255\n"[..], &[level; 64]].concat(),
        );
    }
}

#[test]
fn directories_that_could_be_splits_are_not_taken_for_classes() {
    let shell = Shell::new();
    let fit = format!("{FIT} --trainer.max_steps 1 --data.path");
    for (directory, level) in [("a/a/ant", 0), ("a/a/bee", 10), ("b/b/ant", 20), ("b/b/bee", 30)] {
        write_levels(&shell, &format!("nested/{directory}"), level..level + 2);
    }
    shell.assert_fails(&format!("{fit} nested"), 2, &["`a`", "`ant`", "--data.nested_classes"]);
    let stderr = shell.run_ok(&format!("{fit} nested --data.nested_classes true")).err;
    assert!(stderr.contains("2 classes: a (4), b (4)."), "{stderr}");

    ["flat/Train Images", "flat/test-2"].iter().for_each(|path| write_levels(&shell, path, 0..2));
    shell.assert_fails(&format!("{fit} flat"), 1, &["Train Images", "are splits"]);
    for directory in ["bus", "train/freight", "train/metro"] {
        write_levels(&shell, &format!("vehicles/{directory}"), 0..2);
    }
    shell.assert_fails(&format!("{fit} vehicles"), 1, &["a split or a class", "`bus`"]);
}

#[test]
fn evaluation_splits_may_have_empty_classes_but_no_training_images() {
    let shell = Shell::new();
    write_levels(&shell, "data/train/ant", 0..20);
    write_levels(&shell, "data/train/bee", 100..120);
    write_levels(&shell, "data/val/bee", 120..125);
    write_levels(&shell, "data/test/bee", 110..130);
    fs::create_dir(shell.path("data/val/ant")).unwrap();
    shell.run_ok(&format!("{FIT} --data.path data --trainer.max_epochs 1 --run_dir run"));
    shell.assert_fails("test --run_dir run", 2, &["50% of the test set"]);
}

#[test]
fn resume_rejects_changed_pixels_and_accepts_a_moved_directory() {
    let shell = Shell::new();
    write_levels(&shell, "data/ant", 0..5);
    write_levels(&shell, "data/bee", 100..105);
    shell.run_ok(&format!("{FIT} --data.path data --trainer.max_epochs 1 --run_dir run"));
    fs::rename(shell.path("data"), shell.path("moved")).unwrap();
    let resume = "fit --run_dir run --trainer.max_epochs 2 --data.path moved";
    write_levels(&shell, "moved/ant", 50..51);
    shell.assert_fails(resume, 2, &["contents of the data have changed"]);
    write_levels(&shell, "moved/ant", 0..1);
    shell.run_ok(resume);
}

#[test]
fn initial_weights_require_known_classes_and_the_same_normalisation() {
    let shell = Shell::new();
    write_levels(&shell, "first/ant", 0..5);
    write_levels(&shell, "first/bee", 100..105);
    shell.run_ok(&format!("{FIT} --data.path first --trainer.max_epochs 1 --run_dir run"));
    write_levels(&shell, "second/bee", 110..115);
    write_levels(&shell, "second/cow", 200..205);
    let fit = format!("{FIT} --init_weights run/checkpoints/last.safetensors --data.path");
    shell.assert_fails(&format!("{fit} second"), 1, &["`cow`"]);
    shell.assert_fails(&format!("{fit} first --data.mean=[0,0,0]"), 2, &["`data.mean` [0.485"]);
}

#[test]
fn unsupported_images_are_rejected_instead_of_skipped() {
    let shell = Shell::new();
    write_classes(&shell, "pets");
    let fit = format!("{FIT} --data.path pets --trainer.max_steps 1");
    shell.run_ok(&format!("{fit} --run_dir run"));
    let predict = "predict --run_dir run --data.predict_path pets";
    assert!(shell.run_ok(predict).err.contains("notes.txt"));
    for name in ["pets/gray/IMG_1.HEIC", "pets/gray/download"] {
        copy_image(&shell, name, "plain.png");
        [predict, &fit]
            .iter()
            .for_each(|command| shell.assert_fails(command, 1, &[name, "convert"]));
        fs::remove_file(shell.path(name)).unwrap();
    }
}

#[test]
fn sixteen_bit_images_keep_their_low_bits() {
    let shell = Shell::new();
    let pixels = 1001u16.to_be_bytes().repeat(64);
    shell.write("deep/a.pgm", [&b"P5 8 8 65535\n"[..], &pixels].concat());
    write_levels(&shell, "shallow", 51..52);
    let mut source = ImageFolder::new(shell.path("")).unwrap();
    source.size = 4.try_into().unwrap();
    (source.preparation.mean, source.preparation.std) = ([0.0; 3], [1.0; 3]);
    source.augment = vec![fulmen::data::augment::Augment::Flip];
    let samples = [0, 1].map(|index| Sample { index, seed: 0 });
    let (x, _) = source.read().unwrap().augmented.unwrap().fetch(&samples).unwrap();
    for (index, expected) in [(0, 1001.0 / 65535.0), (1, 0.2)] {
        assert!((x.get(index) - expected).abs().max().double_value(&[]) < 1e-6);
    }
}
