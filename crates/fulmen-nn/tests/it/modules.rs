use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::marker::PhantomData;
use std::rc::Rc;

use fulmen_nn::*;
use tch::{Device, Tensor};

use crate::{assert_fails_with, ones};

trait Block: Module {}
impl Block for Linear {}

#[derive(Module)]
enum Either {
    Single(Linear),
    Named { gain: Param, _size: usize },
    Neither,
}

#[derive(Module)]
struct Wrapper<M: Module, T, const N: usize> {
    copies: [M; N],
    _marker: PhantomData<T>,
}

struct Ring<const N: usize>;
const SIZE: usize = 3;

#[derive(Module)]
#[module(tag = "odd", tag = "large")]
struct AllFieldTypes {
    r#type: Param,
    nested: Vec<Vec<Linear>>,
    present: Option<Linear>,
    absent: Option<Linear>,
    boxed: Box<Linear>,
    erased: Box<dyn Module>,
    blocks: Vec<Box<dyn Block>>,
    heads: BTreeMap<String, Linear>,
    pair: (Linear, Option<Param>),
    choices: Vec<Either>,
    generic: Wrapper<Linear, Rc<u8>, 1>,
    #[module(rename = "down.0")]
    renamed: Linear,
    count: Buffer,
    #[module(skip)]
    _teacher: Rc<Linear>,
    mask: Tensor,
    seen: Rc<RefCell<HashMap<String, Vec<f64>>>>,
    function: Box<dyn Fn(&Tensor) -> Tensor>,
    label: &'static str,
    ring: Ring<SIZE>,
}

fn create_linear() -> Linear {
    Linear::no_bias(1, 1)
}

fn extract_names<T>(named: Vec<(String, T)>) -> Vec<String> {
    named.into_iter().map(|(name, _)| name).collect()
}

#[test]
fn field_names_match_pytorch_in_declaration_order() {
    let param = || Param::new(ones(&[1]));
    let all = AllFieldTypes {
        r#type: param(),
        nested: vec![vec![], vec![create_linear(), create_linear()]],
        present: Some(create_linear()),
        absent: None,
        boxed: Box::new(create_linear()),
        erased: Box::new(create_linear()),
        blocks: vec![Box::new(create_linear())],
        heads: [("age".into(), create_linear())].into(),
        pair: (create_linear(), Some(param())),
        choices: vec![
            Either::Single(create_linear()),
            Either::Neither,
            Either::Named { gain: param(), _size: 1 },
        ],
        generic: Wrapper { copies: [create_linear()], _marker: PhantomData },
        renamed: create_linear(),
        count: Buffer::new(ones(&[1])),
        _teacher: Rc::new(create_linear()),
        mask: ones(&[1]),
        seen: Rc::default(),
        function: Box::new(Tensor::relu),
        label: "",
        ring: Ring,
    };
    let expected = "type nested.1.0.weight nested.1.1.weight present.weight boxed.weight \
        erased.weight blocks.0.weight heads.age.weight pair.0.weight pair.1 choices.0.weight \
        choices.2.gain generic.copies.0.weight down.0.weight";
    assert_eq!(extract_names(all.named_parameters()).join(" "), expected);
    assert_eq!(extract_names(all.named_buffers()), ["count"]);
    assert_eq!((all.type_name(), all.tags()), ("AllFieldTypes", &["odd", "large"][..]));

    let modules: HashMap<_, _> = all.named_modules().into_iter().collect();
    assert!(modules[""].downcast_ref::<AllFieldTypes>().is_some());
    assert!(["boxed", "erased", "blocks.0"].iter().all(|p| modules[*p].type_name() == "Linear"));
    assert!(std::ptr::eq(modules["boxed"].downcast_ref::<Linear>().unwrap(), &*all.boxed));
    assert_eq!(all.blocks[0].parameters().len(), 1);
}

#[derive(Module)]
struct Tied {
    tokens: Embedding,
    head: Linear,
}

fn create_tied() -> Tied {
    let tokens = Embedding::new(4, 3);
    let head = Linear::from_parameters(tokens.weight.tie(), Some(init::constant(&[4], 0.0)));
    Tied { tokens, head }
}

fn create_weights<const N: usize>(entries: [(&str, Tensor); N]) -> BTreeMap<String, Tensor> {
    entries.into_iter().map(|(name, tensor)| (name.into(), tensor)).collect()
}

#[test]
fn tied_parameter_is_saved_once_and_loads_under_any_name() {
    let model = create_tied();
    assert_eq!(extract_names(model.named_parameters()), ["tokens.weight", "head.bias"]);
    assert_eq!(model.weights().keys().collect::<Vec<_>>(), ["head.bias", "tokens.weight"]);

    let mut file = create_weights([("head.weight", ones(&[4, 3])), ("head.bias", ones(&[4]))]);
    model.load_weights(&file).unwrap();
    assert!(model.tokens.weight.equal(&ones(&[4, 3])));
    file.insert("tokens.weight".into(), ones(&[4, 3]));
    model.load_weights(&file).unwrap();
    file.insert("tokens.weight".into(), ones(&[4, 3]) * 2);
    assert_fails_with(model.load_weights(&file), "different here: tokens.weight and head.weight");
}

#[test]
fn failed_load_lists_all_mismatches_and_copies_nothing() {
    let model = Sequential::new().then(Linear::new(2, 3)).then(create_linear());
    let before = model.weights()["0.bias"].copy();
    let file =
        create_weights([("0.bias", ones(&[3])), ("0.weight", ones(&[1])), ("x", ones(&[1]))]);
    assert_fails_with(
        model.load_weights(&file),
        "missing: 1.weight\n  unexpected: x\n  wrong shape: 0.weight is [1] but the model's is [3, 2]",
    );
    assert!(model.weights()["0.bias"].equal(&before));
}

#[test]
fn set_modes_restores_each_module() {
    let model =
        Sequential::new().then(Dropout::new(0.5)).then(create_linear()).then(BatchNorm1d::new(1));
    model.freeze_statistics(true);
    let modes = model.modes();
    assert_eq!(modes, [("0".to_owned(), true), ("2".to_owned(), false)]);
    for switch in [Sequential::eval, Sequential::train] {
        switch(&model);
        assert_ne!(model.modes(), modes);
        model.set_modes(&modes);
        assert_eq!(model.modes(), modes);
    }
    let _ = model.forward(&ones(&[4, 1]));
    assert_eq!(model.weights()["2.num_batches_tracked"].int64_value(&[]), 0);
}

#[test]
fn freeze_clears_gradients_including_tied_parameters() {
    let model = create_tied();
    let backward = || model.head.forward(&ones(&[1, 3])).sum(None).backward();
    backward();
    model.tokens.freeze();
    backward();
    assert!(model.head.weight.grad().is_none() && !model.head.weight.is_trainable());
    model.unfreeze();
    backward();
    assert!(model.tokens.weight.grad().unwrap().equal(&ones(&[4, 3])));
}

#[test]
fn to_device_error_names_the_parameter() {
    assert_fails_with(create_tied().to_device(Device::Cuda(99)), "cannot move `tokens.weight`");
}

#[test]
fn update_supports_assignment_and_in_place_ops() {
    let (source, shape) = (ones(&[2]), [2]);
    let param = Param::new(source.shallow_clone());
    param.update(|values| *values += 1);
    param.update(|values| *values = &*values * 3);
    assert!(param.equal(&(ones(&shape) * 6)) && param.is_trainable());
    assert!(source.equal(&ones(&shape)));
}
