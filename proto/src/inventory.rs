//! The bounds on what a machine says of itself, which a stranger may send.

use std::fmt;

use hearth_model::one_line;

use crate::v1::{Inventory, InventoryDisk};

const MAX_TEXT_BYTES: usize = 64;
const MAX_DISKS: usize = 32;
const MAX_CARDS: usize = 16;

impl Inventory {
    pub fn bounded(mut self) -> Self {
        self.disks.truncate(MAX_DISKS);
        self.cards.truncate(MAX_CARDS);
        let Self { vendor, model, serial, firmware, cpu, tpm, disks, cards, .. } = &mut self;
        let of_disks =
            disks.iter_mut().flat_map(|disk| [&mut disk.name, &mut disk.model, &mut disk.serial]);
        let of_cards =
            cards.iter_mut().flat_map(|card| [&mut card.name, &mut card.mac, &mut card.driver]);
        for text in
            [vendor, model, serial, firmware, cpu, tpm].into_iter().chain(of_disks).chain(of_cards)
        {
            let line = one_line(text.trim());
            *text = line[..line.floor_char_boundary(MAX_TEXT_BYTES)].into();
        }
        self
    }
}

impl fmt::Display for InventoryDisk {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({:.1} GB", self.name, self.bytes as f64 / 1e9)?;
        for (key, value) in [("model", &self.model), ("serial", &self.serial)] {
            if !value.is_empty() {
                write!(f, ", {key} {value}")?;
            }
        }
        f.write_str(")")
    }
}
