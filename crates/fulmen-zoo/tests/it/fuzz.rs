//! Mutated files cause errors, never panics. `FULMEN_FUZZ_CASES` sets the number of cases.

use std::fs;
use std::io::Read;

use fulmen::nn::weights::{RawTensor, TensorFile};
use fulmen::rand::{RngExt, SeedableRng};
use fulmen::{Build, Checkpoint, Result, Rng};
use fulmen_zoo::{Idx, Mlp, Source};
use xxhash_rust::xxh3::Xxh3;

use crate::shell::Shell;

/// Sizes, lengths and nesting, as IDX, JSON, CBOR and YAML encode them.
#[rustfmt::skip]
const TOKENS: [&[u8]; 24] = [
    b"\0\0\0\0", b"\xff\xff\xff\xff", b"\x7f\xff\xff\xff", b"\x80", b"\x9f", b"\xbf", b"\xc2",
    b"\x9b\x00\x00\xff\xff\xff\xff\xff\xff", b"\x5b\x7f\xff\xff\xff\xff\xff\xff\xff",
    b"18446744073709551616", b"4294967296", b"-1", b"1e999", b".nan", b"null", b"[", b"{", b"- ",
    b"&a ", b"*a", b"<<: ", b"\n  ", b"\"", b"!!",
];

fn mutate_bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    for _ in 0..rng.random_range(1..4) {
        // Bias mutations towards the header, which most of the parser reads.
        let max_start = if rng.random_bool(0.7) { bytes.len() } else { bytes.len().min(20) };
        let start = rng.random_range(0..=max_start);
        let end = bytes.len().min(start + rng.random_range(0..12));
        let token = TOKENS[rng.random_range(0..TOKENS.len())];
        let (replaced, new) = match rng.random_range(0..8) {
            0 => (start..bytes.len(), Vec::new()),
            1 => (start..end, Vec::new()),
            2 => (start..start, bytes[start..end].to_vec()),
            3 => (start..start, token.repeat(1 << rng.random_range(0..14))),
            4 => (start..bytes.len().min(start + token.len()), token.to_vec()),
            5 => (start..end, token.to_vec()),
            _ => (start..bytes.len().min(start + 1), vec![rng.random()]),
        };
        bytes.splice(replaced, new);
    }
}

/// Passes mutated copies of the samples to `read`. It must accept some and reject some, or the
/// mutations cover too little of the parser.
fn fuzz(samples: &[Vec<u8>], mut read: impl FnMut(Vec<u8>) -> Result<()>) {
    let case_count = std::env::var("FULMEN_FUZZ_CASES").map_or(400, |count| count.parse().unwrap());
    let mut rejected_count = 0;
    for case in 0..case_count {
        let mut bytes = samples[case % samples.len()].clone();
        mutate_bytes(&mut bytes, &mut Rng::seed_from_u64(case as u64));
        if let Err(error) = read(bytes) {
            assert!(!format!("{error:#}").contains("panic"), "case {case}: {error:#}");
            rejected_count += 1;
        }
    }
    println!("{rejected_count} of {case_count} were rejected");
    assert!(0 < rejected_count && rejected_count < case_count);
}

/// Writes the checksum as docs/checkpoints.md defines it, so that the mutation passes that check.
fn serialize_with_checksum(mut file: TensorFile) -> Vec<u8> {
    let mut hash = Xxh3::new();
    for (name, RawTensor { kind, shape, bytes }) in &file.tensors {
        let sizes: Vec<_> = shape.iter().map(i64::to_string).collect();
        hash.update(format!("{name}\0{kind:?}\0{}\0", sizes.join(",")).as_bytes());
        hash.update(bytes);
    }
    let header = format!(r#"{{"version":1,"checksum":"{:032x}"}}"#, hash.digest128());
    file.metadata.insert("fulmen".into(), header);
    let mut bytes = Vec::new();
    file.write_to(&mut bytes).unwrap();
    bytes
}

#[test]
fn mutated_checkpoint_is_an_error() {
    let shell = Shell::new();
    shell.run_ok("fit --run_dir run --model.hidden=[] --trainer.max_steps 2");
    let intact = fs::read(shell.path("run/checkpoints/last.safetensors")).unwrap();
    fuzz(std::slice::from_ref(&intact), |bytes| Checkpoint::from_bytes(&bytes).map(drop));

    let file = || TensorFile::from_bytes(&intact).unwrap();
    fuzz(&[file().tensors["state"].bytes.clone()], |bytes| {
        let mut mutated = file();
        let state =
            RawTensor { shape: vec![bytes.len() as i64], bytes, ..mutated.tensors["state"] };
        mutated.tensors.insert("state".into(), state);
        shell.write("mutated.safetensors", serialize_with_checksum(mutated));
        Mlp::load_from_checkpoint(shell.path("mutated.safetensors")).map(drop)
    });
}

#[test]
fn mutated_config_is_an_error() {
    let shell = Shell::new();
    let recipes = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../recipes")).unwrap();
    let mut samples: Vec<_> =
        recipes.map(|recipe| fs::read(recipe.unwrap().path()).unwrap()).collect();
    samples.sort();
    samples.push(shell.run_ok("fit --print_config --optimizer SGD").out.into());
    let config = shell.path("config.yaml");
    fuzz(&samples, |bytes| {
        fs::write(&config, bytes).unwrap();
        // A config that is accepted reaches the creation of the run directory, which fails.
        let arguments = ["fit", "--config", config.to_str().unwrap(), "--run_dir", "/dev/null/run"];
        let error = fulmen_zoo::cli().run_with(arguments).unwrap_err();
        if format!("{error:#}").contains("could not create the directory") {
            Ok(())
        } else {
            Err(error)
        }
    });
}

#[test]
fn mutated_idx_file_is_an_error() {
    let shell = Shell::from_fixture("cnn");
    for name in ["train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"] {
        let (compressed, mut plain) = (fs::read(shell.path(name)).unwrap(), Vec::new());
        flate2::read::GzDecoder::new(&compressed[..]).read_to_end(&mut plain).unwrap();
        fuzz(&[compressed.clone(), plain], |bytes| {
            shell.write(name, bytes);
            Idx::new(shell.path(""))?.read().map(drop)
        });
        shell.write(name, compressed);
    }
}
