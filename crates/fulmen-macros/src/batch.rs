//! `derive(Batch)`.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Field, Member, Result, parse_quote};

#[derive(Default)]
struct Options {
    skip: bool,
    size: bool,
}

fn parse_options(field: &Field) -> Result<Options> {
    let mut options = Options::default();
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("batch")) {
        attribute.parse_nested_meta(|meta| {
            match meta.path.get_ident().map(ToString::to_string).as_deref() {
                Some("skip") => options.skip = true,
                Some("size") => options.size = true,
                _ => return Err(meta.error("expected `#[batch(skip)]` or `#[batch(size)]`")),
            }
            Ok(())
        })?;
    }
    Ok(options)
}

pub fn expand(input: TokenStream) -> Result<TokenStream> {
    let mut input: DeriveInput = syn::parse2(input)?;
    let Data::Struct(data) = &input.data else {
        return Err(Error::new(
            input.ident.span(),
            "`derive(Batch)` needs a struct: put the variants in `Option` fields",
        ));
    };
    let batch = quote!(::fulmen::data::Batch);
    let (mut visits, mut mut_visits, mut sizes, mut explicit_sizes) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let (mut saves, mut loads) = (Vec::new(), Vec::new());
    for (field, member) in data.fields.iter().zip(data.fields.members()) {
        let Options { skip, size } = parse_options(field)?;
        if skip {
            continue;
        }
        let name = match &member {
            Member::Named(name) => name.to_string().trim_start_matches("r#").to_owned(),
            Member::Unnamed(index) => index.index.to_string(),
        };
        let field_type = &field.ty;
        // All uses share one span, so that a field that is not a `Batch` gives one error.
        let as_batch = quote_spanned!(field_type.span()=> <#field_type as #batch>);
        saves.push(quote!(_state.put_child(#name, #as_batch::to_state(&self.#member)?);));
        loads.push(quote!(#member: #as_batch::from_state(&_state.child(#name))?));
        visits.push(quote!(#as_batch::visit(&self.#member, #name, f);));
        mut_visits.push(quote!(#as_batch::visit_mut(&mut self.#member, f);));
        if size { &mut explicit_sizes } else { &mut sizes }
            .push(quote!(#as_batch::batch_size(&self.#member)));
    }
    let sizes = if explicit_sizes.is_empty() { sizes } else { explicit_sizes };
    // A skipped field cannot be reconstructed on another rank.
    let state_methods = (visits.len() == data.fields.len()).then(|| {
        quote! {
            fn to_state(&self) -> ::fulmen::Result<::fulmen::State> {
                let mut _state = ::fulmen::State::new();
                #(#saves)*
                ::fulmen::Result::Ok(_state)
            }

            fn from_state(_state: &::fulmen::State) -> ::fulmen::Result<Self> {
                ::fulmen::Result::Ok(Self { #(#loads),* })
            }
        }
    });

    input
        .generics
        .type_params_mut()
        .for_each(|parameter| parameter.bounds.push(parse_quote!(#batch)));
    let (name, (generics, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        impl #generics #batch for #name #arguments #bounds {
            fn visit<'batch>(&'batch self, _: &str, f: &mut dyn FnMut(&str, &'batch ::fulmen::Tensor)) {
                #(#visits)*
            }

            fn visit_mut(&mut self, f: &mut dyn FnMut(&mut ::fulmen::Tensor)) {
                #(#mut_visits)*
            }

            fn batch_size(&self) -> ::core::option::Option<usize> {
                ::core::option::Option::None #(.or_else(|| #sizes))*
            }

            #state_methods
        }
    })
}
