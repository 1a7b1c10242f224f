//! Values to and from text, and text that is safe to show.

/// Input that does not parse. The message names the cause and never holds a secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl Invalid {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }
}

/// Escapes whatever could move a terminal's cursor, start a new line or reverse the text.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// [`printable`], of no more than the first kibibyte. For text that a stranger supplies.
pub fn one_line(text: &str) -> String {
    printable(&text[..text.floor_char_boundary(1024)])
}

/// `A, B and 3 more`: the first `most` of the items, and how many others there are.
pub fn short_list(items: impl ExactSizeIterator<Item: ToString>, most: usize) -> String {
    let more = items.len().saturating_sub(most);
    let shown = items.take(most).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    if more == 0 { shown } else { format!("{shown} and {more} more") }
}

/// The candidate that `word` is most likely a misspelling of.
pub fn closest<'a>(word: &str, candidates: &[&'a str]) -> Option<&'a str> {
    if word.len() > 64 {
        return None;
    }
    let word = word.to_lowercase();
    candidates
        .iter()
        .map(|candidate| (strsim::jaro_winkler(&word, candidate), *candidate))
        .filter(|(score, _)| *score > 0.8)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, candidate)| candidate)
}

pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Quotes input for an error message, cut to a length that a person can read.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Implements serde for a type through its `Display` and `FromStr`.
#[doc(hidden)]
#[macro_export]
macro_rules! serde_as_text {
    ($($type:ty),+) => {$(
        impl $crate::__serde::Serialize for $type {
            fn serialize<S: $crate::__serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> $crate::__serde::Deserialize<'de> for $type {
            fn deserialize<D: $crate::__serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                <String as $crate::__serde::Deserialize>::deserialize(from)?
                    .parse()
                    .map_err($crate::__serde::de::Error::custom)
            }
        }
    )+};
}

/// Declares an enumeration whose values have one name in files, JSON and flags.
macro_rules! named_enum {
    ($(#[$doc:meta])* $type:ident, $what:literal {
        $($(#[$value_doc:meta])* $value:ident = $name:literal,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        pub enum $type {
            $($(#[$value_doc])* $value,)+
        }

        impl $type {
            pub const ALL: &[Self] = &[$(Self::$value),+];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$value => $name,)+
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Invalid;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                match text.trim() {
                    $($name => Ok(Self::$value),)+
                    other => Err($crate::Invalid::new(format!(
                        "{} is not {}; use one of: {}",
                        $crate::text::quoted(other),
                        $what,
                        [$($name),+].join(", "),
                    ))),
                }
            }
        }

        $crate::serde_as_text!($type);
    };
}
pub(crate) use named_enum;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn printable_escapes_controls_and_keeps_the_rest() {
        assert_eq!(printable("a\x1b[2J\nb\u{202e}é"), "a\\u{1b}[2J\\nb\\u{202e}é");
    }

    #[test]
    fn a_short_list_counts_what_it_leaves_out() {
        let lists = [2, 3, 4].map(|most| short_list(["a", "b", "c"].iter(), most));
        assert_eq!(lists, ["a, b and 1 more", "a, b, c", "a, b, c"]);
    }

    #[test]
    fn closest_finds_a_typo_and_nothing_else() {
        assert_eq!(closest("endpoint", &["endpoints", "token"]), Some("endpoints"));
        assert_eq!(closest("zebra", &["endpoints", "token"]), None);
    }
}
