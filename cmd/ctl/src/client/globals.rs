//! The flags that every command takes: which cluster to call, how long to wait, and how to print.

use std::time::Duration;

use hearth_model::{Address, Invalid, parse_duration};
use hearth_terminal::Terminal;

use super::context::ContextName;

#[derive(Clone, clap::Args)]
pub struct Globals {
    /// The context to use [default: the current one]
    #[arg(long, global = true, env = "HEARTH_CONTEXT", value_name = "NAME")]
    pub context: Option<ContextName>,

    /// A curator's address, in place of the context's; may be repeated
    #[arg(long, global = true, value_name = "ADDR", value_delimiter = ',')]
    pub endpoint: Vec<Address>,

    /// The time limit for each call or wait; a stream has no limit
    #[arg(long, global = true, value_name = "DURATION", default_value = "30s")]
    #[arg(value_parser = parse_timeout)]
    pub timeout: Duration,

    /// How far outside its dates a curator's certificate is still accepted
    #[arg(long, global = true, env = "HEARTH_CLOCK_LEEWAY", value_name = "DURATION")]
    #[arg(default_value = "10m", value_parser = parse_duration)]
    pub clock_leeway: Duration,

    #[command(flatten)]
    pub terminal: Terminal,

    // `main` fills this in, because only the whole command line can tell.
    #[arg(skip)]
    pub is_timeout_given: bool,
}

impl Globals {
    /// For a wait whose right length only the user can know.
    pub fn given_timeout(&self) -> Option<Duration> {
        self.is_timeout_given.then_some(self.timeout)
    }
}

fn parse_timeout(text: &str) -> Result<Duration, Invalid> {
    Some(parse_duration(text)?)
        .filter(|timeout| !timeout.is_zero())
        .ok_or_else(|| Invalid::new("every call needs some time; give more than 0"))
}
