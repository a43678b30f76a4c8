//! Types that are written as text: in TOML, JSON, flags and SQL alike.

use super::{Error, Result};
use serde::de::{self, Deserializer, Visitor};
use std::{fmt, marker::PhantomData, str::FromStr};

/// Gives a `Display + FromStr` type its serde and JSON Schema forms.
macro_rules! impl_string_serde {
    ($name:ident, $schema:tt) => {
        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
                $crate::model::string_types::deserialize_from_text(deserializer)
            }
        }

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn inline_schema() -> bool {
                true
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}

/// Gives an enum that derives strum's `IntoStaticStr`, `VariantArray` and `VariantNames` its text forms.
/// Parsing ignores letter case, and an unknown value gets a suggestion.
macro_rules! impl_string_enum {
    ($name:ident) => {
        impl $name {
            pub const ALL: &[Self] = <Self as strum::VariantArray>::VARIANTS;
            pub const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;

            pub fn as_str(self) -> &'static str {
                self.into()
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::model::Error;

            fn from_str(text: &str) -> $crate::model::Result<Self> {
                $crate::model::string_types::parse_variant_index(Self::NAMES, text).map(|index| Self::ALL[index])
            }
        }

        impl_string_serde!($name, { "type": "string", "enum": Self::NAMES });
    };
}

pub(super) fn parse_variant_index(names: &[&str], text: &str) -> Result<usize> {
    let index = names.iter().position(|name| name.eq_ignore_ascii_case(text));
    index.ok_or_else(|| {
        Error::invalid(format!("{text:?} is not one of {}", names.join(", "))).with_suggestion(text, names)
    })
}

/// Reads text, or a bare number as its digits, so that `42` is accepted for `run_42`.
pub(super) fn deserialize_from_text<'de, D, T>(deserializer: D) -> std::result::Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err = Error>,
{
    struct FromStrVisitor<T>(PhantomData<T>);

    impl<T: FromStr<Err = Error>> Visitor<'_> for FromStrVisitor<T> {
        type Value = T;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a quoted string")
        }

        fn visit_str<E: de::Error>(self, text: &str) -> std::result::Result<T, E> {
            text.parse().map_err(E::custom)
        }

        fn visit_u64<E: de::Error>(self, number: u64) -> std::result::Result<T, E> {
            self.visit_str(&number.to_string())
        }
    }

    deserializer.deserialize_any(FromStrVisitor(PhantomData))
}
