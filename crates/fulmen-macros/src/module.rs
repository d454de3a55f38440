//! `derive(Module)`.

use proc_macro2::{Span, TokenStream};
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    Attribute, Data, DeriveInput, Error, Field, Fields, GenericArgument, LitStr, PathArguments,
    Result, Type, parse_quote,
};

use crate::nn_path::resolve_nn_path;

pub fn expand(input: TokenStream) -> Result<TokenStream> {
    let mut input: DeriveInput = syn::parse2(input)?;
    if let Some(lifetime) = input.generics.lifetimes().next() {
        let message =
            "a module cannot borrow: remove the lifetime and let the fields own their values";
        return Err(Error::new_spanned(lifetime, message));
    }
    let nn = resolve_nn_path();
    let tags = parse_tags(&input.attrs)?;
    let arms = match &input.data {
        Data::Struct(data) => vec![expand_match_arm(quote!(Self), &data.fields)?],
        Data::Enum(data) => {
            let arms = data.variants.iter().map(|variant| {
                if let Some(attribute) = filter_module_attributes(&variant.attrs).next() {
                    let message = "put `#[module(..)]` on a field of the variant, or on the enum";
                    return Err(Error::new_spanned(attribute, message));
                }
                let name = &variant.ident;
                expand_match_arm(quote!(Self::#name), &variant.fields)
            });
            arms.collect::<Result<_>>()?
        }
        Data::Union(data) => {
            let message = "a union cannot be a module: use a struct or an enum";
            return Err(Error::new_spanned(data.union_token, message));
        }
    };

    if !input.generics.params.is_empty() {
        input.generics.make_where_clause().predicates.push(parse_quote!(Self: 'static));
    }
    let (impl_generics, type_generics, where_clause) = input.generics.split_for_impl();
    let name = &input.ident;
    let type_name = name.unraw().to_string();
    let visitor = create_visitor_ident();
    Ok(quote! {
        const _: () = {
            #[allow(unused_imports)]
            use #nn::derive::{self as __derive, fallbacks::*};

            #[automatically_derived]
            impl #impl_generics #nn::Module for #name #type_generics #where_clause {
                #[allow(unused_variables)]
                fn visit<'__module>(
                    &'__module self,
                    #visitor: &mut dyn FnMut(&str, #nn::Member<'__module>),
                ) {
                    match *self { #(#arms)* }
                }

                fn type_name(&self) -> &'static str {
                    #type_name
                }

                fn tags(&self) -> &'static [&'static str] {
                    &[#(#tags),*]
                }

                fn is_probeable(&self) -> bool {
                    (&__derive::TypeProbe::<Self>::TYPE).__forward().is_some()
                }

                fn forward_arity(&self) -> ::core::option::Option<usize> {
                    ::core::option::Option::Some((&__derive::TypeProbe::<Self>::TYPE).__forward()??.arity)
                }

                fn forward_tensors(
                    &self,
                    inputs: &[&__derive::Tensor],
                ) -> __derive::Result<__derive::Tensor> {
                    __derive::call((&__derive::TypeProbe::<Self>::TYPE).__forward().flatten(), self, inputs)
                }
            }
        };
    })
}

fn create_visitor_ident() -> syn::Ident {
    syn::Ident::new("visitor", Span::mixed_site())
}

fn filter_module_attributes(attributes: &[Attribute]) -> impl Iterator<Item = &Attribute> {
    attributes.iter().filter(|attribute| attribute.path().is_ident("module"))
}

fn parse_tags(attributes: &[Attribute]) -> Result<Vec<LitStr>> {
    let mut tags = Vec::new();
    for attribute in filter_module_attributes(attributes) {
        attribute.parse_nested_meta(|meta| {
            if !meta.path.is_ident("tag") {
                return Err(meta.error(
                    "a type takes only `#[module(tag = \"..\")]`; `rename` and `skip` are field attributes",
                ));
            }
            tags.push(meta.value()?.parse()?);
            Ok(())
        })?;
    }
    Ok(tags)
}

/// Returns the field's name in the tree, or `None` if it is skipped.
fn parse_field_name(field: &Field, default: String) -> Result<Option<String>> {
    let mut name = default;
    let mut skip = matches!(&field.ty, Type::Path(ty)
        if ty.path.segments.last().is_some_and(|last| last.ident == "PhantomData"));
    for attribute in filter_module_attributes(&field.attrs) {
        attribute.parse_nested_meta(|meta| {
            if meta.path.is_ident("skip") {
                skip = true;
            } else if meta.path.is_ident("rename") {
                let text: LitStr = meta.value()?.parse()?;
                name = text.value();
                if name.split('.').any(str::is_empty) {
                    let message = "`rename` expects a name such as \"fc\" or \"downsample.0\"";
                    return Err(Error::new_spanned(text, message));
                }
            } else {
                return Err(meta.error(
                    "a field takes `#[module(rename = \"..\")]` or `#[module(skip)]`; `tag` is a type attribute",
                ));
            }
            Ok(())
        })?;
    }
    Ok((!skip).then_some(name))
}

/// The match arm that visits one struct's or variant's fields.
fn expand_match_arm(constructor: TokenStream, fields: &Fields) -> Result<TokenStream> {
    let visitor = create_visitor_ident();
    let mut names = Vec::new();
    let mut bindings = Vec::new();
    let mut visits = Vec::new();
    for (index, (field, member)) in fields.iter().zip(fields.members()).enumerate() {
        let default = match &field.ident {
            Some(ident) => ident.unraw().to_string(),
            None if fields.len() == 1 => String::new(),
            None => index.to_string(),
        };
        let Some(name) = parse_field_name(field, default)? else { continue };
        if names.contains(&name) {
            let message = format!("two fields are named `{name}`: rename one of them");
            return Err(Error::new_spanned(field, message));
        }
        let binding = format_ident!("field_{index}", span = Span::mixed_site());
        let ty = &field.ty;
        let mut components = Vec::new();
        collect_component_types(ty, &mut components);
        // `dyn Trait` is never `Unpin`, so the `Unpin` test does not apply to it.
        let components = components.into_iter().map(|component| match component {
            Type::TraitObject(_) => {
                quote!((&__derive::TypeProbe::<#component>::TYPE).__object_contents())
            }
            _ => quote!((&&__derive::TypeProbe::<#component>::TYPE).__contents()),
        });
        bindings.push(quote!(#member: ref #binding));
        visits.push(quote_spanned! {ty.span()=>
            __derive::assert_no_hidden_members(
                (&__derive::TypeProbe::<#ty>::TYPE).__visit(#binding, #name, #visitor)
                    #(.with(#components))*
            );
        });
        names.push(name);
    }
    Ok(quote!(#constructor { #(#bindings,)* .. } => { #(#visits)* }))
}

/// Collects `ty` and every type that appears in it syntactically.
fn collect_component_types<'a>(ty: &'a Type, components: &mut Vec<&'a Type>) {
    match ty {
        Type::Array(array) => collect_component_types(&array.elem, components),
        Type::Group(group) => collect_component_types(&group.elem, components),
        Type::Paren(paren) => collect_component_types(&paren.elem, components),
        Type::Reference(reference) => collect_component_types(&reference.elem, components),
        Type::Slice(slice) => collect_component_types(&slice.elem, components),
        Type::Tuple(tuple) => {
            tuple.elems.iter().for_each(|ty| collect_component_types(ty, components))
        }
        Type::Path(path) => {
            components.push(ty);
            let Some(last) = path.path.segments.last() else { return };
            let PathArguments::AngleBracketed(generics) = &last.arguments else { return };
            let is_pointer = ["Arc", "Box", "Rc", "Weak"].iter().any(|name| last.ident == name);
            for argument in &generics.args {
                if let GenericArgument::Type(ty) = argument
                    && (is_pointer || !is_const_name(ty))
                {
                    collect_component_types(ty, components);
                }
            }
        }
        Type::TraitObject(_) => components.push(ty),
        _ => {}
    }
}

/// A const argument such as `Ring<SIZE>` parses as a type, so it is recognised by its upper case.
fn is_const_name(ty: &Type) -> bool {
    matches!(ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| {
        last.arguments.is_none() && !last.ident.to_string().contains(char::is_lowercase)
    }))
}
