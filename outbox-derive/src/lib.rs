#![doc = include_str!("../README.md")]

use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::ext::IdentExt;
use syn::{Attribute, Data, DataEnum, DeriveInput, Error, Expr, Fields, Ident, Member, Result};

/// Implements `Kind` for a struct, or for an enum with an event type for each variant. The trait has examples.
#[proc_macro_derive(Kind, attributes(kind))]
pub fn derive_kind(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(&syn::parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

/// What `#[kind(…)]` says.
#[derive(Default)]
struct Options {
    topic: Option<Expr>,
    event_type: Option<Expr>,
    key: Option<Key>,
}

#[derive(Clone)]
enum Key {
    Field(Member),
    Unordered,
}

impl Options {
    fn parse(attributes: &[Attribute]) -> Result<Self> {
        let mut options = Self::default();
        for attribute in attributes.iter().filter(|attribute| attribute.path().is_ident("kind")) {
            attribute.parse_nested_meta(|meta| {
                match meta.path.require_ident()?.to_string().as_str() {
                    "topic" => options.topic = Some(meta.value()?.parse()?),
                    "type" => options.event_type = Some(meta.value()?.parse()?),
                    "key" => options.key = Some(Key::Field(field_name(meta.value()?)?)),
                    "unordered" => options.key = Some(Key::Unordered),
                    _ => return Err(meta.error("expected `topic`, `type`, `key` or `unordered`")),
                }
                Ok(())
            })?;
        }
        Ok(options)
    }

    fn type_or(&self, name: &Ident) -> TokenStream {
        let name = name.unraw().to_string();
        self.event_type.as_ref().map_or_else(|| quote!(#name), ToTokens::to_token_stream)
    }
}

/// Serde's attributes have names in quotes, so people write them here too.
fn field_name(input: syn::parse::ParseStream<'_>) -> Result<Member> {
    if input.peek(syn::LitStr) { input.parse::<syn::LitStr>()?.parse() } else { input.parse() }
}

fn expand(input: &DeriveInput) -> Result<TokenStream> {
    let name = &input.ident;
    let options = Options::parse(&input.attrs)?;
    let no_topic =
        || Error::new_spanned(name, "name the topic, as in #[kind(topic = \"orders\", key = order_id)]");
    let topic = options.topic.as_ref().ok_or_else(no_topic)?;
    let items = match &input.data {
        Data::Struct(_) => of_struct(name, &options)?,
        Data::Enum(data) => of_enum(input, data, &options)?,
        Data::Union(_) => return Err(Error::new_spanned(name, "a Kind is a struct or an enum")),
    };
    let (parameters, arguments, bounds) = input.generics.split_for_impl();
    Ok(quote! {
        impl #parameters txoutbox::Kind for #name #arguments #bounds {
            const TOPIC: &'static str = #topic;
            #items
        }
    })
}

/// Order is too easy to lose by an omission, so there is no default.
fn require_key<'a>(key: Option<&'a Key>, name: &Ident) -> Result<&'a Key> {
    let message = "name the field whose events stay in order, as in #[kind(key = order_id)], or write #[kind(unordered)]";
    key.ok_or_else(|| Error::new_spanned(name, message))
}

fn some_text(value: TokenStream) -> TokenStream {
    quote!(::core::option::Option::Some(::std::string::ToString::to_string(&#value)))
}

fn of_struct(name: &Ident, options: &Options) -> Result<TokenStream> {
    let event_type = options.type_or(name);
    let key = match require_key(options.key.as_ref(), name)? {
        Key::Field(field) => some_text(quote!(self.#field)),
        Key::Unordered => quote!(::core::option::Option::None),
    };
    Ok(quote! {
        const TYPE: &'static str = #event_type;

        fn key(&self) -> ::core::option::Option<::std::string::String> {
            #key
        }
    })
}

fn of_enum(input: &DeriveInput, data: &DataEnum, options: &Options) -> Result<TokenStream> {
    if data.variants.is_empty() {
        return Err(Error::new_spanned(&input.ident, "a Kind needs at least one variant"));
    } else if let Some(event_type) = &options.event_type {
        return Err(Error::new_spanned(
            event_type,
            "each variant has its own type, so put this on a variant",
        ));
    }
    if serde_says(&input.attrs, &["untagged"]) {
        return Err(Error::new_spanned(
            &input.ident,
            "the event type tells the variants apart, so remove serde's `untagged`",
        ));
    }
    let mut names = Vec::new();
    let mut types = Vec::new();
    let mut keys = Vec::new();
    for variant in &data.variants {
        let name = &variant.ident;
        let own = Options::parse(&variant.attrs)?;
        if let Some(topic) = &own.topic {
            return Err(Error::new_spanned(topic, "the variants share one topic, so put this on the enum"));
        } else if serde_says(&variant.attrs, &["skip", "skip_deserializing", "untagged"]) {
            return Err(Error::new_spanned(
                name,
                "each variant is an event, so serde must not skip or untag one",
            ));
        }
        keys.push(match (require_key(own.key.as_ref().or(options.key.as_ref()), name)?, &variant.fields) {
            (Key::Unordered, _) => quote!(Self::#name { .. } => ::core::option::Option::None),
            (Key::Field(field @ Member::Named(_)), Fields::Unnamed(_)) => {
                let key = some_text(quote!(inner.#field));
                quote!(Self::#name(inner) => #key)
            }
            (Key::Field(field), _) => {
                let key = some_text(quote!(key));
                quote!(Self::#name { #field: key, .. } => #key)
            }
        });
        types.push(own.type_or(name));
        names.push(name);
    }
    let enum_name = input.ident.unraw().to_string();
    let is_wrapped = !serde_says(&input.attrs, &["tag"]);
    Ok(quote! {
        const TYPE: &'static str = #enum_name;
        const TYPES: &'static [&'static str] = &[#(#types),*];
        const IS_WRAPPED: bool = #is_wrapped;

        fn event_type(&self) -> &'static str {
            match self { #(Self::#names { .. } => #types),* }
        }

        fn key(&self) -> ::core::option::Option<::std::string::String> {
            match self { #(#keys),* }
        }
    })
}

fn serde_says(attributes: &[Attribute], words: &[&str]) -> bool {
    let of_serde = attributes.iter().filter(|attribute| attribute.path().is_ident("serde"));
    let mut tokens =
        of_serde.flat_map(|attribute| attribute.meta.require_list()).flat_map(|list| list.tokens.clone());
    tokens.any(|token| matches!(token, TokenTree::Ident(word) if words.iter().any(|wanted| word == wanted)))
}
