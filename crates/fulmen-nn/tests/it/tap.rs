use std::cell::RefCell;
use std::rc::Rc;

use anyhow::Result;
use fulmen_nn::tap::{self, ModuleId, Observer, OnReturn};
use fulmen_nn::*;
use tch::Tensor;

use crate::{assert_fails_with, catch_panic_message, ones};

/// The module, and the lengths of its inputs and of its outputs.
type Call = (ModuleId, Vec<usize>, Vec<usize>);

struct Recorder(Rc<RefCell<Vec<Call>>>);

impl Observer for Recorder {
    fn watches(&self, _: ModuleId) -> bool {
        true
    }

    fn enter(&self, module: ModuleId, inputs: &[Tensor]) -> OnReturn {
        let lengths = |tensors: &[Tensor]| tensors.iter().map(Tensor::numel).collect();
        let (calls, inputs) = (self.0.clone(), lengths(inputs));
        Box::new(move |outputs| calls.borrow_mut().push((module, inputs, lengths(outputs))))
    }
}

fn record_calls<R>(body: impl FnOnce() -> R) -> Vec<Call> {
    let calls = Rc::default();
    let _observing = tap::observe(Rc::new(Recorder(Rc::clone(&calls))));
    body();
    calls.take()
}

struct Opaque;
type Extra = Option<(Tensor, f64)>;

#[derive(Default, Module)]
struct Recurrent {
    last: Vec<Tensor>,
}

#[forward]
impl Recurrent {
    fn forward<T: Into<i64>>(
        &mut self,
        (a, _): (&Tensor, Opaque),
        mask: Option<&Tensor>,
        rest: &[Tensor],
        mut owned: Vec<Tensor>,
        length: T,
        _: impl Fn(),
    ) -> Result<(&Tensor, Opaque, Extra)> {
        anyhow::ensure!(mask.is_some() && !rest.is_empty(), "an early return");
        owned.push(ones(&[length.into()]));
        self.last = owned;
        Ok((self.last.last().unwrap(), Opaque, Some((a.copy(), 0.0))))
    }
}

#[test]
fn tensors_are_collected_from_any_signature() {
    let mut cell = Recurrent::default();
    let id = ModuleId::of(&cell);
    let [a, mask, b, c, d] = [1, 2, 3, 4, 5].map(|length| ones(&[length]));
    let calls = record_calls(|| {
        assert!(cell.forward((&a, Opaque), Some(&mask), &[b, c], vec![d], 6, || ()).is_ok());
        assert!(cell.forward((&a, Opaque), None, &[], vec![], 6, || ()).is_err());
    });
    assert_eq!(calls, [(id, vec![1, 2, 3, 4, 5], vec![6, 1]), (id, vec![1], vec![])]);
    assert!(cell.is_probeable() && cell.forward_arity().is_none());
}

#[derive(Module)]
struct Residual<M: Module> {
    inner: M,
}

#[forward]
impl<M: Module> Residual<M> {
    fn forward(&self, x: &Tensor, skip: &Tensor) -> Result<Tensor> {
        Ok(self.inner.forward_tensors(&[x])? + skip)
    }
}

#[test]
fn observer_is_scoped_and_distinguishes_module_from_first_field() {
    let block = Residual { inner: ReLU::new() };
    let x = ones(&[2]);
    let calls = Rc::default();
    let observing = tap::observe(Rc::new(Recorder(Rc::clone(&calls))));
    block.forward(&x, &x).map(drop).unwrap();
    std::thread::spawn(|| ReLU::new().forward(&ones(&[1]))).join().map(drop).unwrap();
    drop(observing);
    block.forward(&x, &x).map(drop).unwrap();
    let order: Vec<_> = calls.take().into_iter().map(|call| call.0).collect();
    assert_eq!(order, [ModuleId::of(&block.inner), ModuleId::of(&block)]);
    assert_ne!(order[0], order[1]);
}

#[derive(Module)]
struct WithoutForward(Linear);

#[test]
fn forward_tensors_dispatches_dynamically() {
    let block: &dyn Module = &Residual { inner: ReLU::new() };
    let x = ones(&[2]);
    assert_eq!(block.forward_arity(), Some(2));
    assert!(block.forward_tensors(&[&x, &x]).unwrap().equal(&(&x * 2)));
    assert_fails_with(block.forward_tensors(&[&x]), "takes 2 tensor(s), but got 1");

    let without_forward = WithoutForward(Linear::new(2, 2));
    assert!(!without_forward.is_probeable());
    assert_fails_with(without_forward.forward_tensors(&[&x]), "#[fulmen::forward]");
}

#[test]
fn panic_records_innermost_path_until_next_call() {
    let inner = Sequential::new().then(Linear::new(2, 3)).then(Linear::new(4, 1));
    let model = Residual { inner };
    let x = ones(&[1, 2]);
    catch_panic_message(|| model.forward(&x, &x));
    assert_eq!(tap::take_failed_path(&model).as_deref(), Some("inner.1"));
    assert_eq!(tap::take_failed_path(&model), None);

    catch_panic_message(|| model.forward(&x, &x));
    let _ = ReLU::new().forward(&x);
    assert_eq!(tap::take_failed_path(&model), None);
}

#[test]
fn observed_fused_layers_are_reported_and_bit_identical() {
    let block = |net: Sequential, channels| {
        net.then(Conv2d::new(channels, 16, 3).padding(1)).then(ReLU::new()).then(MaxPool2d::new(2))
    };
    let net = block(block(Sequential::new(), 1), 16);
    let x = ones(&[32, 1, 16, 16]).randn_like();
    let gradients = || {
        let params = net.parameters();
        let params: Vec<&Tensor> = params.iter().map(|param| &**param).collect();
        // `view` requires PyTorch's memory layout.
        let loss = net.forward(&x).view([32, -1]).square().sum(None);
        Tensor::run_backward(&[loss], &params, false, false)
    };
    let fused = gradients();
    let calls = record_calls(|| assert_eq!(gradients(), fused));
    assert_eq!(calls.len(), 7);
}
