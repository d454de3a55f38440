//! `#[forward]`: moves the body into a hidden method, and wraps its call in the forward hook.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{
    Error, FnArg, GenericArgument, GenericParam, Ident, ImplItem, ImplItemFn, ItemImpl, Pat,
    PathArguments, Result, ReturnType, Signature, Type, Visibility, parse_quote,
};

use crate::nn_path::resolve_nn_path;

/// On an error the item is emitted unchanged, which avoids follow-up errors.
pub fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    try_expand(&arguments, item.clone()).unwrap_or_else(|error| {
        let error = error.into_compile_error();
        quote!(#error #item)
    })
}

fn try_expand(arguments: &TokenStream, item: TokenStream) -> Result<TokenStream> {
    if !arguments.is_empty() {
        return Err(Error::new_spanned(arguments, "`#[forward]` takes no arguments: remove them"));
    }
    let mut block: ItemImpl = syn::parse2(item).map_err(|_| {
        let message = "put `#[forward]` on the `impl` block that holds `fn forward`";
        Error::new(Span::call_site(), message)
    })?;
    if let Some((_, name, _)) = &block.trait_ {
        let message = "`#[forward]` applies to an inherent `impl Type { .. }`: \
                       write `fn forward` there, and call it from this trait";
        return Err(Error::new_spanned(name, message));
    }

    let nn = resolve_nn_path();
    let mut bodies = Vec::new();
    let mut markers = Vec::new();
    let mut generics = block.generics.clone();
    if !generics.params.is_empty() {
        generics.make_where_clause().predicates.push(parse_quote!(Self: #nn::Module));
    }
    let (impl_generics, _, where_clause) = generics.split_for_impl();
    let ty = &block.self_ty;
    for item in &mut block.items {
        let ImplItem::Fn(method) = item else { continue };
        if method.sig.ident != "forward" {
            continue;
        }
        check_signature(&method.sig)?;
        let conditions = method.attrs.iter().filter(|attribute| attribute.path().is_ident("cfg"));
        let erased = expand_erased(&method.sig, &nn);
        markers.push(quote! {
            #(#conditions)*
            impl #impl_generics #nn::derive::Forward for #ty #where_clause {
                const ERASED: ::core::option::Option<#nn::derive::ErasedForward<Self>> = #erased;
            }
        });
        bodies.push(ImplItem::Fn(wrap_method(method, !generics.params.is_empty(), &nn)));
    }
    if bodies.is_empty() {
        let message = "this `impl` has no `fn forward`: add it, or remove `#[forward]`";
        return Err(Error::new_spanned(ty, message));
    }
    block.items.extend(bodies);
    Ok(quote!(#block #(#markers)*))
}

fn check_signature(signature: &Signature) -> Result<()> {
    if !signature.receiver().is_some_and(|receiver| matches!(*receiver.ty, Type::Reference(_))) {
        let message = "`forward` must take `&self` or `&mut self` first";
        return Err(Error::new_spanned(&signature.ident, message));
    }
    let qualifier = (signature.asyncness.map(|keyword| keyword.span))
        .or(signature.constness.map(|keyword| keyword.span))
        .or(signature.unsafety.map(|keyword| keyword.span));
    match qualifier {
        Some(span) => {
            Err(Error::new(span, "`forward` must be a plain `fn`: remove this qualifier"))
        }
        None => Ok(()),
    }
}

/// Replaces `method` with the instrumented wrapper, and returns a new method with the original
/// body.
fn wrap_method(method: &mut ImplItemFn, is_generic: bool, nn: &TokenStream) -> ImplItemFn {
    let mut body = method.clone();
    body.vis = Visibility::Inherited;
    body.sig.ident = Ident::new("__forward_body", method.sig.ident.span());
    body.attrs.retain(|attribute| {
        !["doc", "deprecated", "inline", "must_use"].iter().any(|n| attribute.path().is_ident(n))
    });
    body.attrs.push(parse_quote!(#[inline]));
    // An `#[expect]` lint fires in the body's method, but not necessarily in the wrapper.
    method.attrs.retain(|attribute| {
        matches!(attribute.style, syn::AttrStyle::Outer) && !attribute.path().is_ident("expect")
    });

    let [call, guard, output, tensors] =
        ["call", "guard", "output", "seen"].map(|name| Ident::new(name, Span::mixed_site()));
    let mut names = Vec::new();
    let mut inputs = Vec::new();
    for (index, argument) in method.sig.inputs.iter_mut().enumerate() {
        let FnArg::Typed(argument) = argument else { continue };
        let name = match &*argument.pat {
            Pat::Ident(pattern) => pattern.ident.clone(),
            _ => format_ident!("input_{index}", span = Span::mixed_site()),
        };
        *argument.pat = parse_quote!(#name);
        inputs.push(expand_collection(&name.to_token_stream(), &argument.ty, &tensors, nn));
        names.push(name);
    }
    let outputs = match &method.sig.output {
        ReturnType::Type(_, ty) => expand_collection(&output.to_token_stream(), ty, &tensors, nn),
        ReturnType::Default => quote!(),
    };
    let generics = method.sig.generics.params.iter().filter_map(|parameter| match parameter {
        GenericParam::Type(parameter) => Some(parameter.ident.clone()),
        GenericParam::Const(parameter) => Some(parameter.ident.clone()),
        GenericParam::Lifetime(_) => None,
    });
    let generics: Vec<_> = generics.collect();
    if is_generic {
        method.sig.generics.make_where_clause().predicates.push(parse_quote!(Self: 'static));
    }
    let receiver_token = method.sig.receiver().map(|receiver| receiver.self_token);
    let body_name = &body.sig.ident;
    method.block = parse_quote!({
        #[allow(unused_imports)]
        use #nn::derive::fallbacks::*;
        let #guard = #nn::tap::CallGuard::<Self>::of(&*#receiver_token);
        let #call = #guard.enter(|#tensors| { #(#inputs)* });
        let #output = Self::#body_name::<#(#generics),*>(#receiver_token, #(#names),*);
        #guard.leave(#call, |#tensors| { #outputs });
        #output
    });
    body
}

/// Generates statements that append the tensors in `expression` to `tensors`. Tuples are
/// destructured here, so that an element of an unsupported type does not hide the others.
fn expand_collection(
    expression: &TokenStream,
    ty: &Type,
    tensors: &Ident,
    nn: &TokenStream,
) -> TokenStream {
    let wrapped = get_type_arguments(ty, "Result").or_else(|| get_type_arguments(ty, "Option"));
    match (strip_parentheses(ty), wrapped.as_deref()) {
        (Type::Tuple(tuple), _) => {
            let elements = tuple.elems.iter().enumerate().map(|(index, ty)| {
                let index = syn::Index::from(index);
                expand_collection(&quote!(#expression.#index), ty, tensors, nn)
            });
            elements.collect()
        }
        (Type::Reference(reference), _)
            if matches!(strip_parentheses(&reference.elem), Type::Tuple(_)) =>
        {
            expand_collection(expression, &reference.elem, tensors, nn)
        }
        (_, Some([inner, ..])) if matches!(strip_parentheses(inner), Type::Tuple(_)) => {
            let value = Ident::new("value", Span::mixed_site());
            let inner = expand_collection(&value.to_token_stream(), inner, tensors, nn);
            quote!(#expression.iter().for_each(|#value| { #inner });)
        }
        _ => quote!((&#nn::derive::Value(&#expression)).__collect_tensors(#tensors);),
    }
}

/// The type-erased entry for a `forward` from tensors to a tensor.
fn expand_erased(signature: &Signature, nn: &TokenStream) -> TokenStream {
    let none = quote!(::core::option::Option::None);
    let is_tensor = |ty: &Type| get_type_arguments(ty, "Tensor").is_some();
    let takes_tensors = signature.inputs.iter().all(|argument| match argument {
        FnArg::Receiver(receiver) => get_shared_referent(&receiver.ty).is_some(),
        FnArg::Typed(argument) => get_shared_referent(&argument.ty).is_some_and(is_tensor),
    });
    let is_generic = signature.generics.lifetimes().count() < signature.generics.params.len();
    let ReturnType::Type(_, output) = &signature.output else { return none };
    let unwrap = match get_type_arguments(output, "Result").as_deref() {
        None if is_tensor(output) => quote!(),
        Some([value]) if is_tensor(value) => quote!(?),
        Some([value, error])
            if is_tensor(value)
                && ["Error", "TchError"]
                    .iter()
                    .any(|name| get_type_arguments(error, name).is_some()) =>
        {
            quote!(?)
        }
        _ => return none,
    };
    if !takes_tensors || is_generic {
        return none;
    }
    let arity = signature.inputs.len() - 1;
    let indices = 0..arity;
    let [module, inputs] = ["module", "_inputs"].map(|name| Ident::new(name, Span::mixed_site()));
    let result =
        quote_spanned!(output.span()=> Self::forward(#module, #(#inputs[#indices]),*) #unwrap);
    quote!(::core::option::Option::Some(#nn::derive::ErasedForward {
        arity: #arity,
        call: |#module, #inputs| ::core::result::Result::Ok(#result),
    }))
}

fn strip_parentheses(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => strip_parentheses(&group.elem),
        Type::Paren(paren) => strip_parentheses(&paren.elem),
        _ => ty,
    }
}

fn get_shared_referent(ty: &Type) -> Option<&Type> {
    match strip_parentheses(ty) {
        Type::Reference(reference) if reference.mutability.is_none() => Some(&reference.elem),
        _ => None,
    }
}

/// The type arguments of `ty`, if its last segment is `name`.
fn get_type_arguments<'a>(ty: &'a Type, name: &str) -> Option<Vec<&'a Type>> {
    let Type::Path(path) = strip_parentheses(ty) else { return None };
    let last = path.path.segments.last().filter(|last| last.ident == name)?;
    let PathArguments::AngleBracketed(generics) = &last.arguments else { return Some(Vec::new()) };
    let types = generics.args.iter().filter_map(|argument| match argument {
        GenericArgument::Type(ty) => Some(ty),
        _ => None,
    });
    Some(types.collect())
}
