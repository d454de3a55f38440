//! Compile errors for misuse of `#[hooks]` and `derive(Batch)`.

#[path = "../../../fulmen-nn/tests/it/rustc.rs"]
mod rustc;

#[track_caller]
fn assert_rejected(source: &str, expected_message: &str) {
    let prelude = "use fulmen::prelude::*; #[derive(Module)] struct A(u8);";
    rustc::assert_compile_error("fulmen", &format!("{prelude}\n{source}"), expected_message);
}

#[test]
fn missing_hooks_attribute_error_names_the_attribute() {
    assert_rejected("impl Callback for A {}", "needs the attribute `#[fulmen::hooks]`");
    assert_rejected("impl DataModule for A {}", "needs the attribute `#[fulmen::hooks]`");
}

#[test]
fn unknown_hook_error_suggests_replacement() {
    for (method, expected_message) in [
        ("on_pretrain_routine_start", "use `on_fit_start`"),
        ("on_keyboard_interrupt", "use `on_exception`"),
        ("on_epoch_end", "use `on_train_epoch_end`"),
        ("on_val_dataloader", "use `val_dataloader`"),
        ("trainig_step", "did you mean `training_step`"),
        ("on_sanity_check_start", "move it to the `impl` of Callback"),
        ("forward", "#[fulmen::forward]"),
    ] {
        assert_rejected(
            &format!(
                "#[fulmen::hooks] impl Task for A {{ type Batch = Tensor; fn {method}(&self) {{}} }}"
            ),
            expected_message,
        );
    }
}

#[test]
fn invalid_hooks_impl_error_suggests_fix() {
    assert_rejected("#[fulmen::hooks] impl Task for A {}", "type Batch = (Tensor, Tensor);");
    assert_rejected("#[fulmen::hooks] impl A {}", "applies to an `impl Task for ..`");
    let without_load_state_dict = "#[fulmen::hooks] impl Callback for A { fn state_dict(&self) -> Result<State> { Ok(State::new()) } }";
    assert_rejected(without_load_state_dict, "both `state_dict` and `load_state_dict`");
}

#[test]
fn invalid_batch_derive_error_suggests_fix() {
    assert_rejected("#[derive(Batch)] struct B { x: Tensor, a: A }", "#[batch(skip)]");
    assert_rejected("#[derive(Batch)] struct B { #[batch(ignore)] a: A }", "#[batch(skip)]");
    assert_rejected("#[derive(Batch)] enum B { X(Tensor) }", "needs a struct");
}

#[test]
fn custom_loop_trait_bound_is_checked_at_compile_time() {
    let source = "#[fulmen::hooks] impl Task for A { type Batch = Tensor; }
        trait Recurrent: Task {}
        fn unroll<T: Recurrent>(_: &mut Run, _: TaskKey<T>) {}
        fn train(run: &mut Run, model: &A) { unroll(run, TaskKey::of(model)) }";
    assert_rejected(source, "`A: Recurrent` is not satisfied");
}
