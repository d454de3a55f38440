//! The derive and attribute macros of fulmen.

mod batch;
mod forward;
mod hooks;
mod module;
mod nn_path;

use proc_macro::TokenStream;

/// Implements `Module` for a struct or an enum: a named tree of parameters, buffers and children.
///
/// | Attribute | On | Effect |
/// | --- | --- | --- |
/// | `#[module(tag = "conv")]` | the type | Adds a tag by which probes select it |
/// | `#[module(rename = "fc")]` | a field | Sets its name in the tree |
/// | `#[module(skip)]` | a field | Excludes it: it is not trained, moved or saved |
///
/// The trait `Module` has an example.
#[proc_macro_derive(Module, attributes(module))]
pub fn derive_module(input: TokenStream) -> TokenStream {
    module::expand(input.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Makes the `forward` in a module's inherent `impl` visible to probes and to error messages.
///
/// `forward` takes `&self` or `&mut self` and any arguments, and returns anything.
#[proc_macro_attribute]
pub fn forward(arguments: TokenStream, item: TokenStream) -> TokenStream {
    forward::expand(arguments.into(), item.into()).into()
}

/// Implements `Batch` for a struct, so that its tensors are moved to the device.
///
/// The batch size is that of the field marked `#[batch(size)]`, or else of the first field that has
/// one. A field whose type does not implement `Batch` needs `#[batch(skip)]`.
#[proc_macro_derive(Batch, attributes(batch))]
pub fn derive_batch(input: TokenStream) -> TokenStream {
    batch::expand(input.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Required on each `impl` of `Task`, `Callback` or `DataModule`.
///
/// It records which hooks the `impl` defines, so that the trainer validates them before the first
/// step and skips the others. It also adds a task's default associated types.
#[proc_macro_attribute]
pub fn hooks(arguments: TokenStream, item: TokenStream) -> TokenStream {
    hooks::expand(arguments.into(), item.into()).into()
}

#[doc(hidden)]
#[proc_macro]
pub fn implement_hooks(input: TokenStream) -> TokenStream {
    syn::parse(input)
        .and_then(hooks::expand_impl)
        .unwrap_or_else(syn::Error::into_compile_error)
        .into()
}
