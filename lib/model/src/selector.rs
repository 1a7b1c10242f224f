//! Label selectors, in Kubernetes' syntax.

use std::fmt;
use std::iter::Peekable;
use std::str::FromStr;

use crate::labels::{check_key, check_value};
use crate::text::quoted;
use crate::{Invalid, Labels, serde_as_text};

/// Requirements that must all hold. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selector(Vec<(String, Test)>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    Present,
    Absent,
    In(Vec<String>),
    NotIn(Vec<String>),
    Above(i64),
    Below(i64),
}

impl Test {
    fn passes(&self, value: Option<&str>) -> bool {
        let among =
            |values: &[String]| value.is_some_and(|value| values.iter().any(|v| v == value));
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match self {
            Self::Present => value.is_some(),
            Self::Absent => value.is_none(),
            Self::In(values) => among(values),
            Self::NotIn(values) => !among(values),
            Self::Above(bound) => number().is_some_and(|n| n > *bound),
            Self::Below(bound) => number().is_some_and(|n| n < *bound),
        }
    }

    fn implies(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::In(values), _) => values.iter().all(|value| other.passes(Some(value))),
            (Self::Absent, _) => other.passes(None),
            (_, Self::NotIn(values)) => values.iter().all(|value| !self.passes(Some(value))),
            (_, Self::Present) => !self.passes(None),
            (Self::Above(own), Self::Above(bound)) => own >= bound,
            (Self::Below(own), Self::Below(bound)) => own <= bound,
            _ => false,
        }
    }
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.0.iter().all(|(key, test)| test.passes(labels.get(key)))
    }

    /// Whether each of the other's requirements follows from one of this one's. The other then matches whatever this does.
    pub fn implies(&self, other: &Self) -> bool {
        other.0.iter().all(|(key, wanted)| {
            self.0.iter().any(|(own, test)| own == key && test.implies(wanted))
        })
    }

    /// Whether it has a requirement on this key.
    pub fn names(&self, key: &str) -> bool {
        self.0.iter().any(|(own, _)| own == key)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl FromStr for Selector {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Parser(lex(text).into_iter().peekable())
            .selector()
            .map_err(|why| Invalid::new(format!("{} is not a selector: {why}", quoted(text))))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requirements = self.0.iter().map(|(key, test)| match test {
            Test::Present => key.clone(),
            Test::Absent => format!("!{key}"),
            Test::In(values) => format!("{key} in ({})", values.join(",")),
            Test::NotIn(values) => format!("{key} notin ({})", values.join(",")),
            Test::Above(bound) => format!("{key}>{bound}"),
            Test::Below(bound) => format!("{key}<{bound}"),
        });
        f.write_str(&requirements.collect::<Vec<_>>().join(","))
    }
}

serde_as_text!(Selector);

fn is_symbol(c: char) -> bool {
    "=!(),<>".contains(c)
}

fn lex(text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let length = if rest.starts_with("==") || rest.starts_with("!=") {
            2
        } else if rest.starts_with(is_symbol) {
            1
        } else {
            rest.find(|c: char| is_symbol(c) || c.is_whitespace()).unwrap_or(rest.len())
        };
        tokens.push(&rest[..length]);
        rest = rest[length..].trim_start();
    }
    tokens
}

struct Parser<'a>(Peekable<std::vec::IntoIter<&'a str>>);

impl<'a> Parser<'a> {
    fn selector(&mut self) -> Result<Selector, Invalid> {
        let mut requirements = Vec::new();
        while self.0.peek().is_some() {
            if !requirements.is_empty() {
                self.expect(",")?;
            }
            requirements.push(self.requirement()?);
        }
        Ok(Selector(requirements))
    }

    fn requirement(&mut self) -> Result<(String, Test), Invalid> {
        let negated = self.0.next_if_eq(&"!").is_some();
        let key = self.word().ok_or_else(|| self.unexpected("a label key"))?;
        check_key(key)?;
        if negated {
            return Ok((key.into(), Test::Absent));
        }
        let test = match self.0.next_if(|token| *token != ",") {
            None => Test::Present,
            Some("=" | "==") => Test::In(vec![self.value()?]),
            Some("!=") => Test::NotIn(vec![self.value()?]),
            Some("in") => Test::In(self.values()?),
            Some("notin") => Test::NotIn(self.values()?),
            Some(">") => Test::Above(self.number()?),
            Some("<") => Test::Below(self.number()?),
            Some(other) => {
                return Err(Invalid::new(format!(
                    "expected =, !=, in, notin, < or > after {key}, found {}",
                    quoted(other)
                )));
            }
        };
        Ok((key.into(), test))
    }

    fn values(&mut self) -> Result<Vec<String>, Invalid> {
        self.expect("(")?;
        let mut values = vec![self.value()?];
        while self.0.next_if_eq(&",").is_some() {
            values.push(self.value()?);
        }
        self.expect(")")?;
        Ok(values)
    }

    /// A missing value is the empty one, which labels may have.
    fn value(&mut self) -> Result<String, Invalid> {
        let value = self.word().unwrap_or_default();
        check_value(value)?;
        Ok(value.into())
    }

    fn number(&mut self) -> Result<i64, Invalid> {
        self.value()?.parse().map_err(|_| Invalid::new("< and > take a whole number"))
    }

    fn word(&mut self) -> Option<&'a str> {
        self.0.next_if(|token| !token.starts_with(is_symbol))
    }

    fn expect(&mut self, token: &str) -> Result<(), Invalid> {
        match self.0.next_if(|next| *next == token) {
            Some(_) => Ok(()),
            None => Err(self.unexpected(&quoted(token))),
        }
    }

    fn unexpected(&mut self, wanted: &str) -> Invalid {
        let found = self.0.peek().map_or("the end".into(), |token| quoted(token));
        Invalid::new(format!("expected {wanted}, found {found}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_selector_implies_another_only_if_that_matches_whatever_it_does() {
        let tests = [
            "",
            "k",
            "!k",
            "k=1",
            "k=a",
            "k in (1,5)",
            "k!=1",
            "k notin (1,a)",
            "k>1",
            "k>3",
            "k<3",
            "k<6",
            "j=1",
            "j=1,k=5",
        ];
        let selectors = tests.map(|text| text.parse::<Selector>().unwrap());
        let values = ["", "k=", "k=0", "k=1", "k=2", "k=4", "k=5", "k=9", "k=a", "k=b"];
        let labels = values.iter().flat_map(|k| [k.to_string(), format!("j=1,{k}")]);
        let labels: Vec<Labels> =
            labels.map(|text| text.trim_end_matches(',').parse().unwrap()).collect();
        for one in &selectors {
            for other in &selectors {
                let holds =
                    labels.iter().all(|labels| !one.matches(labels) || other.matches(labels));
                assert_eq!(one.implies(other), holds, "{one} and {other}");
            }
        }
    }

    #[test]
    fn selectors_match_as_in_kubernetes() {
        let labels: Labels = "zone=ams,cores=8,spare=,in=notin".parse().unwrap();
        for (selector, want) in [
            ("", true),
            ("zone", true),
            ("!zone", false),
            ("!rack", true),
            ("zone=ams", true),
            ("zone == ams , cores=8", true),
            ("zone=ams,cores=9", false),
            ("zone!=ams", false),
            ("rack!=4", true),
            ("zone in (ams, fra)", true),
            ("zone notin (ams,fra)", false),
            ("rack notin (a)", true),
            ("rack in (a)", false),
            ("spare=", true),
            ("rack=", false),
            ("spare in ()", true),
            ("spare in (a,)", true),
            ("in in (notin)", true),
            ("cores>7,cores<9", true),
            ("cores>8", false),
            ("zone>1", false),
        ] {
            assert_eq!(selector.parse::<Selector>().unwrap().matches(&labels), want, "{selector}");
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for bad in [
            ",", "a,", ",a", "a b", "!a=b", "a=b=c", "a in b", "a in (b", "a>x", "a>", "=b", "a=-",
            "!",
        ] {
            assert!(bad.parse::<Selector>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7835), cases: 2000, ..Default::default() })]

        #[test]
        fn what_parses_prints_as_the_same_selector(text in "(a|b/c|1|é| |,|=|!|<|>| in | notin |\\(|\\)){0,8}") {
            if let Ok(selector) = text.parse::<Selector>() {
                prop_assert_eq!(selector.to_string().parse::<Selector>(), Ok(selector));
            }
        }
    }
}
