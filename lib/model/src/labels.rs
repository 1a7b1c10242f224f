//! Labels, by Kubernetes' rules.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::Invalid;
use crate::name::is_dns_word;
use crate::text::quoted;

pub const MAX_LABELS: usize = 128;

/// At most [`MAX_LABELS`] valid labels.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    /// Parses `KEY=VALUE` arguments. Two different values for one key are an error.
    pub fn from_arguments(arguments: &[impl AsRef<str>]) -> Result<Self, Invalid> {
        let mut labels = Self::default();
        for argument in arguments {
            let argument = argument.as_ref();
            let (key, value) = argument.split_once('=').ok_or_else(|| {
                Invalid::new(format!("{} is not a label; write KEY=VALUE", quoted(argument)))
            })?;
            if labels.get(key).is_some_and(|earlier| earlier != value) {
                return Err(Invalid::new(format!("the label {key} is given two values")));
            }
            labels.insert(key, value)?;
        }
        Ok(labels)
    }

    pub fn insert(&mut self, key: &str, value: &str) -> Result<(), Invalid> {
        check_key(key)?;
        check_value(value)?;
        if self.0.len() == MAX_LABELS && !self.0.contains_key(key) {
            return Err(Invalid::new(format!(
                "a node has at most {MAX_LABELS} labels, and {key} would be one more; remove some"
            )));
        }
        self.0.insert(key.into(), value.into());
        Ok(())
    }

    pub fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    /// These labels and `winners`, whose values prevail.
    pub fn overlaid(&self, winners: &Self) -> Result<Self, Invalid> {
        let mut all = self.clone();
        winners.iter().try_for_each(|(key, value)| all.insert(key, value))?;
        Ok(all)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = Invalid;

    fn try_from(map: BTreeMap<String, String>) -> Result<Self, Invalid> {
        let mut labels = Self::default();
        map.iter().try_for_each(|(key, value)| labels.insert(key, value))?;
        Ok(labels)
    }
}

impl From<Labels> for BTreeMap<String, String> {
    fn from(labels: Labels) -> Self {
        labels.0
    }
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs: Vec<_> = self.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&pairs.join(","))
    }
}

/// Labels to set and labels to remove; no key is in both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LabelChange {
    set: Labels,
    remove: Vec<String>,
}

impl LabelChange {
    pub fn new(set: Labels, remove: Vec<String>) -> Result<Self, Invalid> {
        for key in &remove {
            check_key(key)?;
            if set.get(key).is_some() {
                return Err(Invalid::new(format!("the label {key} is both set and removed")));
            }
        }
        Ok(Self { set, remove })
    }

    /// Parses `KEY=VALUE` and `KEY-` arguments.
    pub fn from_arguments(arguments: &[impl AsRef<str>]) -> Result<Self, Invalid> {
        let (mut set, mut remove) = (Vec::new(), Vec::new());
        for argument in arguments.iter().map(AsRef::as_ref) {
            match argument.strip_suffix('-') {
                Some(key) if !key.contains('=') => remove.push(key.to_owned()),
                _ => set.push(argument),
            }
        }
        Self::new(Labels::from_arguments(&set)?, remove)
    }

    pub fn set(&self) -> &Labels {
        &self.set
    }

    pub fn remove(&self) -> &[String] {
        &self.remove
    }

    pub fn apply(&self, labels: &Labels) -> Result<Labels, Invalid> {
        let mut kept = labels.clone();
        self.remove.iter().for_each(|key| kept.remove(key));
        kept.overlaid(&self.set)
    }
}

impl FromStr for Labels {
    type Err = Invalid;

    /// Parses `KEY=VALUE,KEY=VALUE`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::from_arguments(&text.split_terminator(',').collect::<Vec<_>>())
    }
}

const WORD_RULE: &str =
    "at most 63 letters, digits, '-', '_' and '.', starting and ending with a letter or digit";

pub(crate) fn check_key(key: &str) -> Result<(), Invalid> {
    let (prefix, name) =
        key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    if prefix.is_some_and(|prefix| prefix.len() > 253 || !prefix.split('.').all(is_dns_word)) {
        return Err(Invalid::new(format!(
            "{} is not a label key: before the '/', write a DNS name in lower case",
            quoted(key)
        )));
    }
    if !is_word(name) {
        return Err(Invalid::new(format!("{} is not a label key: use {WORD_RULE}", quoted(key))));
    }
    Ok(())
}

pub(crate) fn check_value(value: &str) -> Result<(), Invalid> {
    if value.is_empty() || is_word(value) {
        return Ok(());
    }
    Err(Invalid::new(format!("{} is not a label value: use {WORD_RULE}", quoted(value))))
}

fn is_word(text: &str) -> bool {
    text.len() <= 63
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_and_values_follow_kubernetes() {
        let long = "a".repeat(64);
        for good in
            ["a=", "A_b.c-1=X_y.z", "topology.kubernetes.io/zone=ams-1", &format!("{long}/a=b")]
        {
            assert!(good.parse::<Labels>().is_ok(), "{good}");
        }
        for bad in
            ["a", "=b", "/a=b", "a/=b", "A.io/a=b", "a/b/c=d", "a=-b", "a=b c", "é=a", "a=1,a=2"]
        {
            assert!(bad.parse::<Labels>().is_err(), "{bad}");
        }
        assert!(format!("{long}=b").parse::<Labels>().is_err());
        assert!(format!("a={long}").parse::<Labels>().is_err());
    }

    #[test]
    fn a_full_set_takes_a_swap_but_not_one_more() {
        let full: Vec<_> = (0..MAX_LABELS).map(|n| format!("k{n}=v")).collect();
        let full = Labels::from_arguments(&full).unwrap();
        let change =
            |arguments: &[&str]| LabelChange::from_arguments(arguments).unwrap().apply(&full);
        assert!(change(&["new=v"]).is_err());
        assert_eq!(change(&["new=v", "k0-"]).unwrap().get("new"), Some("v"));
        assert_eq!(change(&["k0=w"]).unwrap().get("k0"), Some("w"));
    }

    #[test]
    fn a_key_cannot_be_set_and_removed() {
        assert!(LabelChange::from_arguments(&["a=b", "a-"]).is_err());
    }
}
