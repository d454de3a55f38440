//! The path to `fulmen-nn` from the crate that is being compiled.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::TokenStream;
use quote::{format_ident, quote};

pub fn resolve_nn_path() -> TokenStream {
    match (crate_name("fulmen-nn"), crate_name("fulmen")) {
        (Ok(FoundCrate::Itself), _) => quote!(::fulmen_nn),
        (Ok(FoundCrate::Name(name)), _) => {
            let name = format_ident!("{name}");
            quote!(::#name)
        }
        (_, Ok(FoundCrate::Name(name))) => {
            let name = format_ident!("{name}");
            quote!(::#name::nn)
        }
        _ => quote!(::fulmen::nn),
    }
}
