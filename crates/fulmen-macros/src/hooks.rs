//! `#[hooks]`. The attribute passes the `impl` to fulmen's hook table macro, which calls
//! `implement_hooks!` with both, so this crate does not duplicate the list of hooks.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::parse::{Parse, ParseStream};
use syn::{
    Attribute, Error, Ident, ImplItem, ItemImpl, LitStr, Result, Token, braced, bracketed,
    parse_quote,
};

/// Each trait, with its column in the table and its methods that are not hooks.
const ROLES: [(&str, &[&str]); 3] = [
    ("DataModule", &["data_info", "lacks", "prepare_data_per_node", "is_prepared"]),
    (
        "Callback",
        &[
            "state_key",
            "observes_metrics",
            "role",
            "keeps_checkpoint",
            "forget_checkpoints",
            "confirms_stop",
        ],
    ),
    ("Task", &[]),
];

pub fn expand(arguments: TokenStream, item: TokenStream) -> TokenStream {
    if arguments.is_empty() {
        quote!(::fulmen::__hook_table! { fulmen::__private::implement_hooks { #item } })
    } else {
        Error::new_spanned(arguments, "`#[fulmen::hooks]` takes no arguments").into_compile_error()
    }
}

struct Row {
    variant: Ident,
    name: String,
    receivers: Vec<bool>,
}

pub struct Input {
    item: TokenStream,
    rows: Vec<Row>,
    removed_hooks: Vec<(Ident, LitStr)>,
}

impl Parse for Row {
    fn parse(input: ParseStream) -> Result<Self> {
        let (row, columns);
        braced!(row in input);
        row.call(Attribute::parse_outer)?;
        let (variant, _, _kind) = (row.parse()?, row.parse::<Token![:]>()?, row.parse::<Ident>()?);
        bracketed!(columns in row);
        let receivers = columns
            .parse::<TokenStream>()?
            .into_iter()
            .map(|column| column.to_string() != "_")
            .collect();
        let (_, name, _) =
            (row.parse::<Token![fn]>()?, row.parse::<Ident>()?, row.parse::<TokenStream>()?);
        Ok(Self { variant, name: name.to_string(), receivers })
    }
}

impl Parse for Input {
    fn parse(input: ParseStream) -> Result<Self> {
        let (item, table, removed);
        braced!(item in input);
        input.parse::<Ident>()?;
        braced!(table in input);
        input.parse::<Ident>()?;
        braced!(removed in input);
        let mut parsed = Self { item: item.parse()?, rows: Vec::new(), removed_hooks: Vec::new() };
        while !table.is_empty() {
            parsed.rows.push(table.parse()?);
        }
        while !removed.is_empty() {
            let (name, _, replacement, _) = (
                removed.parse()?,
                removed.parse::<Token![=>]>()?,
                removed.parse()?,
                removed.parse::<Token![,]>()?,
            );
            parsed.removed_hooks.push((name, replacement));
        }
        Ok(parsed)
    }
}

impl Input {
    /// Returns the hook that `method` implements, or `None` for one of the trait's other methods.
    fn find_hook(&self, method: &Ident, role: usize) -> Result<Option<&Ident>> {
        let (name, (trait_name, others)) = (method.to_string(), ROLES[role]);
        let message = match self.rows.iter().find(|row| row.name == name) {
            Some(row) if row.receivers[role] => return Ok(Some(&row.variant)),
            Some(row) => {
                let traits: Vec<_> = ROLES
                    .iter()
                    .zip(&row.receivers)
                    .filter(|(_, has)| **has)
                    .map(|(role, _)| role.0)
                    .collect();
                format!(
                    "`{name}` is not a hook of {trait_name}: move it to the `impl` of {}",
                    traits.join(" or ")
                )
            }
            None if others.contains(&name.as_str()) => return Ok(None),
            None if name == "forward" => {
                "`forward` belongs in an inherent `impl` that is marked `#[fulmen::forward]`"
                    .to_owned()
            }
            None => match self.removed_hooks.iter().find(|(removed, _)| removed == method) {
                Some((_, replacement)) => {
                    format!("`{name}` is not a hook in fulmen: {}", replacement.value())
                }
                None => {
                    let hooks = self
                        .rows
                        .iter()
                        .filter(|row| row.receivers[role])
                        .map(|row| row.name.as_str());
                    let nearest = hooks
                        .chain(others.iter().copied())
                        .min_by_key(|hook| strsim::damerau_levenshtein(&name, hook));
                    format!(
                        "there is no hook `{name}`: did you mean `{}`? Other methods belong in an inherent `impl`",
                        nearest.unwrap_or_default()
                    )
                }
            },
        };
        Err(Error::new(method.span(), message))
    }
}

fn combine_cfgs(attributes: &[Attribute]) -> TokenStream {
    let cfgs = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    let conditions = cfgs.filter_map(|cfg| Some(&cfg.meta.require_list().ok()?.tokens));
    quote!(all(#(#conditions),*))
}

/// Adds the default of each associated type that the task omits under the active `cfg`.
fn add_default_types(block: &mut ItemImpl, errors: &mut Vec<Error>) {
    let defaults = [
        ("Batch", None),
        ("EvalBatch", Some(quote!(Self::Batch))),
        ("PredictBatch", Some(quote!(Self::EvalBatch))),
        ("Prediction", Some(quote!(::fulmen::Tensor))),
    ];
    for (name, default) in defaults {
        let declared = |item: &ImplItem| match item {
            ImplItem::Type(declared) if declared.ident == name => {
                Some(combine_cfgs(&declared.attrs))
            }
            _ => None,
        };
        let declared: Vec<_> = block.items.iter().filter_map(declared).collect();
        if declared.is_empty() && default.is_none() {
            let message =
                "a task needs the type of its batches, such as `type Batch = (Tensor, Tensor);`";
            errors.push(Error::new_spanned(&block.self_ty, message));
        }
        let (name, default) = (Ident::new(name, Span::call_site()), default.unwrap_or(quote!(())));
        block.items.push(parse_quote!(#[cfg(not(any(#(#declared),*)))] type #name = #default;));
    }
}

pub fn expand_impl(input: Input) -> Result<TokenStream> {
    let create_target_error = || {
        let message = "`#[fulmen::hooks]` applies to an `impl Task for ..`, `impl Callback for ..` or `impl DataModule for ..`";
        Error::new_spanned(input.item.clone().into_iter().next(), message)
    };
    let mut block: ItemImpl = match syn::parse2(input.item.clone())? {
        syn::Item::Impl(block) => block,
        _ => return Err(create_target_error()),
    };
    let trait_name = block
        .trait_
        .as_ref()
        .and_then(|(_, path, _)| path.segments.last())
        .ok_or_else(create_target_error)?;
    let role = ROLES
        .iter()
        .position(|(name, _)| trait_name.ident == name)
        .ok_or_else(create_target_error)?;

    let (mut hooks, mut errors, mut state_methods) = (Vec::new(), Vec::new(), Vec::new());
    // A method that is not a hook is removed, so that the compiler reports no second error for it.
    block.items.retain(|item| {
        let ImplItem::Fn(method) = item else { return true };
        let (name, condition) = (&method.sig.ident, combine_cfgs(&method.attrs));
        if name == "state_dict" || name == "load_state_dict" {
            state_methods.push(name.clone());
        }
        let hook = input.find_hook(name, role).map_err(|error| errors.push(error));
        hooks.extend(
            hook.iter().flatten().map(|hook| quote!(#[cfg(#condition)] ::fulmen::Hook::#hook)),
        );
        hook.is_ok()
    });
    if let [unpaired] = &state_methods[..] {
        errors.push(Error::new(
            unpaired.span(),
            "a resume needs both `state_dict` and `load_state_dict`: add the other",
        ));
    }
    if ROLES[role].0 == "Task" {
        add_default_types(&mut block, &mut errors);
    }

    let (role, self_type) = (format_ident!("{}", ROLES[role].0), &block.self_ty);
    let (generics, _, bounds) = block.generics.split_for_impl();
    let errors = errors.iter().map(Error::to_compile_error);
    let block = block.to_token_stream();
    Ok(quote! {
        #(#errors)*
        #block
        #[diagnostic::do_not_recommend]
        impl #generics ::fulmen::hooks::Implements<::fulmen::hooks::role::#role> for #self_type #bounds {
            fn implemented(&self) -> ::fulmen::hooks::HookSet {
                const { ::fulmen::hooks::HookSet::of(&[#(#hooks),*]) }
            }
        }
    })
}
