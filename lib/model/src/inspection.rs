//! What a node can be asked about its machine.

use crate::text::named_enum;

named_enum! {
    InspectionTopic, "something to inspect" {
        Disks = "disks",
        Network = "network",
        Processes = "processes",
        Hardware = "hardware",
        KernelLog = "kernel-log",
        Metrics = "metrics",
    }
}
