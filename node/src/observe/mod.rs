//! What looks at a node and changes nothing: its status socket, its metrics, and checks of the machine.

pub(crate) mod checks;
pub(crate) mod metrics;
pub(crate) mod status;
