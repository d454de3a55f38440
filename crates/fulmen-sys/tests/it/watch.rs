use crate::{assert_close, create_leaf, draw_normal};
use fulmen_sys::autograd::{backward, grad, sequence_nr, watch};
use fulmen_sys::rng;
use tch::{Kind, Tensor};

type Module = fn(&Tensor, &Tensor) -> Vec<Tensor>;
type Postprocess = fn(Tensor) -> Tensor;

const MODULES: &[(&str, Module)] = &[
    ("linear, which returns a view", |x, w| vec![x.linear(w, Some(w.get(0)))]),
    ("residual", |x, w| vec![x + x.matmul(w).tanh() * x]),
    ("dependent outputs", |x, w| {
        let hidden = x.matmul(w) * 2;
        vec![hidden.shallow_clone(), hidden + 1]
    }),
];

/// The loss of a network with a residual connection around the module.
fn loss(outputs: Vec<Tensor>, x: &Tensor, postprocess: Postprocess) -> Tensor {
    outputs.into_iter().map(|y| (postprocess(y) * x).sin().sum(Kind::Float)).sum()
}

#[test]
fn gradients_match_full_backward_hook() {
    let _stream = rng::fork(1);
    let postprocessors: [Postprocess; 2] = [|y| y, |mut y| y.relu_()];
    for ((name, module), postprocess) in
        MODULES.iter().flat_map(|m| postprocessors.map(|postprocess| (m, postprocess)))
    {
        let (source, w) = (create_leaf(&[2, 3, 4]), create_leaf(&[4, 4]));
        // PyTorch's hook reads the gradients of identity nodes around the module.
        let x = &source * 2;
        let entry = &x * 1;
        let exits: Vec<_> = module(&entry, &w).iter().map(|y| y * 1).collect();
        let total = loss(exits.iter().map(|y| y * 1).collect(), &x, postprocess);
        let targets: Vec<_> = [&entry].into_iter().chain(&exits).collect();
        let expected = Tensor::run_backward(&[total], &targets, false, false);

        let x = &source * 2;
        let since = sequence_nr();
        let outputs = module(&x, &w);
        let mut watch = watch(&[&x], &outputs.iter().collect::<Vec<_>>(), since).unwrap();
        assert!(watch.take().is_none());
        backward(&loss(outputs, &x, postprocess), 1.0, &[&source, &w], false).unwrap();
        let (inputs, outputs) = watch.take().unwrap();
        assert_eq!(inputs.len() + outputs.len(), expected.len());
        for (actual, expected) in inputs.iter().chain(&outputs).zip(&expected) {
            assert_close(actual.as_ref().unwrap(), expected, 1e-5, name);
        }
        assert!(watch.take().is_none());
    }
}

#[test]
fn watched_gradients_are_bit_identical() {
    let gradient = |watched: bool| {
        let _stream = rng::fork(2);
        let (source, w) = (create_leaf(&[5, 9, 4]), create_leaf(&[4, 4]));
        let x = &source * 2;
        let since = sequence_nr();
        let outputs = MODULES[1].1(&x, &w);
        let _watch = watched.then(|| watch(&[&x], &[&outputs[0]], since).unwrap());
        backward(&loss(outputs, &x, |y| y), 1.0, &[&source], false).unwrap();
        grad(&source).unwrap()
    };
    assert_eq!(gradient(true), gradient(false));
}

#[test]
fn input_modified_in_place_reports_gradient_of_original_value() {
    let views: [Postprocess; 2] = [|x| x, |x| x.narrow(1, 1, 2)];
    for view in views {
        let source = create_leaf(&[3, 4]);
        let mut x = view(&source * 1);
        let (mask, factor) = (x.gt(0), draw_normal(&x.size()));
        let since = sequence_nr();
        let y = x.relu_();
        let mut watch = watch(&[&x], &[&y], since).unwrap();
        backward(&(&y * &factor).sum(Kind::Float), 1.0, &[&source], false).unwrap();
        let (inputs, outputs) = watch.take().unwrap();
        assert_eq!(outputs, [Some(factor.copy())]);
        assert_eq!(inputs, [Some(factor * mask)]);
    }
}

#[test]
fn constant_input_reports_none_and_identity_propagates_gradient() {
    let (data, w, factor) = (draw_normal(&[3]), create_leaf(&[3]), draw_normal(&[3]));
    let since = sequence_nr();
    let y = &data * &w;
    let mut product = watch(&[&data, &w], &[&y], since).unwrap();
    let mut identity = watch(&[&y], &[&y], sequence_nr()).unwrap();
    backward(&(&y * &factor).sum(Kind::Float), 1.0, &[&w], false).unwrap();
    assert_eq!(product.take().unwrap().0, [None, Some(&factor * data)]);
    assert_eq!(identity.take().unwrap(), (vec![Some(factor.copy())], vec![Some(factor)]));
}
