//! Compile errors of `derive(Module)` and `#[forward]`.

#[track_caller]
fn assert_rejected(source: &str, fix: &str) {
    let imports = "use fulmen_nn::*; use std::{cell::*, collections::*, rc::Rc, sync::*};";
    crate::rustc::assert_compile_error("fulmen_nn", &format!("{imports}\n{source}"), fix);
}

#[test]
fn field_hiding_parameters_is_rejected() {
    let types = [
        "HashMap<String, Linear>",
        "Rc<RefCell<Linear>>",
        "Arc<GELU>",
        "Option<Rc<dyn Module>>",
        "Vec<(f64, Param)>",
        "Box<Underived>",
    ];
    for ty in types {
        let code = format!("struct Underived(Linear); #[derive(Module)] struct A {{ x: {ty} }}");
        assert_rejected(&code, "#[module(skip)]");
    }
    assert_rejected("#[derive(Module)] struct A<M> { x: Box<M> }", "bound a type parameter");
}

#[test]
fn derive_errors_name_the_fix() {
    for (item, fix) in [
        ("struct A<'a> { x: &'a Linear }", "remove the lifetime"),
        ("struct A { #[module(name = \"y\")] x: Linear }", "rename"),
        ("struct A { #[module(rename = \"y\")] x: Linear, y: Linear }", "rename one of them"),
        ("#[module(skip)] struct A;", "are field attributes"),
    ] {
        assert_rejected(&format!("#[derive(Module)] {item}"), fix);
    }
}

#[test]
fn forward_errors_name_the_fix() {
    for (item, fix) in [
        ("impl A { #[forward] fn forward(&self) {} }", "on the `impl` block"),
        ("#[forward] impl A { fn call(&self) {} }", "has no `fn forward`"),
        ("#[forward] impl A { fn forward(self) {} }", "`&self` or `&mut self`"),
        (
            "trait T { fn forward(&self); } #[forward] impl T for A { fn forward(&self) {} }",
            "inherent",
        ),
        ("struct B(u8); #[forward] impl B { fn forward(&self) {} }", "add `#[derive(Module)]`"),
    ] {
        assert_rejected(&format!("#[derive(Module)] struct A(u8); {item}"), fix);
    }
}
