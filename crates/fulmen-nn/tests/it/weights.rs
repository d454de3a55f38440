use std::collections::BTreeMap;

use fulmen_nn::weights::{self, RawTensor, TensorFile};
use tch::{Device, Kind, Tensor};

use crate::{assert_fails_with, fixture, ones};

fn serialize(file: &TensorFile) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.write_to(&mut bytes).map(|()| bytes)
}

fn with_header(header: &str) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()
}

#[test]
fn tensors_of_any_dtype_and_layout_round_trip() {
    let grid = Tensor::arange(6, (Kind::Float, Device::Cpu)).view([2, 3]);
    let kinds = [Kind::Bool, Kind::Uint8, Kind::Int64, Kind::Half, Kind::BFloat16, Kind::Double];
    let mut tensors = BTreeMap::from(kinds.map(|k| (format!("{k:?}"), grid.to_kind(k).tr())));
    tensors.insert("scalar".into(), Tensor::from(1.5));
    tensors.insert("empty".into(), ones(&[0, 3]));
    tensors.insert("expanded".into(), grid.get(1).expand([4, 3], false));
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("all.safetensors");
    weights::write(&path, &tensors).unwrap();
    let loaded = weights::read(&path).unwrap();
    assert_eq!(loaded.len(), tensors.len());
    for (name, tensor) in &tensors {
        assert!(loaded[name].kind() == tensor.kind() && loaded[name].equal(tensor), "{name}");
    }

    tensors.insert("undefined".into(), Tensor::new());
    assert_fails_with(weights::write(&path, &tensors), "`undefined`");
    assert_eq!(weights::read(&path).unwrap().len(), loaded.len());
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 1);
}

#[test]
fn equal_contents_give_equal_bytes() {
    let mut file = TensorFile::read(&fixture("layers.safetensors")).unwrap();
    file.metadata = (0..20).map(|number| (number.to_string(), "é\"".into())).collect();
    let written = serialize(&file).unwrap();
    let reread = TensorFile::from_bytes(&written).unwrap();
    assert_eq!(reread, file);
    assert_eq!(serialize(&reread).unwrap(), written);
}

#[test]
fn truncated_file_or_invalid_header_is_an_error() {
    let complete = std::fs::read(fixture("layers.safetensors")).unwrap();
    for length in [0, 7, 8, 100, complete.len() - 1] {
        assert_fails_with(TensorFile::from_bytes(&complete[..length]), "truncated");
    }
    let tensor = |name: &str, shape: &str, from: u64, to: u64| {
        format!(r#""{name}":{{"dtype":"U8","shape":[{shape}],"data_offsets":[{from},{to}]}}"#)
    };
    let parse = |entries: &str| TensorFile::from_bytes(&with_header(&format!("{{{entries}}}")));
    assert_fails_with(parse(&tensor("a", "1099511627776", 0, 1 << 40)), "truncated");
    assert_fails_with(
        parse(&tensor("a", &format!("0,{}", u64::MAX), 0, 0)),
        "has an invalid shape",
    );
    // These lengths sum to `u64::MAX`.
    let ends: Vec<_> =
        (0..=16).map(|part| (u64::MAX / 16).wrapping_mul(part) + 15 * (part / 16)).collect();
    let parts = ends
        .windows(2)
        .map(|at| tensor(&at[0].to_string(), &(at[1] - at[0]).to_string(), at[0], at[1]));
    assert_fails_with(parse(&parts.collect::<Vec<_>>().join(",")), "truncated");
    assert_fails_with(weights::read(&fixture("")), "is not a file");
}

#[test]
fn byte_length_mismatch_is_rejected() {
    let raw = RawTensor { kind: Kind::Float, shape: vec![1000], bytes: vec![0; 4] };
    assert_fails_with(raw.to_tensor(), "4 bytes do not match Float and shape [1000]");
    let file = TensorFile { tensors: [("w".into(), raw)].into(), ..Default::default() };
    assert_fails_with(serialize(&file), "cannot write `w`");
}
