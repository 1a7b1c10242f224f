//! `ctl node reboot` and `ctl node poweroff`.

use hearth_model::{Power, Role, printable};
use hearth_terminal::Failure;

use crate::client::nodes::{await_connection, get_one};
use crate::client::{Globals, Session};
use crate::output::node::show_changes;

pub async fn order(power: Power, reference: String, globals: &Globals) -> Result<(), Failure> {
    let session = Session::open(globals).await?;
    let mut found = get_one(&session, reference).await?;
    // An order is for one run of the daemon, and a node that has just been approved has yet to report its run.
    if found.version.is_empty() {
        await_connection(&session, &found.id).await;
        found = get_one(&session, found.id).await?;
    }
    let (node, instance) = (found.id, found.instance);
    let changes = if power == Power::Reboot {
        call!(session, nodes.reboot_node, RebootNodeRequest { node, instance })?.changes
    } else {
        let is_member = found.roles.iter().any(|role| role == Role::consensus().as_str());
        globals.terminal.ask(format_args!(
            "This switches {} ({node}) off{}, and Hearth cannot switch the machine on again.",
            printable(&found.name),
            if is_member { ", which is a consensus member" } else { "" }
        ))?;
        call!(session, nodes.power_off_node, PowerOffNodeRequest { node, instance })?.changes
    };
    let doing = if power == Power::Reboot { "reboot" } else { "power off" };
    show_changes(&changes, &globals.terminal, |changed| {
        format!("{} told to {doing}", if changed { "is" } else { "was already" })
    });
    Ok(())
}
