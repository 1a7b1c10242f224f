//! A guest with a shell: an image's own files, and BusyBox. QEMU loads its kernel directly, so its PCRs
//! are not the image's.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use hearth_launcher::Firmware;

use crate::harness::*;
use crate::rig::{Guest, Rig};

pub struct Shell(BufReader<UnixStream>);

impl Rig {
    /// Boots a rescue system, with these files of the lab in its root directory. `more` are flags for QEMU.
    pub fn boot_rescue(&self, guest: &Guest, files: &str, more: &str) -> Shell {
        self.boot_shell(guest, files, &format!("address={}", guest.address()), more)
    }

    /// Boots the image's own init, with a shell beside it.
    pub fn boot_init(&self, guest: &Guest, more: &str) -> Shell {
        self.boot_shell(guest, "", "then=init", more)
    }

    fn boot_shell(&self, guest: &Guest, files: &str, words: &str, more: &str) -> Shell {
        std::fs::write(self.path("guest.sh"), include_str!("guest.sh")).unwrap();
        self.sh(&format!(
            "mcopy -o -i {}/disk.img@@1M ::EFI/BOOT/BOOTX64.EFI system.efi
             objcopy -O binary --only-section .initrd system.efi initrd
             rm -rf extra; mkdir -p extra/bin; install guest.sh {files} extra
             cp /bin/busybox extra/bin; ln -s busybox extra/bin/sh
             truncate -s %4 initrd; (cd extra; find . | busybox cpio -o -H newc) >>initrd",
            guest.name
        ));
        let firmware = Firmware::Direct {
            kernel: variable("HEARTH_KERNEL"),
            initrd: self.path("initrd"),
            command_line: format!("console=ttyS0 quiet rdinit=/guest.sh {words}"),
        };
        guest.boot_with(&firmware, &format!("-serial unix:shell.sock,server=on,wait=off {more}"));
        let socket = guest.connect("shell.sock").unwrap();
        socket.set_read_timeout(Some(crate::PATIENCE)).unwrap();
        guest.wait_line(&["the shell is ready"]);
        Shell(BufReader::new(socket))
    }
}

impl Shell {
    /// Its two outputs come mixed, and are given as both.
    pub fn run(&mut self, script: &str) -> Ran {
        writeln!(self.0.get_mut(), "{}", script.trim().replace('\n', "; ")).unwrap();
        let mut output = String::new();
        for line in self.0.by_ref().lines() {
            let line = line.unwrap_or_else(|error| panic!("{script}: {error}, after: {output}"));
            if let Some(code) = line.strip_prefix("exit status ") {
                let stdout = output.trim().to_owned();
                return Ran { code: code.parse().ok(), stderr: stdout.clone(), stdout };
            }
            output = output + &line + "\n";
        }
        panic!("{script}: the guest has gone, after: {output}");
    }

    #[track_caller]
    pub fn ok(&mut self, script: &str) -> String {
        self.run(script).succeeds().stdout
    }
}
