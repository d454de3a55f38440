use crate::create_leaf;
use fulmen_sys::autograd::{backward, grad, set_grad};
use tch::Kind;

#[test]
fn backward_accumulates_scaled_gradient_into_listed_inputs() {
    let (a, b, frozen) = (create_leaf(&[3]), create_leaf(&[3]), create_leaf(&[3]).detach());
    let loss = (&a * &b + &frozen).sum(Kind::Float);
    backward(&loss, 0.5, &[&a, &frozen], true).unwrap();
    assert_eq!(grad(&a).unwrap(), &b * 0.5);
    backward(&loss, 0.5, &[&frozen], true).unwrap();
    backward(&loss.to_kind(Kind::Double), 0.5, &[&a], false).unwrap();
    assert_eq!(grad(&a).unwrap(), b);
    assert!(grad(&b).is_none());
    set_grad(&a, None);
    assert!(grad(&a).is_none());
    set_grad(&a, Some(&frozen));
    assert_eq!(grad(&a).unwrap(), frozen);
}

#[test]
fn errors_omit_cpp_backtrace() {
    let a = create_leaf(&[3]);
    let error = backward(&(&a * 2), 1.0, &[&a], false).unwrap_err().to_string();
    assert_eq!(error, "the loss must be a scalar, got shape [3]");
    let error = backward(&a.sum(Kind::Float).detach(), 1.0, &[&a], false).unwrap_err().to_string();
    assert!(error.contains("does not require grad") && !error.contains('\n'), "{error}");
    let error =
        fulmen_sys::ops::linear(&create_leaf(&[2, 3]), &create_leaf(&[4, 5]), None).unwrap_err();
    assert!(error.to_string().ends_with("cannot be multiplied (2x3 and 5x4)"), "{error}");
}
